"""Whether a wandb server answers. wandb's own client takes minutes to give up."""

import http.client
import ssl
import threading
import urllib.error
import urllib.request


def answers(base_url: str, seconds: float) -> bool:
    answered = threading.Event()

    def ask() -> None:
        try:
            # A request, and not a bare connection, so that proxies are used and an outage behind one shows.
            urllib.request.urlopen(f"{base_url.rstrip('/')}/healthz", timeout=seconds).close()
        except urllib.error.HTTPError as error:
            if error.code >= 500:
                return
        except (OSError, ValueError, http.client.HTTPException) as error:
            # wandb may trust certificates that Python does not.
            if not isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
                return
        answered.set()

    # No timeout covers the look-up of the name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answered.is_set()

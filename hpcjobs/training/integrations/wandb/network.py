"""Keep a missing or failing wandb server from holding up the script."""

import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.runs.wandb import reachability
from hpcjobs.training.rank.rank import Rank

# Seconds. By default wandb waits 90 to start, and for ever to finish.
TIMEOUTS = {"init_timeout": 30.0, "finish_timeout": 120.0}
PROBE_SECONDS, LONG_PROBE_SECONDS, PROBE_HOLDS_SECONDS = 3, 10, 60
_NOT_ONLINE = ("offline", "dryrun", "disabled")


class Network:
    """Wraps wandb's calls that need its server, and goes offline when they cannot succeed."""

    def __init__(self, rank: Rank, wandb: ModuleType) -> None:
        self._rank, self._wandb = rank, wandb
        self._gave_up = False
        self._silent_until = 0.0

    def init(self, init: Callable[..., Any], given: dict[str, Any]) -> Any:
        settings = given.get("settings") or {}
        settings = self._wandb.Settings(**settings) if isinstance(settings, dict) else settings
        chosen = {name: getattr(settings, name) for name in getattr(settings, "model_fields_set", ())}
        for name, seconds in TIMEOUTS.items():
            if hasattr(settings, name) and name not in chosen and f"WANDB_{name.upper()}" not in os.environ:
                setattr(settings, name, seconds)
        given = {**given, "settings": settings}
        mode = given.get("mode") or chosen.get("mode") or os.environ.get("WANDB_MODE")
        if mode in _NOT_ONLINE:
            return init(**{**given, "mode": "disabled" if mode == "disabled" else "offline"})
        if not mode and self._wandb.setup().settings.mode in _NOT_ONLINE:  # by `wandb offline`
            return init(**given)
        if self._may_connect(chosen.get("base_url")):
            try:
                return init(**given)
            except Exception as error:
                failure = error
        else:
            return init(**{**given, "mode": "offline"})
        # If the arguments are at fault, this raises in its turn.
        run = init(**{**given, "mode": "offline"})
        self._go_offline(_describe(failure))
        return run

    def login(self, login: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if os.environ.get("WANDB_MODE") in _NOT_ONLINE or not self._may_connect(kwargs.get("host")):
            return False
        try:
            return login(*args, **kwargs)
        except self._wandb.Error as error:
            self._go_offline(_describe(error))
            return False

    def log_artifact(self, log: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
        """Online, wandb asks the server about an artifact before it queues it. Offline, it only queues it."""
        if run.offline or self._answers(run.settings.base_url):
            with ignoring(ConnectionError, self._wandb.errors.CommError):
                return log(run, *args, **kwargs)
        mode, run._settings.mode = run._settings.mode, "offline"
        try:
            return log(run, *args, **kwargs)
        finally:
            run._settings.mode = mode

    def _may_connect(self, base_url: str | None) -> bool:
        if self._rank.config.rehearsal_pass or self._gave_up:
            return False
        if self._rank.spec.internet is False:
            self._go_offline("compute nodes have no internet")
        elif not self._answers(base_url or self._wandb.setup().settings.base_url):
            self._go_offline("its server does not answer from this node")
        return not self._gave_up

    def _answers(self, base_url: str) -> bool:
        if time.monotonic() < self._silent_until:
            return False
        url = base_url if "://" in base_url else f"https://{base_url}"
        if reachability.answers(url, LONG_PROBE_SECONDS if self._rank.spec.internet else PROBE_SECONDS):
            return True
        self._silent_until = time.monotonic() + PROBE_HOLDS_SECONDS
        return False

    def _go_offline(self, why: str) -> None:
        self._gave_up = True
        os.environ["WANDB_MODE"] = "offline"  # for the script's child processes too
        self._rank.notice(f"wandb is offline, as {why}. `hpcjobs sync` uploads from the login node.")


def _describe(error: Exception) -> str:
    """The message itself is not recorded, as it may quote the API key."""
    if "api key" in str(error).lower().replace("_", " ") or type(error).__name__ == "AuthenticationError":
        return "it has no valid API key (run `wandb login`)"
    return f"it could not connect ({type(error).__name__})"

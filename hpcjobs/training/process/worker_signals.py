"""Keep a rank's child processes alive through a warning, so that the rank can finish its step and save."""

import multiprocessing.util
import os
import signal
import threading

_shielded: set[int] = set()


def shield_future_children() -> None:
    multiprocessing.util.register_after_fork(shield, lambda _: shield())


def shield() -> None:
    """Ignore SIGTERM in this process, unless its parent sent it.

    Under linuxproc tracking Slurm signals the whole tree. A parent must still be able to terminate
    its child, or it would wait for it for ever on exit. The signal is blocked rather than handled
    because torch installs a handler of its own in every loader worker.
    """
    if hasattr(signal, "sigwaitinfo") and os.getpid() not in _shielded:
        _shielded.add(os.getpid())
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_parent_only, daemon=True).start()


def _obey_parent_only() -> None:
    # Under forkserver, the default from Python 3.14, the process that started this one is not its parent.
    starter = getattr(multiprocessing.parent_process(), "pid", None)
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (os.getppid(), starter):
        pass
    os._exit(0)

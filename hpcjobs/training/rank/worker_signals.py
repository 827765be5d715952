"""Keep a rank's child processes alive through a warning, so that the rank can finish its step and save."""

import contextlib
import ctypes
import inspect
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hpcjobs.libraries.patching import around
from hpcjobs.node.protocol import ONLY_TASKS_SIGNALLED
from hpcjobs.node.shared_state import Ending
from hpcjobs.training.rank.for_helpers import sitecustomize
from hpcjobs.training.rank.rank import Place, Rank

_shielded: set[int] = set()
_locks: dict[int, Any] = {}  # by process, as a fork may copy one that is held
_SIGACTION_BYTES = 256  # more than that structure has on any system


def shield_future_children(rank: Rank) -> None:
    multiprocessing.util.register_after_fork(shield, lambda _: shield())
    if sys.platform == "linux" and not os.environ.get(ONLY_TASKS_SIGNALLED):
        _shield_commands(rank)
        _note_ended_commands(rank)


def _shield_commands(rank: Rank) -> None:
    """Have commands start with SIGTERM ignored, which lasts through a shell and until they install a handler."""
    signature = inspect.signature(subprocess.Popen.__init__)
    sitecustomize.let_terminate_work()

    @around(subprocess.Popen, "__init__")
    def start_shielded(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        caller = sys._getframe(2).f_code
        if rank.place is not Place.IN_A_FIT and caller in (subprocess.run.__code__, subprocess.call.__code__):
            return start(*args, **kwargs)  # it is over before the next step begins
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError:
            return start(*args, **kwargs)
        env = os.environ if given.arguments.get("env") is None else given.arguments["env"]
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [sitecustomize.FOLDER, env.get("PYTHONPATH")]))
        given.arguments["env"] = env
        with _ignoring_sigterm(rank):
            return start(*given.args, **given.kwargs)


@contextlib.contextmanager
def _ignoring_sigterm(rank: Rank) -> Iterator[None]:
    """`signal.signal` works only in the main thread, and a `preexec_fn` would need a slow, full fork."""
    libc, before = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
    with _locks.setdefault(os.getpid(), threading.RLock()):
        libc.sigaction(signal.SIGTERM, None, before)
        was_asked = rank.record.stop
        try:
            libc.signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
            yield
        finally:
            libc.sigaction(signal.SIGTERM, before, None)
            if rank.record.stop and not (was_asked or rank.record.signalled) and os.getpid() == rank.pid:
                os.kill(rank.pid, signal.SIGTERM)  # the launcher's came meanwhile


def _note_ended_commands(rank: Rank) -> None:
    """A command may be the training itself, and exit cleanly on the warning."""

    def note(ask: Callable[..., int | None], *args: Any, **kwargs: Any) -> int | None:
        was_over = getattr(args[0], "returncode", None) is not None if args else False
        status = ask(*args, **kwargs)
        if status is not None and not was_over and rank.asked_to_stop and rank.record.ending == Ending.NONE:
            rank.record.command_ended_in_stop = True
        return status

    for owner, name in ((subprocess.Popen, "wait"), (subprocess.Popen, "poll"), (os, "system")):
        around(owner, name)(note)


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

"""The rank keeps its own handler for the stop signals, and calls the script's only outside a fit.

A script's handler may end its training early, or exit. Inside a fit, that would pass for the fit's end.
"""

import functools
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from hpcjobs.libraries.patching import around
from hpcjobs.training.rank.own_code import is_scripts_module
from hpcjobs.training.rank.rank import STOP_SIGNALS, Place, Rank

# `signal.signal` looks this module's function up at each call, so a patch also reaches earlier imports of it.
_compiled = importlib.import_module("_signal")
_install = _compiled.signal


def no_handler(*_: object) -> None:
    """What the script finds in place of a handler. It may call it, store it, and put it back."""


def _is_called_by_the_script() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return is_scripts_module(next(each for each in modules if each not in ("signal", around.__module__)))


class StopSignals:
    """The script's handlers, and the signals that are held back from them."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._handlers: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, no_handler)
        self._set_by_script: set[int] = set()  # a library may have put its own around such a handler since
        self._held_back: set[int] = set()

    def install(self) -> None:
        self.reclaim()

        @around(_compiled, "signal")
        def note_handler(install: Callable[..., Any], number: int, handler: Any) -> Any:
            if number not in STOP_SIGNALS:
                return install(number, handler)
            is_forked = os.getpid() != self._rank.pid
            install(number, handler if is_forked else self._handle)
            if not callable(handler) or handler is no_handler:
                self._set_by_script.discard(number)
            elif _is_called_by_the_script():
                self._set_by_script.add(number)
            earlier, self._handlers[number] = self._handlers[number], handler
            return earlier

        @around(_compiled, "getsignal")
        def scripts_handler(get: Callable[..., Any], number: int) -> Any:
            return self._handlers[number] if number in STOP_SIGNALS else get(number)

    @property
    def script_has_a_handler(self) -> bool:
        return bool(self._set_by_script)

    def reclaim(self) -> None:
        """Compiled code can replace a handler without Python's knowledge, and `sigwait` takes a blocked signal."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                _install(number, self._handle)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def deliver_held_back(self) -> None:
        """For a signal that came too late to stop the fit."""
        while self._held_back:
            os.kill(self._rank.pid, self._held_back.pop())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        rank, record, handler = self._rank, self._rank.record, self._handlers[number]
        if os.getpid() != rank.pid:  # a forked child does not speak for the rank
            if callable(handler):
                handler(number, frame)
        elif record.must_leave:
            rank.exit_at_once()
        elif handler in (no_handler, rank.handle_signal, signal.SIG_IGN):
            rank.handle_signal()
        elif rank.place is Place.IN_A_FIT:
            self._held_back.add(number)
            rank.handle_signal()
        else:
            record.script_was_told = True
            # A script may have its own use for SIGUSR1. Slurm's also reaches the launcher.
            if number == signal.SIGTERM or not callable(handler):
                rank.handle_signal()
            if callable(handler):
                handler(number, frame)
            else:
                rank.exit_at_once()  # the script has asked for the default, which is to die


@functools.cache
def stop_signals(rank: Rank) -> StopSignals:
    return StopSignals(rank)

"""The signals that a supervisor has had. Handlers only take note."""

import signal
from collections.abc import Callable


class Signals:
    def __init__(self) -> None:
        self.terminated = False  # the scheduler is ending the job
        self.warned = False  # the time limit is near, for sites and users that say so with --signal
        self.cancelled = False  # by `hpcjobs cancel`
        self.on_stop: Callable[[int], None] = lambda _: None  # for what cannot wait
        signal.signal(signal.SIGTERM, lambda number, _: self._stop("terminated", number))
        signal.signal(signal.SIGUSR1, lambda number, _: self._stop("warned", number))
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "cancelled", True))

    def _stop(self, name: str, number: int) -> None:
        setattr(self, name, True)
        self.on_stop(number)

    @property
    def any(self) -> bool:
        return self.terminated or self.warned or self.cancelled

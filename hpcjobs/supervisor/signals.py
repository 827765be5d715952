"""The signals that a supervisor has had. Handlers only take note."""

import signal


class Signals:
    def __init__(self) -> None:
        self.terminated = False  # the scheduler is ending the job
        self.warned = False  # the time limit is near, for sites and users that say so with --signal
        self.cancelled = False  # by `hpcjobs cancel`
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "warned", True))
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "cancelled", True))

    @property
    def any(self) -> bool:
        return self.terminated or self.warned or self.cancelled

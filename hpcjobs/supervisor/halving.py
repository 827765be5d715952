"""A supervisor's part in a halving: pause its run once that has lost, and start the runs that are promoted."""

import threading
from collections.abc import Sequence

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.lifecycle import promotion
from hpcjobs.lifecycle.release import start_promoted
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import Ladder, LadderFile
from hpcjobs.runs.history import History
from hpcjobs.spec.job import JobSpec


class Contest:
    """For a run that is in no halving, it does nothing."""

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self._run, self._group = run, str(spec.group)
        self._file = LadderFile(run, spec.group) if spec.halving else None
        self._lock = threading.Lock()

    def _read(self) -> Ladder | None:
        with ignoring(OSError):
            return self._file.read() if self._file else None
        return None

    def why_pause(self) -> str | None:
        """A run that was promoted while it stopped goes on in place."""
        ladder = self._read()
        return ladder.verdict(self._run.id) if ladder and ladder.must_pause(self._run.id) else None

    def promote(self) -> None:
        """This run's result at a rung may have promoted others."""
        with ignoring(HpcjobsError):
            self._promote(self._read())

    def note_end(self) -> None:
        if self._file:
            self._promote(promotion.note_states([self._run], self._group))

    def _promote(self, ladder: Ladder | None) -> None:
        def start(runs: Sequence[RunFolder]) -> None:
            start_promoted(runs, History.of(self._run).pack)

        with self._lock:
            if ladder:
                promotion.promote(self._run, self._group, ladder, start)

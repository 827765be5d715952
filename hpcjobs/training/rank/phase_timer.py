"""A rank's signs of progress, for telling a hang, and its account of where the time went."""

import contextlib
import time
from collections.abc import Iterator

from hpcjobs.node.shared_state import Phase, RankRecord

# A phase's first intervals may be only its set-up, so its usual length is trusted after this many.
ENOUGH = 3


class PhaseTimer:
    """Times each phase of a rank, and publishes its latest progress in the shared state."""

    def __init__(self, record: RankRecord) -> None:
        self._record = record
        self.phase = Phase.SCRIPT
        self._spent, self._longest = [0.0] * len(Phase), [0.0] * len(Phase)
        self._seen = [0] * len(Phase)
        self.data_seconds = 0.0  # of the training batches' time, that spent waiting for them
        self._training_began: float | None = None
        record.progress_at = record.now()

    def enter(self, phase: Phase) -> None:
        """End one piece of work and begin the next, which may be of the same phase."""
        record, now, before = self._record, self._record.now(), self.phase
        seconds = now - record.progress_at
        self._spent[before] += seconds
        if before is not Phase.SCRIPT:
            self._longest[before] = max(seconds, self._longest[before])
            self._seen[before] += 1
        if self._training_began is None and phase not in (Phase.SCRIPT, Phase.OWN_LOOP):
            self._training_began = time.time()
        self.phase = phase
        record.progress_at, record.phase, record.usual = (
            now,
            phase,
            self._longest[phase] * (self._seen[phase] >= ENOUGH),
        )

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    def own_step(self, *_: object) -> None:
        if self.phase in (Phase.SCRIPT, Phase.OWN_LOOP):
            self.enter(Phase.OWN_LOOP)
            self._record.trained = True

    def account(self) -> dict[str, float]:
        spent = self._spent
        return {
            "steps": spent[Phase.FIRST_BATCH] + spent[Phase.STEP] + spent[Phase.OWN_LOOP],
            "data": self.data_seconds,
            "validation": spent[Phase.VALIDATION] + spent[Phase.HOOKS],
            "saves": spent[Phase.SAVE],
            **({"began_at": self._training_began} if self._training_began else {}),
        }

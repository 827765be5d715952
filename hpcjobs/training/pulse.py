"""A rank's signs of progress, for telling a hang, and its account of where the time went."""

import contextlib
import time
from collections.abc import Iterator

from hpcjobs.training.board import Phase, Slot

# A phase's first pieces may be only the moments that lead in to it, so it takes this many to know it.
ENOUGH = 3


class Pulse:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self.phase = Phase.SCRIPT
        self._spent, self._longest = [0.0] * len(Phase), [0.0] * len(Phase)
        self._seen = [0] * len(Phase)
        self.data_seconds = 0.0  # of the training batches' time, that spent waiting for them
        self._training_began: float | None = None
        slot.pulse_at = slot.now()

    def enter(self, phase: Phase) -> None:
        """End one piece of work and begin the next, which may be of the same phase."""
        slot, now, before = self._slot, self._slot.now(), self.phase
        seconds = now - slot.pulse_at
        self._spent[before] += seconds
        if before is not Phase.SCRIPT:
            self._longest[before] = max(seconds, self._longest[before])
            self._seen[before] += 1
        if self._training_began is None and phase not in (Phase.SCRIPT, Phase.OWN_LOOP):
            self._training_began = time.time()
        self.phase = phase
        slot.pulse_at, slot.phase, slot.usual = now, phase, self._longest[phase] * (self._seen[phase] >= ENOUGH)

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
            self._slot.trained = True

    def account(self) -> dict[str, float]:
        spent = self._spent
        return {
            "steps": spent[Phase.FIRST_BATCH] + spent[Phase.STEP],
            "data": self.data_seconds,
            "validation": spent[Phase.VALIDATION] + spent[Phase.HOOKS],
            "saves": spent[Phase.SAVE],
            **({"began_at": self._training_began} if self._training_began else {}),
        }

"""Watch over a loader that loads earlier batches again to find its place."""

from collections.abc import Callable
from typing import Any

from hpcjobs import words
from hpcjobs.node.shared_state import Phase
from hpcjobs.training.process.rank import Rank

SHARE_OF_AN_ALLOCATION = 0.25
_SECONDS_TO_JUDGE = 20


class Replay:
    """It shows progress, lets a stop through, and ends a replay that would leave too little time to train."""

    def __init__(
        self, rank: Rank, exit_if_asked: Callable[[], None], set_epoch: Callable[[Any, int], None] = lambda *_: None
    ) -> None:
        self._rank, self._exit_if_asked, self.set_epoch = rank, exit_if_asked, set_epoch
        self.expect(0)

    def expect(self, batches: int) -> None:
        self._began, self._expected, self._passed, self._has_said = self._rank.now(), batches, 0, False

    def may_go_on(self) -> bool:
        """For a replay whose length is not known."""
        return self.passed_a_batch() and self._rank.now() - self._began < _SECONDS_TO_JUDGE * 6

    def passed_a_batch(self) -> bool:
        self._passed += 1
        self._rank.timer.enter(Phase.SCRIPT)
        self._exit_if_asked()
        seconds = self._rank.now() - self._began
        if not self._expected or seconds < _SECONDS_TO_JUDGE:
            return True
        in_all = seconds * self._expected / self._passed
        if not self._has_said:
            self._has_said = True
            self._rank.say(f"loading {self._expected} batches again to find the place; about {words.duration(in_all)}")
        return in_all < SHARE_OF_AN_ALLOCATION * self._rank.spec.time

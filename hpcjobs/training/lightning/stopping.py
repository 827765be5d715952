"""How ranks agree on the step at which to stop or save."""

from typing import NamedTuple

from hpcjobs.training.cadence import Cadence
from hpcjobs.training.channel import Channel, Vote
from hpcjobs.training.rank import Rank
from hpcjobs.training.store import Store


class Plan(NamedTuple):
    stop: bool
    save: bool


class Agreement:
    """A vote is cast after one step and read after the next, by when it has long arrived.

    Where waiting costs next to nothing (slow steps, or a pause ahead), a fresh vote is taken as
    well, which stops a step sooner.
    """

    def __init__(self, rank: Rank, channel: Channel, cadence: Cadence, store: Store) -> None:
        self._rank, self._channel, self._cadence, self._store = rank, channel, cadence, store
        self._ahead = self._vote()

    def _vote(self) -> Vote:
        cadence = self._cadence
        save = cadence.due_by_clock() and not self._store.busy
        return self._channel.vote(self._rank.asked_to_stop, save, cadence.validation_is_long, cadence.steps_are_slow)

    def stop_before_starting(self) -> bool:
        return bool(self._ahead.result()[0])

    def plan(self, step: int, validates: bool, can_wait: bool) -> Plan:
        stop, save, validation_is_long, steps_are_slow = self._ahead.result()
        if not stop and (can_wait or steps_are_slow or self._rank.world_size == 1):
            stop, save, validation_is_long, _ = self._vote().result()
        # With a checkpoint from just before it, a long validation can be left at any batch.
        return Plan(bool(stop), bool(save or self._cadence.due_by_steps(step) or (validates and validation_is_long)))

    def vote_ahead(self) -> None:
        self._ahead = self._vote()

    def close(self) -> None:
        self._ahead.result()

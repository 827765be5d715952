"""Ranks as threads that vote through a barrier: whichever is asked to stop, and when, all stop at one step."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hpcjobs.training.resume.interval import CheckpointInterval, MemoryInterval
from hpcjobs.training.resume.stop_vote import MOST_STEPS_A_VOTE, SETTLING_STEPS, StopVote
from support.rank import make_rank

RANKS = 3


class Group:
    """As with gloo, a rank's n-th vote meets the others' n-th, and only asking for the result waits."""

    def __init__(self, votes, arrived):
        self.votes, self.arrived, self.cast = votes, arrived, 0

    def vote(self, *values):
        self.cast += 1
        with self.arrived:
            (same := self.votes.setdefault(self.cast, [])).append(values)
            self.arrived.notify_all()

        def result():
            with self.arrived:
                assert self.arrived.wait_for(lambda: len(same) == RANKS, timeout=30), "the ranks are out of step"
            return [max(each) for each in zip(*same, strict=True)]

        return SimpleNamespace(result=result)


def train(monkeypatch, *, asked_at, step_seconds, every="100000steps", pauses=()):
    """Return, for each rank, the step at which it stopped, those at which it saved, and its number of votes."""
    ranks = [make_rank(monkeypatch, f"checkpoint_every={every}", world_size=RANKS) for _ in range(RANKS)]
    votes, arrived = {}, threading.Condition()

    def run(number):
        rank, group, saves = ranks[number], Group(votes, arrived), []
        interval = CheckpointInterval(rank, None)
        vote = StopVote(rank, group, interval, MemoryInterval(rank), lambda: False)
        for step in range(1, 1000):
            rank.record.signalled = number == RANKS - 1 and step >= asked_at
            interval.measured_step(step_seconds * (1 + number / 10))
            plan = vote.plan(step, validates=False, can_wait=step in pauses)
            if plan.stop:
                return step, saves, group.cast
            if plan.save:
                saves.append(step)
                interval.restart_from(step)
            vote.vote_ahead()
        return None

    with ThreadPoolExecutor(RANKS) as pool:
        first, *others = pool.map(run, range(RANKS))
    assert others == [first] * (RANKS - 1)
    return first


@pytest.mark.parametrize("asked_at", range(SETTLING_STEPS - 2, SETTLING_STEPS + 9))
def test_quick_steps_stop_together_and_soon(monkeypatch, asked_at):
    stopped, _, _ = train(monkeypatch, asked_at=asked_at, step_seconds=0.01)
    assert asked_at < stopped <= asked_at + 2 * MOST_STEPS_A_VOTE


def test_quick_steps_share_votes(monkeypatch):
    _, _, votes = train(monkeypatch, asked_at=SETTLING_STEPS + 500, step_seconds=0.01)
    assert votes < SETTLING_STEPS + 500 / MOST_STEPS_A_VOTE + 10


def test_a_slow_step_or_a_pause_stops_at_once(monkeypatch):
    assert train(monkeypatch, asked_at=7, step_seconds=2)[0] == 7
    assert train(monkeypatch, asked_at=203, step_seconds=0.01, pauses=[203])[0] == 203


def test_saves_by_steps_fall_between_votes_too(monkeypatch):
    assert train(monkeypatch, asked_at=200, step_seconds=0.01, every="61steps")[1] == [61, 122, 183]

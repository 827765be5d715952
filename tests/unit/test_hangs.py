import _thread
import math
import threading
import time
from unittest import mock

import pytest

from hpcjobs.supervisor import hangs
from hpcjobs.supervisor.monitor import Monitor
from hpcjobs.training.board import Board, Phase, Slot
from hpcjobs.training.pulse import Pulse
from hpcjobs.training.stacks import Sampler


def beat(phase, usual, quiet, idle=None, frozen=0, node=0):
    figures = {"quiet": quiet, "idle": quiet if idle is None else idle, "frozen": frozen}
    return {"kind": "beat", "node": node, "phases": [(phase, usual)], **figures}


@pytest.mark.parametrize(
    ("beats", "timeout", "is_a_hang"),
    [
        ([beat(Phase.STEP, 0.1, 59)], None, False),
        ([beat(Phase.STEP, 0.1, 61)], None, True),
        ([beat(Phase.STEP, 30, 200)], None, False),
        ([beat(Phase.STEP, 0.1, 200) | {"waits_for_disk": True}], None, False),
        ([beat(Phase.STEP, 0.1, 1000, idle=0)], None, False),
        ([beat(Phase.STEP, 0.1, 1900, idle=0)], None, True),
        ([beat(Phase.STEP, 0.1, 91, idle=0)], 90, True),
        ([beat(Phase.FIRST_BATCH, 0, 9000, idle=0)], 90, False),
        ([beat(Phase.VALIDATION, 0, 500)], None, False),
        ([beat(Phase.SAVE, 0, 1000)], 90, False),
        ([beat(Phase.SCRIPT, 0, 90000, idle=5)], None, False),
        ([beat(Phase.SCRIPT, 0, 61, frozen=61)], None, True),
        ([beat(Phase.SCRIPT, 0, 900, frozen=6)], None, False),
        ([beat(Phase.SCRIPT, 0, 900, idle=1, frozen=900)], None, False),
        ([beat(Phase.STEP, 0.1, 500), beat(Phase.SAVE, 100, 500)], None, False),
        ([beat(Phase.STEP, 0.1, 500), beat(Phase.STEP, 0.1, 2)], None, False),
    ],
)
def test_what_is_a_hang(beats, timeout, is_a_hang):
    assert (hangs.overdue(beats, timeout) >= 1) is is_a_hang


def hung_after(seconds_between_looks, timeout=None, lenience=1):
    with mock.patch("time.monotonic", return_value=0) as clock:
        monitor = Monitor(["a"], timeout, lenience)
        for now in range(0, 1000, seconds_between_looks):
            clock.return_value = now
            monitor.hear(beat(Phase.STEP, 0.1, now))
            monitor.look()
            if monitor.is_hung:
                return now
    return None


def test_patience_grows_and_a_suspended_job_has_not_hung():
    assert [hung_after(1), hung_after(1, lenience=4), hung_after(1, timeout=math.inf)] == [60, 240, None]
    assert hung_after(300) is None


def test_a_phase_is_not_known_from_the_moment_that_leads_in_to_it():
    pulse = Pulse(slot := Slot())
    usual = [pulse.enter(Phase.FIRST_BATCH) or slot.usual for _ in range(4)]
    assert usual[:3] == [0, 0, 0] and usual[3] > 0


def test_work_in_autograds_own_thread_counts_and_a_loggers_does_not():
    """On a GPU the backward pass runs in a thread that Python did not start, while the main one stands still."""

    def work(done):
        while not done.is_set():
            sum(range(1000)), time.sleep(0.001), sum(range(1000)), time.sleep(0.001)

    def moves(start_thread):
        slot, done = Slot(), threading.Event()
        main = threading.Thread(target=lambda: (Sampler(slot), start_thread(work, (done,)), done.wait()))
        main.start()
        seen = set()
        while len(seen) < 6 and slot.now() - (slot.moved_at or slot.now()) < 2:
            seen.add(slot.moved_at)
            time.sleep(0.05)
        done.set()
        main.join()
        return len(seen) == 6

    assert not moves(lambda target, args: threading.Thread(target=target, args=args).start())
    assert moves(_thread.start_new_thread)


def test_the_ranks_clock_stands_still_while_the_job_is_suspended():
    board = Board.create(2)
    times = []
    for now, launcher_runs in ((100, True), (100.5, True), (500, False), (500, True), (500.5, True)):
        with mock.patch("time.monotonic", return_value=now):
            launcher_runs and board.tick()
            times.append(board.slots[1].now())
    assert times == [100, 100.5, 101.5, 101.5, 102]


def stacks(*descriptions):
    return [
        {"rank": rank, "node": 0, "place": place, "waits": place.startswith("wait"), "condition": "".join(condition)}
        for rank, (place, *condition) in enumerate(text.split(":") for text in descriptions)
    ]


@pytest.mark.parametrize(
    ("ranks", "odd"),
    [
        (stacks("wait", "sleep"), [1]),
        (stacks("wait", "wait:is frozen", "wait"), [1]),
        (stacks("item", "item", "read", "item"), [2]),
        (stacks("wait-a", "wait-a", "wait-b"), [2]),
        (stacks("read", "read"), []),
        (stacks("sleep"), [0]),
    ],
)
def test_the_odd_one_out(ranks, odd):
    assert [stack["rank"] for stack in hangs.odd_ones(ranks)] == odd


def test_a_slow_rank_is_the_one_that_waits_least():
    cases = [[70, 72, 5, 68], [40, 55, 30, 45], [70, -1, 5, 68], [3]]
    assert list(map(hangs.slow_rank, cases)) == [2, None, None, None]

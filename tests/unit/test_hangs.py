import _thread
import math
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from hpcjobs.node.shared_state import Phase, RankRecord, SharedState, tick
from hpcjobs.node.stack_sampler import Sampler
from hpcjobs.supervisor import hangs
from hpcjobs.supervisor.monitor import Monitor
from hpcjobs.training.rank.phase_timer import PhaseTimer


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


def hung_after(seconds_between_looks, timeout=None, timeout_multiplier=1):
    with mock.patch("time.monotonic", return_value=0) as clock:
        monitor = Monitor(["a"], timeout, timeout_multiplier)
        for now in range(0, 1000, seconds_between_looks):
            clock.return_value = now
            monitor.hear(beat(Phase.STEP, 0.1, now))
            monitor.look()
            if monitor.is_hung:
                return now
    return None


def test_patience_grows_and_a_suspended_job_has_not_hung():
    assert [hung_after(1), hung_after(1, timeout_multiplier=4), hung_after(1, timeout=math.inf)] == [60, 240, None]
    assert hung_after(300) is None


def test_a_phase_is_not_known_from_the_moment_that_leads_in_to_it():
    timer = PhaseTimer(record := RankRecord())
    usual = [timer.enter(Phase.FIRST_BATCH) or record.usual for _ in range(4)]
    assert usual[:3] == [0, 0, 0] and usual[3] > 0


def test_work_in_autograds_own_thread_counts_and_a_loggers_does_not():
    """On a GPU the backward pass runs in a thread that Python did not start, while the main one stands still."""

    def work(done):
        while not done.is_set():
            sum(range(1000)), time.sleep(0.001), sum(range(1000)), time.sleep(0.001)

    def moves(start_thread):
        record, done = RankRecord(), threading.Event()
        main = threading.Thread(target=lambda: (Sampler(record), start_thread(work, (done,)), done.wait()))
        main.start()
        seen = set()
        while len(seen) < 6 and record.now() - (record.moved_at or record.now()) < 2:
            seen.add(record.moved_at)
            time.sleep(0.05)
        done.set()
        main.join()
        return len(seen) == 6

    assert not moves(lambda target, args: threading.Thread(target=target, args=args).start())
    assert moves(_thread.start_new_thread)


def test_the_ranks_clock_stands_still_while_the_job_is_suspended():
    shared_state = SharedState.create(2)
    times = []
    for now, launcher_runs in ((100, True), (100.5, True), (500, False), (500, True), (500.5, True)):
        with mock.patch("time.monotonic", return_value=now):
            launcher_runs and tick(shared_state.records)
            times.append(shared_state.records[1].now())
    assert times == [100, 100.5, 101.5, 101.5, 102]


def stacks(*descriptions):
    return [
        {
            "rank": rank,
            "node": 0,
            "place": place,
            "waits": place.startswith("wait"),
            "frozen": bool(frozen),
            "condition": "".join(frozen),
        }
        for rank, (place, *frozen) in enumerate(text.split(":") for text in descriptions)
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
    assert [stack["rank"] for stack in hangs.outliers(ranks)] == odd


def test_a_slow_rank_is_the_one_that_waits_least():
    cases = [[70, 72, 5, 68], [40, 55, 30, 45], [70, -1, 5, 68], [3]]
    assert list(map(hangs.slow_rank, cases)) == [2, None, None, None]


# A collection lets the watched thread return from the frames that the sampler is walking, as any finalizer may.
COLLECTING_IN_THE_SAMPLER = """
import gc, sys, threading, types
from hpcjobs.node import stack_sampler

may_return, has_returned, samples = threading.Semaphore(0), threading.Semaphore(0), []

def on_collection(phase, _):
    if phase == "start" and sys._getframe(1).f_code.co_name == "_place":
        may_return.release()
        has_returned.acquire(timeout=1)

def descend(depth):
    return descend(depth - 1) if depth else may_return.acquire(timeout=0.01)

def overwrite(depth, a=1, b=2, c=3):
    return overwrite(depth - 1) if depth else has_returned.release() or may_return.acquire(timeout=0.01)

stack_sampler.SAMPLE_SECONDS = 0.003
stack_sampler.Sampler(types.SimpleNamespace(now=lambda: samples.append(0) or 0, phase=None))
gc.callbacks.append(on_collection)
gc.set_threshold(1)
while len(samples) < 100:
    if descend(20):
        overwrite(30)
gc.callbacks.clear()
"""


def test_sampling_a_stack_is_safe_while_garbage_is_collected():
    assert subprocess.run([sys.executable, "-c", COLLECTING_IN_THE_SAMPLER], timeout=60).returncode == 0


SAMPLED_FUNCTION = """
import gc, threading, types, weakref
from hpcjobs.node import stack_sampler

samples = threading.Semaphore(0)

def wait_for_samples():
    while samples.acquire(blocking=False):
        pass
    samples.acquire(), samples.acquire()

def step():
    activations = set()
    wait_for_samples()
    return weakref.ref(activations)

gc.disable()
stack_sampler.Sampler(types.SimpleNamespace(now=lambda: samples.release() or 0, phase=None))
activations = step()
wait_for_samples()
assert activations() is None
"""


def test_sampling_keeps_no_variable_alive():
    assert subprocess.run([sys.executable, "-c", SAMPLED_FUNCTION], timeout=60).returncode == 0

"""Stands in for srun and all launchers of a large job, and writes what their ranks would.

The first attempt trains a million steps in a minute and then hangs. In the second, and in its retry, a rank
raises.
"""

import json
import sys
import time
from pathlib import Path

from hpcjobs import files
from hpcjobs.node.protocol import decode, encode, heartbeat_seconds
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.event_types import CheckpointSaved, FitStarted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import LogWriter

run, nodes, ranks = RunFolder(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])
STEPS, SECONDS, CULPRIT = 1_000_000, 60, nodes * ranks * 2 // 3


def say(kind, node, **fields):
    sys.stdout.buffer.write(encode({"kind": kind, "node": node, **fields}))
    sys.stdout.buffer.flush()


def all_say(kind, **fields):
    for node in range(nodes):
        say(kind, node, **fields)


def wait_for(kind):
    if not any(decode(line)["kind"] == kind for line in sys.stdin.buffer):
        sys.exit()


def beat(node, step, quiet):
    still = {"quiet": quiet, "idle": quiet, "phases": [(Phase.STEP, 1)], "frozen": 0, "waiting": [30] * ranks}
    say("beat", node, step=step, trained=True, listening=True, deaf=False, stop_seconds=9, **still)


def write_records(attempt):
    for rank in range(nodes * ranks):
        LogWriter(run.rank_log(attempt, rank)).feed(b"".join(b"loading part %d\n" % part for part in range(20)))
    EventWriter(run, "rank0", attempt=attempt).write(FitStarted, step=STEPS * (attempt > 1), deterministic=True)
    files.write_json(run.progress(attempt), {"step": STEPS, "time": time.time(), "metrics": {"loss": 0.1}})


def train():
    write_records(1)
    events = EventWriter(run, "rank0", attempt=1)
    for step in range(1000, STEPS + 1, 1000):
        events.write(CheckpointSaved, step=step, seconds=9, stall_seconds=0.2)
    logged = range(50, STEPS + 1, 50)
    LogWriter(run.rank_log(1, 0)).feed(b"".join(b"step %d\n" % step for step in logged))
    rows = (json.dumps({"step": step, "metrics": {"loss": step**-0.2}}) + "\n" for step in logged)
    files.write_text(run.metrics(1), "".join(rows))
    (run.path / "at-rest").touch()
    for turn in range(round(SECONDS / heartbeat_seconds(nodes))):
        for node in range(nodes):
            beat(node, STEPS, 0)
            if turn % 3 == 0:
                say("usage", node, memory=1 << 38, memory_limit=1 << 39, gpus=[[99, 70000, 81920]] * ranks)
            time.sleep(heartbeat_seconds(nodes) / nodes)
    (run.path / "at-rest").unlink()


def hang():
    for node in range(nodes):
        beat(node, STEPS, 100)
    wait_for("dump")
    for rank in range(nodes * ranks):
        is_odd = rank == CULPRIT
        say(
            "stack",
            rank // ranks,
            rank=rank,
            condition="",
            frozen=False,
            place=is_odd,
            waits=not is_odd,
            detail="in read (data.py:9)",
        )
    all_say("dumped")


def fail(attempt):
    write_records(attempt)
    LogWriter(run.rank_log(attempt, CULPRIT)).feed(b"Traceback (most recent call last):\nValueError: a bug\n")
    for rank in sorted(range(nodes * ranks), key=lambda rank: rank != CULPRIT):
        fault = "error" if rank == CULPRIT else "lost_peer"
        say("fault", rank // ranks, fault=fault, rank=rank, detail="raised ValueError: a bug", time=time.time())


all_say("ready", port=1)
wait_for("check")
all_say("checked")
for attempt in ([train, hang], [lambda: fail(2)], [lambda: fail(3)]):
    wait_for("start")
    for part in attempt:
        part()
    wait_for("abort")
    all_say("done", finished=False, step=STEPS, trained=True)
    all_say("ready", port=1)
wait_for("nothing")

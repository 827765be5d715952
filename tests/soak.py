"""One run through random faults on the lab cluster, with its folder on the model of NFS.

Too long for CI: `make soak`, or `make soak SEEDS=4 FAULTS=150`.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from support.network import NetworkFolder
from support.user import User, assert_identical, until

FAULTS = int(os.environ.pop("FAULTS", 100))  # the scripts read that variable too
# Slurm may end an attempt by itself: after a dead node, a late signal for the old step can hit the new one of the same
# id. So there are spare attempts, and SIGTERM ends those that are left.
ATTEMPTS = FAULTS + 3
INTERVAL, IN_MEMORY = 6, 2
# They add up to the most that a run can have.
WEIGHTS = {
    "kill -9 a rank": 38,
    "kill -9 a rank during a copy to memory": 28,
    "kill -9 rank 0 during a save": 18,
    "kill -9 a loader worker": 8,
    "kill -9 a launcher": 6,
    "SIGTERM to a rank": 14,
    "preemption with grace": 6,
    "preemption without grace": 6,
    "time-limit warning": 6,
    "dead node": 5,
    "cancelling partition": 4,
    "controller away": 3,
    "full disk": 4,
    "suspension": 4,
    "cut link": 4,
    "stalled server": 6,
    "brief quota": 8,
}
# The seed chooses one. The first has tensors too small to be caught in mid-copy.
RUNS = [
    (["kinds.py"], ["shuffle", "persistent", "one_cycle", "--samples", 400, "--epochs", 60]),
    (["wide.py", "--spare-nodes", 1], ["long", "workers"]),
    (["wide.py"], ["long", "workers", "fsdp2"]),
    (["unmodified.py"], []),
]
STEPS = 15 * FAULTS
FULL = ("full disk", "brief quota")
UNWARNED = ("kill", "dead node", "full disk", "cut link")
WARNED = [fault for fault in WEIGHTS if not fault.startswith(UNWARNED)]
SIDE_BY_SIDE_SECONDS = 10


@pytest.fixture
def small_home(tmp_path, cluster):
    """Nodes see only the mounts that were there when they started."""
    (home := tmp_path / "home").mkdir()
    # The model's clients hold on to every file that they have seen, so removing a checkpoint frees no space.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=384m", "small", home], check=True)
    cluster.tracking = None
    yield home
    kept = tmp_path / "kept"
    (home / "filler").unlink(missing_ok=True)
    shutil.copytree(home, kept, symlinks=True)
    for log in cluster.folder.glob("*.log"):
        shutil.copy(log, kept)
    (kept / "nodes.txt").write_text(cluster.slurm("scontrol", "show", "nodes", check=False))
    print(f"The run folder, Slurm's logs and the nodes' states are in {kept}")
    subprocess.run(["umount", "--lazy", home], check=True)


def fill_disk_and_stop(victim, run):
    def fill():
        with contextlib.suppress(OSError), open(run.user.home / "filler", "ab", 0) as filler:
            filler.writelines([b"x" * 4096] * 99999)
        return True

    batches, endings = len(run.records("batch")), len(run.events("ended"))
    until(lambda: fill() and len(run.records("batch")) > batches + 2 * INTERVAL, "training on a full disk")
    victim.terminate()
    attempt = run.records("process")[-1]["attempt"]

    def has_stopped():
        return len(run.events("ended")) > endings

    # The run frees a few bytes now and then, which may be enough to begin another attempt.
    until(lambda: fill() and (has_stopped() or run.records("process")[-1]["attempt"] > attempt), "a stop or a restart")
    if is_stopped := has_stopped():
        assert run.status()["state"] == "stopped" and run.why()["cause"] == "disk_full"
    (run.user.home / "filler").unlink()
    if is_stopped:
        run.resume()


def next_attempt_to_train(run, lab, after, batches):
    def trained():
        # Slurm drains a node on which a cut link has left a job behind. An administrator would bring it back.
        for node in set(lab.slurm("sinfo", "-hN", "-tdrain", "-o%N", check=False).split()):
            print(f"    {node} was drained", flush=True)
            lab.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
            lab.slurm("scontrol", "release", run.job_id, check=False)
        counts = collections.Counter(record["attempt"] for record in run.records("batch"))
        return max((attempt for attempt, count in counts.items() if attempt > after and count >= batches), default=0)

    return run.until(trained, f"training after attempt {after}")


def train_on(run, batches):
    known = len(run.records("batch"))
    run.until(lambda: len(run.records("batch")) > known + batches, "training to go on")


def strike(fault, run, lab, network, draw):
    hosts, attempt = (run.events("attempt_started")[-1][key] for key in ("hosts", "attempt"))
    victim = psutil.Process(run.rank_pid(draw.randrange(4)))
    if fault == "kill -9 a rank during a copy to memory" and run.id.startswith("wide"):
        (asked := run.out / "kill-in-copy").write_text(str(draw.randrange(4)))
        run.until(lambda: not asked.exists(), "a copy")
    elif fault.startswith("kill -9 a rank"):
        victim.kill()
    elif fault == "kill -9 rank 0 during a save":
        saves = len(run.records("process"))
        run.until(lambda: len(run.records("process")) > saves, "a save")
        os.kill(run.rank_pid(0), signal.SIGKILL)
    elif fault == "kill -9 a loader worker":
        min(victim.children(), key=psutil.Process.create_time).kill()  # a later one writes a checkpoint
    elif fault == "kill -9 a launcher":
        victim.parent().kill()
    elif fault == "SIGTERM to a rank":
        victim.terminate()
    elif fault == "time-limit warning":
        lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
    elif fault == "dead node":
        network.kill_node(draw.choice(hosts))
    elif fault == "cut link":
        with lab.dead(node := draw.choice(hosts), "unplug-node"):
            if run.events("node_excluded"):  # the run cannot go on without this one
                run.until(lambda: lab.is_down(node), "Slurm to miss the node")
            else:
                next_attempt_to_train(run, lab, attempt, batches=1)
        until(lambda: not lab.is_down(node), "the node to be back")
    elif fault in ("stalled server", "brief quota"):
        network.set(node := draw.choice(hosts), **({"stall": True} if "stall" in fault else {"quota": "bytes"}))
        time.sleep(8 if "stall" in fault else 4)  # the length of the fault
        network.set(node)
        train_on(run, INTERVAL + 1)
        victim.terminate()
    elif fault == "full disk":
        fill_disk_and_stop(victim, run)
    elif fault == "controller away":
        failures = len(run.events("hand_over_failed"))
        with lab.controller_away():
            run.supervisor().send_signal(signal.SIGUSR1)
            run.until(lambda: len(run.events("hand_over_failed")) > failures, "the hand-over to fail")
    elif fault == "suspension":
        lab.slurm("scontrol", "suspend", run.job_id)
        run.until(lambda: victim.status() != psutil.STATUS_RUNNING and run.status()["suspended"], "the suspension")
        lab.slurm("scontrol", "resume", run.job_id)
        train_on(run, 2)
        victim.terminate()
    else:
        # A running job cannot change partition, so the partition changes its settings.
        grace, mode = 30 * (fault == "preemption with grace"), "CANCEL" if "cancelling" in fault else "REQUEUE"
        lab.slurm("scontrol", "update", "PartitionName=batch", f"GraceTime={grace}", f"PreemptMode={mode}")
        lab.preempt()


@pytest.fixture
def network(small_home, lab, researcher):
    with NetworkFolder(lab, researcher, small_home) as folder:
        yield folder


def longest_side_by_side(run):
    """Return for how many seconds an attempt has trained on after a later one had begun to, by the script's record."""
    times = collections.defaultdict(list)
    for record in (record for rank in range(4) for record in run.records("batch", rank)):
        times[record["attempt"]].append(record["time"])
    return max(max(times[one]) - min(times[later]) for one, later in itertools.combinations(sorted(times), 2))


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("SEEDS", "0 1 2 3").split()])
def test_soak(network, lab, researcher, tmp_path, seed):
    draw = random.Random(seed)
    faults = draw.sample(list(WEIGHTS), FAULTS, counts=WEIGHTS.values())
    script, arguments = RUNS[seed % len(RUNS)]
    command = [*script, "--nodes", 2, "--gpus", 2, "--cpus", 1, "--seed", 7, "--set", "max_restarts=20"]
    command += ["--checkpoint-every", f"{INTERVAL}steps", "--set", f"memory_checkpoints={IN_MEMORY}steps"]

    began = time.monotonic()
    run = researcher.submit(*command, args=arguments, slow_attempts=ATTEMPTS, slow_disk=0.3, steps=STEPS)
    attempt, struck = 0, {}
    while attempt < ATTEMPTS:
        attempt = next_attempt_to_train(run, lab, attempt, batches=draw.randint(1, 7))
        struck[attempt] = fault = faults.pop(0) if faults else "SIGTERM to a rank"
        print(f"{attempt:3} {fault}", flush=True)
        strike(fault, run, lab, network, draw)
    status = run.wait(timeout=1500)
    minutes = (time.monotonic() - began) / 60
    (tmp_path / "straight").mkdir()
    rarely = ["--checkpoint-every", "1h", "--set", "memory_checkpoints=off"]
    straight = User(tmp_path / "straight").submit(*command, *rarely, args=arguments, steps=STEPS)
    straight.wait(timeout=1500)

    reached = {event["attempt"]: event["step"] for event in run.events("attempt_ended")}
    resumed_at = {event["attempt"]: event["step"] for event in run.events("fit_started")}
    redone = collections.defaultdict(list)
    for attempt, fault in struck.items():
        resumed = next(step for later, step in resumed_at.items() if later > attempt)
        redone[fault].append(max(reached[attempt] - resumed, 0))
    print(f"{status['attempts']} attempts, {status['step']} steps, {status['steps_redone']} redone, {minutes:.0f} min")
    for fault, counts in redone.items():
        print(f"{fault:40} {len(counts):3} times, at most {max(counts)} steps redone")
    from_memory = sum(event["from_memory"] for event in run.events("fit_started"))
    print(f"{from_memory} attempts went on from memory")
    print(f"two attempts trained side by side for at most {max(longest_side_by_side(run), 0):.1f} s")
    assert longest_side_by_side(run) < SIDE_BY_SIDE_SECONDS
    # While the run folder is full, it cannot keep a copy of a file that the script replaces on another disk.
    doubts = [each for each in run.events("notice") if each.get("inexact") or each.get("unverified")]
    print(f"{status['exactness']}, with {len(doubts)} files that could not be put back after a full disk")
    for each in doubts:
        assert "last.pt could not be put back" in each["text"] and struck[each["attempt"] - 1] in FULL, each
    assert from_memory and status["exactness"] == ("inexact" if doubts else "bitwise")
    assert not faults and status["attempts"] == ATTEMPTS + 1
    assert not any(itertools.chain.from_iterable(redone[fault] for fault in WARNED))
    assert_identical(run, straight, ranks=4, every_batch=False)

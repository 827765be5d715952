"""A packed sweep through random faults on the lab cluster, with its folders on the model of NFS.

Too long for CI: `make soak`. Odd seeds also halve the sweep.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import time

import psutil
import pytest

from support.network import NetworkFolder
from support.trials import job_supervisors, sweep, weights
from support.user import User, until

RUNS, STRIKES = int(os.environ.get("RUNS", 45)), int(os.environ.get("STRIKES", 30))
WEIGHTS = {
    "preemption with grace": 3,
    "preemption without grace": 3,
    "cancelling partition": 2,
    "time-limit warning": 3,
    "dead node": 3,
    "cut link": 2,
    "kill -9 a job's supervisor": 5,
    "kill -9 one of its children": 6,
    "kill -9 any of its processes": 6,
    "stalled server": 2,
}
# For a run on a node that is cut off to notice that it has been replaced.
SIDE_BY_SIDE_SECONDS = 10


def strike(fault, job, lab, network, draw):
    node, job_id = (job.info["environ"][name] for name in ("SLURMD_NODENAME", "SLURM_JOB_ID"))
    if fault == "kill -9 a job's supervisor":
        job.kill()
    elif fault.startswith("kill -9"):
        draw.choice(job.children(recursive="any" in fault) or [job]).kill()
    elif fault == "time-limit warning":
        lab.slurm("scancel", "--batch", "--signal=USR1", job_id, check=False)
    elif fault == "dead node":
        network.kill_node(node)
    elif fault == "cut link":
        with lab.dead(node, "unplug-node"):
            until(lambda: lab.is_down(node), "Slurm to miss the node")
        until(lambda: not lab.is_down(node), "the node to be back")
    elif fault == "stalled server":
        network.set(node, stall=True)
        time.sleep(8)  # the length of the fault
        network.set(node)
    else:
        grace, mode = 30 * ("with grace" in fault), "CANCEL" if "cancelling" in fault else "REQUEUE"
        lab.slurm("scontrol", "update", "PartitionName=batch", f"GraceTime={grace}", f"PreemptMode={mode}")
        lab.preempt()


def side_by_side(run):
    """Return for how many seconds an attempt has made steps after a later one had begun to."""
    began = {event["attempt"]: event["time"] for event in run.events("fit_started")}
    last = {n: (run.folder / f"attempts/{n:03}/progress.json") for n in began}
    last = {n: json.loads(path.read_text())["time"] for n, path in last.items() if path.exists()}
    return max((last.get(one, 0) - began[later] for one, later in itertools.combinations(sorted(began), 2)), default=0)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("SEEDS", "0 1").split()[:2]])
def test_soak_of_a_packed_sweep(lab, researcher, tmp_path, seed):
    draw, user = random.Random(seed), researcher
    numbers, options = draw.sample(range(RUNS), RUNS), ["--gpus", 1, "--seed", 7, "--set", "max_restarts=30"]
    (slow := user.make_folder(user.folder / "out-1") / "slow").touch()
    halving, struck = ["--halving", "val/loss:min"] * (seed % 2), collections.Counter()
    with NetworkFolder(lab, user, user.home) as network, lab.submit_limit(10):
        runs = sweep(user, numbers, *options, *halving, "--pack", 2, "--at-once", 6, "--checkpoint-every", "5steps")

        def looked():
            """As an administrator, and a user who looks now and then."""
            for node in set(lab.slurm("sinfo", "-hN", "-tdrain", "-o%N", check=False).split()):
                lab.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
            for line in lab.slurm("squeue", "-h", "-o%i %r").splitlines():
                if "launch failed" in line:
                    lab.slurm("scontrol", "release", line.split()[0], check=False)
            result = user.run("wait", "last", "--timeout", 0, status=None)  # without the submit's variables
            assert not re.search("has failed|is stopped|is cancelled", result.stdout), result.stdout
            return result

        def begun():
            return sum(len(run.events("fit_started")) for run in runs)

        for fault in draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STRIKES):
            before = begun()
            until(lambda before=before: looked().returncode == 0 or begun() > before, "a run to start", 600)
            if jobs := job_supervisors(user):
                print(fault, flush=True)
                with contextlib.suppress(psutil.NoSuchProcess):
                    strike(fault, draw.choice(jobs), lab, network, draw)
                    struck[fault] += 1
        slow.unlink()
        until(lambda: looked().returncode == 0, "the sweep's end", 1200)
        until(lambda: not lab.queue(), "an empty queue")
        statuses = user.json("status", "last")
    lab.slurm("scontrol", "update", "PartitionName=batch", "GraceTime=30", "PreemptMode=REQUEUE")

    states = collections.Counter(each["state"] for each in statuses)
    print(f"{struck.total()} faults, {sum(each['attempts'] for each in statuses)} attempts, {dict(states)}")
    print(f"two attempts of a run trained side by side for at most {max(map(side_by_side, runs)):.1f} s")
    assert max(map(side_by_side, runs)) < SIDE_BY_SIDE_SECONDS and {each["exactness"] for each in statuses} == {
        "bitwise"
    }
    completed = {n: run for n, run, each in zip(numbers, runs, statuses, strict=True) if each["state"] == "completed"}
    assert 0 in completed and (len(completed) < RUNS / 4 if halving else len(completed) == RUNS)
    assert all([each["state"] for each in run.events("ended")].count("completed") == 1 for run in completed.values())
    assert not list(user.home.glob("sweeps/*/*/*/[0-9]*.*.*")), "a ticket is left"
    (tmp_path / "alone").mkdir()
    alone = sweep(other := User(tmp_path / "alone"), [*completed, RUNS], *options, "--at-once", 2)
    other.run("wait", "last")
    assert list(map(weights, completed.values())) == list(map(weights, alone[:-1]))

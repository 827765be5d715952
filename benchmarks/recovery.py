"""What a fault costs at Slurm's default time-outs, with disk checkpoints every 30 minutes."""

import signal
import statistics
import time

from benchmarks.figures import against, at_most, measured, row, shown
from benchmarks.peers import Job
from support.user import until

REQUEUE = ("--set", "prefer_successor=false")
RARELY_TO_DISK = ("--checkpoint-every", "30m", "--set", "memory_checkpoints=auto")
# Beside the job that waits for Slurm to miss this node.
NOT_ON_N2 = ("--set", "sbatch.exclude=n2")
STEPS_BEFORE_A_FAULT = 300


def start(lab, user, *flags):
    job = Job("hpcjobs", lab, user, ranks=1, checkpoint_every=0, flags=(*RARELY_TO_DISK, *flags))
    return job, train(job, STEPS_BEFORE_A_FAULT)


def train(job, steps):
    """Wait for so many further steps; return rank 0's process."""
    before = len(job.steps())
    until(lambda: len(job.steps()) >= before + steps, "training")
    return job.steps()[-1][2]


def recovery(job, process, struck_at):
    """Return the seconds from the fault to the next step, and the seconds of training that are redone."""
    until(lambda: job.steps()[-1][2] != process, "the next attempt", timeout=900)
    steps = job.steps()
    before = {step: at for at, step, other in steps if other == process}
    at, step, _ = next(each for each in steps if each[0] > struck_at and each[2] != process)
    return at - struck_at, max(before.values()) - before.get(step - 1, min(before.values()))


def cancel(job):
    job.user.run("cancel", job.run.id)
    job.run.wait("cancelled")


def dead_node(lab, user, *flags):
    lab.ensure("default-timeouts")
    job, process = start(lab, user, *flags)
    assert job.run.events("attempt_started")[0]["hosts"] == ["n1", "n2"]
    struck_at = time.time()
    with lab.dead("n2"):
        figures = recovery(job, process, struck_at)
        cancel(job)
    return figures


def dead_node_in_a_plain_job(lab, user, meanwhile):
    """Slurm misses the node and requeues the job, which takes long enough for other measurements."""
    lab.ensure("default-timeouts")
    job = Job("srun", lab, user, ranks=1)
    process, struck_at = train(job, 110), time.time()
    with lab.dead("n2"):
        meanwhile()
        seconds, _ = recovery(job, process, struck_at)
        job.end()
    return seconds


def killed_ranks(lab, user):
    (job, process), figures = start(lab, user, *NOT_ON_N2), []
    for turn in range(3):
        struck_at = time.time()
        job.signal(turn % 2, signal.SIGKILL)
        figures.append(recovery(job, process, struck_at))
        process = train(job, STEPS_BEFORE_A_FAULT + 23 * turn) if turn < 2 else None
    cancel(job)
    return zip(*figures, strict=True)


def wait_for_next_job(lab, user, *flags):
    """Return the seconds from the end of one attempt to the start of the next job, on an idle cluster."""
    job = Job("hpcjobs", lab, user, nodes=1, ranks=1, flags=(*NOT_ON_N2, *flags))
    train(job, 1)
    lab.slurm("scancel", "--batch", "--signal=USR1", job.id)
    [_, second] = until(lambda: (starts := job.run.events("allocation_started"))[1:] and starts, "the next job")
    cancel(job)
    return second["time"] - job.run.events("attempt_ended")[0]["time"]


def measure(lab, user):
    seconds, redone = ([figure] for figure in dead_node(lab, user, "--spare-nodes", 1))
    in_successor, _ = dead_node(lab, user)
    beside = {}

    def meanwhile():
        beside["restart"], beside["redone"] = killed_ranks(lab, user)
        beside["successor"] = wait_for_next_job(lab, user)
        beside["requeue"] = wait_for_next_job(lab, user, *REQUEUE)

    in_requeue = dead_node_in_a_plain_job(lab, user, meanwhile)
    measured.update({"dead node": seconds[0], "killed rank": statistics.median(beside["restart"])})
    no_spare = f"no spare, a successor: {shown([in_successor], ' s')}"
    yield at_most("Dead node to next step, with a spare", seconds, 45, " s", no_spare)
    yield against("The same, beside a requeue", seconds, {"srun, requeued by Slurm": [in_requeue]}, 0.2)
    yield at_most("Training redone after a dead node, with a spare", redone, 5, " s")
    yield at_most("Training redone after a killed rank", beside["redone"], 5, " s")
    successor, requeue = beside["successor"], beside["requeue"]
    yield row(
        "Wait for the next job on an idle cluster",
        shown([successor], " s"),
        f"a requeue: {shown([requeue], ' s')}",
        f"{successor / requeue:.3g}",
    )

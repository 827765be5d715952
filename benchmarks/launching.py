"""Starting, restarting, and what an interruption makes a job redo."""

import functools
import signal
import time

from benchmarks.figures import against, interleaved, row, shown
from benchmarks.peers import PEERS, Job

ROUNDS = 3
WRAPPERS = {"torchrun": "python -m torch.distributed.run --nnodes 2 --nproc-per-node 4", "srun": "srun python"}


def start_and_restart(launcher, lab, user, **settings):
    job = Job(launcher, lab, user, ranks=4, checkpoint_every=10, **settings)
    assert job.wait_for(lambda: len(job.steps()) > 15), f"{launcher} did not start"
    first, _, process = job.steps()[0]
    restart = None
    if launcher in ("hpcjobs", "torchrun"):
        killed_at = time.time()
        job.signal(5, signal.SIGKILL)
        assert job.wait_for(lambda: job.steps()[-1][2] != process), f"{launcher} did not restart"
        restart = next(at for at, _, other in job.steps() if other != process) - killed_at
    job.end()
    return first - job.started_at, restart


def steps_redone(launcher, fault, lab, user):
    """Return None if the job never comes back."""
    partition = "batch" if fault == "preemption with a grace time" else "spot"
    job = Job(
        launcher, lab, user, ranks=1, partition=partition, minutes=1 if fault == "the time limit" else 30, warning=10
    )
    job.wait_for(lambda: len(job.steps()) > 130)
    process = job.steps()[0][2]
    if fault != "the time limit":
        lab.preempt()
    came_back = job.wait_for(lambda: job.steps()[-1][2] != process)
    steps = job.steps()
    job.end()
    before = max(step for _, step, other in steps if other == process)
    return before + 1 - min(step for _, step, other in steps if other != process) if came_back else None


def measure(lab, user):
    everyone = ("hpcjobs", *PEERS)
    contenders = {name: functools.partial(start_and_restart, name, lab, user) for name in everyone}
    for line in WRAPPERS.values():
        contenders[line] = functools.partial(start_and_restart, "hpcjobs", lab, user, line=line)
    samples = interleaved(contenders, ROUNDS)
    starts, restarts = ({name: [pair[part] for pair in pairs] for name, pairs in samples.items()} for part in (0, 1))
    for name, line in WRAPPERS.items():
        ours = starts.pop(line)
        yield against(f"Start through a wrapper with {name}", ours, {"a direct start": starts["hpcjobs"]}, 1.25)
        yield against("The same, beside its own launcher", ours, {name: starts[name]}, 0.5)
        yield against(
            "Killed rank to next step, in that wrapper", restarts[line], {"torchrun": restarts["torchrun"]}, 0.5
        )
    yield against("Job start to first step, 2 nodes of 4 ranks", starts.pop("hpcjobs"), starts, 0.25)
    yield against("Killed rank to next step", restarts["hpcjobs"], {"torchrun": restarts["torchrun"]}, 0.33)
    for fault in ("preemption with a grace time", "preemption without", "the time limit"):
        ours, *theirs = (steps_redone(name, fault, lab, user) for name in everyone)
        texts = ["never resumes" if count is None else shown([count], "") for count in (ours, *theirs)]
        beside = "; ".join(f"{name}: {text}" for name, text in zip(PEERS, texts[1:], strict=True))
        yield row(f"Steps redone after {fault}", texts[0], beside, "", "0", ours == 0)

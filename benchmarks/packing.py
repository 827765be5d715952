"""A sweep whose runs share a job: a run's start, and its calls to the file server, on the model of NFS."""

import itertools
import os
import statistics

from benchmarks.figures import against, interleaved, row
from support.accounts import ordinary_user
from support.network import NetworkFolder
from support.user import until

TASKS, ROUNDS, SIZES = 8, 3, (100, int(os.environ.get("RUNS", 1000)))
TASK = """
import os, sys, time

def train(number):
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if step == 0:
            stepped = time.time()
    with open(f"{os.environ['OUT']}/{number}", "w") as file:
        file.write(f"{stepped} {time.time()}")

if __name__ == "__main__":
    train(sys.argv[2])
"""
ARRAY = f"""
import submitit
from task import train

executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(timeout_min=10, slurm_partition="batch", slurm_array_parallelism=1, gpus_per_node=1)
for job in executor.map_array(train, range({TASKS})):
    job.result()
"""
RUNG = """
import sys
import hpcjobs
import torch

loop = hpcjobs.context().loop(model=(model := torch.nn.Linear(1, 1)))
for epoch in loop.epochs(3):
    loop.log(loss=int(sys.argv[2]) * 37 % 101 + 1 / (epoch + 1))
"""


def gaps(out):
    """From one task's last step to the next one's first, so it has the one's end too."""
    times = sorted(tuple(map(float, path.read_text().split())) for path in out.iterdir())
    assert len(times) == TASKS
    return statistics.median(after[0] - before[1] for before, after in itertools.pairwise(times))


def measure(lab, root):
    root.write("task.py", TASK)
    root.write("array_of_tasks.py", ARRAY)
    rounds = itertools.count()

    def ours():
        values = ",".join(map(str, range(TASKS)))
        runs = root.submit_group("task.py", "--sweep", f"n={values}", "--gpus", 1, "--pack", 1, "--at-once", 1)
        root.run("wait", "last")
        return gaps(runs[0].out)

    def theirs():
        root.env["OUT"] = str(out := root.make_folder(root.folder / f"array-{next(rounds)}"))
        root.python("array_of_tasks.py")
        return gaps(out)

    samples = interleaved({"hpcjobs": ours, "submitit's array": theirs}, ROUNDS)
    yield against("One run's last step to the next one's first, in a job", samples.pop("hpcjobs"), samples, 0.2)
    yield from _calls(lab, root)


def _calls(lab, root):
    (root.folder / "person").mkdir()
    user = ordinary_user(root.folder / "person", **lab.env)
    shared = user.folder / "shared"
    user.project, user.home = shared / "project", shared / "home"
    user.env["HPCJOBS_HOME"] = str(user.home)
    user.write("empty.py", "import sys\nprint(sys.argv)\n")
    user.write("rung.py", RUNG)
    with NetworkFolder(lab, user, shared) as network:

        def for_each_run(count, script, *options):
            """Of the submit and of all jobs. Nothing looks on from the login node."""
            for host in ("login", "n1", "n2", "n3"):
                network.attach(host)
                network.calls(host)
            options += ("--gpus", 1, "--pack", 1, "--at-once", 3, "--mem", "40G")  # a job on each node
            values = ",".join(map(str, range(count)))
            user.submit_group(script, "--sweep", f"n={values}", *options)
            until(lambda: not lab.queue(), "the sweep's end", timeout=3600)
            calls = sum(len(network.calls(host)) for host in ("login", "n1", "n2", "n3"))
            user.run("wait", "last", "--timeout", 0)
            return calls / count

        for title, command in {"": ["empty.py"], " with halving": ["rung.py", "--halving", "loss:min"]}.items():
            small, large = (for_each_run(count, *command) for count in SIZES)
            title = f"File server calls for each run of {SIZES[1]:,} in three jobs{title}"
            yield row(
                title, f"{large:.0f}", f"of {SIZES[0]}: {small:.0f}", f"{large / small:.3g}", "≤ 1", large <= small
            )

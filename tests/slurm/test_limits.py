"""A site that confines jobs to their memory, cores and GPUs, and keeps 2 of 32 CPUs and 4000 of 64000 MB from them."""

import json

import pytest

pytestmark = pytest.mark.parametrize("lab", ["limits"], indirect=True)
thorough = pytest.mark.thorough
LOOKS_AROUND = """
import json, os, pathlib
from hpcjobs.node import cgroups

def is_allowed(gpu):
    try:
        gpu.open()
    except OSError as error:  # no driver is behind it
        return not isinstance(error, PermissionError)

gpus = sorted(pathlib.Path(os.environ["SLURM_CONF"]).parent.glob("gpu?"))
seen = {
    "gpus": [gpu.name for gpu in gpus if is_allowed(gpu)],
    "cores": len(os.sched_getaffinity(0)),
    "megabytes": min(limit for _, limit in cgroups.limits()) >> 20,
    "oom_kill_step": os.environ.get("SLURM_OOM_KILL_STEP"),
}
pathlib.Path(os.environ["OUT"], os.environ["RANK"]).write_text(json.dumps(seen))
"""
GREEDY = """
import os, signal
if os.environ["RANK"] == "1":
    held = b"x" * 2**30
signal.pause()
"""
GREEDY_ONCE = """
import hpcjobs, torch
torch.distributed.init_process_group("gloo")
here, model = hpcjobs.context(), torch.nn.Linear(3000, 3000)
parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
for step in here.loop(model=parallel, optimizer=optimizer).steps(range(8)):
    if (here.attempt, here.rank, step) == (1, 0, 4):
        held = b"x" * 2**31
    optimizer.zero_grad()
    parallel(torch.ones(3000)).mean().backward()
    optimizer.step()
"""


def seen_by_ranks(person, *options):
    person.without_torch().write("job.py", LOOKS_AROUND)
    run = person.submit("job.py", *options)
    run.wait()
    return [json.loads(path.read_text()) for path in sorted(run.out.iterdir())]


def test_a_job_for_all_gpus_gets_what_is_not_reserved(researcher):
    seen = seen_by_ranks(researcher, "--gpus", 4)
    assert [len(each["gpus"]) for each in seen] == [4] * 4
    # From 24.11 Slurm sets this to what it does with the step.
    assert {each["oom_kill_step"] for each in seen} == {"0"}
    asked = researcher.run("submit", "job.py", "--gpus", 4, "--dry-run").stdout
    assert "--cpus-per-task=28" in asked and "--mem=57000M" in asked
    assert "--cpus can be 7" in researcher.run("submit", "job.py", "--gpus", 4, "--cpus", 8, status=2).stderr


@thorough
def test_a_job_has_only_its_own_share(researcher):
    [seen] = seen_by_ranks(researcher, "--gpus", 1, "--cpus", 1, "--mem", "500M")
    assert (seen["gpus"], seen["cores"], seen["megabytes"]) == (["gpu0"], 1, 500)


@thorough
def test_a_rank_that_exceeds_its_memory_is_named(researcher):
    researcher.without_torch().write("job.py", GREEDY)
    run = researcher.submit("job.py", "--nodes", 2, "--gpus", 1, "--mem", "300M")
    assert "rank 1 on n2 ran out of host memory" in run.wait("failed")["reason"].lower()
    assert "--mem" in run.why()["next_step"]


@thorough
def test_memory_checkpoints_outlive_the_rank_that_ran_out_of_memory(researcher):
    researcher.without_torch().write("job.py", GREEDY_ONCE)
    options = ["--nodes", 2, "--gpus", 1, "--mem", "1500M", "--checkpoint-every", "1h"]
    run = researcher.submit("job.py", *options, "--set", "memory_checkpoints=3steps")
    status = run.wait()
    assert (status["step"], status["exactness"]) == (8, "bitwise") and run.causes() == ["rank_killed", "finished"]
    assert run.events("fit_started")[1]["step"] == 3 and len(run.events("allocation_started")) == 1
    assert "Memory checkpoints are off, as a node ran out of memory" in run.logs()


@thorough
def test_packed_runs_that_fill_the_hosts_memory_go_on_with_fewer(researcher):
    """The job has 600 MB, and each run holds 400 until the first has been killed for that."""
    researcher.without_torch().write(
        "job.py",
        "import os, sys, time\nheld = bytearray(b'x') * (400 << 20)\nprint(sys.argv)\n"
        "events = os.environ['HPCJOBS_HOME'] + '/runs/*/events/*'\n"
        "while os.system(f'grep -qs squeezed {events}'):\n    time.sleep(0.1)\n",
    )
    runs = researcher.submit_group("job.py", "--sweep", "n=0,1", "--gpus", 1, "--mem", "300M", "--pack", 2)
    researcher.run("wait", "last")
    assert {cause for run in runs for cause in run.causes()} == {"squeezed", "finished"}

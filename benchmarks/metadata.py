"""Calls that reach the file server, on the model of NFS. Python and its packages are on a local disk."""

import dataclasses
import os
import shutil

from benchmarks.figures import row
from hpcjobs.runs import index
from support.accounts import FIRST, ordinary_user
from support.network import NetworkFolder
from support.user import until

FILES, RUNS = 2000, int(os.environ.get("RUNS", 1000))
TRAIN = "import os\n\nimport torch\n\nfrom pkg.part1 import m1\n\nopen(os.environ['OUT'] + '/up', 'w').close()\n"
GATE = "import os, time\nwhile not os.path.exists(os.path.expandvars('$OUT/$SLURM_JOB_ID')):\n    time.sleep(0.1)\n"


def counted(title, calls, most):
    return row(title, f"{calls:,}", "", "", f"≤ {most:,.0f}", calls <= most)


def measure(lab, root):
    (root.folder / "person").mkdir()
    user = ordinary_user(root.folder / "person", **lab.env)
    shutil.rmtree(user.project)
    shared = user.folder / "shared"
    user.project, user.home = shared / "project", shared / "home"
    user.env["HPCJOBS_HOME"] = os.environ["HPCJOBS_HOME"] = str(user.home)
    user.command[-2:] = ["-c", "import sys; del sys.path[0]; from hpcjobs.cli.main import main; main()"]  # as installed
    user.write("train.py", TRAIN)
    for number in range(FILES):
        user.write(f"pkg/part{number // 20}/{f'm{number % 20}' if number % 20 else '__init__'}.py", f"X = {number}\n")
    with NetworkFolder(lab, user, shared) as network:

        def cold(command):
            network.attach("login")
            network.calls("login")
            return command(), len(network.calls("login"))

        yield from _of_a_project(lab, user, network, cold)
        yield from _of_many_runs(user, cold)
        yield from _of_a_sweep(user, network)


def _of_a_project(lab, user, network, cold):
    later = ["--set", "sbatch.begin=now+1hour"]
    _, one = cold(lambda: user.submit("train.py", *later))
    yield counted(f"A submit of {FILES:,} source files", one, 5000)
    _, ten = cold(lambda: user.submit_group("train.py", *later, "--sweep", "env.X=0,1,2,3,4,5,6,7,8,9"))
    yield counted("A sweep of ten of them", ten, 1.2 * one)
    user.slurm("scancel", f"--user={FIRST}")
    for node in ("n1", "n2"):
        network.attach(node)
        network.calls(node)
    run = user.submit("train.py", "--nodes", 2, "--set", "sbatch.nodelist=n1,n2")
    until((run.out / "up").exists, "the script")
    yield counted("A job's start with it, on the first node", len(network.calls("n1")), 500)
    yield counted("The same, on another node", len(network.calls("n2")), 500)
    run.wait()
    yield counted("Files and links of that run, at its end", 1 + sum(1 for _ in run.folder.rglob("*")), 100)
    user.run("clean", "--runs", "--yes", *(each.id for each in index.entries() if each.id != run.id))


def _of_many_runs(user, cold):
    user.run("status")
    [model] = index.entries()
    for number in range(1, RUNS):
        copy = dataclasses.replace(model, dir=f"{model.dir}x{number}", created=model.created - number)
        user.make_folder(copy.folder.path)
        index.add(copy)
    user.run("status")  # which has seen each of them end
    yield counted(f"`status last`, among {RUNS:,} runs", cold(lambda: user.run("status", "last"))[1], 50)
    yield counted(f"`status` of {RUNS:,} ended runs, cold", cold(lambda: user.run("status"))[1], 100)
    yield counted("The same with `--all`", cold(lambda: user.run("status", "--all"))[1], 100)


def _of_a_sweep(user, network):
    user.project = user.project.with_name("small")
    user.write("gate.py", GATE)
    network.attach("login")
    values = ",".join(map(str, range(RUNS)))
    options = ["--gpus", 0, "--sweep", f"env.X={values}", "--at-once", 1, "--set", "sbatch.nodelist=n3"]
    first, second, *_ = user.submit_group("gate.py", *options)
    until(lambda: list(first.folder.glob("attempts/*/vitals.json")), "the first run")
    user.slurm("scontrol", "update", f"JobId={second.events('submitted')[0]['job_id']}", "StartTime=now+1hour")
    network.calls("n3")
    (first.out / first.job_id).touch()
    until(
        lambda: second.events("released") and f"{first.job_id}\n" not in user.slurm("squeue", "-ho%i").splitlines(True),
        "its end",
    )
    yield counted(f"One job's end in a sweep of {RUNS:,} under `--at-once`", len(network.calls("n3")), 200)
    user.slurm("scancel", f"--user={FIRST}")

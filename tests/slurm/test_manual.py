"""Every `hpcjobs` command in the docs, run on the lab cluster with a script that does next to nothing."""

import shlex

import pytest

from hpcjobs.spec.launchers import LAUNCHERS
from hpcjobs.spec.places import templates
from support.docs import PAGES, blocks
from support.user import ROOT

TRAIN = "import os\nassert not os.path.exists('bug')\n"
# These need a script that really trains, and have tests of their own. Here they must only get past their arguments.
NEED_A_MODEL = {"rehearse": "cannot tell", "export": "checkpoint", "shell": "has no node"}


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hpcjobs ")]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(researcher, page):
    user = researcher.without_torch()
    user.write("train.py", TRAIN)
    user.write("job.yaml", "script: train.py\nparams: {lr: 1}\n")
    for name in ("job.sbatch", "run.sh"):
        user.write(name, "#!/bin/bash\n#SBATCH --time=5\npython train.py\n")
    user.write("PATH/data", "")
    for module in ("chemprop.py", "some_package/train.py"):
        user.write(f"../installed/{module}", "")
    user.env["PYTHONPATH"] = str(user.folder / "installed")
    for words in commands(page):
        if "RUN" in words or ("last" in words and not user.json("status")):
            bug = user.write("bug", "")
            user.submit("train.py").wait("failed")
            bug.unlink()
        words = ["last" if word == "RUN" else word for word in words]
        if words[0] == "why" and words[-1].startswith("./"):
            user.slurm("cp", "-a", user.json("status", "last")[0]["dir"], words[-1])
        if words[0] == "submit" and (words[1] in {*templates(), *LAUNCHERS} or "--array" in words):
            words.insert(2, "--dry-run")
        words = [*words, "--no-job"] if words[0] == "doctor" else words  # its job has a test of its own
        result = user.run(*words, status=None)
        if words[0] in NEED_A_MODEL:
            assert NEED_A_MODEL[words[0]] in result.stdout + result.stderr, (words, result.stderr)
        else:
            assert result.returncode == 0, (words, result.stdout, result.stderr)


def test_python(researcher):
    researcher.without_torch().write("train.py", TRAIN)
    for block in blocks(ROOT / "docs/guides/moving.md", "python"):
        researcher.python(researcher.write("driver.py", block))
    assert [run["state"] for run in researcher.json("status")] == ["completed"] * 3


@pytest.mark.thorough
def test_the_tutorial(lab, researcher):
    [script] = blocks(ROOT / "docs/tutorial.md", "python")
    researcher.write("train.py", script)
    run, straight = (researcher.submit("train.py", "--gpus", 2, "--seed", 1, "--deterministic") for _ in range(2))
    run.until(lambda: run.step > 20, "training")
    lab.slurm("scontrol", "requeue", run.job_id)
    run.until(lambda: len(run.events("fit_started")) == 2, "the second attempt")
    researcher.run("cancel", run.id)
    run.resume()
    assert run.wait()["step"] == straight.wait()["step"] and run.causes() == ["requeued", "cancelled", "finished"]
    assert "sum of" in run.logs("--grep", "sum of") == straight.logs("--grep", "sum of")

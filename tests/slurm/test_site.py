"""A site with accounts, preemption by QOS, PrivateData and rules of its own, and two members of a group on it."""

import contextlib
import subprocess

import pytest

from support import accounts
from support.user import stand_ins, until

pytestmark = pytest.mark.parametrize("lab", ["site"], indirect=True)
JOB = """
import hpcjobs, os, time
here = hpcjobs.context()
print("up", os.environ["SLURM_CPUS_PER_TASK"], here.world_size)
while here.attempt == 1 and not here.should_stop and not os.environ.get("QUICK"):
    time.sleep(0.05)
"""


@pytest.fixture
def person(researcher):
    researcher.without_torch().write("job.py", JOB)
    return researcher


def until_up(run):
    run.until(lambda: "up" in run.logs(), "the script")


def test_the_next_job_keeps_what_scontrol_update_has_changed(lab, person):
    run = person.submit("job.py", "--qos", "lenient", "--time", "3h")
    job_id = run.status()["job_id"]
    until(lambda: "shorter --time" in run.why()["next_step"], "Slurm to look at the job")
    person.slurm("scontrol", "update", f"JobId={job_id}", "QOS=killable", "Account=other", "TimeLimit=50")
    until_up(run)
    assert "account other, QOS killable, partition batch, time 00:50:00" in person.run("status", run.id).stdout
    lab.preempt()
    until(lambda: run.events("ended"), "the run to end unwatched")
    assert run.wait()["job_id"] != job_id and run.causes() == ["preempted", "finished"]
    assert "account other, QOS killable, partition batch, time 00:50:00" in person.run("status", run.id).stdout


def test_what_the_site_says_and_does_at_submit_counts(lab, person):
    result = person.run("submit", "job.py", "--qos", "scavenger", "--set", "sbatch.comment=cut")
    assert "Slurm says: your time limit was cut to 2 minutes" in result.stderr
    assert "account ourlab, QOS scavenger, partition batch, time 00:02:00" in result.stdout
    [vitals] = until(lambda: list(person.home.glob("runs/*/attempts/001/vitals.json")), "the attempt")
    until(lambda: "up" in person.run("logs").stdout, "the script")
    assert '"seconds_an_allocation": 90' in vitals.read_text()
    lab.preempt()
    person.run("wait", "last")
    assert person.json("status", "last")[0]["attempts"] == 2


def test_defaults_and_advice_heed_the_qos(person):
    assert "--time=02:00:00" in person.run("submit", "job.py", "--qos", "short", "--dry-run").stdout
    assert "allows 02:00:00" in person.run("submit", "job.py", "--qos", "short", "--time", "1-12", status=2).stderr
    for _ in range(2):
        person.run("init", "--site", "--force", env={"SCRATCH": str(person.project)})
    profile = (person.folder / "config/hpcjobs/sites/lab.yaml").read_text()
    assert {"clusters: [lab]", "partition: batch", "account: ourlab", 'scratch: "$SCRATCH"'} <= {*profile.split("\n")}
    assert "short: up to 02:00:00" in profile and "scavenger: no time limit of its own; can be preempted" in profile
    assert [line for line in profile.split("\n") if line.startswith("# condo") and "closed to you" in line]
    env = {"SBATCH_ACCOUNT": "other", "SBATCH_EXCLUSIVE": "1", "SCRATCH": str(person.project)}
    notes = person.run("submit", "job.py", "--dry-run", env=env).stderr
    assert "$SBATCH_ACCOUNT is other, but" in notes and "$SBATCH_EXCLUSIVE is ignored" in notes


def test_a_site_that_demands_a_task_for_each_gpu(person):
    options = ["job.py", "--nodes", 2, "--gpus", 2, "--cpus", 3, "--set", "sbatch.comment=tasks"]
    assert "task_per_gpu=true" in person.run("submit", *options, status=2).stderr
    run = person.submit(*options, "--set", "task_per_gpu=true", quick=1)
    run.wait()
    assert "up 3 4" in run.logs()


@pytest.mark.thorough
def test_the_doctor_tells_when_a_job_cannot_queue_the_next(person):
    refusal = "case $(hostname) in n[0-9]) echo 'sbatch: error: not from compute nodes' >&2; exit 1;; esac"
    env = stand_ins(person, sbatch=f'{refusal}; exec $REAL "$@"')
    [check] = [each for each in person.json("doctor", "--qos", "killable", env=env) if each["name"] == "next job"]
    assert check["result"] == "warn" and "not from compute nodes" in check["found"]


SHARED = """
import os, helper
os.makedirs("tensorboard", exist_ok=True)
open(f"tensorboard/{os.environ['USER']}", "w").close()
"""


@contextlib.contextmanager
def member(lab, folder, name, **env):
    folder.mkdir()
    person = accounts.ordinary_user(folder, name, umask=0o002, **lab.env, **env).without_torch()
    del person.env["HPCJOBS_HOME"]
    folder.chmod(0o700)
    yield person
    person.run("cancel", "last", status=None)


def test_a_group_shares_a_template_and_a_scratch_but_nothing_private(lab, tmp_path):
    (group := tmp_path / "group").mkdir()
    for name, text in {"train.py": SHARED, "helper.py": "", "seg.yaml": "script: train.py\nscratch: .\n"}.items():
        (group / name).write_text(text)
    subprocess.run(["chgrp", "-R", accounts.GROUP, group], check=True)
    group.chmod(0o2770)
    env = {"HPCJOBS_TEMPLATES": str(group)}
    with (
        member(lab, tmp_path / "a", accounts.FIRST, **env) as first,
        member(lab, tmp_path / "b", accounts.SECOND, **env) as second,
    ):
        first.write("reviews.yaml", "private")
        first.write("mine.py", "open('reviews.yaml', 'w').close()")
        private = first.submit("mine.py", "--set", f"scratch={group}", out=group)
        private.wait()
        first.project = second.project = group
        runs = [each.submit("seg", out=group) for each in (first, second)]
        assert [run.wait()["state"] for run in runs] == ["completed"] * 2
        assert sorted(path.name for path in group.glob("tensorboard/*")) == sorted([accounts.FIRST, accounts.SECOND])

        def as_second(*command):
            return subprocess.run(command, capture_output=True, text=True, **second.account).stdout

        assert as_second("find", runs[0].folder, private.folder, "-writable", "!", "-type", "l") == ""
        assert as_second("grep", "-rl", "private", private.folder) == ""
        assert (private.folder / "set-aside/reviews.yaml").read_text() == "private"
        assert "completed" in second.run("status", private.folder).stdout
        second.run("collect", private.folder, "--out", second.folder / "theirs.tar.gz")
        assert "Copy it" in second.run("resume", runs[0].folder, status=2).stderr
        subprocess.run(["cp", "-r", runs[0].folder, second.folder / "copy"], check=True, **second.account)
        second.run("submit", "--from", second.folder / "copy", "--wait")

"""What commands do on the login node, against stand-ins for Slurm's commands."""

import json
import os
import time

import pytest

from hpcjobs import files
from hpcjobs.runs.event_types import Submitted
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from support.user import stand_ins, until

NO_CLUSTER = "echo 'scontrol: error: fetch_config: DNS SRV lookup failed' >&2; exit 1"
DOWN = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"


def everything_in(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def slurm(user, **scripts):
    """Return an environment in which each of Slurm's commands is a stand-in that records its calls."""
    quiet = dict.fromkeys(("sbatch", "scontrol", "squeue", "sacct", "scancel", "sinfo", "srun"), "")
    record = f'echo "$(basename "$0") $*" >> {user.folder}/calls\n'
    return stand_ins(user, **{name: record + script for name, script in (quiet | scripts).items()})


@pytest.mark.parametrize(
    ("state", "repair"), [("PREEMPTED", "scontrol requeue 7"), ("FAILED", "on_end"), ("PENDING", "scontrol release 8")]
)
def test_reading_repairs_nothing(user, state, repair):
    calls = user.folder / "calls"
    user.without_torch().write("job.py", "")
    user.write("told.sh", f"echo on_end >> {calls}")
    user.env |= slurm(
        user, sbatch="echo 7", scontrol="echo 'ClusterName = owl'", squeue=f"cat {user.folder}/queue || true"
    )
    assert user.run("submit", "job.py", "--dry-run").stdout and not user.home.exists()
    [run] = user.json("submit", "job.py", "--set", "on_end=sh told.sh")
    if state == "PENDING":  # it is held, though it waits for nothing
        EventWriter(RunFolder(user.home / "runs" / run["id"]), "user", generation=0).write(
            Submitted, job_id="8", held=True
        )
    files.write_text(user.folder / "queue", f"7|{state}|None|0|{run['dir']}\n")

    before = everything_in(user.home)
    calls.write_text("")
    for command in ("clean --dry-run", "clean --runs --dry-run", "logs", "why", "report", "collect last"):
        user.run(*command.split())
    user.run("submit", "--from", "last", "--dry-run")
    assert everything_in(user.home) == before
    assert {line.split()[0] for line in calls.read_text().splitlines()} <= {"squeue", "sacct", "sinfo"}

    user.run("status")
    until(lambda: repair in calls.read_text(), "the repair")


@pytest.fixture
def no_slurm_conf():
    if os.path.exists("/etc/slurm/slurm.conf"):
        pytest.skip("this machine belongs to a cluster")


def test_a_machine_with_slurms_commands_and_no_cluster_runs_the_job_itself(user, no_slurm_conf):
    user.without_torch().write("job.py", "")
    env = slurm(user, scontrol=NO_CLUSTER, sinfo=NO_CLUSTER)
    assert "on this machine" in user.run("submit", "job.py", "--wait", env=env).stdout


@pytest.mark.parametrize("known_by", ["DNS", "SLURM_CONF", "an earlier submit"])
def test_a_cluster_that_is_down_does_not_put_the_job_on_the_login_node(user, known_by):
    user.without_torch().write("job.py", "")
    env = slurm(user, scontrol=DOWN if known_by == "DNS" else NO_CLUSTER, sinfo=DOWN)
    if known_by == "SLURM_CONF":
        env["SLURM_CONF"] = str(user.write("slurm.conf", ""))
    elif known_by == "an earlier submit":
        user.run("submit", "job.py", env=slurm(user, sbatch="echo 7", scontrol="echo 'ClusterName = owl'"))
    assert "Try again when Slurm answers" in user.run("submit", "job.py", env=env, status=1).stderr


def test_the_list_says_when_and_where_each_run_was_submitted(user):
    user.without_torch().write("job.py", "")
    user.env |= slurm(user, sbatch="echo 7") | {"HOME": str(user.folder)}
    new, old = (user.json("submit", "job.py")[0] for _ in range(2))
    entry = user.home / "index" / f"{old['id']}.json"
    files.write_json(entry, {k: v for k, v in json.loads(entry.read_text()).items() if k != "project"})
    shown = user.run("status").stdout
    new_date, old_date = (time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"])) for run in (new, old))
    assert f"\n  {new_date} in ~/project\n" in shown and f"\n  {old_date}\n" in shown.partition(old["id"])[2]
    assert max(map(len, shown.splitlines())) <= 80

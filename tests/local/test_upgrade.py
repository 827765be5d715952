"""A run that the first release began, from its real code in git, ends as one that the present code ran alone."""

import shutil
import signal
import subprocess

import psutil
import pytest

from support.shards import write_shards
from support.user import ROOT, assert_identical

FIRST_RELEASE = "a022d34"
PARTS = ["hpcjobs", "job_templates"]


@pytest.fixture
def upgrade(user):
    """Install the first release for the user. Calling this replaces its files, as pip would."""
    user.only_on_disk = []  # that release has no such setting
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, *PARTS], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {FIRST_RELEASE} is not in this clone; run `git fetch --unshallow`")
    (installed := user.folder / "installed").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=installed, check=True)
    user.env["PYTHONPATH"] = f"{installed}:{user.env.get('PYTHONPATH', '')}"

    def replace():
        for part in PARTS:
            shutil.rmtree(installed / part)
            shutil.copytree(ROOT / part, installed / part)

    return replace


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [
        (2, "shuffle unseeded epoch_hooks reload"),
        pytest.param(2, "batch_sampler manual", marks=pytest.mark.thorough),
        pytest.param(1, "stream accumulate early_stopping", marks=pytest.mark.thorough),
        pytest.param(2, "several validate_often own_saving", marks=pytest.mark.thorough),
    ],
)
def test_a_half_done_run_resumes_to_the_same_weights(user, upgrade, ranks, kind):
    write_shards(user.project / "data", [10 * ranks, 14 * ranks])
    command = ["kinds.py", "--gpus", ranks, "--seed", 7]
    run = user.submit(*command, "--set", "max_attempts=1", args=kind.split(), faults="term@batch:9")
    half_done = run.wait("stopped")["step"]
    assert "suspended" not in run.status(), "this is not the first release"
    upgrade()
    straight = user.submit(*command, args=kind.split())
    run.resume()
    status = run.wait()
    assert 0 < half_done < status["step"] == straight.wait()["step"]
    assert (status["steps_redone"], status["exactness"]) == (0, "bitwise")
    assert_identical(run, straight, ranks)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_an_upgrade_under_a_running_job(user, upgrade, start_method):
    command, arguments = ["kinds.py", "--seed", 7, "--set", f"start_method={start_method}"], ["shuffle", "--epochs", 9]
    run = user.submit(*command, args=arguments, faults="stop@batch:9")
    run.until_training(batches=8)
    rank = psutil.Process(run.rank_pid(0))
    run.until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to stand still")
    upgrade()
    straight = user.submit(*command, args=arguments)
    for number in (signal.SIGTERM, signal.SIGCONT):
        rank.send_signal(number)
    status = run.wait()
    straight.wait()
    assert status["attempts"] > 1 and status["steps_redone"] == 0
    assert_identical(run, straight, 1)

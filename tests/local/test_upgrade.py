"""A run that an earlier release began, from its real code in git, goes on under the present code."""

import shutil
import signal
import subprocess

import psutil
import pytest

from support.shards import write_shards
from support.user import ROOT

FIRST_RELEASE, SECOND_RELEASE = "a022d34", "ee3d2b8"
PARTS = ["hpcjobs", "job_templates"]
thorough = pytest.mark.thorough


@pytest.fixture
def upgrade(user, release):
    """Install a release for the user. Calling this replaces its files, as pip would."""
    if release == FIRST_RELEASE:
        user.only_on_disk = []  # it has no such setting
    archive = subprocess.run(["git", "archive", release, *PARTS], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {release} is not in this clone; run `git fetch --unshallow`")
    (installed := user.folder / "installed").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=installed, check=True)
    user.env["PYTHONPATH"] = f"{installed}:{user.env.get('PYTHONPATH', '')}"

    def replace():
        for part in PARTS:
            shutil.rmtree(installed / part)
            shutil.copytree(ROOT / part, installed / part)

    return replace


def samples_of_two_epochs(run, rank=0):
    return [(each["at"], sorted(each["ids"])) for each in run.records("batch", rank) if each["at"][1] < 2]


@pytest.mark.parametrize(
    ("release", "ranks", "kind"),
    [
        (FIRST_RELEASE, 2, "shuffle unseeded epoch_hooks reload"),
        pytest.param(SECOND_RELEASE, 2, "shuffle unseeded epoch_hooks reload", marks=thorough),
        *(
            pytest.param(release, ranks, kind, marks=thorough)
            for release in (FIRST_RELEASE, SECOND_RELEASE)
            for ranks, kind in [
                (2, "batch_sampler manual"),
                (1, "stream accumulate early_stopping"),
                (2, "several validate_often own_saving"),
            ]
        ),
    ],
)
def test_a_half_done_run_goes_on_in_its_order(user, upgrade, release, ranks, kind):
    write_shards(user.project / "data", [10 * ranks, 14 * ranks])
    command = ["kinds.py", "--gpus", ranks, "--seed", 7]
    run = user.submit(*command, "--set", "max_attempts=1", args=kind.split(), faults="term@batch:9")
    half_done = run.wait("stopped")["step"]
    assert ("suspended" in run.status()) == (release != FIRST_RELEASE), "this is not that release"
    steps = (straight := user.submit(*command, args=kind.split())).wait()["step"]
    upgrade()
    run.resume()
    status = run.wait()
    assert 0 < half_done < status["step"] == steps
    assert (status["steps_redone"], status["exactness"]) == (0, "inexact")
    assert all(samples_of_two_epochs(run, rank) == samples_of_two_epochs(straight, rank) for rank in range(ranks))


@thorough
@pytest.mark.parametrize(
    ("release", "traits"), [(FIRST_RELEASE, "fsdp2"), (SECOND_RELEASE, "fsdp2 full"), (SECOND_RELEASE, "fsdp")]
)
def test_a_half_done_sharded_run_goes_on_from_its_whole_state(user, upgrade, release, traits):
    command, arguments = ["wide.py", "--gpus", 2, "--seed", 7], [*traits.split(), "states"]
    run = user.submit(*command, "--set", "max_attempts=1", args=arguments, faults="term@batch:9")
    half_done = run.wait("stopped")["step"]
    steps = (straight := user.submit(*command, args=arguments)).wait()["step"]
    upgrade()
    run.resume()
    status = run.wait()
    assert 0 < half_done < status["step"] == steps
    assert (status["steps_redone"], status["exactness"]) == (0, "inexact")
    assert "older hpcjobs" in status["notices"][0]
    ours, theirs = ({each["step"]: each["shared"] for each in one.records("state")} for one in (run, straight))
    assert ours[half_done] == theirs[half_done]


@pytest.mark.parametrize(
    ("release", "start_method"),
    [
        (SECOND_RELEASE, "fork"),
        pytest.param(SECOND_RELEASE, "spawn", marks=thorough),
        pytest.param(FIRST_RELEASE, "fork", marks=thorough),
        pytest.param(FIRST_RELEASE, "spawn", marks=thorough),
    ],
)
def test_an_upgrade_under_a_running_job(user, upgrade, release, start_method):
    command, arguments = ["kinds.py", "--seed", 7, "--set", f"start_method={start_method}"], ["shuffle", "--epochs", 9]
    run = user.submit(*command, args=arguments, faults="stop@batch:9")
    run.until_training(batches=8)
    rank = psutil.Process(run.rank_pid(0))
    run.until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to stand still")
    (straight := user.submit(*command, args=arguments)).wait()
    upgrade()
    for number in (signal.SIGTERM, signal.SIGCONT):
        rank.send_signal(number)
    if release == FIRST_RELEASE:  # its launcher goes on to fork ranks that mix both versions
        run.wait("failed")
        run.resume()
    status = run.wait()
    assert status["attempts"] > 1 and status["steps_redone"] == 0
    assert samples_of_two_epochs(run) == samples_of_two_epochs(straight)


@pytest.mark.parametrize("start_method", ["spawn", pytest.param("fork", marks=thorough)])
def test_a_running_job_needs_nothing_more_of_the_installed_package(user, start_method):
    for part in PARTS:
        shutil.copytree(ROOT / part, user.folder / "installed" / part)
    command, arguments = ["kinds.py", "--seed", 7, "--set", f"start_method={start_method}"], ["shuffle", "--epochs", 9]
    run = user.submit(*command, args=arguments, faults="stop@batch:9", pythonpath=user.folder / "installed")
    run.until_training(batches=8)
    rank = psutil.Process(run.rank_pid(0))
    run.until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to stand still")
    for module in (user.folder / "installed").rglob("*.py"):
        module.write_text("raise SystemExit('another version')")
    for number in (signal.SIGTERM, signal.SIGCONT):
        rank.send_signal(number)
    status = run.wait()
    assert (status["attempts"], status["steps_redone"], status["exactness"]) == (2, 0, "bitwise")
    assert not any(b"hpcjobs.training" in path.read_bytes() for path in run.folder.glob("checkpoints/*"))


@thorough
@pytest.mark.parametrize("release", [SECOND_RELEASE])
def test_a_checkpoint_that_holds_a_token_resumes_and_is_the_last_to_hold_it(user, upgrade):
    user.write(
        "job.py",
        "import os, signal, torch, hpcjobs\n"
        "model, headers = torch.nn.Linear(1, 1), {}\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for step in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(8):\n"
        "    headers.setdefault('Authorization', 'Bearer ' + os.environ['HF_TOKEN'])\n"
        "    optimizer.step()\n"
        "    if step == 3:\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n",
    )
    run = user.submit("job.py", "--set", "max_attempts=1", hf_token="FAKE-token")
    run.wait("stopped")
    [older] = run.folder.glob("checkpoints/*")
    assert b"FAKE-token" in older.read_bytes()
    upgrade()
    run.resume()
    assert run.wait()["step"] == 8
    assert b"FAKE-token" not in (run.folder / "final.ckpt").read_bytes()

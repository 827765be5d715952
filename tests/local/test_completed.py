"""`completed` means that the result is on disk."""

import os
import subprocess

import pytest
import torch

from support.user import assert_identical

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")

PIPELINE = """
stages:
  train: {script: steady.py, args: [12], seed: 7, checkpoint_every: 5steps, on_end: sh tell.sh}
  use: {script: use.py, args: ["{{ stages.train.final }}"]}
"""


@pytest.fixture
def small_home(user):
    user.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=7m", "small", user.home], check=True)
    yield user.home
    user.end_everything()
    subprocess.run(["umount", "--lazy", user.home], check=True)


def test_a_final_save_on_a_full_disk_stops_the_run_and_resume_ends_it(user, small_home):
    user.write("pipe.yaml", PIPELINE)
    user.write("use.py", "import os, sys\nassert os.path.exists(sys.argv[1])\n")
    user.write("tell.sh", 'echo "$HPCJOBS_STATE" >> told\n')
    train, use = user.submit_group("pipe.yaml", faults="fill@batch:12")
    status = train.wait("stopped")
    assert status["reason"] == "could not write the final checkpoint: No space left on device"
    assert train.why()["cause"] == "disk_full" and use.status()["attempts"] == 0
    user.run("wait", "pipe", status=1)
    assert "not the run's last: it is stopped at step 12" in user.run("export", train.id, "--out", "w.pt").stderr

    (small_home / "filler").unlink()
    user.run("resume", "pipe", "--wait", env=train.env)
    straight = user.submit("steady.py", "--seed", 7, args=[12])
    straight.wait()
    assert_identical(train, straight, 1, every_batch=False)
    assert user.run("export", train.id, "--out", "w.pt").stderr == ""
    exported, wanted = torch.load(user.project / "w.pt"), torch.load(straight.folder / "final.ckpt")["state_dict"]
    assert all(torch.equal(exported[name], wanted[name]) for name in wanted)
    assert (user.project / "told").read_text().split() == ["stopped", "completed"]


def test_a_restart_on_a_full_disk_stops_with_the_cause(user, small_home):
    user.without_torch().write(
        "job.py",
        "import contextlib, os\nwith contextlib.suppress(OSError):\n"
        f"    open({str(small_home / 'filler')!r}, 'wb', 0).writelines([b'x' * 4096] * 9999)\n"
        "os.kill(os.getpid(), 9)\n",
    )
    run = user.submit("job.py")
    assert "No space left on device" in run.wait("stopped")["reason"] and run.why()["cause"] == "disk_full"


def test_results_that_cannot_be_staged_out_stop_the_run(user):
    user.without_torch().write(
        "job.py",
        "import hpcjobs\nhere = hpcjobs.context()\n(here.local_dir / 'result').write_text('x')\n"
        "if here.attempt == 1:\n    (here.run_dir / 'outputs').write_text('in the way')\n",
    )
    run = user.submit("job.py", "--set", "stage_out=result", "--set", f"local_dir={user.folder}/node")
    assert "the results are still in" in run.wait("stopped")["reason"]
    (run.folder / "outputs").unlink()
    run.resume("--wait")
    assert (run.folder / "outputs/result").read_text() == "x"

"""What a purge of scratch, or a move away from it, leaves of a run."""

import shutil
from pathlib import Path

import pytest

from support.user import Run, User

STEPS = ["table.py", "--seed", 1, "--checkpoint-every", "5steps", "--set", "restart=false"]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    run = User(tmp_path_factory.mktemp("straight")).submit(*STEPS, args=[20])
    run.wait()
    return run.result()


@pytest.fixture
def halfway(user):
    for script in set(user.project.rglob("*.py")) - {user.project / "table.py", user.project / "probe.py"}:
        script.unlink()  # or the launcher would import Lightning
    run = user.submit(*STEPS, "--set", f"keep_results={user.folder}/kept", args=[20], faults="term@batch:11")
    run.wait("stopped")
    return run


def test_a_run_goes_on_from_its_checkpoint_alone_and_its_results_are_kept(user, halfway, straight):
    run, hidden = halfway, user.folder / "hidden"
    (run.folder / "checkpoints").rename(hidden)
    assert "its checkpoints in" in user.run("resume", run.id, status=2).stderr
    shutil.rmtree(run.folder)
    run.folder.mkdir()
    hidden.rename(run.folder / "checkpoints")
    assert "--current-code" in run.why()["next_step"] and "clean" not in run.why()["next_step"]
    assert "step000000012" in user.run("export", run.id, "--out", "half.pt").stdout
    assert "--current-code" in user.run("resume", run.id, status=2).stderr
    run.resume("--current-code")
    status = run.wait()
    assert run.result() == straight and len(run.records("batch")) == 20 and status["exactness"] == "unverified"
    kept = user.folder / "kept" / run.id
    assert status["kept_in"] == str(kept) and (kept / "final.ckpt").resolve().parent == kept / "checkpoints"
    user.run("clean", run.id, "--runs", "--yes")
    assert user.json("status", kept)[0]["state"] == "completed"


def test_a_moved_run_is_resumed_by_its_path(user, halfway, straight):
    moved = shutil.move(halfway.folder, user.folder / "elsewhere")
    run = Run(user, "elsewhere", moved, halfway.out, halfway.env)
    user.run("resume", moved, "--wait", env=run.env)
    assert not halfway.folder.exists() and len(run.records("batch")) == 20
    assert run.result() == straight and run.status()["exactness"] == "bitwise"


def test_a_queued_run_whose_code_or_records_are_gone(user):
    user.without_torch().write("first.py", "")
    blocker = user.submit("first.py", "--set", "setup=false")
    blocker.wait("failed")
    lacks_code, lacks_all = (user.submit("first.py", "--after", blocker.id) for _ in "ab")
    (lacks_code.folder / "code/first.py").unlink()
    shutil.rmtree(lacks_all.folder)
    blocker.resume("--set", "setup=")
    assert "first.py is gone" in lacks_code.wait("stopped")["reason"] and lacks_code.why()["cause"] == "purged"
    lacks_all.wait("failed")
    user.run("cancel", lacks_all.id, status=None)
    assert not [each for each in user.processes() if lacks_all.id in " ".join(each.info["cmdline"])]


@pytest.mark.thorough
def test_a_checkpoint_keeps_the_verdict_that_its_node_has_lost(user, halfway):
    run = halfway
    run.resume("--gpus", 2, faults="term@batch:11,term@batch:15")
    assert run.wait("stopped")["exactness"] == "inexact"
    for events in run.folder.glob("events/rank*"):
        events.unlink()
    run.resume()
    status = run.wait()
    assert status["exactness"] == "inexact" and "went from 1 ranks to 2" in " ".join(status["notices"])


WRITES_BESIDE = """
import os, pathlib, sys
(mine := pathlib.Path(sys.argv[1])).mkdir(parents=True)
(mine / "model.txt").write_text("kept")
(out := pathlib.Path("out")).mkdir()
(out / "e3.pt").write_text("best")
(out / "best.pt").symlink_to("e3.pt")
"""


def test_keeping_results_replaces_nothing_and_keeps_links(user):
    user.without_torch().write("job.py", WRITES_BESIDE)
    run = user.submit("job.py", "--set", "keep_results=../kept", args=[user.folder / "kept/{{ run_id }}"])
    kept = Path(run.wait()["kept_in"])
    shutil.rmtree(user.project / "out")
    assert (user.folder / "kept" / run.id / "model.txt").read_text() == "kept"
    assert (kept / "outputs-elsewhere/out/best.pt").read_text() == "best"


def test_a_copy_that_is_resumed_writes_nowhere_that_the_original_does(user):
    user.without_torch().write("job.py", "import sys\nprint('got', *sys.argv[1:])\nsys.exit(1)")
    run = user.submit("job.py", args=["{{ run_dir }}/x", "/out/{{ run_id }}"])
    run.wait("failed")
    copy = shutil.copytree(
        run.folder, user.folder / "second", symlinks=True, ignore=shutil.ignore_patterns("job.sbatch")
    )
    assert f"got {copy}/x /out/second" in user.run("resume", copy, "--follow", status=1).stdout

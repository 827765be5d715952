"""Runs that earlier versions left half done, as tests/fixtures/store_runs.py stored them, end with the right result."""

import importlib.util
import json
import os
import pickle
import shutil
import socket
import sys
from pathlib import Path

import pytest

from hpcjobs.runs.folder import RunFolder
from hpcjobs.schedulers.local import Local
from support.user import ROOT, with_transformers

FIXTURES = ROOT / "tests" / "fixtures"
STORED = FIXTURES / "stored" / "ee3d2b8"
WITH_OUR_CHECKPOINTS = ["lightning", "streams", "fsdp2", "deepspeed", "huggingface", "huggingface-deepspeed", "plain"]
# What checkpoints refer to by module and name. The second are for what start-up hooks make, and a loop has none.
REFERENCES = """
    hpcjobs.training.state.pickling _function _module _new_lock _new_cell _fill_cell _method _generator
    hpcjobs.training.state.kinds Content
"""
RECIPES = "_find_class _same _new _empty_tensor _empty_module"


def fill_in(folder, **values):
    for path in (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()):
        if b"\0" not in (content := path.read_bytes()):
            for name, value in values.items():
                content = content.replace(f"@{name.upper()}@".encode(), os.fsencode(value))
            path.write_bytes(content)


def unpack(user, home, project=None):
    shutil.copytree(home, user.home, symlinks=True, ignore=shutil.ignore_patterns(".gitkeep"))
    if project:
        shutil.rmtree(user.project)
        shutil.copytree(project, user.project, symlinks=True)
    for folder in (user.home, user.project):
        fill_in(folder, home=user.home, project=user.project, python=sys.executable, host=socket.gethostname())


def needs_numpy_2():
    pytest.importorskip("numpy", minversion="2", reason="NumPy 1 cannot read the pickles of NumPy 2")


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_failed_run_opens_and_resumes(user, fixture):
    needs_numpy_2()
    unpack(user, fixture)
    [status] = user.json("status")
    assert (status["state"], status["step"], status["attempts"]) == ("failed", 8, 2)
    assert user.json("why", "last")["evidence"][-1] == "ValueError: not yet"
    assert user.json("report", "last")[0]["seconds"]["training"] > 0
    assert "--- attempt 2" in user.run("logs", "last").stdout
    user.run("resume", "last", "--set", f"python={sys.executable}", "--wait", env={"GO_ON": "1"})
    logs = user.run("logs", "last", "--attempt", 3).stdout
    assert "resuming at step 6" in logs and "the same as if left alone" in logs


@pytest.mark.parametrize("case", WITH_OUR_CHECKPOINTS)
def test_the_checkpoints_refer_to_our_functions(case):
    paths = STORED.glob(f"{case}/home/runs/*/checkpoints/**/*")
    content = b"".join(path.read_bytes() for path in paths if path.is_file())
    for name in (REFERENCES if case == "plain" else REFERENCES + RECIPES).split():
        assert pickle.SHORT_BINUNICODE + bytes([len(name)]) + name.encode() in content, f"{name} is in no pickle"


def first_column(text):
    """It follows from the state and the order of the samples. The second has what the data set drew for each."""
    return float(text.partition("result: ")[2].split(",")[0].split()[0].strip("[]"))


def resumed(user, case):
    needs_numpy_2()
    expected = json.loads((STORED / case / "expected.json").read_text())
    unpack(user, STORED / case / "home", STORED / case / "project")
    assert user.json("status", "last")[0]["state"] == "stopped"
    user.run("resume", "last", "--wait", status=None)
    [status], logs = user.json("status", "last"), user.run("logs", "last", "--attempt", 2).stdout
    # Reading ahead, Lightning begins these loaders anew before the last step. That draws, and its factor is one less.
    last_step = 31 * 0.25 * (case == "streams")
    assert status["state"] == "completed" and first_column(expected["result"]) + last_step == first_column(logs), logs
    assert f"resuming at step {expected['step'] or 8}" in logs
    return status


@pytest.mark.parametrize("case", WITH_OUR_CHECKPOINTS)
def test_a_stopped_run_goes_on_with_its_state_and_its_order(user, case):
    if json.loads((STORED / case / "expected.json").read_text())["python"] != list(sys.version_info[:2]):
        pytest.skip("its closures are stored as the bytecode of another Python")
    if "deepspeed" in case and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    user.env |= {"DS_ACCELERATOR": "cpu", **(with_transformers(5) if "huggingface" in case else {})}
    status = resumed(user, case)
    assert (status["step"], status["steps_redone"], status["exactness"]) == (12, 0, "inexact")
    assert [each[:16] for each in status["notices"] if "set-aside" not in each] == ["An older hpcjobs"], status[
        "notices"
    ]


def test_a_script_with_its_own_checkpoints_goes_on_from_them(user):
    resumed(user, "own-checkpoints")


@pytest.mark.parametrize(("case", "starts"), [("sweep", [0, 5, 0]), ("killed-submit", [0, 0, 0])])
def test_a_half_queued_sweep_ends_with_every_result(user, case, starts):
    unpack(user, STORED / case / "home", STORED / case / "project")
    # One job has stayed in the queue, held, with the batch script that it was given.
    [queued] = {path.parents[1] for path in user.home.glob("runs/*/events/*") if "@QUEUED@" in path.read_text()}
    fill_in(user.home, queued=Local().submit(RunFolder(queued), held=True, environment=user.env))
    user.run("resume", "grid")
    user.run("wait", "grid", "--timeout", 200)
    runs = sorted(Path(status["dir"]).name for status in user.json("status", "grid"))
    for run, rate, start in zip(runs, (1, 2, 3), starts, strict=True):
        logs = user.run("logs", run).stdout
        assert f"starting at step {start}" in logs and logs.count("result:") == 1 and f"result: {78 * rate}\n" in logs

"""DeepSpeed on CPU ranks, and `export`. Importing DeepSpeed is most of the cost, so few runs do much."""

import importlib.util
import os
import shutil

import pytest
import torch
from torch import nn

from hpcjobs.training.checkpoint import export
from hpcjobs.training.checkpoint.integrity import is_intact
from support.user import assert_identical


@pytest.fixture
def deepspeed(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    if importlib.util.find_spec("deepspeed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("DeepSpeed is not installed")


def exported(user, run):
    user.run("export", run.id, "--out", "weights.pt")
    return torch.load(user.project / "weights.pt", weights_only=True)


def assert_gives_the_scripts_outputs(state, recorded):
    layers = nn.Sequential(nn.Linear(9, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(), nn.Linear(7, 1))
    model = nn.ModuleDict({"frozen": nn.Linear(4, 9), "layers": layers}).eval()
    model.register_buffer("batches", torch.zeros(()))
    model.load_state_dict(state)
    inputs, outputs = torch.load(recorded)
    torch.testing.assert_close(model.layers(model.frozen(inputs)), outputs)


def test_each_zero_stage_resumes_exactly_on_three_ranks(user, deepspeed):
    options, stages = ["--gpus", 3, "--seed", 1], ["1", "2", "3"]
    straight = user.submit("zero.py", *options, args=stages)
    straight.wait()
    # Batch 5 ends an epoch, and DeepSpeed goes on accumulating into the next.
    faults = "term@1:batch:5,term@2:batch:1,term@3:batch:7"
    options += ["--checkpoint-every", "2steps"]
    run = user.submit("zero.py", *options, args=stages, faults=faults, disk_full_at="fit0-step000000002")
    status = run.wait()

    assert status["attempts"] == 4 and status["steps_redone"] == 0
    assert_identical(run, straight, ranks=3)
    assert "The disk or your quota is full" in run.logs()
    assert not list(run.folder.glob("checkpoints/.*")) and not list(run.out.glob("*/.*"))
    # A script for one device gets every prediction, unless the parameters are partitioned.
    assert [run.result()[stage]["predicted"] for stage in stages] == [60, 60, 20]
    assert (run.folder / "final.ckpt").resolve().name == "fit2-step000000012-final.ckpt"
    assert (run.folder / "best.ckpt").resolve() == run.out / "3" / "epoch=0-step=2.ckpt"
    assert_gives_the_scripts_outputs(exported(user, run), run.out / "3.pt")


def test_a_failed_sharded_run_keeps_its_layout_and_exports_its_best(user, deepspeed):
    options = ["--strategy", "deepspeed_stage_1", "--checkpoint-every", "1steps", "--set", "max_restarts=0"]
    run = user.submit("zero.py", *options, args=["ddp"], faults="raise@ddp:batch:8")
    run.wait("failed")
    assert "was overridden by the job's: deepspeed_stage_1" in run.logs()
    for change, reason in (("--gpus=2", "sharded over 1 rank"), ("--strategy=ddp", "another strategy")):
        assert reason in user.run("resume", run.id, change, status=2).stderr
    for out, reason in ((".", "is a folder"), ("no/w.pt", "does not exist"), (run.folder / "final.ckpt", "among")):
        assert reason in user.run("export", run.id, "--out", out, status=2).stderr
    best = (run.folder / "best.ckpt").resolve()
    export.export(user.project / "best.pt", [best])
    state = torch.load(user.project / "best.pt", weights_only=True)
    assert state["batches"] == 5 and state["frozen.weight"].shape == (9, 4)
    shutil.rmtree(best)
    assert "is gone" in user.run("export", run.id, "--best", "--out", "w.pt", status=1).stderr

    older, newer = sorted(run.folder.glob("checkpoints/*.ckpt"))
    assert is_intact(older) and is_intact(newer)
    next(older.glob("*/*optim_states.pt")).unlink()
    shard = next(newer.glob("*/*optim_states.pt"))
    shard.write_bytes(shard.read_bytes().replace(b"exp_avg", b"exp_avh"))
    assert not is_intact(older) and not is_intact(newer)


class Settings(dict):
    """Stands for a script's class, which an export must not need."""

    def __setstate__(self, state):
        raise AssertionError("the script's class was used")


def test_export_passes_over_damaged_files_and_keeps_only_plain_values(tmp_path):
    settings, tied = Settings(a=1), torch.arange(4.0)
    settings.b = 2
    state = {"one": tied, "other": tied, "part": tied[:2], "extra": {"n": 1}, "odd": settings}
    old, new, out = (tmp_path / name for name in ("old.ckpt", "new.ckpt", "out.pt"))
    torch.save({"state_dict": state, "hyper_parameters": settings}, old)
    new.write_bytes(old.read_bytes().replace(b"extra", b"extrb"))

    outcome = export.export(out, [tmp_path / "dropped.ckpt", new, old])
    assert outcome == {"source": str(old), "entries": 4, "left_out": ["odd"], "frozen": 0}
    plain = torch.load(out, weights_only=True)
    assert plain["one"].data_ptr() == plain["other"].data_ptr() and plain["part"].untyped_storage().nbytes() == 8

"""DeepSpeed on CPU ranks, and `export`. Importing DeepSpeed is most of the cost, so few runs do much."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from hpcjobs.training.checkpoints import plain_weights
from hpcjobs.training.checkpoints.integrity import is_intact
from support.user import Run, assert_identical, with_transformers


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
    faults = "term@1:batch:5,term@2:batch:1,term@3:batch:3"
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


@pytest.mark.thorough
def test_shards_on_each_nodes_own_disk_come_together(user, deepspeed):
    options = ["--nodes", 2, "--gpus", 1, "--set", "stage_out=ckpt"]
    run = user.submit("resume_cases/two_ranks.py", *options, args=["local_shards"])
    run.wait()
    best = (run.folder / "best.ckpt").resolve()
    assert best.parent == run.folder / "outputs/ckpt"
    assert len(list(best.rglob("*optim_states.pt"))) == 2 and not list(best.parent.glob(".*"))
    user.run("export", run.id, "--best", "--out", "best.pt")


def test_a_failed_sharded_run_keeps_its_strategy_and_exports_its_best(user, deepspeed):
    options = ["--strategy", "deepspeed_stage_1", "--checkpoint-every", "1steps", "--set", "max_restarts=0"]
    run = user.submit("zero.py", *options, args=["ddp"], faults="raise@ddp:batch:8")
    run.wait("failed")
    assert "was overridden by the job's: deepspeed_stage_1" in run.logs()
    assert "another strategy" in user.run("resume", run.id, "--strategy=ddp", status=2).stderr
    for out, reason in ((".", "is a folder"), ("no/w.pt", "does not exist"), (run.folder / "final.ckpt", "among")):
        assert reason in user.run("export", run.id, "--out", out, status=2).stderr
    best = (run.folder / "best.ckpt").resolve()
    plain_weights.export(user.project / "best.pt", [best])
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


STEPWISE = ["--checkpoint-every", "1steps", "--set", "max_restarts=0"]


def assert_goes_on_from_what_was_saved(run, case):
    """Return the numbers of ranks that made the fit's steps. All take rank 0's buffers on a resume."""
    saved, ranks = {}, {}
    for record in (each for each in run.records() if each.get("case") == case):
        step = record["state"]["engine_steps"]
        if record["kind"] == "after":
            saved[step] = record["state"]
        elif step:
            assert record["state"] == saved[step], (case, record["kind"], record["attempt"])
        if record["kind"] == "before":
            if step and record["ranks"] != ranks[step - 1]:
                for rank in range(1, record["ranks"]):
                    theirs = (each for each in run.records("before", rank) if each["attempt"] == record["attempt"])
                    assert next(each for each in theirs if each["case"] == case)["state"] == saved[step], (case, rank)
            ranks[step] = record["ranks"]
    assert list(saved) == [1, 2, 3, 4, 5]
    assert len({str(state["layers.0.weight"]) for state in saved.values()}) == 5
    return list(ranks.values())


def assert_only_intact_checkpoints(run):
    assert not list(run.folder.glob("checkpoints/.*"))
    for path in run.folder.glob("checkpoints/fit*"):
        assert is_intact(path) and not list(path.glob("*universal")) and not list(path.glob("*/zero"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("framework", "stages", "transformers"),
    [
        ("lightning", "1 2 3", None),
        ("trainer", "1 2 3", 5),
        ("trainer", "3 1 2", 4),
        ("loop", "2 3 1", None),
        ("loop", "3:bf16 1:bf16 0", None),
        ("loop", "3:sgd 2:sgd 2:bf16", None),
    ],
)
def test_each_zero_stage_goes_on_with_another_number_of_ranks(user, deepspeed, framework, stages, transformers):
    user.env |= with_transformers(transformers) if transformers else {}
    cases = [f"{framework}:{stage}" for stage in stages.split()]
    faults = ",".join(f"raise@{case}:step2" for case in cases)
    run = user.submit("zero_resized.py", "--gpus", 3, *STEPWISE, args=cases, faults=faults)
    for case, ranks in zip(cases, (2, 1, 3), strict=True):
        assert f"a bug at {case}" in run.wait("failed")["reason"], run.logs()[-6000:]
        run.resume("--gpus", ranks)
    status = run.wait()

    assert status["exactness"] == "inexact" and "went from 1 ranks to 3" in run.logs()
    made_by = [assert_goes_on_from_what_was_saved(run, case) for case in cases]
    assert made_by == [[3, 3, 2, 2, 2], [2, 2, 1, 1, 1], [1, 1, 3, 3, 3]]
    assert [record["case"] for record in run.records("end")].count(cases[0]) == 3  # twice from its final checkpoint
    assert sum("imported" in record for record in run.records("process")) == status["attempts"] == 4
    assert_only_intact_checkpoints(run)


@pytest.mark.thorough
def test_a_conversion_that_is_interrupted_or_fails_leaves_nothing_that_counts(user, deepspeed):
    case = "lightning:2"
    faults = f"raise@{case}:step2,kill@conversion,term@conversion,raise@conversion,kill@{case}:step4"
    run = user.submit("zero_resized.py", "--gpus", 2, *STEPWISE, args=[case], faults=faults)
    run.wait("failed")
    run.resume("--gpus", 1, deepspeed_version="0.20.3")
    assert "DeepSpeed 0.20.3 is too old" in run.wait("failed")["reason"]

    run.resume(deepspeed_version="")
    run.wait("stopped")
    assert list(run.folder.glob("checkpoints/.*/checkpoint/zero/*/fp32.pt"))

    run.resume("--set", "max_restarts=3")
    run.wait("failed")
    assert len(run.causes()) == 5 and "its conversion failed (ValueError: a bug at conversion)" in run.logs()
    assert_only_intact_checkpoints(run)

    run.resume()
    assert run.wait()["exactness"] == "inexact"
    assert assert_goes_on_from_what_was_saved(run, case) == [2, 2, 1, 1, 1]
    assert run.logs().count("hpcjobs: converting") == 4  # not after the last kill, which came after a new checkpoint
    assert_only_intact_checkpoints(run)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("loop:2:amsgrad", "the optimizer keeps max_exp_avg_sq"),
        ("loop:3:amsgrad", "the optimizer keeps max_exp_avg_sq"),
        ("loop:1:elastic", "elastic_checkpoint"),
    ],
)
def test_what_the_converter_would_drop_or_reject_is_refused_before_the_job_queues(user, deepspeed, case, reason):
    run = user.submit("zero_resized.py", *STEPWISE, args=[case], faults=f"raise@{case}:step2")
    run.wait("failed")
    for command in (["resume", run.id], ["submit", "--from", run.id, "--continue", "--local"]):
        assert reason in user.run(*command, "--gpus", 2, status=2).stderr


@pytest.mark.thorough
def test_a_completed_run_with_accumulation_and_a_schedule_by_epochs_is_continued_on_fewer_ranks(user, deepspeed):
    first = user.submit("zero.py", "--gpus", 3, args=["3"])
    first.wait()
    out = user.folder / "continued"
    out.mkdir()
    options = ["--from", first.id, "--continue", "--local", "--gpus", 2, "--set", "env.EPOCHS=4"]
    [made] = user.json("submit", *options, env={"OUT": str(out)})
    run = Run(user, made["id"], Path(made["dir"]), out, {})

    assert run.wait()["exactness"] == "inexact"
    assert run.result()["3"]["batches"] == 20  # a buffer, which has counted both runs' batches
    assert_only_intact_checkpoints(first)
    assert_only_intact_checkpoints(run)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (".metadata __0_0.distcp", None),
        ("shard-0.bin", "the strategy's own"),
        ("checkpoint/mp_rank_00_model_states.pt checkpoint/mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("checkpoint/mp_rank_00_model_states.pt checkpoint/layer_0_expert_0_mp_rank_00_model_states.pt", "expert"),
        ("checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt checkpoint/offloaded_tensors/rank00/0.swp", "NVMe"),
    ],
)
def test_a_folder_of_shards_is_refused_by_what_it_holds(user, names, reason):
    user.without_torch().write("fails.py", "raise ValueError")
    run = user.submit("fails.py", "--set", "max_restarts=0")
    run.wait("failed")
    for path in (run.folder / "checkpoints" / "fit0-step000000001.ckpt" / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    result = user.run("resume", run.id, "--gpus", 2, status=2 if reason else 0)
    assert not reason or reason in result.stderr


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

    outcome = plain_weights.export(out, [tmp_path / "dropped.ckpt", new, old])
    assert outcome == {"source": str(old), "entries": 4, "left_out": ["odd"], "frozen": 0}
    plain = torch.load(out, weights_only=True)
    assert plain["one"].data_ptr() == plain["other"].data_ptr() and plain["part"].untyped_storage().nbytes() == 8

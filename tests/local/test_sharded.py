"""FSDP2 and tensor parallelism, on CPU ranks."""

import shutil
import subprocess
import sys

import pytest
import torch

from support.user import ROOT, assert_identical

thorough = pytest.mark.thorough
pytest.importorskip("torch", minversion="2.7")
pytest.importorskip("lightning", minversion="2.3")


def resumes(run):
    return [(event["step"], event["from_memory"]) for event in run.events("fit_started")[1:]]


@pytest.mark.parametrize(
    ("ranks", "traits"),
    [
        (2, "fsdp2 late start_hook validates average"),
        pytest.param(4, "tensor_parallel manual", marks=thorough),
        pytest.param(2, "fsdp2 full sgd", marks=thorough),
        pytest.param(2, "fsdp2 drops", marks=thorough),
    ],
)
def test_stops_and_kills_change_nothing(user, ranks, traits):
    command = ["wide.py", "--gpus", ranks, "--seed", 7, "--checkpoint-every", "5steps"]
    command += ["--set", "memory_checkpoints=2steps"]
    run = user.submit(*command, args=traits.split(), faults="term@batch:2,kill@batch:10,kill@copy:18")
    straight = user.submit(*command, args=traits.split())
    status = run.wait()
    straight.wait()
    [(_, stopped), *killed] = resumes(run)
    # While step 15 is being written, each later copy replaces the one before.
    assert not stopped and killed[0] == (8, True) and killed[1][0] in (15, 16)
    assert (status["exactness"], status["notices"]) == ("bitwise", [])
    assert_identical(run, straight, ranks, every_batch=False)
    saves = [each for each in straight.events("checkpoint_saved") if not each["final"]]
    assert len(saves) >= 4 and all(each["stall_seconds"] < each["seconds"] for each in saves)
    assert (run.folder / "final.ckpt").is_file() == ("full" in traits)
    batches = [[each["data"] for each in straight.records("batch", rank)] for rank in (0, 1)]
    assert (batches[0] == batches[1]) == ("tensor_parallel" in traits)


@thorough
def test_a_strategy_that_saves_by_itself_keeps_each_ranks_buffers(user):
    command, traits = ["wide.py", "--gpus", 2, "--seed", 7], ["fsdp2", "subclass"]
    run, straight = user.submit(*command, args=traits, faults="term@batch:3"), user.submit(*command, args=traits)
    assert run.wait()["exactness"] == straight.wait()["exactness"] == "bitwise"
    assert_identical(run, straight, 2)


@thorough
def test_optimizer_state_that_differs_between_ranks_and_is_not_distributed_is_reported(user):
    status = user.submit("wide.py", "--gpus", 2, args=["fsdp2", "own_moment"], faults="term@batch:3").wait()
    assert status["exactness"] == "inexact" and "optimizers[0].state is not as it was" in status["notices"][0]


@thorough
def test_a_hook_on_a_checkpoint_in_one_file_gets_whole_tensors(user):
    run = user.submit("wide.py", "--gpus", 2, args=["fsdp2", "full", "save_hook"], faults="term@batch:3")
    assert run.wait()["exactness"] == "bitwise" and all(
        path.is_file() for path in run.folder.glob("checkpoints/*.ckpt")
    )


@thorough
def test_the_first_fsdp_saves_in_the_background_too(user):
    command = ["wide.py", "--gpus", 2, "--seed", 7, "--checkpoint-every", "4steps"]
    run = user.submit(*command, args=["fsdp"], faults="term@batch:2,raise@batch:11")
    straight = user.submit(*command, args=["fsdp"])
    assert run.wait()["exactness"] == straight.wait()["exactness"] == "bitwise"
    assert resumes(run)[1] == (8, False) and (run.folder / "checkpoints/fit0-step000000020.ckpt/.metadata").exists()
    assert all(each["stall_seconds"] < each["seconds"] for each in straight.events("checkpoint_saved")[:-1])
    assert_identical(run, straight, 2, every_batch=False)


@thorough
@pytest.mark.parametrize("traits", ["fsdp2", "fsdp2 full late"])
def test_it_goes_on_from_four_ranks_to_three(user, traits):
    options = ["--gpus", 4, "--seed", 7, "--set", "max_attempts=1"]
    run = user.submit("wide.py", *options, args=[*traits.split(), "states"], faults="term@batch:6")
    straight = user.submit("wide.py", "--gpus", 4, "--seed", 7, args=[*traits.split(), "states"])
    step = run.wait("stopped")["step"]
    run.resume("--gpus", 3)
    status = run.wait()
    straight.wait()
    assert (status["step"], status["exactness"]) == (20, "inexact") and "from 4 ranks to 3" in status["notices"][0]
    first = next(each for each in run.records("state") if each["attempt"] == 2)
    assert (first["step"], first["shared"]) == (step, straight.records("state")[step]["shared"])


@thorough
def test_a_failed_write_and_a_damaged_shard_fall_back_to_the_checkpoint_before(user):
    command = ["wide.py", "--gpus", 2, "--seed", 7, "--checkpoint-every", "3steps"]
    run = user.submit(*command, "--set", "max_attempts=1", args=["fsdp2"], faults="term@batch:13", no_room_after=7)
    straight = user.submit(*command, args=["fsdp2"])
    assert "The disk or your quota is full" in run.wait("stopped")["notices"][0]
    assert sorted(path.name for path in run.folder.glob("checkpoints/*fit*")) == [
        f"fit0-step00000000{step}.ckpt" for step in (3, 6)
    ]
    shard = run.folder / "checkpoints/fit0-step000000006.ckpt/__1_0.distcp"
    shard.write_bytes((data := shard.read_bytes())[:9000] + bytes([data[9000] ^ 1]) + data[9001:])
    run.resume(no_room_after=99)
    status = run.wait()
    straight.wait()
    assert resumes(run) == [(3, False)] and "step 6 is damaged; going back to step 3" in status["notices"][1]
    assert status["exactness"] == "bitwise"
    assert_identical(run, straight, 2, every_batch=False)


@thorough
def test_lightning_and_export_read_our_checkpoints(user):
    run = user.submit("wide.py", "--gpus", 2, "--checkpoint-every", "5steps", args=["fsdp2", "states"])
    run.wait()
    saved, out = run.folder / "checkpoints/fit0-step000000015.ckpt", user.folder / "plain"
    out.mkdir()
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = user.env | {"OUT": str(out), "START_FROM": str(saved)}
    subprocess.run(
        [*command, "--nproc-per-node=2", "wide.py", "fsdp2", "states"], cwd=user.project, env=env, check=True
    )
    plain = type(run)(user, None, None, out, {}).records("state")[0]
    assert (plain["step"], plain["shared"]) == (15, run.records("state")[15]["shared"])
    user.run("export", run.id, "--out", user.folder / "weights.pt")
    assert torch.load(user.folder / "weights.pt")["block.0.weight"].shape == (384, 128)


@thorough
def test_the_example_learns_and_is_exact(user):
    shutil.copy(ROOT / "examples/sharded/train.py", user.project)
    arguments = ["--tensor-parallel", 2, "--steps", 60]
    run = user.submit("train.py", "--gpus", 4, args=arguments)
    assert run.wait()["metrics"]["val/loss"] < 3.0
    assert "exact" in user.run("rehearse", "train.py", "--local", "--gpus", 2, "--", *arguments).stdout


@pytest.mark.parametrize(
    "case", ["fsdp2", *(pytest.param(case, marks=thorough) for case in ("fsdp", "fsdp_views", "zero"))]
)
def test_a_plain_loop_resumes_from_the_disk_and_from_memory(user, case):
    command = ["loop_cases.py", "--gpus", 2, "--seed", 7, "--checkpoint-every", "1h"]
    command += ["--set", "memory_checkpoints=3steps"]
    run = user.submit(*command, args=[case], faults=f"term@{case}:2,kill@{case}:11,kill@{case}:end")
    straight = user.submit(*command, args=[case])
    status = run.wait()
    straight.wait()
    assert [from_memory for _, from_memory in resumes(run)] == [False, case in ("fsdp2", "zero")]
    assert (status["exactness"], status["notices"]) == ("bitwise", [])
    assert_identical(run, straight, 2, every_batch=False)


@thorough
@pytest.mark.parametrize("case", ["fsdp2", "fsdp", "zero"])
def test_a_plain_loop_goes_on_with_more_ranks_and_is_exported(user, case):
    run = user.submit("loop_cases.py", "--gpus", 2, "--set", "max_attempts=1", args=[case], faults=f"term@{case}:8")
    step = run.wait("stopped")["step"]
    run.resume("--gpus", 3)
    status = run.wait()
    assert resumes(run) == [(step, False)] and status["step"] == 18
    assert ["from 2 ranks to 3" in notice for notice in status["notices"]] == [True]
    user.run("export", run.id, "--out", out := user.folder / "weights.pt")
    assert torch.load(out)["0.weight"].shape == (16, 8)


@thorough
def test_a_plain_loop_under_tensor_parallelism_says_that_it_cannot_resume(user):
    status = user.submit("loop_cases.py", "--gpus", 2, args=["tensor_parallel"]).wait()
    assert status["exactness"] != "bitwise" and "tensor or pipeline parallelism" in status["notices"][0]

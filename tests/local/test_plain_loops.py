"""`context().loop(...)`, interrupted against uninterrupted. tests/gpu has the cases with several ranks."""

import json
import re
import socket

import pytest

from support import forked
from support.user import ROOT, SCRIPTS, assert_identical

EXAMPLE = ROOT / "examples/gpt/train.py"


def run(folder, case, faults=""):
    """A fault is like `term@3`, for the case's third batch."""
    faults = faults.replace("@", f"@{case}:")
    outcome = forked.run(folder, SCRIPTS / "loop_cases.py", [case], faults, ["checkpoint_every=2steps"])
    assert outcome.digest and outcome.attempts == faults.count("@") + 1, outcome.log[-4000:]
    return outcome


@pytest.mark.parametrize(
    ("case", "faults"),
    [
        ("usual", "term@1,term@6,kill@10,term@val1,term@18,kill@end"),
        ("numbered", "term@1,kill@10,term@17,kill@end"),
        ("changing", "term@3,term@9,term@12,kill@17"),
        ("whole_batch", "term@1,kill@10,term@18"),
        ("two_models", "term@3,kill@10"),
        ("phases", "term@3,term@9,kill@end"),
        ("own_resume", "term@9,term@15"),
        pytest.param("own_steps", "term@9,term@15", marks=pytest.mark.thorough),
        ("accelerate", "term@1,term@4,term@6,term@11,kill@15"),
        ("fabric", "term@3,term@6,kill@16"),
    ],
)
def test_an_interrupted_loop_ends_as_a_straight_one(tmp_path, case, faults):
    if case == "accelerate":
        pytest.importorskip("accelerate")
    straight, cut = run(tmp_path / "a", case), run(tmp_path / "b", case, faults)
    assert json.loads(cut.digest) == json.loads(straight.digest)
    assert (cut.exactness, cut.notices) == ("bitwise", [])


def test_a_summary_writer_without_a_folder_gets_one_curve(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, "logged", "term@2,kill@6")
    [folder] = {path.parent for path in tmp_path.glob("runs/*/events.out.tfevents.*")}
    assert [each.step for each in EventAccumulator(str(folder)).Reload().Scalars("loss")] == list(range(8))


def test_break_saves_a_final_checkpoint_without_the_temporaries(tmp_path):
    assert "finished in an earlier attempt" in run(tmp_path, "numbered", "kill@end").log
    [final] = tmp_path.glob("runs/*/checkpoints/fit0-step000000018-final.ckpt")
    assert final.stat().st_size < 1 << 20


def test_an_error_in_the_loop_saves_no_final_checkpoint(tmp_path):
    outcome = forked.run(
        tmp_path, SCRIPTS / "loop_cases.py", ["failing"], "raise@failing:4", ["checkpoint_every=2steps"]
    )
    assert "a bug at failing:4" in outcome.log
    assert [path.name for path in tmp_path.glob("runs/*/checkpoints/*.ckpt")] == ["fit0-step000000002.ckpt"]


@pytest.mark.parametrize(
    ("case", "fault", "named"),
    [
        ("zipped", "term@3", "zip()"),
        ("filtered", "term@3", "enumerate()"),
        ("asking", "term@3", "next()"),
        ("sparse", "term@3", "The weight table is sparse"),
        ("returning", "kill@end", "with return"),
    ],
)
def test_a_loop_that_loses_its_place_says_why(tmp_path, case, fault, named):
    outcome = run(tmp_path, case, fault)
    assert outcome.exactness == "inexact" and named in outcome.notices[0]


def test_a_script_whose_own_checkpoint_is_newer_still_trains_to_the_end(tmp_path):
    straight, cut = run(tmp_path / "a", "own_resume"), run(tmp_path / "b", "own_resume", "kill@7")
    assert cut.digest == straight.digest
    assert cut.exactness == "inexact" and "range(0, 3), and now range(1, 3)" in cut.notices[0]


@pytest.mark.parametrize("limit", ["epochs", "steps"])
def test_a_continued_run_equals_one_longer_run(tmp_path, limit):
    script = SCRIPTS / "loop_cases.py"
    forked.run(tmp_path / "first", script, ["extended", f"{limit}=2"])
    rest = forked.run(tmp_path / "rest", script, [f"{limit}=4"], continues=tmp_path / "first")
    whole = forked.run(tmp_path / "whole", script, ["extended", f"{limit}=4"])
    assert whole.digest and (rest.digest, rest.exactness) == (whole.digest, "unverified"), rest.log


@pytest.mark.thorough
def test_each_rank_keeps_the_buffers_that_ddp_does_not_send(user):
    command = ["loop_cases.py", "--gpus", 2, "--seed", 1]
    run = user.submit(*command, args=["own_buffer"], faults="term@own_buffer:3")
    straight = user.submit(*command, args=["own_buffer"])
    assert run.wait()["exactness"] == straight.wait()["exactness"] == "bitwise"
    assert_identical(run, straight, 2, every_batch=False)


def past_a_break(folder, style, first, total):
    script, args = SCRIPTS / "loop_cases.py", ["breaking", f"style={style}"]
    forked.run(folder / "first", script, [*args, f"limit={first}"])
    rest = forked.run(folder / "rest", script, [f"limit={total}"], continues=folder / "first")
    assert rest.digest, rest.log
    return rest, forked.run(folder / "whole", script, [*args, f"limit={total}"])


@pytest.mark.parametrize(
    ("style", "first", "total", "step"),
    [
        ("last", 5, 9, 5),
        ("first", 8, 15, 8),
        pytest.param("first", 6, 9, 6, marks=pytest.mark.thorough),
        ("flag", 8, 15, 8),
        pytest.param("flag", 6, 9, 6, marks=pytest.mark.thorough),
        ("each_epoch", 1, 3, 3),
        ("outer", 2, 4, 12),
    ],
)
def test_a_loop_that_a_break_ended_is_continued_from_its_last_step(tmp_path, style, first, total, step):
    rest, whole = past_a_break(tmp_path, style, first, total)
    assert f"from step {step}," in rest.notices[0]
    assert rest.digest == whole.digest
    # A limit in the inner loop might have cut earlier epochs short.
    said = f"limit was {first}" if style in ("first", "flag") else "Nothing shows whether"
    assert rest.exactness == "unverified" and [said in each for each in rest.notices[1:]] == [True]


def test_continuing_past_a_break_that_skipped_code_claims_nothing(tmp_path):
    rest, whole = past_a_break(tmp_path, "skipping", 5, 9)
    assert rest.digest != whole.digest and rest.exactness == "unverified" and "past the break" in rest.notices[-1]


def test_a_resume_from_the_checkpoint_at_a_break_leaves_the_loop_again(tmp_path):
    script, args = SCRIPTS / "loop_cases.py", ["breaking", "style=flag", "limit=8"]
    straight = forked.run(tmp_path / "a", script, args)
    cut = forked.run(tmp_path / "b", script, args, "kill@breaking:left8")
    assert "resuming at step 8" in cut.log and (cut.digest, cut.exactness) == (straight.digest, "bitwise")


@pytest.mark.thorough
def test_two_ranks_are_continued_past_a_break(user):
    options, args = ["loop_cases.py", "--gpus", 2, "--seed", 1], ["breaking", "style=first"]
    first = user.submit(*options, args=[*args, "limit=8"])
    first.wait()
    whole = user.submit(*options, args=[*args, "limit=15"])
    whole.wait()
    [rest] = json.loads(
        user.run("submit", "--from", first.id, "--continue", "--json", "--", "limit=15", env=first.env).stdout
    )
    user.run("wait", rest["id"])
    assert "from step 8," in user.run("status", rest["id"]).stdout
    assert [first.result(rank) for rank in (0, 1)] == [whole.result(rank) for rank in (0, 1)]


@pytest.mark.thorough
def test_the_example_learns_under_python_torchrun_and_hpcjobs(user):
    def held_out(output):
        return [float(each) for each in re.findall(r"held-out loss ([\d.]+)", output)]

    small = ["--steps", 30, "--width", 32, "--layers", 1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    for output in (user.python(EXAMPLE, *small), user.python("-m", *torchrun, EXAMPLE, *small)):
        assert held_out(output)[-1] < held_out(output)[0]
    run = user.submit(EXAMPLE, "--gpus", 1, args=small)
    status = run.wait()
    assert (status["step"], status["total_steps"]) == (30, 30) and "loss" in status["metrics"]
    assert " entries" in user.run("export", run.id, "--out", "gpt.pt").stdout


@pytest.mark.thorough
def test_rehearse(user):
    result = user.run("rehearse", "loop_cases.py", "--local", "--", "usual", env={"OUT": str(user.folder)})
    assert result.stdout.splitlines()[0] == "exact"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_an_earlier_epochs_workers_end_without_the_garbage_collector(tmp_path):
    assert "'children': [1, 1, 1]" in forked.run(tmp_path, SCRIPTS / "resume_cases/fresh_workers.py").digest

"""Memory checkpoints and sharded state, on two nodes of two ranks."""

import pytest

from support.user import User, assert_identical, until

pytestmark = pytest.mark.thorough
COMMAND = ["wide.py", "--nodes", 2, "--gpus", 2, "--cpus", 1, "--seed", 7, "--checkpoint-every", "1h"]
COMMAND += ["--set", "memory_checkpoints=3steps"]


def left_alone(tmp_path, *traits, steps):
    (tmp_path / "straight").mkdir()
    run = User(tmp_path / "straight").submit(*COMMAND, args=traits, steps=steps)
    run.wait()
    return run


def resumes(run):
    return [(event["step"], event["from_memory"]) for event in run.events("fit_started")[1:]]


def test_rank_0_is_killed_with_nothing_on_the_disk_and_then_in_a_copy(lab, researcher, tmp_path):
    run = researcher.submit(*COMMAND, faults="kill@batch:8,kill@copy:15", faulty_rank=0)
    assert run.wait()["exactness"] == "bitwise"
    assert run.events("checkpoint_saved")[0]["attempt"] == 2
    # The second node may have finished its copy.
    assert resumes(run) in ([(6, True), (12, True)], [(6, True), (15, True)])
    assert len(run.events("allocation_started")) == 1
    assert_identical(run, left_alone(tmp_path, steps=20), 4, every_batch=False)
    until(lambda: not researcher.processes(), "the last process, and so its memory, to be gone")


def test_fsdp2_through_a_preemption_and_a_kill_and_then_on_three_ranks(lab, researcher, tmp_path):
    run = researcher.submit(*COMMAND, args=["fsdp2"], faults="kill@batch:95", steps=100, slow_attempts=1)
    run.until_training()
    lab.preempt()
    assert run.wait()["exactness"] == "bitwise" and run.causes() == ["preempted", "rank_killed", "finished"]
    assert resumes(run)[1] == (93, True)
    assert_identical(run, left_alone(tmp_path, "fsdp2", steps=100), 4, every_batch=False)

    options = ["--from", run.id, "--continue", "--nodes", 3, "--gpus", 1]
    [longer] = researcher.json("submit", *options, env=run.env | {"STEPS": "110"})
    researcher.run("wait", longer["id"])
    [status] = researcher.json("status", longer["id"])
    assert (status["step"], status["exactness"]) == (110, "inexact")
    assert "resuming at step 100" in researcher.run("logs", longer["id"]).stdout

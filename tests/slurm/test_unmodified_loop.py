"""A loop with no line of ours, on two nodes with two ranks each, through real faults."""

import os
import signal

import pytest

from support.user import User, assert_identical

SIZE = ["--nodes", 2, "--gpus", 2, "--cpus", 1, "--seed", 7]


@pytest.mark.parametrize("has_a_dead_node", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_it_ends_as_one_that_was_left_alone(lab, researcher, tmp_path, has_a_dead_node):
    causes = ["preempted", "time_limit", "rank_killed", *["node_lost"] * has_a_dead_node]
    options = [*SIZE, "--checkpoint-every", "5steps"]
    run = researcher.submit("unmodified.py", *options, slow_attempts=len(causes), steps=200)
    run.until_training(1, batches=12)
    status = run.status()
    assert "found at unmodified.py:" in status["loop"] and status["total_steps"] == 200 and status["metrics"]["loss"]
    lab.preempt()
    run.until_training(2)
    lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
    run.until_training(3, batches=8)
    os.kill(run.rank_pid(3), signal.SIGKILL)
    if has_a_dead_node:
        run.until_training(4, batches=8)
        with lab.dead(run.events("attempt_started")[-1]["hosts"][1], "kill-node"):
            run.wait()
    status = run.wait()
    assert (status["exactness"], run.causes()) == ("bitwise", [*causes, "finished"]), status["notices"]
    assert status["steps_redone"] <= 6 * (1 + has_a_dead_node)
    (tmp_path / "straight").mkdir()
    straight = User(tmp_path / "straight").submit("unmodified.py", *SIZE, "--set", "find_loops=false", steps=200)
    straight.wait()
    assert_identical(run, straight, ranks=4, every_batch=False)

"""An unmodified Trainer script on two nodes of two ranks, through each kind of fault."""

import os
import signal

import pytest

from support.user import User, assert_identical, with_transformers

LONG = ["hf_cases.py", "--nodes", 2, "--gpus", 2, "--seed", 7, "--cpus", 1]
pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    run = User(tmp_path_factory.mktemp("straight"), **with_transformers(5)).submit(*LONG, args=["long"])
    run.wait()
    return run


@pytest.fixture
def start(researcher):
    researcher.env |= with_transformers(5)

    def submit(*options, **env):
        run = researcher.submit(*LONG, *options, args=["long"], **env)
        run.until_training()
        return run

    return submit


def assert_unharmed(run, straight, causes, most_redone=0):
    status = run.wait()
    assert run.causes() == [*causes, "finished"] and status["steps_redone"] <= most_redone
    assert (status["step"], status["exactness"]) == (60, "bitwise")
    assert_identical(run, straight, ranks=4, every_batch=most_redone == 0)


@pytest.mark.parametrize("partition", ["batch", "spot"])
def test_preemption(lab, start, straight, partition):
    run = start("--partition", partition, slow_attempts=1)
    lab.preempt()
    assert_unharmed(run, straight, ["preempted"])


def test_the_time_limit(lab, start, straight):
    run = start("--time", "2m", slow_attempts=1, slow_step=3)
    assert_unharmed(run, straight, ["time_limit"])


def test_a_killed_rank_and_a_dead_node(lab, start, straight):
    run = start("--checkpoint-every", "5steps", slow_attempts=2)
    run.until_training(1, batches=8)
    os.kill(run.rank_pid(3), signal.SIGKILL)
    run.until_training(2, batches=8)
    lab.control("kill-node", node := run.events("allocation_started")[0]["hosts"][1])
    try:
        assert_unharmed(run, straight, ["rank_killed", "node_lost"], most_redone=2 * 5)
    finally:
        lab.control("start-node", node)

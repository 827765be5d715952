"""Every way in which a job ends, on two nodes of two ranks."""

import os
import signal

import pytest

from support.user import assert_identical, until

thorough = pytest.mark.thorough


def assert_unharmed(run, straight, causes, most_redone=0):
    status = run.wait()
    assert run.causes() == [*causes, "finished"]
    assert status["steps_redone"] <= most_redone
    assert status["step"] == straight.status()["step"]
    assert run.why()["cause"] == causes[-1]
    assert_identical(run, straight, ranks=4, every_batch=most_redone == 0)
    until(lambda: not run.user.processes(), "the last process to leave", timeout=20)
    return status


# With cgroup tracking, onset and the habits go through these too.
@pytest.mark.parametrize(
    ("lab", "partition"),
    [
        pytest.param("cgroup", "batch", marks=thorough),
        pytest.param("cgroup", "spot", marks=thorough),
        ("linuxproc", "batch"),
        pytest.param("linuxproc", "spot", marks=thorough),
    ],
    indirect=["lab"],
)
def test_preemption(lab, steady, straight, partition):
    run = steady("--partition", partition)
    lab.preempt()
    assert_unharmed(run, straight, ["preempted"])
    assert len({event["job_id"] for event in run.events("allocation_started")}) == 1


@pytest.mark.parametrize("times", [1, pytest.param(2, marks=thorough)])
def test_the_time_limit_over_several_allocations(lab, steady, straight, times):
    # A stop may have to wait for two slow saves, which is more than the 15 s that it gets unmeasured.
    run = steady("--time", "1m", "--checkpoint-every", "5steps", slow_attempts=times, slow_disk=8)
    assert_unharmed(run, straight, ["time_limit"] * times)
    assert "TIMEOUT" not in lab.slurm("sacct", "-nPXD", "-j", run.job_id, "-oState")


@thorough
def test_a_site_that_forbids_requeue_gets_new_jobs(lab, steady, straight):
    run = steady("--set", "requeue=false", "--partition", "spot", slow_attempts=2)
    assert len(lab.queue()) == 2, "a successor waits from the start"
    lab.preempt()
    run.until_training(attempt=2)
    lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
    assert_unharmed(run, straight, ["preempted", "time_limit"])
    assert len({event["job_id"] for event in run.events("allocation_started")}) == 3
    until(lambda: not lab.queue(), "the last successor to be withdrawn", timeout=20)


def test_killed_processes_restart_inside_the_allocation(lab, steady, straight):
    run = steady("--checkpoint-every", "5steps", slow_attempts=3)
    for attempt, rank in ((1, 3), (2, 0)):
        run.until_training(attempt, batches=8)
        os.kill(run.rank_pid(rank), signal.SIGKILL)
    run.until_training(3, batches=8)
    [launcher] = [process.ppid() for process in run.user.processes() if process.pid == run.rank_pid(2)]
    os.kill(launcher, signal.SIGKILL)
    assert_unharmed(run, straight, ["rank_killed"] * 3, most_redone=3 * 5)
    assert len(run.events("allocation_started")) == 1
    assert run.events("attempt_ended")[0]["detail"] == "rank 3 on n2 was killed by SIGKILL"


@thorough
@pytest.mark.parametrize("which", [0, 1], ids=["first", "second"])
def test_a_dead_node(lab, steady, straight, which):
    run = steady("--checkpoint-every", "5steps")
    run.until_training(batches=8)
    node = run.events("allocation_started")[0]["hosts"][which]
    lab.control("kill-node", node)
    try:
        assert_unharmed(run, straight, ["node_lost"], most_redone=5)
        assert node not in run.events("allocation_started")[1]["hosts"]
    finally:
        lab.control("start-node", node)


@thorough
def test_a_second_signal_during_a_save(lab, steady, straight):
    run = steady(slow_disk=2)
    lab.preempt()
    run.until(lambda: any(record.get("flushing") for record in run.records("process")), "a save")
    lab.slurm("scancel", "--full", "--signal=USR1", run.job_id)
    for rank in range(4):
        os.kill(run.rank_pid(rank), signal.SIGTERM)
    assert_unharmed(run, straight, ["preempted"])


@thorough
def test_storage_too_slow_for_the_warning_costs_one_interval_and_says_so_first(lab, steady, straight):
    # `spot` gives five seconds. A save takes seven, and fifty steps take ten.
    run = steady("--partition", "spot", "--checkpoint-every", "50steps", slow_disk=7)
    run.until(lambda: run.events("notice"), "a warning")
    assert "take longer than the 5 s of warning" in run.status()["notices"][0]
    lab.preempt()
    assert assert_unharmed(run, straight, ["preempted"], most_redone=50)["steps_redone"] > 0

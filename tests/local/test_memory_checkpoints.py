"""Crashes that cost only the steps since the last copy in memory."""

import re

import pytest

from support.user import assert_identical, until

thorough = pytest.mark.thorough
IN_MEMORY = ["--seed", 7, "--checkpoint-every", "1h", "--set", "memory_checkpoints=3steps"]


def resumes(run):
    return [(event["step"], event["from_memory"]) for event in run.events("fit_started")[1:]]


@pytest.mark.parametrize(
    ("layout", "traits"),
    [
        pytest.param(["--nodes", 2, "--gpus", 2], [], marks=thorough),
        # It is too large to send, so the other nodes get their copies only when they need them.
        pytest.param(["--nodes", 3, "--gpus", 1], ["large_buffer"], marks=thorough),
        (["--gpus", 2], ["start_hook", "validates"]),
    ],
    ids=str,
)
def test_a_kill_goes_back_to_the_last_whole_copy(user, layout, traits):
    command = ["wide.py", *layout, *IN_MEMORY]
    faults = "kill@batch:5,kill@batch:11,kill@copy:18"
    run = user.submit(*command, args=traits, faults=faults, faulty_rank=int("large_buffer" not in traits))
    straight = user.submit(*command, args=traits)
    status = run.wait()
    straight.wait()
    # A second node with a copy may have finished the one in which the first lost a rank.
    # On three ranks an epoch ends at step 16, and an attempt's first such pause has a copy too.
    last = (16,) if "large_buffer" in traits else (15,) if traits else (15, 18)
    assert resumes(run) in [[(3, True), (9, True), (step, True)] for step in last]
    assert (status["exactness"], status["notices"]) == ("bitwise", [])
    assert_identical(run, straight, run.events("attempt_started")[0]["world_size"], every_batch=False)


@thorough
def test_progress_in_memory_counts_and_reaches_the_disk_when_the_run_fails(user):
    run = user.submit("wide.py", *IN_MEMORY, "--set", "max_restarts=1", faults="kill@batch:4,kill@batch:8,bug@batch:14")
    run.wait("failed")
    assert run.causes() == ["rank_killed", "rank_killed", "script_error", "script_error"]
    last = run.events("checkpoint_saved")[-1]
    assert last["step"] >= 12
    run.resume(faults="")
    straight = user.submit("wide.py", *IN_MEMORY)
    run.wait(), straight.wait()
    assert resumes(run)[-1] == (last["step"], False)
    assert_identical(run, straight, 1, every_batch=False)


@thorough
def test_a_launcher_writes_its_copy_as_it_leaves(user):
    command = ["wide.py", "--nodes", 2, "--gpus", 2, *IN_MEMORY]
    run = user.submit(*command, "--set", "max_attempts=1", faults="kill@batch:8")
    run.wait("stopped")
    assert [(each["step"], each["from_memory"]) for each in run.events("checkpoint_saved")] == [(6, True)]
    until(lambda: not user.processes(), "the last process, and so its memory, to be gone")
    run.resume("--set", "max_attempts=2")
    straight = user.submit(*command)
    assert run.wait()["exactness"] == straight.wait()["exactness"] == "bitwise"
    assert resumes(run) == [(6, False)]
    assert_identical(run, straight, 4, every_batch=False)


@thorough
def test_by_default_the_interval_follows_the_cost(user):
    run = user.submit("steady.py", args=[10**6], slow_attempts=1, hpcjobs_debug=1)
    pattern = r"a stall of (\S+) s, the next in (\S+) s"
    until(lambda: len(re.findall(pattern, run.logs())) >= 3, "three memory checkpoints")
    stalls, intervals = zip(*(map(float, each) for each in re.findall(pattern, run.logs())[:3]), strict=True)
    assert intervals[2] == pytest.approx(max(sorted(stalls)[1] / 0.004, 2), abs=0.1)
    assert re.search(r"in memory +a checkpoint of step \d+", user.run("status", run.id).stdout)

"""The quickest way to a next allocation: successors, several partitions, and a limit that Slurm may shorten."""

import contextlib
import json

import pytest

from support.user import until
from support.waiter import WAITER, finish

pytestmark = pytest.mark.thorough
slow_requeues = pytest.mark.parametrize("lab", ["default-timeouts"], indirect=True)


@pytest.fixture
def waiter(researcher):
    researcher.without_torch().write("job.py", WAITER)

    def start(*options):
        run = researcher.submit("job.py", "--gpus", 1, *options)
        environment_of(run, 1)
        return run

    return start


def environment_of(run, attempt):
    """Wait for that attempt's script to run."""
    text = run.until(lambda: "".join(path.read_text() for path in run.out.glob(f"{attempt}-*")), "an attempt")
    return json.loads(text)


def warn(lab, run):
    lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)


def jobs_of(run):
    return [event["job_id"] for event in run.events("allocation_started")]


@contextlib.contextmanager
def closed(lab, partition):
    lab.slurm("scontrol", "update", f"PartitionName={partition}", "State=DOWN")
    try:
        yield
    finally:
        lab.slurm("scontrol", "update", f"PartitionName={partition}", "State=UP")


@slow_requeues
@pytest.mark.parametrize("partition", ["spot", "batch"], ids=["requeued-by-slurm", "with-a-grace-time"])
def test_where_a_requeue_is_slow_a_successor_goes_on(lab, waiter, partition):
    run = waiter("--partition", partition, "--set", "setup=export SET_UP=${SET_UP}once")
    warn(lab, run)
    assert environment_of(run, 2)["SET_UP"] == "once"
    lab.preempt()
    assert "SLURM_RESTART_COUNT" not in environment_of(run, 3)
    assert run.status()["state"] == "running"
    finish(run)
    assert run.causes() == ["time_limit", "preempted", "finished"] and len(set(jobs_of(run))) == 3
    until(lambda: not lab.queue(), "an empty queue", timeout=60)


@slow_requeues
def test_a_cancel_of_the_successor_of_a_requeued_job_cancels_the_run(lab, waiter):
    run = waiter("--partition", "spot")
    urgent = lab.preempt(600)
    run.until(lambda: f"{urgent} RUNNING" in lab.queue(), "the preemption")
    assert run.events("superseded") and run.status()["state"] == "restarting"
    lab.slurm("scancel", urgent, run.events("submitted")[-1]["job_id"])
    run.wait("cancelled")


@slow_requeues
@pytest.mark.parametrize("why", ["submit limit", "prefer_successor=false", "mail=me@localhost", "by hand"])
def test_the_job_is_requeued_all_the_same(lab, waiter, why):
    until(lambda: not lab.queue(), "an empty queue")
    with lab.submit_limit(1) if why == "submit limit" else contextlib.nullcontext():
        run = waiter(*(["--set", why] if "=" in why else []))
        lab.slurm("scontrol", "requeue", run.job_id) if why == "by hand" else warn(lab, run)
        run.until(lambda: lab.queue() == [f"{run.job_id} PENDING"], "the requeue")
    assert len(run.events("submitted")) == 1 and run.status()["state"] == "restarting"


@pytest.mark.parametrize("options", [(), ("--set", "requeue=false")], ids=["requeues", "successors"])
def test_each_allocation_may_be_in_any_of_the_partitions(lab, waiter, options):
    def partition():
        return lab.slurm("squeue", "-h", "-j", run.job_id, "-o%P").strip()

    with closed(lab, "batch"):
        run = waiter("--partition", "spot,batch", *options)
        assert partition() == "spot"
    with closed(lab, "spot"):
        lab.preempt()
        environment_of(run, 2)
        assert partition() == "batch"
    with closed(lab, "batch"):
        warn(lab, run)
        environment_of(run, 3)
        assert partition() == "spot"
    finish(run)
    assert run.causes() == ["preempted", "time_limit", "finished"]
    assert len(set(jobs_of(run))) == (3 if options else 1)


def test_a_shortened_allocation_is_used_to_its_end_and_the_next_is_whole_again(lab, researcher, waiter):
    def limit():
        return lab.slurm("squeue", "-h", "-j", run.job_id, "-o%l").strip()

    reservation = ["ReservationName=soon", "StartTime=now+115", "Duration=600", "Nodes=ALL", "Users=daemon"]
    lab.slurm("scontrol", "create", *reservation)
    try:
        run = waiter("--time", "2h", "--time-min", "1m")
        assert limit() == "1:00"
    finally:
        lab.slurm("scontrol", "delete", "ReservationName=soon")
    environment_of(run, 2)
    assert limit() == "2:00:00"
    finish(run)
    assert run.causes() == ["time_limit", "finished"]
    # The lead for a limit of two hours would have stopped it at once.
    assert run.events("attempt_ended")[0]["time"] - run.events("allocation_started")[0]["since"] > 30
    assert "--time is only" in researcher.run("submit", "job.py", "--time", "1h", "--time-min", "2h", status=2).stderr

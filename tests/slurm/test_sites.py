"""What other sites' settings and outages do to a healthy run: nothing."""

import signal
import subprocess

import pytest

from support.user import assert_identical, stand_ins, until

thorough = pytest.mark.thorough
# The first attempt runs until it is told to stop, and then takes as long as its argument says to save.
JOB = """
import hpcjobs, sys, time
here = hpcjobs.context()
print("up")
while here.attempt == 1 and not here.should_stop:
    time.sleep(0.05)
time.sleep(float(sys.argv[1]) if here.attempt == 1 and sys.argv[1:] else 0)
"""


@pytest.fixture
def person(researcher):
    researcher.without_torch().write("job.py", JOB)
    return researcher


def started(person, *options, **more):
    run = person.submit("job.py", *options, **more)
    run.until(lambda: "up" in run.logs(), "the script")
    return run


def ends_unwatched(run):
    """No command from the login node helps it along."""
    until(lambda: run.events("ended"), "the run to end", timeout=90)
    return run.wait()


def test_a_cancelling_partition_and_a_save_that_outlasts_the_warning(lab, person):
    run = started(person, "--partition", "cancel", args=[600])
    lab.preempt()
    ends_unwatched(run)
    assert run.causes() == ["preempted", "finished"]
    until(lambda: not lab.queue(), "the last successor to be withdrawn", timeout=20)


def test_a_cancelling_partition_and_a_preemption_during_set_up(lab, person):
    person.write("quick.py", "")
    person.write("job.yaml", "script: quick.py\nsetup: ['[ -e again ] || { touch again; sleep 600; }']\n")
    run = person.submit("job.yaml", "--partition", "cancel")
    until((person.project / "again").exists, "the set-up")
    lab.preempt()
    ends_unwatched(run)


def test_neither_a_failing_nor_a_cancelled_set_up_queues_jobs_for_ever(lab, person):
    person.write("job.yaml", "script: job.py\nsetup: ['touch setting-up; [ -e fail ] || sleep 600', 'false']\n")
    run = person.submit("job.yaml", "--partition", "cancel")
    until((person.project / "setting-up").exists, "the set-up")
    person.write("fail", "")
    lab.slurm("scancel", run.events("submitted")[0]["job_id"])
    run.wait("cancelled")
    until(lambda: not lab.queue(), "an empty queue", timeout=30)
    run.resume()
    run.wait("failed")
    assert run.why()["cause"] == "setup_failed" and len(run.events("submitted")) == 4


def test_a_job_that_is_cancelled_by_the_site_with_no_successor_is_picked_up(lab, person):
    with lab.submit_limit(1):
        run = started(person, "--partition", "cancel", args=[600])
        lab.preempt()
        until(lambda: not lab.queue(), "the job to be killed")
    run.wait()
    assert run.causes() == ["preempted", "finished"]


@pytest.mark.thorough
def test_a_controller_that_is_away_at_the_hand_over(lab, person):
    run = started(person)
    with lab.controller_away():
        run.supervisor().send_signal(signal.SIGUSR1)
        run.until(lambda: run.events("hand_over_failed") or run.events("ended"), "the hand-over to fail")
    ends_unwatched(run)
    assert run.causes() == ["time_limit", "finished"]


def test_a_full_submit_limit_is_told_and_the_next_command_goes_on(lab, person):
    with lab.submit_limit(1):
        run = started(person, "--set", "requeue=false")
        assert "sacctmgr show" in person.run("submit", "job.py", status=2).stderr
        run.until(lambda: "No job could be queued" in " ".join(run.status()["notices"]), "a notice")
        lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
        until(lambda: not lab.queue(), "the job to give up")
        full = stand_ins(person, sbatch="echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1")
        [status] = person.json("status", env=full)
        assert status["state"] == "restarting" and "no job could be queued yet" in status["reason"]
        command = [*person.command, "status"]
        for look in [
            subprocess.Popen(command, env=person.env, stdout=subprocess.DEVNULL, cwd="/", **person.account)
            for _ in range(3)
        ]:
            assert look.wait() == 0
        ends_unwatched(run)
    assert run.causes() == ["time_limit", "finished"] and len(run.events("submitted")) == 2


@pytest.mark.thorough
def test_a_suspended_job_is_shown_and_its_time_is_not_training(lab, steady, straight):
    run = steady("--set", "max_total_time=10m", slow_attempts=1)
    lab.slurm("scontrol", "suspend", run.job_id)
    until(lambda: run.user.json("report", run.id)[0]["seconds"].get("suspended", 0) > 12, "a while", timeout=40)
    assert run.status()["suspended"] and run.status()["steps_per_second"] is None
    assert " suspended " in run.user.run("status").stdout and run.why()["cause"] == "suspended"
    lab.slurm("scontrol", "resume", run.job_id)
    run.until_training(batches=len(run.records("batch")) + 10)
    run.user.run("cancel", run.id)
    [report] = run.user.json("report", run.id)
    # A step takes little more than 0.2 s.
    assert report["seconds"]["suspended"] > 8 and report["seconds"]["training"] < 0.2 * report["step"] + 7
    run.resume("--wait")
    assert_identical(run, straight, ranks=4)


def test_a_suspended_job_is_cancelled_at_the_first_try(lab, person):
    run = started(person)
    lab.slurm("scontrol", "suspend", run.job_id)
    assert "is cancelled" in person.run("cancel", run.id).stdout
    assert not lab.queue()


@thorough
@pytest.mark.parametrize("lab", ["gang"], indirect=True)
def test_a_preemption_by_suspension_is_not_blamed_for_the_next_fault(lab, person):
    run = started(person, "--partition", "suspend", "--nodes", 3, "--gpus", 0, "--cpus", 32)
    urgent = lab.preempt(seconds=300)
    until(lambda: f"{run.job_id} SUSPENDED" in lab.queue(), "the suspension")
    lab.slurm("scancel", urgent)
    until(lambda: f"{run.job_id} RUNNING" in lab.queue(), "the job to go on")
    next(process for process in person.processes() if process.info["environ"].get("SLURM_STEP_ID")).children()[0].kill()
    run.wait()
    assert run.causes() == ["rank_killed", "finished"] and len(run.events("allocation_started")) == 1


def test_a_requeue_by_hand_is_not_called_a_preemption(lab, person):
    run = started(person)
    lab.slurm("scontrol", "requeuehold", run.job_id)
    until(lambda: f"{run.job_id} PENDING" in lab.queue(), "the requeue")
    why = run.why()
    assert why["cause"] == "requeued" and "put it on hold" in why["summary"] and "scontrol release" in why["next_step"]
    lab.slurm("scontrol", "release", run.job_id)
    run.wait()


def test_a_job_that_was_once_preempted_does_not_come_back_after_its_end(lab, person):
    run = started(person)
    lab.preempt()
    run.wait()
    until(lambda: not lab.queue(), "an empty queue", timeout=30)
    assert "already" not in (run.folder / f"logs/job-{run.job_id}.log").read_text()


@pytest.mark.parametrize("signals", ["INT INT", "HUP"])
def test_an_interrupted_sweep_leaves_nothing(lab, person, signals):
    first, *more = signals.split()
    sbatch = f'$REAL "$@"; [ "$(squeue -h | wc -l)" -lt 3 ] || kill -{first} $PPID'
    scancel = "".join(f"kill -{name} $PPID; " for name in more) + '$REAL "$@"'
    env = stand_ins(person, sbatch=sbatch, scancel=scancel)
    person.run("submit", "job.py", "--sweep", "seed=1,2,3,4,5", env=env, status=1)
    assert person.json("status") == [] and not lab.queue()


def test_a_sweep_whose_submit_was_killed_starts_only_when_it_is_resumed(lab, person):
    person.write("job.py", "")
    sbatch = '[ "$(squeue -h | wc -l)" -lt 2 ] || exec kill -9 $PPID; $REAL "$@"'
    person.run("submit", "job.py", "--sweep", "seed=1,2,3", env=stand_ins(person, sbatch=sbatch), status=-9)
    runs = person.json("status")
    assert [run["state"] for run in runs] == ["pending", "pending", "failed"]
    assert lab.slurm("squeue", "-h", "-o%r").split() == ["JobHeldUser"] * 2
    assert {person.json("why", run["id"])["cause"] for run in runs} == {"submit_interrupted"}
    person.run("resume", "job", "--wait")

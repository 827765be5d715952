"""Runs that share jobs, on the lab cluster."""

import os
import signal

import pytest

from support.network import NetworkFolder
from support.simulated import give_gpus
from support.trials import job_supervisors, most_at_once, notes, sweep, training, weights
from support.user import SCRIPTS, User, until

thorough = pytest.mark.thorough


def slowed(user):
    (slow := user.make_folder(user.folder / "out-1") / "slow").touch()
    return slow


def end_unwatched(runs, timeout=240):
    """No command from the login node helps them along."""
    for run in runs:
        until(lambda run=run: run.events("ended"), f"the end of {run.id}", timeout)


def all_jobs(runs):
    return {event["job_id"] for run in runs for event in run.events("allocation_started")}


def attempts_begun(runs):
    return sum(len(run.events("fit_started")) for run in runs)


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=[thorough, pytest.mark.timeout(2400)])])
def test_a_sweep_finishes_in_a_few_jobs_through_faults(lab, researcher, tmp_path, count):
    """Under a limit of 10 jobs. Each run's weights are those of the same run in a job of its own."""
    is_full, slow = count > 10, slowed(researcher)
    options = ["--gpus", 1, "--seed", 7, "--set", "max_restarts=10"]
    longer = ["--epochs", 9 if is_full else 90]
    with lab.submit_limit(10):
        runs = sweep(
            researcher, range(count), *options, "--pack", 2, *([] if is_full else ["--at-once", 4]), args=longer
        )
        jobs = {line.split()[0] for line in lab.queue()}
        at_once = 2 * len(jobs)
        assert len(jobs) == (4 if is_full else 2)
        first = training(runs, at_once)
        for _ in range(2 if is_full else 1):
            begun = attempts_begun(runs)
            lab.preempt()
            until(lambda begun=begun: attempts_begun(runs) >= begun + at_once, "the runs to come back")
        assert all(run.causes()[0] == "preempted" for run in first)
        assert not any(each["steps_redone"] for each in researcher.json("status", "last"))
        if is_full:
            node = next(run for run in runs if run.status()["state"] == "running").events("attempt_started")[-1][
                "hosts"
            ][0]
            with lab.dead(node):
                until(lambda: any("node_lost" in run.causes() for run in runs), "its runs to go on elsewhere")
        job_supervisors(researcher)[0].kill()
        slow.unlink()
        end_unwatched(runs, 1200)
        until(lambda: not lab.queue(), "the jobs to give their GPUs back")
    statuses = researcher.json("status", "last")
    assert {(each["state"], each["exactness"]) for each in statuses} == {("completed", "bitwise")}
    assert len(jobs | all_jobs(runs)) <= 6 and "node_lost" in {cause for run in runs for cause in run.causes()}
    print(f"{count} runs in {len(jobs | all_jobs(runs))} jobs, {sum(each['attempts'] for each in statuses)} attempts")

    (tmp_path / "alone").mkdir()
    chosen = range(count) if is_full else (0, count - 1)
    user = User(tmp_path / "alone")
    alone = sweep(user, chosen, *options, "--at-once", 2, args=longer)
    user.run("wait", "last")
    assert [weights(runs[n]) for n in chosen] == list(map(weights, alone))


@pytest.mark.simulated_gpu
def test_a_whole_node_is_filled_and_a_run_that_is_squeezed_out_is_not_blamed(lab, researcher):
    """Two of these runs fit a GPU, and it is given three. Then come runs that do not fit even alone."""
    user, slow = give_gpus(researcher), slowed(researcher)
    user.env |= {"SIMULATED_GPU_MIB": "100", "HPCJOBS_DEVICE": "cuda"}
    options = ["--gpus", 1, "--pack", 3, "--set", "sbatch.exclusive=true", "--set", "max_restarts=0"]
    runs = sweep(user, range(10), *options, args=["--mib", 40, "--epochs", 20])
    assert len(lab.queue()) == 1
    training(runs, 8)
    until(lambda: sum("squeezed" in run.causes() for run in runs) >= 2, "two runs to be squeezed out")
    assert {note.gpu for run in runs for note in notes(run, "began")} == {"0", "1", "2", "3"}
    slow.unlink()
    user.run("wait", "last")
    assert {cause for run in runs for cause in run.causes()} == {"squeezed", "finished"}

    rows = user.json("report", "last")
    seconds = lab.slurm("sacct", "-nPX", "-j", runs[0].job_id, "-oElapsedRaw").strip()
    assert 3600 * sum(row["gpu_hours"] for row in rows) == pytest.approx(4 * int(seconds), abs=4 * 4)
    assert "has used up to 40.1 MiB of its GPU's 100 MiB" in user.run("report", "last").stdout

    runs = sweep(user, [0, 1], "--gpus", 1, "--pack", 2, args=["--mib", 200])
    user.run("wait", "last", status=1)
    assert {(run.causes()[-1], run.why()["cause"]) for run in runs} == {("script_error", "gpu_memory")}


@thorough
@pytest.mark.parametrize("how", ["the time limit", "a cancelling partition", "a full cluster"])
def test_one_job_goes_on_by_itself_after(lab, researcher, how):
    slow = slowed(researcher)
    options = {"the time limit": ["--time", 1], "a cancelling partition": ["-p", "cancel"]}.get(how, ["-p", "spot"])
    runs = sweep(researcher, range(3), "--gpus", 1, "--pack", 3, *options, args=["--epochs", 60])
    training(runs, 3)
    if how != "the time limit":
        lab.preempt(5)
    training(runs, 3, attempt=2)
    slow.unlink()
    end_unwatched(runs)
    assert {tuple(run.causes()) for run in runs} == {("time_limit" if "time" in how else "preempted", "finished")}
    until(lambda: not lab.queue(), "an empty queue")


@thorough
def test_scancel_of_one_job_costs_no_run_and_of_all_cancels_the_sweep(lab, researcher):
    slow = slowed(researcher)
    runs = sweep(researcher, range(3), "--gpus", 1, "--pack", 1, "--at-once", 2, args=["--epochs", 100])
    one, other = training(runs, 2)
    researcher.slurm("scancel", one.job_id)
    until(lambda: len(lab.queue()) == 1, "the job to leave")
    assert one.status()["state"] == "restarting" and len(lab.queue()) == 1
    researcher.slurm("scancel", other.job_id)
    until(lambda: not lab.queue(), "an empty queue")
    assert [each["state"] for each in researcher.json("status", "last")] == ["cancelled"] * 3 and not lab.queue()
    slow.unlink()
    researcher.run("resume", "last", "--mem", "2G", "--wait", env=one.env)
    assert most_at_once(runs) == 2 and not one.status()["steps_redone"]


@thorough
def test_status_brings_back_the_only_job_with_the_environment_of_the_submit(lab, researcher):
    slow = slowed(researcher)
    runs = sweep(researcher, range(3), "--gpus", 1, "--pack", 2, "--at-once", 2, args=["--epochs", 100])
    training(runs, 2)
    job_supervisors(researcher)[0].kill()
    until(lambda: not lab.queue(), "an empty queue")
    slow.unlink()
    researcher.run("wait", "last")
    assert len(all_jobs(runs)) == 1 and all(notes(run, "ended") for run in runs)


@thorough
def test_a_cancel_takes_the_jobs_out_of_the_queue(lab, researcher):
    runs = sweep(researcher, range(4), "--gpus", 1, "--pack", 2, "--set", "sbatch.begin=now+1hour")
    assert len(lab.queue()) == 2
    until(lambda: "(BeginTime)" in runs[0].status()["reason"], "Slurm's reason")
    researcher.run("cancel", "last")
    until(lambda: not lab.queue(), "an empty queue", timeout=10)


@thorough
@pytest.mark.parametrize("how", [("--pack", 2), ("--at-once", 3), ()], ids=["packed", "capped", "limited"])
def test_halving_needs_no_process_on_the_login_node(lab, researcher, how):
    with lab.submit_limit(4):
        runs = sweep(researcher, range(8, -1, -1), "--gpus", 1, "--halving", "val/loss:min", *how)
        until(lambda: notes(runs[-1], "ended") and not lab.queue(), "the winner, and an empty queue")
    researcher.run("wait", "last", "--timeout", 0)
    assert [each["state"] for each in researcher.json("status", "last")].count("paused") >= 7


@thorough
@pytest.mark.parametrize("how", [("--pack", 1), ()], ids=["packed", "apart"])
def test_a_node_that_remembers_a_paused_run_sees_that_it_is_promoted(lab, researcher, how):
    """Each job has a node to itself, and its client of the network file system caches what is absent."""
    options = ["--gpus", 1, "--mem", "40G", "--at-once", 3, "--halving", "val/loss:min", "--rungs", 4, *how]
    with NetworkFolder(lab, researcher, researcher.home):
        runs = sweep(researcher, range(18), *options)
        until(lambda: not lab.queue(), "an empty queue")
    assert all(notes(run, "ended") for run in runs[:6])


@thorough
def test_a_run_whose_own_supervisor_is_killed_does_not_disturb_its_neighbour(lab, researcher):
    slow = slowed(researcher)
    runs = sweep(researcher, range(2), "--gpus", 1, "--pack", 2, args=["--epochs", 100])
    training(runs, 2)
    [job] = job_supervisors(researcher)
    [victim] = [
        each for each in job.children() if each.cwd() == str(runs[0].folder) and each.cmdline() == job.cmdline()
    ]
    os.kill(victim.pid, signal.SIGKILL)
    training(runs, 1, attempt=2)
    slow.unlink()
    end_unwatched(runs)
    assert [run.causes() for run in runs] == [["node_lost", "finished"], ["finished"]]


@thorough
def test_the_tasks_of_a_batch_file_with_srun_share_a_job_and_resume(lab, researcher):
    slow = slowed(researcher)
    researcher.without_torch().write("trial.py", (SCRIPTS / "trial.py").read_text())
    researcher.write(
        "array.sbatch",
        "#!/bin/bash\n#SBATCH --array=0-2\n#SBATCH --gres=gpu:1\n#SBATCH -c 1\n"
        "srun python trial.py --n $SLURM_ARRAY_TASK_ID --epochs 60\n",
    )
    runs = researcher.submit_group("array.sbatch", "--pack", 3)
    training(runs, 3)
    lab.preempt()
    training(runs, 3, attempt=2)
    slow.unlink()
    end_unwatched(runs)
    assert {(each["state"], each["exactness"], each["steps_redone"]) for each in researcher.json("status", "last")} == {
        ("completed", "bitwise", 0)
    }
    assert len(all_jobs(runs)) == 1

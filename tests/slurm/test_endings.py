"""Runs that end early, and stay ended until they are resumed."""

import json
import signal
import subprocess

import pytest

from support.user import assert_identical, until


def assert_saved_and_gone(lab, run):
    status = run.wait("cancelled")
    until(lambda: not lab.queue() and not run.user.processes(), "the job to leave", timeout=30)
    assert status["step"] == len(run.records("batch")) == run.events("checkpoint_saved")[-1]["step"]


@pytest.mark.parametrize("lab", ["cgroup", pytest.param("linuxproc", marks=pytest.mark.thorough)], indirect=True)
def test_both_cancels_save_and_resume_goes_on_exactly(lab, researcher, steady, straight):
    run = steady(slow_attempts=2)
    assert "cancelled" in researcher.run("cancel", run.job_id).stdout
    assert_saved_and_gone(lab, run)

    run.resume("--set", "requeue=false")
    run.until_training(attempt=2)
    lab.slurm("scancel", run.job_id)
    assert_saved_and_gone(lab, run)

    run.resume("--wait")
    assert run.causes() == ["cancelled", "cancelled", "finished"]
    assert_identical(run, straight, ranks=4)


@pytest.mark.thorough
def test_a_cancel_that_races_a_requeue_wins(lab, researcher, steady):
    # The save is slow, so the cancel lands between the warning and the requeue.
    run = steady(slow_disk=3, slow_attempts=2)
    lab.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
    run.until(lambda: any(record.get("flushing") for record in run.records("process")), "a save")
    lab.slurm("scancel", run.job_id)
    assert_saved_and_gone(lab, run)

    # And this one lands just after it, while the urgent job keeps the run in the queue.
    run.resume()
    run.until_training(attempt=2)
    urgent = lab.preempt(seconds=300)
    until(lambda: f"{run.job_id} PENDING" in lab.queue(), "the requeue")
    assert run.status()["state"] == "restarting"
    researcher.run("cancel", run.id)
    lab.slurm("scancel", urgent)
    assert_saved_and_gone(lab, run)
    assert run.causes() == ["cancelled", "preempted"]


def test_a_run_never_starts_twice_and_outlives_its_supervisor(lab, researcher, steady):
    run = steady("--nodes", 1, "--checkpoint-every", "2steps")
    first = run.job_id
    twin = run.user.slurm("sbatch", "--parsable", run.folder / "job.sbatch").strip()
    until(lambda: [line.split()[0] for line in lab.queue()] == [first], "the second job to give way")
    assert "another job is carrying this run" in (run.folder / f"logs/job-{twin}.log").read_text()
    assert "still running" in researcher.run("resume", run.id, status=2).stderr

    run.supervisor().send_signal(signal.SIGKILL)
    assert "without a word from its supervisor" in run.wait("failed")["reason"]
    assert run.why()["cause"] == "unknown" and run.why()["evidence"]
    run.resume("--wait")
    assert run.status()["attempts"] == 2


def test_a_script_that_raises_fails_after_one_confirming_retry(lab, researcher):
    run = researcher.submit("steady.py", "--nodes", 2, "--gpus", 4, faults="bug@batch:3")
    status = run.wait("failed")
    assert (status["attempts"], status["reason"]) == (2, "rank 7 on n2 raised ValueError: a bug at batch:3")
    assert "[rank 7] Traceback" in run.logs() and "[rank 7] ValueError: a bug at batch:3" in run.logs()
    why = run.why()
    assert (why["cause"], why["rank"], why["host"], why["evidence"][-1]) == (
        "script_error",
        7,
        "n2",
        "ValueError: a bug at batch:3",
    )
    until(lambda: not researcher.processes(), "the last process to leave", timeout=20)
    until(lambda: lab.slurm("sacct", "-nPX", "-j", run.job_id, "-oState").strip() == "FAILED", "accounting")


@pytest.mark.thorough
def test_a_run_folder_that_turns_read_only(researcher):
    run = researcher.submit("steady.py", args=[40], slow_attempts=1)
    run.until_training()
    subprocess.run(["chmod", "-R", "a-w", run.folder], check=True)
    status = run.wait("stopped")
    assert "Permission denied" in status["reason"] and run.why()["cause"] == "not_writable"
    assert any("could not be written" in notice for notice in status["notices"])
    subprocess.run(["chmod", "-R", "u+w", run.folder], check=True)
    run.resume("--wait", slow_attempts=0)
    assert (run.folder / "final.ckpt").exists()


def test_failures_before_the_script(lab, researcher):
    researcher.write("job.yaml", "script: steady.py\nsetup: [module_that_is_not_there load cuda]\n")
    bad_setup = researcher.submit("job.yaml")
    no_gpu = researcher.submit("steady.py", "--gpus", 2, "--device", "auto")
    assert "before hpcjobs could start" in bad_setup.wait("failed")["reason"]
    assert "module_that_is_not_there: command not found" in bad_setup.logs()
    assert "set-up line `module_that_is_not_there load cuda` failed" in bad_setup.why()["summary"]
    assert "needs 2 GPUs a node, but torch sees 0" in no_gpu.wait("failed")["reason"]
    assert no_gpu.why()["cause"] == "no_gpus"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--partition", "bacth"], "no partition 'bacth'. Did you mean 'batch'?"),
        (["--gpus", "8"], "partition batch has 4 GPUs a node; 8 GPUs need --nodes 2"),
        (["--constraint", "shiny", "--sweep", "gpus=1,2"], "Slurm rejected the request: Batch job submission failed"),
    ],
)
def test_a_request_that_slurm_rejects_leaves_nothing(researcher, options, words):
    error = researcher.run("submit", "steady.py", *options, status=2).stderr
    assert error.count("\n") == 1 and words in error
    assert json.loads(researcher.run("status", "--json").stdout) == []
    assert not list(researcher.home.glob("runs/*"))


def test_awkward_names_and_folders_pass_through_sbatch(researcher):
    home = researcher.folder / """my "runs" 100%j #1 $HOME's"""
    researcher.env["HPCJOBS_HOME"] = str(home)
    researcher.write("show.py", "import os\nprint(os.environ['SLURM_JOB_NAME'], os.environ['WORLD_SIZE'])\n")
    name = """a "b" #c \\ $(d) 'é'"""
    run = researcher.submit("show.py", "--name", name, "--nodes", 2, "--gpus", 0, sbatch_job_name="meddling")
    run.wait()
    assert f"{name} 2" in run.logs() and run.folder.is_relative_to(home)
    assert "attempt 1 starts" in (run.folder / f"logs/job-{run.job_id}.log").read_text()

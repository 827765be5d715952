"""What Slurm's own signals must not cost."""

import pytest

from support.user import until

STAGED = """
import os, time
os.makedirs(folder := os.environ["HPCJOBS_LOCAL_DIR"] + "/samples", exist_ok=True)
(file := open(f"{folder}/attempt-{os.environ['HPCJOBS_ATTEMPT']}", "w")).write("hours of work")
print("up")
time.sleep(600 * (os.environ["HPCJOBS_ATTEMPT"] == "1"))
"""


@pytest.mark.parametrize(
    "how", ["scancel", *(pytest.param(partition, marks=pytest.mark.thorough) for partition in ("spot", "batch"))]
)
def test_a_script_that_ignores_the_warning_is_staged_out_before_slurm_kills_it(lab, researcher, how):
    researcher.without_torch().write("job.py", STAGED)
    partition = [] if how == "scancel" else ["--partition", how]
    run = researcher.submit("job.py", "--gpus", 1, "--set", "stage_out=samples", *partition)
    run.until(lambda: "up" in run.logs(), "the script")
    [host] = run.events("allocation_started")[0]["hosts"]
    urgent = lab.slurm("scancel", run.job_id) if how == "scancel" else lab.preempt(seconds=600)
    try:
        run.until(run.causes, "the attempt to end")
        assert run.causes() == ["cancelled" if how == "scancel" else "preempted"]
        assert (run.folder / "outputs/samples/attempt-1").read_text() == "hours of work"
        until(lambda: run.id not in lab.on_node(host, "ls", "/local"), "the node's disk to be cleared", timeout=30)
    finally:
        lab.slurm("scancel", urgent, check=False)


@pytest.mark.thorough
@pytest.mark.parametrize(("lab", "shielded"), [("cgroup", False), ("linuxproc", True)], indirect=["lab"])
def test_a_command_outlives_slurms_warning(lab, researcher, shielded):
    source = """
import os, subprocess, time, hpcjobs
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
print("up", "shielded:", "for_helpers" in open(f"/proc/{helper.pid}/environ").read())
while not hpcjobs.context().should_stop:
    time.sleep(0.05)
print(helper.communicate("the helper answers")[0])
"""
    researcher.without_torch().write("job.py", source)
    run = researcher.submit("job.py")
    run.until(lambda: "up" in run.logs(), "the script")
    lab.slurm("scancel", run.job_id)
    run.wait("cancelled")
    assert "the helper answers" in run.logs() and f"shielded: {shielded}" in run.logs()


@pytest.mark.thorough
def test_a_script_that_saves_nothing_is_stopped_at_its_first_time_limit(researcher):
    researcher.without_torch().write("job.py", "import time\ntime.sleep(600)\n")
    status = researcher.submit("job.py", "--time", "1m").wait("stopped")
    assert status["attempts"] == 1 and "Raise --time" in status["reason"]

"""Sweeps, pipelines and runs that wait for others."""

from support.user import until

STEP = """
import os, pathlib, sys, time
out, *needs = map(pathlib.Path, sys.argv[1:])
if os.path.exists(f"break-{os.environ['LABEL']}"):
    raise ValueError("a bug")
out.mkdir(exist_ok=True)
while os.path.exists(f"hold-{os.environ['LABEL']}"):
    time.sleep(0.1)
(out / "made").write_text("".join((need / "made").read_text() for need in needs) + os.environ["LABEL"])
"""
PIPELINE = """
script: step.py
stages:
  a: {env: {LABEL: a}, args: ["{{ run_dir }}/outputs"], nodes: 2}
  b: {env: {LABEL: b}, args: ["{{ run_dir }}/outputs", "{{ stages.a.outputs }}"], gpus: 0}
  c: {env: {LABEL: c}, args: ["{{ run_dir }}/outputs", "{{ stages.b.outputs }}"]}
"""
SWEEP = "script: step.py\nparams: {x: 0}\nenv: {LABEL: '{{ x }}'}\nargs: ['{{ run_dir }}/outputs']\n"


def test_a_pipeline_waits_through_new_jobs_and_a_failed_stage(lab, researcher):
    researcher.without_torch().write("step.py", STEP)
    researcher.write("pipe.yaml", PIPELINE)
    hold, bug = researcher.write("hold-a", ""), researcher.write("break-b", "")
    a, b, c = researcher.submit_group("pipe.yaml", "--set", "requeue=false")
    after = researcher.submit("step.py", "--after", "pipe", args=["last", c.folder / "outputs"], label="!")

    a.until(lambda: (a.folder / "outputs").exists(), "the first stage")
    lab.slurm("scontrol", "release", b.status()["job_id"])  # by hand, too early
    until(lambda: len(b.events("submitted")) == 2, "the stage to queue again")
    assert b.status()["reason"] == f"waiting for {a.id} to complete"
    hold.unlink()
    researcher.run("wait", "pipe", status=1)
    assert [run["state"] for run in researcher.json("status", "pipe")] == ["completed", "failed", "pending"]
    for run in (c, after):
        assert f"{b.id}, which has failed: rank 0" in run.status()["reason"] and run.why()["cause"] == "blocked"
    assert researcher.json("why", "pipe")["id"] == b.id
    assert "a pipeline of 3: 1 completed, 1 failed, 1 pending" in researcher.run("status").stdout

    bug.unlink()
    researcher.run("resume", "pipe", "--wait")
    after.wait()
    assert (researcher.project / "last/made").read_text() == "abc!" and a.status()["attempts"] == 1


def test_a_capped_sweep_is_cancelled_and_resumed_by_its_name(researcher):
    researcher.without_torch().write("step.py", STEP)
    researcher.write("grid.yaml", SWEEP)
    bug, holds = researcher.write("break-1", ""), [researcher.write(f"hold-{x}", "") for x in (2, 3)]
    runs = researcher.submit_group("grid.yaml", "--sweep", "x=1,2,3", "--sweep", "gpus=1,2", "--at-once", 2)
    until(lambda: all((run.folder / "outputs").exists() for run in runs[2:4]), "the second pair")
    statuses = researcher.json("status", "grid")
    assert [run["state"] for run in statuses] == ["failed"] * 2 + ["running"] * 2 + ["pending"] * 2
    assert (statuses[5]["label"], statuses[5]["reason"]) == ("x=3,gpus=2", "waiting for its turn, 2 at once")

    researcher.run("cancel", "grid")
    assert [run["state"] for run in researcher.json("status", "grid")][2:] == ["cancelled"] * 4
    for path in (bug, *holds):
        path.unlink()
    researcher.run("resume", "grid", "--wait")
    assert [(run.folder / "outputs/made").read_text() for run in runs] == list("112233")

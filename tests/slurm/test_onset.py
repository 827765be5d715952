"""The main job, on real data."""

import stat

import pytest

from support.user import real_data, stand_ins, until


def test_onset_on_eight_ranks_through_both_kinds_of_preemption(lab, researcher):
    researcher.account["umask"] = 0
    # `--set steps` keeps the suite short; the full job does better still.
    options = ["--nodes", 2, "--gpus", 4, "--set", f"data={real_data('seismic')}", "--set", "steps=180"]
    run = researcher.submit("onset", *options, "--seed", 1)
    run.until(lambda: run.step > 20, "training")
    shown = run.until(
        lambda: (
            (text := researcher.run("status", run.id).stdout).count("no GPU in use") == 2 and "to go" in text and text
        ),
        "a forecast",
    )
    assert "of 180 [" in shown and "will finish in this allocation" in shown and "n2: memory" in shown
    urgent = lab.preempt(seconds=300)
    until(lambda: f"{run.job_id} PENDING" in lab.queue(), "the requeue")
    assert run.why()["cause"] == "preempted" and "waits in the queue" in run.why()["summary"]
    lab.slurm("scontrol", "update", f"JobId={run.job_id}", "Partition=spot")
    lab.slurm("scancel", urgent)
    first_stop = run.step
    run.until(lambda: run.step > first_stop + 10, "more training")
    lab.preempt()

    status = run.wait()
    assert run.causes() == ["preempted", "preempted", "finished"]
    assert (status["step"], status["exactness"], status["notices"]) == (180, "bitwise", [])
    assert status["metrics"]["val/p_error_s"] <= 0.10 and status["metrics"]["val/s_error_s"] <= 0.15
    started = run.events("attempt_started")[-1]
    assert (started["world_size"], len(set(started["hosts"]))) == (8, 2)
    for kept in ("outputs/picks.png", "outputs/checkpoints/best.ckpt", "metrics/attempt-001.jsonl", "packages.txt"):
        assert (run.folder / kept).stat().st_size > 0
    assert [path.name for path in run.folder.glob("outputs/tensorboard/*")] == ["version_0"]
    until(lambda: not researcher.processes(), "the last process to leave", timeout=20)
    ours = [path for path in researcher.home.rglob("*") if not path.is_symlink() and "outputs" not in path.parts]
    assert not [path for path in ours if path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)]
    assert not run.folder.stat().st_mode & stat.S_IRWXO
    assert_report_agrees_with_sacct(lab, run)


def assert_report_agrees_with_sacct(lab, run):
    # Not by its state: Slurm 24.11 lists the job that completes a run as PREEMPTED, if it ever was.
    until(lambda: lab.slurm("sacct", "-nPXD", "-j", run.job_id, "-oEnd").count("T") == 3, "accounting")
    billed = sum(map(int, lab.slurm("sacct", "-nPXD", "-j", run.job_id, "-oElapsedRaw").split()))
    for env in ({}, stand_ins(run.user, sacct="exit 1")):
        [report] = run.user.json("report", run.id, env=env)
        # Slurm counts whole seconds, at both ends of three allocations.
        assert abs(report["allocated_seconds"] - billed) <= (max(0.05 * billed, 4) if env else 0)
        seconds = report["seconds"]
        assert abs(sum(seconds.values()) - seconds["queue"] - report["allocated_seconds"]) < 1e-6
        assert abs(report["gpu_hours"] - 8 * report["allocated_seconds"] / 3600) < 1e-6
        assert min(seconds[part] for part in ("training", "start_up", "checkpoints", "data", "queue")) > 0
        assert seconds["other"] < 0.3 * billed


@pytest.mark.thorough
def test_onset_rehearses_exactly_under_slurm(researcher):
    result = researcher.run("rehearse", "onset", "--nodes", 2, "--gpus", 2)
    assert result.stdout.splitlines()[0] == "exact"

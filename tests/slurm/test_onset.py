"""The main job, on real data."""

from support.user import real_data, until


def test_onset_on_eight_ranks_through_both_kinds_of_preemption(lab, researcher):
    # `--set steps` keeps the suite short; the full job does better still.
    options = ["--nodes", 2, "--gpus", 4, "--set", f"data={real_data('seismic')}", "--set", "steps=180"]
    run = researcher.submit("onset", *options, "--seed", 1)
    run.until(lambda: run.status()["step"] > 20, "training")
    urgent = lab.preempt(seconds=300)
    until(lambda: f"{run.job_id} PENDING" in lab.queue(), "the requeue")
    lab.slurm("scontrol", "update", f"JobId={run.job_id}", "Partition=spot")
    lab.slurm("scancel", urgent)
    first_stop = run.status()["step"]
    run.until(lambda: run.status()["step"] > first_stop + 10, "more training")
    lab.preempt()

    status = run.wait()
    assert run.causes() == ["preempted", "preempted", "finished"]
    assert status["step"] == 180
    assert status["metrics"]["val/p_error_s"] <= 0.10 and status["metrics"]["val/s_error_s"] <= 0.15
    started = run.events("attempt_started")[-1]
    assert (started["world_size"], len(set(started["hosts"]))) == (8, 2)
    for kept in ("outputs/picks.png", "outputs/checkpoints/best.ckpt", "metrics/attempt-001.jsonl", "packages.txt"):
        assert (run.folder / kept).stat().st_size > 0
    assert [path.name for path in run.folder.glob("outputs/tensorboard/*")] == ["version_0"]
    until(lambda: not researcher.processes(), "the last process to leave", timeout=20)


def test_onset_rehearses_exactly_under_slurm(researcher):
    result = researcher.run("rehearse", "onset", "--nodes", 2, "--gpus", 2)
    assert result.stdout.splitlines()[0] == "exact"

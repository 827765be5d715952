"""The other four templates, on real data."""

import pytest
import torch

from support.user import real_data


def with_data(name, *options):
    return ["--set", f"data={real_data(name)}", "--seed", 1, "--cpus", 1, *options]


@pytest.mark.thorough
def test_mnist_and_the_scaling_study(researcher):
    mnist = researcher.submit("mnist", *with_data("mnist", "--gpus", 2))
    variants = researcher.submit_group("resnet", *with_data("mnist"))
    assert mnist.wait()["metrics"]["val/accuracy"] >= 0.93
    outputs = [str(path.relative_to(mnist.folder)) for path in (mnist.folder / "outputs").rglob("*") if path.is_file()]
    assert sum("trace.json" in name for name in outputs) >= 2, outputs

    researcher.run("wait", "resnet")
    report = researcher.json("report", "resnet")
    assert [run["id"] for run in report] == [run.id for run in variants]
    assert [run["differs"]["gpus"] for run in report] == ["1", "2", "2"]
    assert report[2]["differs"]["precision"] == "16-mixed"
    assert report[0]["speed_up"] == 1 and report[1]["efficiency"] == report[1]["speed_up"] / 2
    assert all(run["best"]["val/accuracy"] > 0.9 for run in report)


@pytest.mark.thorough
def test_audio_on_zero_2_over_two_nodes_through_a_preemption(lab, researcher):
    run = researcher.submit("audio", *with_data("spoken-digits", "--nodes", 2, "--strategy", "deepspeed_stage_2"))
    run.until(lambda: run.events("fit_started"), "training")
    lab.preempt()
    status = run.wait()
    assert run.causes() == ["preempted", "finished"] and status["steps_redone"] == 0
    assert status["exactness"] == "bitwise", status["notices"]
    assert status["metrics"]["val/accuracy"] >= 0.80
    assert (run.folder / "final.ckpt").is_dir(), "it is sharded"
    researcher.run("export", run.id, "--out", "weights.pt")
    assert any(
        name.startswith("back_end.") for name in torch.load(researcher.project / "weights.pt", weights_only=True)
    )


@pytest.mark.thorough
def test_the_motion_pipeline_through_a_preemption(lab, researcher):
    vqvae, tokens, pretrain, tune = researcher.submit_group("motion", *with_data("motion"))
    vqvae.until(lambda: vqvae.step > 0, "training")
    lab.preempt()
    status = vqvae.wait()
    assert status["exactness"] == "bitwise", status["notices"]
    metrics = status["metrics"]
    assert vqvae.causes() == ["preempted", "finished"]
    assert metrics["val/error"] < metrics["val/mean_pose_error"] / 2
    assert tokens.wait()["attempts"] == 1
    assert tokens.events("allocation_started")[0]["time"] > vqvae.events("ended")[0]["time"]
    metrics = pretrain.wait()["metrics"]
    assert metrics["val/loss"] < metrics["val/unigram_loss"]
    tune.wait()
    assert (tune.folder / "outputs/motion.png").stat().st_size > 0

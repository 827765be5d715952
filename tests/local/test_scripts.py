"""Scripts of other styles, and what hpcjobs says about those that cannot work."""

import os
import signal

import pytest
import torch

from support.shards import write_shards
from support.user import ROOT, assert_identical


def interrupted_and_straight(user, script, *options, args=(), faults):
    runs = [user.submit(script, "--seed", 7, *options, args=args, faults=each) for each in (faults, "")]
    statuses = [run.wait() for run in runs]
    assert statuses[0]["attempts"] == faults.count("@") + 1
    return *runs, statuses[0]


def test_lightning_cli(user):
    arguments = ["fit", "--model.dropout=0.3", "--trainer.max_epochs=2", "--trainer.limit_train_batches=6"]
    run, straight, _ = interrupted_and_straight(user, "cli_script.py", args=arguments, faults="term@batch:8")
    assert_identical(run, straight, 1)


@pytest.mark.thorough
def test_hydra_with_ranks_that_are_spawned(user):
    run, straight, status = interrupted_and_straight(user, "hydra_script.py", "--gpus", 2, faults="term@batch:8")
    assert_identical(run, straight, 2)
    assert "sets CUDA_VISIBLE_DEVICES" in status["notices"][0]


@pytest.mark.resume
def test_a_finished_fit_is_restored_and_not_trained_again(user):
    faults = "term@main:start,term@main:batch:50,term@cool:batch:2"
    run, straight, status = interrupted_and_straight(user, "habits/stages_script.py", "--gpus", 2, faults=faults)
    assert (status["step"], status["steps_redone"]) == (120, 0)
    assert_identical(run, straight, 2)


@pytest.mark.parametrize(
    ("sizes", "traits", "message"),
    [([8], [], "Rank 1 got no data"), ([20, 8], ["uneven"], "Rank 1 ran out of data after 4 batches")],
)
def test_ranks_with_no_data_or_less_are_diagnosed(user, sizes, traits, message):
    write_shards(user.project / "data", sizes)
    pattern = f"data/part-{{0..{len(sizes) - 1}}}.tar"
    run = user.submit("habits/webdataset_script.py", "--gpus", 2, args=[pattern, *traits])
    assert message in run.wait("failed")["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize("traits", [[], ["resampled", "persistent"]], ids=str)
def test_webdatasets_unseeded_stages_follow_the_runs_seed(user, traits):
    write_shards(user.project / "data", [30, 30])
    command, arguments = ["habits/webdataset_script.py", "--gpus", 2], ["data/part-{0..1}.tar", *traits]
    run, straight, status = interrupted_and_straight(user, *command, args=arguments, faults="term@batch:55")
    assert status["exactness"] == "bitwise"
    assert_identical(run, straight, 2)
    orders = [[each["ids"] for each in run.records("batch", rank)[first:][:40]] for rank in (0, 1) for first in (0, 40)]
    assert len(set(map(str, orders))) == 4, "each rank and each epoch must have an order of its own"


def test_fits_on_different_device_counts_are_refused(user):
    user.write(
        "compare.py",
        "import lightning as L\nfrom lightning.pytorch.demos.boring_classes import BoringModel\n"
        "for devices in (1, 2):\n    L.Trainer(devices=devices, max_steps=1, logger=False).fit(BoringModel())\n",
    )
    assert "different numbers of devices (1,2)" in user.submit("compare.py").wait("failed")["reason"]


@pytest.mark.thorough
def test_the_plain_pytorch_example_saves_when_told_and_is_started_again(user):
    example = ROOT / "examples/plain/train.py"
    run, straight = (user.submit(example, "--gpus", 2, "--seed", 7, args=["--steps", 4000]) for _ in range(2))
    run.until(lambda: (run.folder / "checkpoints/state.pt").exists(), "a first save")
    os.kill(int(run.job_id), signal.SIGUSR1)
    run.wait()
    straight.wait()
    assert run.causes() == ["time_limit", "finished"] and "attempt 2 goes on" in run.logs()
    states = [torch.load(each.folder / "checkpoints/state.pt") for each in (run, straight)]
    assert states[0]["step"] == 4000 and torch.equal(states[0]["model"]["weight"], states[1]["model"]["weight"])


@pytest.mark.resume
@pytest.mark.thorough
def test_hooks_that_keep_or_change_state(user):
    runs = [user.submit("hooks.py", "--gpus", 2, "--seed", 7, args=[mode]) for mode in ("stop", "straight")]
    status, _ = (run.wait() for run in runs)
    assert status["attempts"] == len(runs[0].result()) + 1 and status["steps_redone"] == 0
    assert_identical(*runs, 2, every_batch=False)
    results = runs[0].result()
    assert results["time_stamped_folder"]["best"] == "epoch=1-step=8.ckpt"
    assert results["one_device_predict"]["predictions"] == 32
    assert len(set(results["skips_finished_folds"].values())) == 3
    assert any("skipped a fit" in notice for notice in status["notices"])


def test_a_best_checkpoint_outlives_the_lost_steps_that_had_beaten_it(user):
    run = user.submit("hooks.py", "--checkpoint-every", "20steps", args=["lose_the_best"])
    assert run.wait()["steps_redone"] > 0
    assert [path.name for path in (run.out / "best").glob("*epoch=1*")] == ["epoch=1-step=16.ckpt"]


def test_fabrics_devices_give_way_too(user):
    user.write(
        "fab.py",
        "import lightning as L\nfabric = L.Fabric(accelerator='gpu', devices=8, strategy='ddp')\nfabric.launch()\n"
        "print('sum', float(fabric.all_reduce(1.0, reduce_op='sum')))\n",
    )
    run = user.submit("fab.py", "--nodes", 2)
    assert "Fabric devices were overridden" in run.wait()["notices"][0] and "sum 2.0" in run.logs()


SENDS_THE_TRAINER_TO_A_WORKER = """
import lightning as L, torch
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

class Data(L.LightningDataModule):
    def collate(self, samples):
        return torch.stack(samples)

    def train_dataloader(self):
        options = {"collate_fn": self.collate, "num_workers": 1, "multiprocessing_context": "spawn"}
        return torch.utils.data.DataLoader(RandomDataset(32, 4), 2, **options)

if __name__ == "__main__":
    L.Trainer(max_epochs=1, limit_val_batches=0, logger=False, enable_progress_bar=False).fit(BoringModel(), Data())
"""


@pytest.mark.thorough
def test_a_spawned_worker_may_be_sent_a_method_of_the_data_module(user):
    user.write("job.py", SENDS_THE_TRAINER_TO_A_WORKER)
    assert user.submit("job.py", "--set", "max_restarts=0").wait()["step"] == 2

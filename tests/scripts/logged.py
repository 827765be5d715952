"""Two fits that share a TensorBoard and a CSV logger, with a wandb run each, and rows logged by hand.

STAGES      the fits, by default "a,b"
GATE        a file to wait for, before the sixth batch of the last fit
END_HELPER  end wandb's helper process in the first step, as Slurm does where it signals every process
"""

import os
import time
import uuid

import lightning as L
import probe
import psutil
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

STAGES = os.environ.get("STAGES", "a,b").split(",")


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def on_train_start(self):
        wandb.log({"started": 1})
        wandb.run.summary["by_hand"] = stage

    def training_step(self, batch, index):
        if stage == STAGES[-1] and self.global_step == 5 and "GATE" in os.environ:
            probe.record("gate")
            while not os.path.exists(os.environ["GATE"]):
                time.sleep(0.05)
        if self.global_step == 0 and probe.attempt() == 1 and "END_HELPER" in os.environ:
            helpers = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
            helpers[0].terminate()
            psutil.wait_procs(helpers)
        loss = self.layer(batch).square().mean()
        self.log(f"loss_{stage}", loss)
        return loss

    def on_train_epoch_end(self):
        self.log(f"epochs_{stage}", float(self.current_epoch))

    def test_step(self, batch, index):
        self.log(f"test_{stage}", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


data = torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2)
shared = [TensorBoardLogger(probe.OUT, name="tb"), CSVLogger(probe.OUT, name="csv", flush_logs_every_n_steps=1)]
wandb.login()
for stage in STAGES:
    logger = WandbLogger(project="logged", name=stage, id=uuid.uuid4().hex, save_dir=probe.OUT, log_model=True)
    logger.experiment.log({"weights": wandb.Histogram([1, 2, 3]) if stage == "a" else 0})
    trainer = L.Trainer(
        max_epochs=3,
        logger=[*shared, logger],
        log_every_n_steps=1,
        callbacks=[probe.callback(L, stage)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    for each in shared:
        each.save()
    probe.meet_faults(f"{stage}tested")
    wandb.log({"left_open": 1}, commit=False)
    if stage != STAGES[-1]:
        wandb.finish()

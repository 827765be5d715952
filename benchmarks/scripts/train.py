"""The script that every launcher runs. It does what Lightning's manual advises for jobs that get interrupted."""

import io
import json
import os
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy

OUT = Path(os.environ["BENCH_OUT"])
SETTINGS = json.loads((OUT / "settings.json").read_text())
STEPS = io.FileIO(OUT / "steps", "a")  # a resume would take back the redone steps of a file from `open`


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def on_train_start(self):
        (OUT / f"pid-{self.global_rank}").write_text(str(os.getpid()))

    def training_step(self, batch, index):
        time.sleep(SETTINGS["step_seconds"])  # as if a GPU were at work
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            STEPS.write(f"{time.time()} {self.global_step} {os.getpid()}\n".encode())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


every = SETTINGS["checkpoint_every"]
callbacks = [ModelCheckpoint(OUT, every_n_train_steps=every), OnExceptionCheckpoint(OUT)] if every else []
trainer = L.Trainer(
    accelerator="cpu",
    devices=SETTINGS["ranks"],
    num_nodes=SETTINGS["nodes"],
    strategy=DDPStrategy(timeout=timedelta(seconds=SETTINGS["collective_timeout"])),
    max_steps=SETTINGS["steps"],
    default_root_dir=OUT,
    callbacks=callbacks,
    enable_checkpointing=bool(every),
    logger=False,
    enable_progress_bar=False,
)
data = torch.utils.data.TensorDataset(torch.randn(200_000, 32))
newest = max(OUT.glob("*.ckpt"), key=os.path.getmtime, default=None)
loader = torch.utils.data.DataLoader(data, batch_size=16, shuffle=True, num_workers=SETTINGS["workers"])
trainer.fit(Model(), loader, ckpt_path=newest)
(OUT / "finished").touch()

"""Three Trainers on one model with lazy layers, a wandb run for each, $USER paths, a test on rank 0 alone."""

import os

import lightning as L
import torch
import wandb
from common import classifier, points, probe
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader

scratch = os.path.expandvars("$OUT/scratch/$USER")
os.makedirs(scratch, exist_ok=True)
model = classifier(L)(lazy=True)
model(torch.zeros(1, 8))

for stage, steps in (("warm:", 2), ("main:", 110), ("cool:", 8)):
    logger = WandbLogger(project="habits", name=stage, save_dir=scratch)
    trainer = L.Trainer(
        max_steps=steps, devices=1, logger=logger, default_root_dir=scratch, callbacks=[probe.callback(L, stage)]
    )
    trainer.fit(model, DataLoader(points(320), batch_size=2, shuffle=True))
    probe.result(trainer, stage)
    wandb.finish()

if trainer.is_global_zero:
    tested = L.Trainer(devices=1, logger=False).test(model, DataLoader(points(40), batch_size=5))
    probe.record("result", name="test", state=tested)

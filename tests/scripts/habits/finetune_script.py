"""pytorch_lightning, a list of devices, two loggers, late weights, ckpt_path by flag, unused parameters."""

import argparse

import pytorch_lightning as pl
import torch
from common import classifier, points, probe
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    args = parser.parse_args()
    pl.seed_everything(2)
    model = classifier(pl)(spare=True)
    trainer = pl.Trainer(
        devices=[0, 1, 2],
        strategy="ddp_find_unused_parameters_true",
        max_steps=120,
        logger=[TensorBoardLogger(probe.OUT, "board"), CSVLogger(probe.OUT, "csv")],
        callbacks=[probe.callback(pl)],
    )
    pretrained = {name: torch.full_like(value, 0.1) + 0.1 * value for name, value in model.state_dict().items()}
    model.load_state_dict(pretrained)
    trainer.fit(model, DataLoader(points(320), batch_size=2, shuffle=True), ckpt_path=args.resume)
    probe.result(trainer)

"""A config named in argv, GPUs and nodes from it, an absolute checkpoint folder, wandb with every model."""

import sys

import lightning as L
from common import classifier, points, probe
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from omegaconf import OmegaConf
from torch.utils.data import DataLoader


def main():
    config = OmegaConf.load(sys.argv[1])
    L.seed_everything(0, workers=True)
    trainer = L.Trainer(
        accelerator="gpu",
        devices=config.devices,
        num_nodes=config.num_nodes,
        strategy=config.get("strategy", "auto"),
        max_epochs=config.epochs,
        logger=WandbLogger(project="habits", log_model="all", save_dir=probe.OUT),
        callbacks=[ModelCheckpoint(config.checkpoints, monitor="val_loss", save_top_k=2), probe.callback(L)],
    )
    train = DataLoader(points(320), batch_size=2, shuffle=True, num_workers=1)
    trainer.fit(classifier(L)(config), train, DataLoader(points(40), batch_size=5))
    probe.result(trainer)


if __name__ == "__main__":
    main()

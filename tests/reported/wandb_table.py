"""A wandb table gets a row in each validation, and is logged when training ends."""

import os

import lightning.pytorch as L
import wandb
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.loggers import WandbLogger
from rig import OUT, trainer

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DATA_DIR=str(OUT), WANDB_CACHE_DIR=str(OUT)
)


class Tabulate(L.Callback):
    def __init__(self):
        self.table = wandb.Table(columns=["epoch", "val_loss"])

    def on_validation_end(self, fitter, model):
        self.table.add_data(fitter.current_epoch, float(fitter.callback_metrics["val_loss"]))

    def on_train_end(self, fitter, model):
        fitter.logger.experiment.log({"by_epoch": self.table})


model, tabulate = Model(), Tabulate()
fitter = trainer(
    max_epochs=4,
    logger=WandbLogger(save_dir=OUT),
    callbacks=[tabulate],
    num_sanity_val_steps=0,
    enable_checkpointing=False,
)
fitter.fit(model, loader(16 * WORLD, shuffle=True), loader(8 * WORLD, 500))
result(weights=weights(model), epochs_in_table=[row[0] for row in tabulate.table.data])

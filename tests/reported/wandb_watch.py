"""wandb watches the model's gradients every fourth step."""

import os

import wandb
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.loggers import WandbLogger
from rig import MODE, OUT, RANK, trainer
from wandb_rows import stored

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
model, logger = Model(), WandbLogger(project="cases", save_dir=OUT)
logger.watch(model, log="all" if "all" in MODE else "gradients", log_freq=4, log_graph="graph" in MODE)
fitter = trainer(max_epochs=3, logger=logger, log_every_n_steps=1, enable_checkpointing=False)
fitter.fit(model, loader(24 * WORLD, shuffle=True))
wandb.finish()
if RANK == 0:
    [(rows, _)] = stored()
    rows = [row for row in rows if "loss" in row]
    watched = [row["trainer/global_step"] for row in rows if any("gradients/" in key for key in row)]
    result(weights=weights(model), losses_at=[row["trainer/global_step"] for row in rows], gradients_at=watched)

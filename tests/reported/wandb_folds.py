"""Two folds, each a wandb run named after the job, with log_model, and a test of its best."""

import hashlib
import os

import wandb
from common import WORLD, Model, loader, result, strike, weights
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from rig import OUT, RANK, trainer
from wandb_rows import stored

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DATA_DIR=str(OUT), WANDB_CACHE_DIR=str(OUT)
)


class Fold(Model):
    def training_step(self, ids, index):
        strike(f"{fold}.{self.global_step + 1}")
        return super().training_step(ids, index)


for fold in range(2):
    job = os.environ.get("SLURM_JOB_ID", os.getpid())
    model, logger = (
        Fold(),
        WandbLogger(project="cases", save_dir=OUT, id=f"{job}-{fold}", resume="allow", log_model="all"),
    )
    keep = ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    fitter = trainer(max_epochs=3, logger=logger, log_every_n_steps=2, callbacks=[keep])
    fitter.fit(model, loader(16 * WORLD, 50 * fold, shuffle=True), loader(8 * WORLD, 500))
    fitter.test(model, loader(8 * WORLD, 700), ckpt_path="best", verbose=False)
    wandb.finish()
if RANK == 0:
    runs = stored()
    rows = [[sorted((key, value) for key, value in row.items() if key[0] != "_") for row in rows] for rows, _ in runs]
    models = [sum(record.HasField("artifact") for record in others) for _, others in runs]
    print("artifacts", models)
    result(weights=weights(model), rows=list(map(len, rows)), of=hashlib.sha256(str(rows).encode()).hexdigest()[:8])

"""wandb gets a model after each epoch, and histograms. Where a stop comes, its helper process is ended too."""

import os

import psutil
import torch
import wandb
from rig import OUT, L, Net, finish, trainer

from hpcjobs.runs.wandb import records

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_{name}_DIR": str(OUT) for name in ("CACHE", "CONFIG", "DATA")})


class Logging(Net):
    def training_step(self, ids, index):
        if f"term@{self.global_step + 1}" in os.environ["FAULTS"]:
            helpers = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
            helpers[0].terminate()
            psutil.wait_procs(helpers)
        wandb.log({"ids": wandb.Histogram(ids.tolist(), num_bins=2)})
        return super().training_step(ids, index)


model, logger = Logging(), L.loggers.WandbLogger(project="cases", save_dir=OUT, log_model="all")
logger.experiment.config["begun"] = True
keep = L.callbacks.ModelCheckpoint(monitor="step", mode="max", save_top_k=2, save_last=True)
trainer(max_epochs=4, logger=logger, callbacks=[keep]).fit(model, torch.utils.data.DataLoader(torch.arange(12), 4))
wandb.finish()
stored = [record for path in sorted(OUT.glob("wandb/offline-run-*/*.wandb")) for record, _ in records.read(path)]
rows = [records.row_of(record) for record in stored if record.HasField("history")]
histograms = [sorted(row["ids"].items()) for row in rows if "ids" in row]
finish(model, histograms=len(histograms), of=histograms, models=sum(record.HasField("artifact") for record in stored))

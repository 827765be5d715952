"""DeepSpeed on resampled shards, by steps: accumulation over epoch ends, validation and saves mid-epoch, two fits."""

import os

import torch
import webdataset as wds
from common import WORLD, Model, loader, number_of, result, shards, strike, weights
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from rig import MODE, OUT, trainer


class Scheduled(Model):
    def training_step(self, ids, index):
        strike(f"{stage}.{self.global_step + 1}")
        return super().training_step(ids, index)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12), "interval": "step"}
        ]


data = wds.WebDataset(shards("train", [10, 30, 17]), resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node)
batches = wds.WebLoader(data.shuffle(10, initial=10).map(number_of), batch_size=4, num_workers=1).with_epoch(7)
start = None
for stage, steps in enumerate([7, 13]):  # noqa: B007
    keep = ModelCheckpoint(
        OUT / "ckpt", every_n_train_steps=2, save_top_k=2, monitor="step", mode="max", save_last=True
    )
    model = Scheduled()
    fitter = trainer(
        strategy=DeepSpeedStrategy(stage=int(MODE[0]), reduce_bucket_size=500),
        max_steps=steps,
        accumulate_grad_batches=3,
        val_check_interval=5,
        check_val_every_n_epoch=None,
        callbacks=[keep, EarlyStopping("val_loss", patience=20)],
    )
    fitter.fit(model, batches, loader(8 * WORLD, 500), ckpt_path=start)
    start = keep.last_model_path
result(weights=weights(model), steps=fitter.global_step, files=sorted(os.listdir(OUT / "ckpt")))

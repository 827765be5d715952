"""A fit for each strategy named in the arguments. Epochs end in the middle of gradient accumulation."""

import errno
import os
import sys
from dataclasses import dataclass

import lightning as L
import probe
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORLD_SIZE = int(os.environ["WORLD_SIZE"])


@dataclass
class Shape:  # only this script can unpickle it
    width: int = 9


class Model(L.LightningModule):
    def __init__(self, shape):
        super().__init__()
        self.save_hyperparameters()
        self.frozen = nn.Linear(4, shape.width).requires_grad_(False)
        self.layers = nn.Sequential(
            nn.Linear(shape.width, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 1)
        )
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, inputs):
        return self.layers(self.frozen(inputs))

    def on_train_start(self):
        self.batches.zero_()

    def training_step(self, batch, index):
        self.batches += 1
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val/loss", nn.functional.mse_loss(self(batch[0]), batch[1]), sync_dist=True)
        self.log("val/epoch", float(self.current_epoch), sync_dist=True)

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.layers.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def strategy_named(name):
    if name.isdecimal():
        return DeepSpeedStrategy(stage=int(name), load_full_weights=True, reduce_bucket_size=50)
    return name


def save_unless_full(content, target, *args, save=torch.save, **kwargs):
    # Not once a fault has struck: the save before that stop may be of the same step.
    is_full = os.environ.get("DISK_FULL_AT", "never") in str(getattr(target, "name", ""))
    if probe.RANK == 1 and is_full and not (probe.OUT / "struck-0").exists():
        raise OSError(errno.ENOSPC, "No space left on device")
    save(content, target, *args, **kwargs)


torch.save = save_unless_full
inputs = torch.randn(20 * WORLD_SIZE, 4)  # five batches a rank
data = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())
for name in sys.argv[1:]:
    model = Model(Shape())
    trainer = L.Trainer(
        strategy=strategy_named(name),
        devices=1,
        max_epochs=int(os.environ.get("EPOCHS", 2)),
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[probe.callback(L, f"{name}:"), ModelCheckpoint(probe.OUT / name, monitor="val/epoch")],
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, 4, shuffle=True), DataLoader(data, 20))
    with torch.no_grad():
        outputs = model.eval()(inputs)
    metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
    predictions = trainer.predict(model, DataLoader(data, 60))
    if name == "2":
        trainer.save_checkpoint(probe.OUT / name / "by-hand.ckpt")
    state = {"step": trainer.global_step, "batches": int(model.batches), "predicted": sum(map(len, predictions))}
    probe.record("result", name=name, state={**state, "metrics": metrics, "outputs": probe.fingerprint(outputs)})
    if trainer.is_global_zero:
        torch.save((inputs, outputs), probe.OUT / f"{name}.pt")

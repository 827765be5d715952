"""One script with many kinds of training, chosen by its arguments: a loader from loaders.py, then traits."""

import argparse
import os

import loaders
import probe
import torch
import torchmetrics
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("loader")
parser.add_argument("traits", nargs="*")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--samples", type=int, help="default: six batches a rank")
args = parser.parse_args()
has = set(args.traits).__contains__

if has("pytorch_lightning"):
    import pytorch_lightning as L
else:
    import lightning.pytorch as L

SIZE = args.samples or 6 * loaders.BATCH * int(os.environ.get("WORLD_SIZE", 1))
WORKERS = {"num_workers": 2, "persistent_workers": has("persistent")} if has("workers") or has("persistent") else {}


class Model(L.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.Precision("multiclass", num_classes=2), torchmetrics.Recall("multiclass", num_classes=2)]
        )
        self.automatic_optimization = not has("manual")
        self.total, self.outputs = 0, []

    def on_train_epoch_start(self):
        self.total = 0
        if has("epoch_hooks"):
            self.weight = 1 / (1 + self.current_epoch)
            self.net[2].p = 0.1 * (1 + self.current_epoch)
            self.net[1].train(self.current_epoch != 1)
            getattr(self.trainer.train_dataloader, "dataset", self).shift = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        inputs, labels = (torch.cat([part[column] for part in parts]) for column in (0, 1))
        scores = self.net(inputs)
        loss = nn.functional.cross_entropy(scores, labels) * (self.weight if has("epoch_hooks") else 1)
        self.total += len(labels)
        self.outputs.append(loss.detach())
        self.accuracy(scores, labels)
        self.scores.update(scores, labels)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(labels))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if has("manual"):
            # The second optimizer steps every other batch, so gradients are carried across a stop.
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()
        return loss

    def on_train_epoch_end(self):
        self.log_dict({"worst": torch.stack(self.outputs).max(), "seen": float(self.total)}, sync_dist=True)
        self.log_dict(self.scores.compute(), sync_dist=True)
        self.scores.reset()
        self.outputs.clear()

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True, batch_size=len(batch[1]))

    def configure_optimizers(self):
        schedulers = torch.optim.lr_scheduler
        if has("manual"):
            first, second = (torch.optim.Adam(part.parameters(), 0.01) for part in (self.net[:2], self.net[2:]))
            return [first, second], [schedulers.ExponentialLR(first, 0.99)]
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        if has("plateau"):
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
        if has("one_cycle"):
            cycle = schedulers.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        return [optimizer], [schedulers.ExponentialLR(optimizer, 0.9)]


class Data(L.LightningDataModule):
    def train_dataloader(self):
        grown = SIZE * (1 + self.trainer.current_epoch // 2) if has("reload") else SIZE
        return loaders.make(args.loader, grown, **WORKERS)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(loaders.Points(SIZE // 2), loaders.BATCH, **WORKERS)


class SavesItself(L.strategies.DDPStrategy):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)


def options():
    callbacks = [probe.callback(L), L.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)]
    chosen = {"max_steps": 6 * args.epochs - 2} if has("max_steps") else {"max_epochs": args.epochs}
    if has("early_stopping"):
        callbacks.append(L.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2))
        chosen = {"max_epochs": 20}
    if has("swa"):
        callbacks.append(L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2))
    if has("ema") and hasattr(L.callbacks, "WeightAveraging"):
        callbacks.append(L.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9)))
    if has("scaler"):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        chosen["plugins"] = [L.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    if has("own_saving"):
        chosen["strategy"] = SavesItself()
    return chosen | {
        "callbacks": callbacks,
        "accumulate_grad_batches": 4 if has("accumulate") else 1,
        "val_check_interval": 2 if has("validate_often") else 1.0,
        "reload_dataloaders_every_n_epochs": 2 if has("reload") else 0,
        "use_distributed_sampler": args.loader not in ("batch_sampler", "generator"),
        "logger": L.loggers.CSVLogger(probe.OUT),
        "log_every_n_steps": 1,
    }


if __name__ == "__main__":
    if not has("unseeded"):
        L.seed_everything(1)
    trainer = L.Trainer(**options())
    try:
        trainer.fit(Model(), Data(), ckpt_path=os.environ.get("START_FROM"))
    finally:
        probe.record("after_fit", step=trainer.global_step)
    probe.result(trainer)

"""A fit whose length is an argument, with several ways in which training may depend on that length."""

import argparse
import functools

import lightning.pytorch as L
import rig
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--epochs", type=int, default=-1)
parser.add_argument("--steps", type=int, default=-1)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--checkpoints")
args = parser.parse_args()


def linear(step, total):
    return 1 - step / total


class Plain(rig.Net):
    def __init__(self, epochs):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, ids, index):
        rig.note("rates", self.optimizers().param_groups[0]["lr"])
        loss = super().training_step(ids, index)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def on_train_end(self):
        with torch.no_grad():  # as when averaged weights are swapped in
            self.head.weight.mul_(0.5)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), args.lr)
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]

    def scheduler(self, optimizer):
        return lr_scheduler.StepLR(optimizer, 3, 0.9)


class Cosine(Plain):
    def scheduler(self, optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)


class OneCycle(Plain):
    def scheduler(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, args.lr, epochs=args.epochs, steps_per_epoch=4)


class Linear(Plain):
    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, functools.partial(linear, total=4 * args.epochs))


class Closure(Plain):
    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: linear(step, 4 * self.trainer.max_epochs))


class ByHand(Plain):
    def training_step(self, ids, index):
        return super().training_step(ids, index) * (1 + self.current_epoch / self.hparams.epochs)


model = globals()[args.kind](args.epochs)
best = L.callbacks.ModelCheckpoint(args.checkpoints, monitor="val_loss", mode="max", save_last=True)
trainer = rig.trainer(max_epochs=args.epochs, max_steps=args.steps, callbacks=[best])
trainer.fit(model, DataLoader(torch.arange(16), 4, shuffle=True), DataLoader(torch.arange(4), 4))
rig.finish(model, best=torch.load(best.best_model_path, weights_only=False)["global_step"])

"""Many small fits in a row, each with a hook or a habit that a plain restore would get wrong."""

import copy
import os
import signal
import sys
import time

import lightning.pytorch as L
import numpy as np
import probe
import torch
from habits.common import classifier, points
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

MODE = sys.argv[1]
Classifier = classifier(L)


class Interrupt(L.Callback):
    def __init__(self, name, step=8, number=signal.SIGTERM):
        self.mark, self.step, self.number = probe.OUT / f"interrupted-{name}", step, number

    def on_train_batch_start(self, trainer, module, batch, index):
        if MODE != "straight" and probe.RANK == 0 and trainer.global_step == self.step and not self.mark.exists():
            self.mark.touch()
            if self.number == signal.SIGKILL:
                probe.await_saves()
            os.kill(os.getpid(), self.number)


def loader(count=32):
    return DataLoader(points(count), batch_size=4, shuffle=True)


def fit(model, interrupt, *callbacks, data=None, **options):
    options = {"max_epochs": 4, "logger": False, "enable_progress_bar": False, "enable_model_summary": False} | options
    trainer = L.Trainer(
        callbacks=[interrupt, *callbacks], default_root_dir=probe.OUT / interrupt.mark.name[12:], **options
    )
    trainer.fit(model, *([data] if data else [loader(), DataLoader(points(8), batch_size=4)]))
    return trainer


def weights(model):
    return probe.fingerprint(model.state_dict())


def start_hooks(interrupt):
    class Model(Classifier):
        def on_fit_start(self):
            torch.nn.init.zeros_(self.net[2].bias)

        def on_train_start(self):
            self.teacher = copy.deepcopy(self.net)

        def on_train_batch_end(self, *_):
            self.teacher[2].weight.data.lerp_(self.net[2].weight.data, 0.1)

    model = Model()
    fit(model, interrupt)
    return weights(model)


def end_hooks(interrupt):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.scale, self.history, self.rng = 1.0, {"epochs": []}, np.random.default_rng(0)

        def training_step(self, batch, index):
            return self.scale * self.rng.random() * super().training_step(batch, index)

        def on_validation_epoch_end(self):
            self.history["epochs"].append(self.current_epoch)

        def on_train_end(self):
            self.threshold = 0.25

    class Anneal(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            model.scale *= 0.5
            model.net[1].p += 0.1

    model = Model()
    fit(model, interrupt, Anneal())
    return weights(model), model.history, model.threshold


def gradual_unfreezing(interrupt):
    class Model(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), 0.01)

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    model = Model()
    fit(model, interrupt)
    return weights(model)


def growing_data(interrupt):
    class Data(L.LightningDataModule):
        size = 32

        def train_dataloader(self):
            return loader(self.size)

    class Grow(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            trainer.datamodule.size += 16

    model, interrupt.step = Classifier(), 12
    options = {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0, "strategy": "ddp_spawn"}
    return fit(model, interrupt, Grow(), data=Data(), **options).global_step, weights(model)


def scored(score):
    class Model(Classifier):
        def validation_step(self, batch, index):
            self.log("score", float(score(self.current_epoch)), sync_dist=True)

    return Model()


def time_stamped_folder(interrupt):
    model = scored(lambda epoch: abs(epoch - 1))
    best = L.callbacks.ModelCheckpoint(probe.OUT / f"at-{time.time()}", monitor="score")
    fit(model, interrupt, best)
    return {"best": os.path.basename(best.best_model_path)}


def one_device_predict(interrupt):
    class Model(Classifier):
        def predict_step(self, batch, index):
            return self(batch[0])

    trainer = fit(model := Model(), interrupt, devices=1)
    return {"predictions": len(torch.cat(trainer.predict(model, DataLoader(points(32), batch_size=4))))}


def tuned_and_fit_twice(interrupt):
    model = Classifier()
    model.lr = 0.01
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, default_root_dir=probe.OUT)
    for stage in (lambda *args: Tuner(trainer).lr_find(*args, num_training=3), trainer.fit):
        stage(model, loader())
    trainer.callbacks.append(interrupt)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, loader())
    return trainer.global_step, weights(model)


def skips_finished_folds(interrupt):
    for fold in range(3):
        done = probe.OUT / f"fold-{fold}-rank-{probe.RANK}"
        if done.exists():
            continue
        L.seed_everything(fold)
        fit(model := Classifier(), interrupt if fold == 1 else Interrupt(f"fold{fold}", step=None))
        done.write_text(weights(model))
    return {fold: (probe.OUT / f"fold-{fold}-rank-{probe.RANK}").read_text() for fold in range(3)}


if MODE == "lose_the_best":
    # Epoch 2 beats epoch 1 only the first time, as noise on a GPU might have it.
    best = L.callbacks.ModelCheckpoint(probe.OUT / "best", monitor="score")
    model = scored(lambda epoch: [3, 2, 1 if probe.attempt() == 1 else 9, 9][epoch])
    fit(model, Interrupt("best", step=27, number=signal.SIGKILL), best).test(model, loader(), ckpt_path="best")
else:
    scenarios = [start_hooks, end_hooks, gradual_unfreezing, growing_data, time_stamped_folder, one_device_predict]
    for scenario in [*scenarios, tuned_and_fit_twice, skips_finished_folds]:
        probe.record("result", name=scenario.__name__, state=scenario(Interrupt(scenario.__name__)))

"""Habits of real scripts, one for each function. The argument names the function."""

import copy
import hashlib
import itertools
import logging
import os
import queue
import random
import socket
import sys
import tempfile
import threading
import time
import uuid

import lightning.pytorch as L
import numpy as np
import torch
from rig import MODE, OUT, Net, fault, features, finish, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

NOISE = np.random.default_rng(0)


def attempt():
    return int(os.environ.get("HPCJOBS_ATTEMPT", 1))


def fit(model, *callbacks, data=None, val=None, **options):
    data = DataLoader(range(32), batch_size=4, shuffle=True) if data is None else data
    run = trainer(**{"max_epochs": 3, "callbacks": list(callbacks), "enable_checkpointing": False} | options)
    run.fit(model, data, val)
    finish(model, steps=run.global_step)


def weighted(weight, **members):
    """Return a model whose loss is scaled by a function of it."""

    def training_step(self, ids, index):
        return Net.training_step(self, ids, index) * weight(self)

    return type("Model", (Net,), {"training_step": training_step, **members})()


def on(hook, action):
    return L.callbacks.LambdaCallback(**{hook: lambda trainer, model, *_: action(trainer, model)})


# These resume exactly.


def second_loader_in_the_step():
    def weight(model):
        return 1 + features(next(model.unlabelled))[1].mean()

    model = weighted(weight)
    model.unlabelled = iter(DataLoader(range(400), 4, shuffle=True))
    fit(model)


def raw_optimizer():
    class Model(Net):
        def training_step(self, ids, index):
            self.steps = getattr(self, "steps", 0) + 1
            fault(self.steps)
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.loss(ids))
            optimizer.step()

    model = Model()
    model.automatic_optimization = False
    fit(model)


def things_of_the_process():
    class Monitor(L.Callback):
        def __init__(self):
            self.pid, self.id, self.host, self.built_at = os.getpid(), uuid.uuid4(), socket.gethostname(), time.time()
            self.log_to, self.queue, self.lock = logging.getLogger("x"), queue.Queue(), threading.RLock()
            self.load_seconds, self.bar, self.is_connected = time.time() - self.built_at, None, False

        def on_train_start(self, trainer, model):
            self.folder, self.began = tempfile.mkdtemp(dir=OUT), time.monotonic()
            self.files = {"train": open(os.path.join(self.folder, "train.txt"), "w")}  # noqa: SIM115
            self.thread = threading.Thread(target=self.queue.get, daemon=True)
            self.thread.start()
            self.rows, STARTED[:] = 0, [self.folder, self.began]

        def on_train_batch_end(self, trainer, model, *_):
            if not self.is_connected:
                self.bar, self.is_connected = tqdm(disable=True), True
            with self.lock:
                self.bar.update()
                self.rows += 1
                self.last = time.time()
                print(self.rows, file=self.files["train"])
            assert self.files["train"].name.startswith(self.folder) and time.monotonic() >= self.began

        def on_train_end(self, trainer, model):
            assert self.rows == 24

    STARTED = []
    fit(Net(), Monitor())


def start_hook_reads_state():
    def on_train_start(self):
        self.anchor = [each.detach().clone() for each in self.parameters()]
        self.base_rate, self.first_epoch = self.optimizers().param_groups[0]["lr"], self.current_epoch

    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = self.base_rate / (1 + self.current_epoch - self.first_epoch)

    def weight(model):
        return 1 + sum((now - then).square().sum() for now, then in zip(model.parameters(), model.anchor, strict=True))

    fit(weighted(weight, on_train_start=on_train_start, on_train_epoch_start=on_train_epoch_start))


def teacher_in_a_callback():
    class Teach(L.Callback):
        teacher = None

        def on_train_epoch_end(self, trainer, model):
            self.teacher = copy.deepcopy(model.backbone).eval()

    teach = Teach()
    fit(weighted(lambda _: 1 + teach.teacher(torch.ones(8)).sum().abs().item() if teach.teacher else 1), teach)


def trainers_settings():
    fit(Net(), on("on_train_epoch_end", lambda trainer, _: setattr(trainer, "gradient_clip_val", 0.01)))


def more_epochs():
    fit(Net(), on("on_train_epoch_end", lambda t, _: t.current_epoch or setattr(t.fit_loop, "max_epochs", 4)))


def own_optimizer_class():
    class Lookahead(torch.optim.SGD):
        count, slow = 0, None

        def step(self, closure=None):
            loss = super().step(closure)
            self.count += 1
            weights = self.param_groups[0]["params"]
            self.slow = self.slow or [each.detach().clone() for each in weights]
            for fast, slow in zip(weights, self.slow, strict=True) if self.count % 3 == 0 else ():
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
            return loss

    fit(weighted(lambda _: 1, configure_optimizers=lambda self: Lookahead(self.parameters(), 0.1)))


def other_optimizer_later():
    def switch(trainer, model):
        if trainer.current_epoch == 1:
            trainer.optimizers = [torch.optim.RMSprop(model.parameters(), 0.01)]

    fit(Net(), on("on_train_epoch_start", switch))


def scheduler_added_later():
    def add(trainer, model):
        if trainer.current_epoch == 1:
            model.cooling = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers[0], 0.9)

    step = on("on_train_batch_end", lambda _, model: hasattr(model, "cooling") and model.cooling.step())
    fit(Net(), on("on_train_epoch_start", add), step)


def growing_model():
    def grow(trainer, model):
        if trainer.current_epoch == 1:
            model.backbone.append(nn.Linear(16, 16))
            trainer.optimizers[0].add_param_group({"params": model.backbone[-1].parameters()})

    fit(Net(), on("on_train_epoch_start", grow))


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7), "interval": "step"}]


def scheduler_stepped_at_the_start():
    fit(Scheduled(), on("on_train_start", lambda _, model: model.lr_schedulers().step()))


def own_swa_scheduler():
    def swap(trainer, model):
        if trainer.current_epoch == 1:
            trainer.lr_scheduler_configs[0].scheduler = torch.optim.swa_utils.SWALR(trainer.optimizers[0], 0.1, 20)

    fit(Scheduled(), on("on_train_epoch_start", swap))


def shuffled_buffer_that_a_hook_drops():
    model = weighted(
        lambda self: self.order.copy_(self.order.roll(1))[0].item(),
        on_save_checkpoint=lambda _, checkpoint: checkpoint["state_dict"].pop("order"),
    )
    model.register_buffer("order", torch.arange(1.0, 8))
    model.strict_loading = False
    fit(model)


def activation_swapped():
    fit(Net(), on("on_train_epoch_end", lambda _, model: model.backbone.__setitem__(1, nn.LeakyReLU(0.3))))


def new_transform():
    class Items(Dataset):
        transform = staticmethod(lambda index: index)
        __len__ = staticmethod(lambda: 32)

        def __getitem__(self, index):
            return self.transform(index)

    def change(trainer, model):
        epoch, before = trainer.current_epoch, items.transform
        items.transform = lambda index: before(index) + epoch

    items = Items()
    fit(Net(), on("on_train_epoch_start", change), data=DataLoader(items, 4, shuffle=True, num_workers=1))


def table_of_pandas():
    import pandas

    table = pandas.DataFrame({"id": np.arange(32.0), "name": [str(number) for number in range(32)]})

    class Items(Dataset):
        def __len__(self):
            return len(table)

        def __getitem__(self, index):
            return table["id"].iloc[index]

    def relabel(trainer, model):
        table.loc[trainer.current_epoch, "id"] += 50

    fit(Net(), on("on_train_epoch_end", relabel), data=DataLoader(Items(), 4, shuffle=True))


def config_of_omegaconf():
    from omegaconf import OmegaConf

    model = weighted(lambda model: model.config.loss.weight)
    model.config = OmegaConf.create({"loss": {"weight": 1.0, "again": "${loss.weight}"}, "at": time.time()})
    fit(
        model,
        on("on_train_epoch_end", lambda _, model: model.config.loss.__setattr__("weight", model.config.loss.again * 2)),
    )


def global_generator_in_workers():
    class Items(Dataset):
        __len__ = staticmethod(lambda: 32)

        def __getitem__(self, index):
            return index + NOISE.random()

    fit(Net(), data=DataLoader(Items(), 4, shuffle=True, num_workers=2))


def cache_in_the_data_set():
    class Items(Dataset):
        __len__ = staticmethod(lambda: 32)

        def __init__(self):
            self.cache = {}

        def __getitem__(self, index):
            return self.cache.setdefault(index, np.full(300_000, float(index)))[0]

    fit(Net(), data=DataLoader(Items(), 4, shuffle=True))


def sampler_follows_the_loss():
    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(32), 32)

    class Model(Net):
        def training_step(self, ids, index):
            sampler.weights[ids] = (loss := super().training_step(ids, index)).item()
            return loss

    fit(Model(), data=DataLoader(range(32), 4, sampler=sampler))


def replay_buffer():
    class Samples(IterableDataset):
        def __iter__(self):
            yield from random.choices(model.memory, k=32)

    model = weighted(lambda model: model.memory.append(torch.rand(()).item()) or 1)
    model.memory = [1.0]
    fit(model, data=DataLoader(Samples(), 4))


def lines_of_an_open_file():
    class Lines:
        def __init__(self):
            (OUT / "lines.txt").write_text("".join(f"{number}\n" for number in range(200)))
            self.file = (OUT / "lines.txt").open()

        def __iter__(self):
            return (torch.tensor([int(self.file.readline())]) for _ in range(8))

    fit(Net(), data=Lines())


def cycled_loader():
    class Cycle:
        def __init__(self):
            self.inner, self.batches = DataLoader(range(20), 4, shuffle=True), iter(())

        def __iter__(self):
            for _ in range(8):
                if (batch := next(self.batches, None)) is None:
                    batch = next(self.__dict__.__setitem__("batches", iter(self.inner)) or self.batches)
                yield batch

    fit(Net(), data=Cycle())


def validation_workers():
    class Items(Dataset):
        shift = 0
        __len__ = staticmethod(lambda: 8)

        def __getitem__(self, index):
            return index + self.shift

    items = Items()
    model = weighted(lambda model: 1 + float(model.trainer.callback_metrics.get("val_loss", 0)))
    shift = on("on_train_epoch_end", lambda *_: setattr(items, "shift", items.shift + 1))
    fit(model, shift, val=DataLoader(items, 4, num_workers=1, persistent_workers=True))


def data_module_skips_by_itself():
    class Data(L.LightningDataModule):
        skip = 0

        def train_dataloader(self):
            return DataLoader(range(4 * self.skip, 32), 4)

        def state_dict(self):
            return {"done": self.trainer.fit_loop.epoch_loop.batch_progress.current.completed}

        def load_state_dict(self, state):
            self.skip = state["done"]

    fit(Net(), data=Data())


def schedule_from_a_generator():
    def weights():
        while True:
            for step in range(7):
                yield 1 + step * random.random()

    model = weighted(lambda model: next(model.weights) + next(model.unlabelled).float().mean())
    model.weights, model.unlabelled = weights(), iter(DataLoader(range(400), 4))
    fit(model)


def in_epoch_1(action):
    return on("on_train_epoch_start", lambda trainer, model: trainer.current_epoch == 1 and action(trainer, model))


def checkpoint_hooks_drop_things():
    def on_save_checkpoint(self, checkpoint):
        kept = {name: each.half() for name, each in checkpoint["state_dict"].items() if "head" in name}
        checkpoint.update(state_dict=kept, optimizer_states=[])

    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []

    model = weighted(lambda _: 1, on_save_checkpoint=on_save_checkpoint, on_load_checkpoint=on_load_checkpoint)
    model.strict_loading = False
    model.backbone.append(nn.BatchNorm1d(16)).requires_grad_(False)
    fit(model)


def optimizer_around_another():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.01})
            self.inner = torch.optim.Adam(self.param_groups)
            self.param_groups = self.inner.param_groups

        def step(self, closure):
            return self.inner.step(closure)

    def configure_optimizers(self):
        return [optimizer := Wrapper(self.parameters())], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    fit(weighted(lambda _: 1, configure_optimizers=configure_optimizers))


def views():
    def weight(model):
        model.bank += 0.1
        return float(model.window.sum())

    def take_views(trainer, model):
        model.window, model.best = model.bank[:4], model.state_dict()

    model = weighted(weight)
    model.bank, model.window = np.ones(8), np.ones(1)
    fit(model, in_epoch_1(take_views), on("on_train_end", lambda _, model: model.load_state_dict(model.best)))


def buffers_come_and_grow():
    def weight(model):
        model.bank, model.mean = torch.cat([model.bank, torch.rand(1)]), 0.9 * model.mean + torch.rand(())
        return model.bank.sum() + model.mean + getattr(model, "later", torch.ones(1)).sum()

    model = weighted(weight)
    model.register_buffer("bank", torch.ones(1))
    model.register_buffer("mean", torch.tensor(0))
    fit(model, in_epoch_1(lambda _, model: model.register_buffer("later", torch.rand(3))))


def lazy_module():
    model = Net()
    model.head = nn.LazyLinear(1)
    fit(model)


def gradient_of_a_plain_tensor():
    def ascend(trainer, model):
        model.factor.data += 0.1 * model.factor.grad
        model.factor.grad = None

    model = weighted(lambda model: model.factor)
    model.factor = torch.ones((), requires_grad=True)
    fit(model, on("on_train_epoch_end", ascend))


def patience_shortened():
    stopping = L.callbacks.EarlyStopping("val_loss", patience=100, min_delta=10)
    shorten = in_epoch_1(lambda *_: setattr(stopping, "patience", 3))
    fit(Net(), stopping, shorten, val=DataLoader(range(8), 4), max_epochs=6)


class Batch:
    def __init__(self, ids):
        self.ids = ids


class OfBatches(Net):
    def training_step(self, batch, index):
        return super().training_step(batch.ids, index)


def batches_of_a_class():
    fit(OfBatches(), data=DataLoader(range(32), 4, shuffle=True, collate_fn=lambda ids: Batch(torch.tensor(ids))))


# These cannot, and must say so.


def clock_stream_of_a_class():
    class Stream:
        def __iter__(self):
            return (Batch(torch.tensor([random.SystemRandom().random()])) for _ in range(8))

    fit(OfBatches(), data=Stream())


def batches_that_cannot_be_read():
    class Stream:
        def __iter__(self):
            for number in range(8):
                (batch := Batch(torch.tensor([number]))).rest = (each for each in range(number))
                yield batch

    fit(OfBatches(), data=Stream())


def unseeded_augmentation():
    class Items(Dataset):
        __len__ = staticmethod(lambda: 32)

        def __getitem__(self, index):
            return index + np.random.default_rng().random()

    fit(Net(), data=DataLoader(Items(), 4))


def unseeded_split():
    fit(Net(), data=DataLoader(np.random.default_rng().permutation(1000)[:32], 4))


def unseeded_generator():
    model = weighted(lambda model: model.rng.random())
    model.rng = np.random.default_rng()
    fit(model)


def seed_from_the_system():
    torch.seed()
    fit(Net())


def seed_from_the_clock():
    L.seed_everything(time.time_ns() % 2**31)
    fit(Net())


def state_in_a_library():
    logging.calls = itertools.count(1)
    fit(weighted(lambda _: next(logging.calls)))


def object_that_cannot_be_read():
    model = weighted(lambda model: model.sum.update(b"x") or model.sum.digest()[0] / 99)
    model.sum = hashlib.sha1()
    fit(model)


def hook_added_later():
    def add(trainer, model):
        if trainer.current_epoch == 1:
            model.head.register_forward_hook(lambda module, inputs, output: output * 0.5)

    fit(Net(), on("on_train_epoch_start", add))


def gradient_masked_later():
    fit(Net(), in_epoch_1(lambda _, model: model.head.weight.register_hook(lambda gradient: -gradient)))


def callback_added_later():
    shrink = on("on_train_batch_end", lambda _, model: model.head.weight.data.mul_(0.9))
    fit(Net(), in_epoch_1(lambda trainer, _: trainer.callbacks.append(shrink)))


def too_large():
    class Items(Dataset):
        __len__ = staticmethod(lambda: 32)

        def __getitem__(self, index):
            return index + float(self.table[0])

    items = Items()
    items.table, sys.modules["hpcjobs.training.script_state.capture"].MOST_BYTES = np.zeros(2 << 20, np.uint8), 1 << 20
    fit(Net(), on("on_train_epoch_end", lambda *_: items.table.fill(items.table[0] + 1)), data=DataLoader(items, 4))


L.seed_everything(1) if "seeded" in MODE else None
globals()[MODE[0]]()

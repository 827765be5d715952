"""A script put together from a JSON argument: where it keeps state, which hook changes it, and how it loads data.

    {"state": [[holder, place, hook], …], "loader": …, "traits": […], "files": […], "names": […], "size": …}

Every piece of state bears on the loss or on the batches, so the weights show whether it was kept. The digest also has
the files that it has written.
"""

import argparse
import array
import collections
import contextvars
import dataclasses
import functools
import hashlib
import itertools
import json
import multiprocessing
import os
import queue
import random
import sys
import threading
import time

import lightning.pytorch as L
import numpy as np
import torch
import torchmetrics
import writing
from rig import MODE, OUT, Net, fault, finish, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler, get_worker_info

sys.path.append(os.path.join(os.path.dirname(__file__), "site-packages"))
import counting_library

CASE = json.loads(MODE[0]) if MODE else {"state": [], "loader": "shuffle", "traits": []}
CASE = {"files": [], "names": ["state0", "state1"], "size": 300} | CASE
has, SIZE = CASE["traits"].__contains__, CASE["size"]


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass
class Settings:
    value: float = 1.0


class Guarded:
    def __init__(self):
        self.lock, self.log, self.value = threading.Lock(), (OUT / "log.txt").open("a"), 1


class SavesItself:
    def __init__(self):
        self.load_state_dict({"value": 1})

    def advance(self):
        self.value = next(self.numbers)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value, self.numbers = state["value"], (number for number in itertools.count(state["value"] + 1))


def counter():
    count = 1

    def call(by):
        nonlocal count
        count += by
        return count

    return call


def slotted():
    thing = Slotted()
    thing.value = 1
    return thing


def local_object(value):
    class Local:
        def __init__(self):
            self.value = value

    return Local()


def scaled(value):
    return lambda: value


def unsaved_buffer():
    module = nn.Module()
    module.register_buffer("value", torch.ones(()), persistent=False)
    return module


def inner_optimizer():
    weight = torch.ones(1, requires_grad=True)
    return weight, torch.optim.Adam([weight], 0.5)


def step_inner(pair):
    pair[0].grad = pair[0].detach().sin()
    pair[1].step()


def bump(thing, key=None):
    if key is None:
        thing.value += 1
    else:
        thing[key] += 1


def shared():
    items = [1]
    return argparse.Namespace(written=items, read=items)


def swapping():
    first, second = [1], [5]
    return {"now": first, "next": second, "first": first}


def swap(pair):
    pair["now"], pair["next"] = pair["next"], pair["now"]
    pair["now"][0] += 1


def keyed_by_id():
    key = torch.zeros(1)
    return key, {id(key): 1}


def drawn(make, draw):
    return lambda: [make(), 1.0], lambda pair: pair.__setitem__(1, float(draw(pair[0]))), lambda pair: pair[1]


def value_of(thing):
    return thing.value


def cached_list():
    return functools.lru_cache(lambda key: [1])


def thread_local():
    (local := threading.local()).value = 1
    return local


def waiting(items):
    items.put(items.qsize())


def environment_variable(change):
    os.environ["COMPOSED"] = str(int(os.environ.get("COMPOSED", 0)) + change)
    return int(os.environ["COMPOSED"])


def late_module(change):
    import imported_late

    imported_late.COUNTS["calls"] += change
    return imported_late.COUNTS["calls"]


def library(change):
    counting_library.calls += change
    return counting_library.calls


def serve(pipe):
    for number in itertools.count():
        pipe.recv(), pipe.send(number)


def child():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    return ours


def mapped(mode):
    np.save(path := OUT / f"table-{mode[0]}.npy", np.ones(SIZE))
    return np.lib.format.open_memmap(path, mode, "f8", (SIZE,))


def cycled(loader):
    for _ in itertools.count():
        yield from loader


class Noise(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(())


def second_loader(around, **options):
    return drawn(lambda: around(DataLoader(Noise(), 2, shuffle=True, **options)), lambda batches: next(batches).sum())


def in_place(make, change, read):
    return make, lambda thing: (change(thing), thing)[1], read


# For each place: how to make it, its next value, and how to read a number from it.
PLACES = {
    "number": (lambda: 1, lambda old: old + 1, float),
    "text": (lambda: "a", lambda old: old + "b", len),
    "tuple": (lambda: (1, 2), lambda old: (old[1], sum(old) % 11), sum),
    "none_at_first": (lambda: None, lambda old: [*(old or ()), 1], lambda items: len(items or ())),
    "new_tensor": (lambda: torch.ones(3), lambda old: old * 1.1, torch.sum),
    "new_object": (Settings, lambda old: Settings(old.value + 1), value_of),
    "local_class": (lambda: local_object(1), lambda old: local_object(old.value + 1), value_of),
    "lambda": (lambda: scaled(1), lambda old: scaled(old() + 1), lambda call: call()),
    "partial": (lambda: functools.partial(abs, 1), lambda old: functools.partial(abs, old() + 1), lambda call: call()),
    **{
        name: in_place(*functions)
        for name, functions in {
            "list": (list, lambda items: items.append(len(items)), sum),
            "long_list": (lambda: [0.0] * SIZE, lambda items: bump(items, SIZE // 3), sum),
            "nested": (
                lambda: {"a": [{"b": [1]}]},
                lambda top: bump(top["a"][0]["b"], 0),
                lambda top: top["a"][0]["b"][0],
            ),
            "records": (
                lambda: [{"n": 0} for _ in range(SIZE)],
                lambda rows: bump(rows[SIZE // 3], "n"),
                lambda rows: rows[SIZE // 3]["n"],
            ),
            "objects": (
                lambda: [Settings() for _ in range(SIZE)],
                lambda rows: bump(rows[SIZE // 3]),
                lambda rows: rows[SIZE // 3].value,
            ),
            "set": (set, lambda items: items.add(len(items)), len),
            "deque": (lambda: collections.deque([1], 3), lambda items: items.append(items[-1] + 1), sum),
            "counter": (collections.Counter, lambda counts: counts.update("ab"), lambda counts: counts["a"]),
            "defaultdict": (
                lambda: collections.defaultdict(lambda: 2),
                lambda d: bump(d, len(d)),
                lambda d: sum(d.values()),
            ),
            "tensor": (lambda: torch.ones(3), lambda tensor: tensor.data.mul_(1.1), torch.sum),
            "large_tensor": (lambda: torch.zeros(30 * SIZE), lambda tensor: bump(tensor, SIZE), torch.sum),
            "array": (lambda: np.zeros((SIZE, 30)), lambda table: bump(table, (1, 7)), np.sum),
            "bytes": (lambda: array.array("i", [1]), lambda items: bump(items, 0), sum),
            "namespace": (lambda: argparse.Namespace(value=1), bump, value_of),
            "dataclass": (Settings, bump, value_of),
            "slots": (slotted, bump, value_of),
            "beside_a_lock": (Guarded, bump, value_of),
            "own_state_dict": (SavesItself, SavesItself.advance, value_of),
            "closure": (counter, lambda call: call(1), lambda call: call(0)),
            "buffer": (unsaved_buffer, lambda module: module.value.add_(1), value_of),
            "module": (
                lambda: nn.Linear(1, 1, bias=False),
                lambda layer: layer.weight.data.add_(1),
                lambda layer: layer.weight.detach(),
            ),
            "optimizer": (inner_optimizer, step_inner, lambda pair: pair[0].detach()),
            "metric": (torchmetrics.SumMetric, lambda metric: metric.update(1.0), lambda metric: metric.sum_value),
            "shared": (shared, lambda both: both.written.append(1), lambda both: len(both.read)),
            "swapped": (swapping, swap, lambda pair: pair["first"][0] + 2 * pair["now"][0]),
            "by_id": (keyed_by_id, lambda pair: bump(pair[1], id(pair[0])), lambda pair: pair[1][id(pair[0])]),
            "python_random": drawn(lambda: random.Random(1), random.Random.random),
            "numpy_random": drawn(lambda: np.random.default_rng(1), lambda rng: rng.random()),
            "torch_random": drawn(torch.Generator, lambda rng: torch.rand(1, generator=rng)),
            "iterator": drawn(lambda: iter(range(1000)), next),
            "shared_memory": (lambda: multiprocessing.Value("i", 1), bump, value_of),
            "generator": drawn(lambda: (number for number in range(1000)), next),
            "cycled_loader": second_loader(cycled),
            "cycled_workers": second_loader(cycled, num_workers=2),
            "chained_loader": second_loader(lambda loader: itertools.chain.from_iterable(itertools.repeat(loader))),
            "spawning_random": drawn(lambda: np.random.default_rng(1), lambda rng: rng.spawn(1)[0].random()),
            "function_cache": (cached_list, lambda call: bump(call(1), 0), lambda call: call(1)[0]),
            "thread_local": (thread_local, bump, value_of),
            "context": (
                lambda: contextvars.ContextVar("n", default=1),
                lambda v: v.set(v.get() + 1),
                lambda v: v.get(),
            ),
            "queue": (queue.Queue, waiting, queue.Queue.qsize),
            "environment": (lambda: environment_variable, lambda call: call(1), lambda call: call(0)),
            "late_module": (lambda: late_module, lambda call: call(1), lambda call: call(0)),
            "library": (lambda: library, lambda call: call(1), lambda call: call(0)),
            "library_random": drawn(lambda: None, lambda _: counting_library.draw()),
            "new_map": (lambda: mapped("w+"), lambda table: bump(table, 1), np.sum),
            "private_map": (lambda: mapped("c"), lambda table: bump(table, 1), np.sum),
            "child_process": drawn(child, lambda pipe: pipe.send(1) or pipe.recv()),
            "compiled": (hashlib.sha1, lambda sum: sum.update(b"x"), lambda sum: sum.digest()[0]),
        }.items()
    },
}
UNREACHABLE = ["child_process", "compiled"]
HOLDERS = ["model", "submodule", "hparams", "callback", "datamodule", "dataset", "logger", "global", "class"]
HOOKS = ["training_step", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end"]
LOADERS = [
    "shuffle",
    "generator",
    "weighted",
    "in_place",
    "endless_sampler",
    "stream",
    "cursor",
    "endless",
    "stateful",
    "torchdata",
    "two",
]
TRAITS = [
    "workers",
    "persistent",
    "reload",
    "accumulate",
    "validate_often",
    "made_at_start",
    "timers",
    "log_file",
    "manual",
    "validation_workers",
    "large_project",
]
GLOBALS = {}


class Tally:
    pass


def owner_of(holder):
    return {
        "model": model,
        "submodule": model.head,
        "callback": callback,
        "datamodule": data,
        "dataset": items,
        "logger": logger,
        "class": Tally,
    }[holder]


def table_of(holder):
    return GLOBALS if holder == "global" else model.hparams


def get(number, holder):
    name = CASE["names"][number]
    return table_of(holder)[name] if holder in ("global", "hparams") else getattr(owner_of(holder), name)


def put(number, holder, value):
    if holder in ("global", "hparams"):
        table_of(holder)[CASE["names"][number]] = value
    else:
        setattr(owner_of(holder), CASE["names"][number], value)


def make_state():
    for number, (holder, place, _) in enumerate(CASE["state"]):
        put(number, holder, PLACES[place][0]())


def change_state(hook):
    for number, (holder, place, its_hook) in enumerate(CASE["state"]):
        if hook == its_hook and hasattr(model, "has_state"):
            put(number, holder, PLACES[place][1](get(number, holder)))


def read_state(of_the_data):
    chosen = (each for each in enumerate(CASE["state"]) if (each[1][0] == "dataset") == of_the_data)
    values = [
        PLACES[place][2](get(number, holder)) for number, (holder, place, _) in chosen if hasattr(model, "has_state")
    ]
    return sum(float(value) * (1 + number) for number, value in enumerate(values))


class Items(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + read_state(of_the_data=True) + random.random()


class InPlace(Sampler):
    def __init__(self):
        self.order, self.rng = list(range(24)), random.Random(2)

    def __len__(self):
        return 24

    def __iter__(self):
        self.rng.shuffle(self.order)
        yield from self.order


class EndlessSampler(InPlace):
    def __init__(self):
        self.numbers = (number * 7 % 23 for number in itertools.count())

    def __iter__(self):
        return itertools.islice(self.numbers, 24)


class Stream(IterableDataset):
    def __init__(self, keeps_its_place):
        self.items, self.keeps_its_place, self.place, self.passes = items, keeps_its_place, 0, 0

    def __iter__(self):
        self.passes += 1
        for number in range(24 // (get_worker_info().num_workers if get_worker_info() else 1)):
            self.place += self.keeps_its_place
            yield self.items[(number * self.passes + self.place) % 24]


class Endless:
    def __init__(self):
        self.batches = (torch.tensor([items[first % 24], first]) for first in itertools.count())

    def __iter__(self):
        return itertools.islice(self.batches, 6)


class Stateful:
    def __init__(self):
        self.epoch, self.skip, self.done = 0, 0, 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.epoch += not self.skip
        for done in range(self.skip + 1, 7):
            self.done = done
            yield torch.tensor([items[self.done], self.epoch])

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.skip = state["epoch"], state["done"]  # as in real libraries, nothing resets `skip`


class Data(L.LightningDataModule):
    made = 0

    def train_dataloader(self):
        self.made += 1
        kind, options = CASE["loader"], {"batch_size": 4}
        if has("workers") or has("persistent"):
            options |= {"num_workers": 2, "persistent_workers": has("persistent")}
        if kind in ("stream", "cursor"):
            return DataLoader(Stream(self.made * (kind == "cursor")), **options)
        if kind in ("endless", "stateful"):
            return Endless() if kind == "endless" else Stateful()
        if kind == "torchdata":
            from torchdata.stateful_dataloader import StatefulDataLoader

            return StatefulDataLoader(Stream(self.made), **options)
        if kind == "two":
            return [DataLoader(items, shuffle=True, **options), DataLoader(range(self.made, 9), 4, sampler=None)]
        samplers = {
            "weighted": lambda: WeightedRandomSampler(range(1, 25), 24),
            "in_place": InPlace,
            "endless_sampler": EndlessSampler,
        }
        if kind in samplers:
            return DataLoader(items, sampler=samplers[kind](), **options)
        generator = torch.Generator().manual_seed(self.made) if kind == "generator" else None
        return DataLoader(items, shuffle=True, generator=generator, **options)

    def val_dataloader(self):
        if has("validation_workers"):
            return DataLoader(Noise(), 2, num_workers=2, persistent_workers=True)
        return DataLoader(range(4), batch_size=4)


class Model(Net):
    def on_train_start(self):
        if has("made_at_start"):
            make_state()
            self.has_state = True
        if has("timers"):
            self.began, self.seconds = time.time(), []

    def on_train_epoch_start(self):
        if has("log_file"):
            self.file = (OUT / "epoch.txt").open("a")

    def validation_step(self, batch, index):
        self.held_out = getattr(self, "held_out", 0) + float(self.loss(batch))

    def training_step(self, batch, index):
        fault(self.global_step + 1)
        change_state("training_step")
        if has("timers"):
            self.seconds.append(time.time() - self.began)
        if has("log_file"):
            print(index, file=self.file)
        ids = torch.cat(batch) if isinstance(batch, list) else batch
        loss = self.loss(ids) * (1.5 + np.sin(read_state(of_the_data=False)))
        files.write(self.global_step, loss.item(), self.state_dict())
        if has("manual"):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return loss


class Changes(L.Callback):
    pass


for hook in HOOKS[1:]:
    setattr(Changes, hook, lambda *_, hook=hook: change_state(hook))


class Silent(L.loggers.Logger):
    name, version = "silent", 0

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, *_, **__):
        pass


if __name__ == "__main__":
    L.seed_everything(3)
    files = writing.Files(OUT / "files", CASE["files"])
    for number in range(min(SIZE, 3000) * has("large_project")):
        globals()[f"Block{number}"] = type(f"Block{number}", (), {"run": lambda self, mask=None: mask})
    model, callback, data, items, logger = Model(), Changes(), Data(), Items(), Silent()
    model.automatic_optimization = not has("manual")
    if not has("made_at_start"):
        make_state()
        model.has_state = True
    fit = trainer(
        max_epochs=4,
        callbacks=[callback],
        logger=logger,
        enable_checkpointing=False,
        reload_dataloaders_every_n_epochs=2 * has("reload"),
        accumulate_grad_batches=2 if has("accumulate") and not has("manual") else 1,
        val_check_interval=2 if has("validate_often") else 1.0,
    )
    fit.fit(model, data)
    finish(
        model, steps=fit.global_step, state=read_state(of_the_data=False), held_out=model.held_out, files=files.read()
    )

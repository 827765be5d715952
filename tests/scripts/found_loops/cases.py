"""Loops that do not name hpcjobs. The first argument chooses one."""

import copy
import functools
import inspect
import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
from faults import MODE, OUT, RANK, finish, network, samples, witness
from torch import nn
from torch.utils.data import DataLoader

OPTIONS = dict(each.split("=") for each in MODE if "=" in each)
torch.manual_seed(0)


def build(**loading):
    model = network()
    return model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(samples(), 4, shuffle=True, **loading)


def update(model, optimizer, x, y):
    witness()
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def usual():
    model, optimizer, loader = build()
    for _epoch in range(int(OPTIONS.get("epochs", 3))):
        for x, y in loader:
            update(model, optimizer, x, y)
    finish(model)


def until():
    (model, optimizer, _), done, limit = build(), 0, int(OPTIONS["limit"])
    while True:
        update(model, optimizer, *samples()[torch.randint(48, (4,))])
        done += 1
        if done >= limit:
            break
    finish(model, done=done)


def own_resume():
    model, optimizer, loader = build()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    first, best, history = 0, float("inf"), []
    if (path := OUT / "own.pt").exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        schedule.load_state_dict(saved["schedule"])
        first, best, history = saved["epoch"] + 1, saved["best"], saved["history"]
        model.eval()
    for epoch in range(first, 4):
        model.train()
        losses = []
        for x, y in loader:
            losses.append(update(model, optimizer, x, y))
        schedule.step()
        best = min(best, *losses)
        history.append(sum(losses) + first)
        state = {"model": model.state_dict(), "schedule": schedule.state_dict()}
        torch.save({**state, "epoch": epoch, "best": best, "history": history}, path)
    finish(model, best=best, history=history)


def own_folder():
    (results := OUT / "results").mkdir(exist_ok=True)
    name = f"{len(os.listdir(results)):03}-net" if "numbered" in MODE else f"run-{time.time_ns()}"
    os.makedirs(folder := f"{results}/{name}/checkpoints")
    logging.basicConfig(filename=f"{results}/{name}/log.txt", level=logging.INFO, force=True)
    logging.info("begun")
    Path(results, name, "args.json").write_text("{}")
    model, optimizer, loader = build()
    for epoch in range(3):
        for x, y in loader:
            logging.info(update(model, optimizer, x, y))
        torch.save(model.state_dict(), f"{folder}/{epoch}.pt")
    [only] = results.iterdir()
    found = sorted(str(path.relative_to(only)) for path in only.rglob("*"))
    finish(model, name="numbered" in MODE and name, found=found, log=(only / "log.txt").read_text())


def closure():
    model, optimizer, loader = build()
    scale, scaled = 1.0, None
    for _epoch in range(3):
        for x, y in loader:
            scaled = scaled or (lambda x: x * scale)  # noqa: B023
            update(model, optimizer, scaled(x), y)
            scale *= 0.9
    finish(model)


def unsaved_iterator():
    def batches():
        with open(__file__, "rb") as source:
            for x, y in loader:
                yield x + source.read(1)[0] / 999, y

    model, optimizer, loader = build()
    for _epoch in range(3):
        for x, y in batches():
            update(model, optimizer, x, y)
    finish(model)


def unsaved_stream():
    def batches():
        with open(__file__, "rb") as source:
            for rows in torch.arange(48).split(2):
                x, y = samples()[rows]
                yield x + source.read(1)[0] / 999, y

    model, optimizer, _ = build()
    for x, y in batches():
        update(model, optimizer, x, y)
    finish(model)


class Counting(torch.utils.data.Dataset):
    """Each worker's copy counts."""

    count = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.count += 1
        x, y = samples()[index]
        return x + self.count / 99 + ("clock" in MODE) * (time.time() % 1), y


def workers_keep_state():
    (model, optimizer, _), loader = build(), DataLoader(Counting(), 4, shuffle=True, num_workers=2)
    for _epoch in range(2):
        for x, y in loader:
            update(model, optimizer, x, y)
    finish(model)


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    (model, optimizer, _), loader = (
        build(),
        StatefulDataLoader(samples(), 4, shuffle=True, num_workers=int("workers" in MODE)),
    )
    for _epoch in range(3):
        for x, y in loader:
            update(model, optimizer, x, y)
    finish(model)


def growing():
    """Training replaces and resizes plain tensors, with no module."""
    points = nn.Parameter(torch.randn(4, 8))
    optimizer = torch.optim.Adam([points], 0.1)
    for step in range(1, 25):
        witness()
        (points - torch.randn(8)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            state = optimizer.state.pop(points)
            points = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.cat([points, points[:1]]).detach())
            optimizer.state[points] = {key: torch.cat([x, x[:1]]) if x.ndim else x for key, x in state.items()}
    finish(points=points.tolist())


def siblings():
    (model, optimizer, loader), (other, second, _) = build(), build()
    for _epoch in range(2):
        for x, y in loader:
            update(model, optimizer, x, y)
        for x, _ in loader:
            update(other, second, x, model(x).detach())
    finish(model, other)


def phases():
    def run_epoch(trains):
        total = 0.0
        for x, y in loader:
            total += update(model.train(), optimizer, x, y) if trains else (model.eval()(x) - y).sum().item()
        return total

    model, optimizer, loader = build()
    totals = [run_epoch(False)]
    for _epoch in range(3):
        for phase in ("val", "train", "test"):
            totals.append(run_epoch(phase == "train"))
    finish(model, totals=[*totals, run_epoch(False)])


def warming_up():
    """Most passes do not train, as while a replay buffer fills."""
    (model, optimizer, _), total = build(), 0
    for step in range(3000):
        total += step + (step == 7)
        if step > 1500 and step % 100 == 0:
            update(model, optimizer, *samples()[torch.randint(48, (4,))])
    while total % 500:
        total += 1
        if total % 50 == 0:
            update(model, optimizer, *samples()[:4])
    for step in range(1, 2064):
        total += take_a_step(torch.zeros(())).item() + step
    finish(model, total=total)


def seeds():
    results = []
    for seed in range(4):
        torch.manual_seed(seed)
        model, optimizer, _ = build()
        for _step in range(6):
            update(model, optimizer, *samples()[torch.randint(48, (4,))])
        results.append(model[0].weight.sum().item())
    finish(results=results)


class Enough(Exception):
    should_stop = True  # as an early stopper's flag is often called


def stopping_early():
    model, optimizer, loader = build()
    try:
        for step, (x, y) in enumerate(loader):
            update(model, optimizer, x, y)
            if step == 8 and Enough.should_stop:
                raise Enough(step)
    except Enough as enough:
        [reached] = enough.args
    for x, y in loader:
        update(model, optimizer, x, y)
    finish(model, reached=reached)


def reading_its_bar():
    from rich.progress import Progress

    model, optimizer, _ = build()
    with Progress() as progress:
        for _epoch in range(3):
            task = progress.add_task("training", total=10)
            while not progress.finished:
                update(model, optimizer, *samples()[torch.randint(48, (4,))])
                progress.advance(task)
    finish(model)


def in_a_generator():
    def train():
        for x, y in loader:
            yield update(model, optimizer, x, y)

    (model, optimizer, loader), losses = build(), []
    for loss in train():
        losses.append(loss)
    finish(model, losses=losses)


def exiting():
    model, optimizer, loader = build()
    try:
        for step, (x, y) in enumerate(itertools.cycle(loader)):
            update(model, optimizer, x, y)
            if step == 20:
                sys.exit()
    finally:
        witness()
        finish(model)


def installed():
    sys.path.append(str(Path(__file__).with_name("site-packages")))
    from an_engine import Machine

    model, optimizer, loader = build()
    (machine := Machine(functools.partial(update, model, optimizer), loader)).go(3)
    finish(model, total=machine.total)


def fabric():
    from lightning.fabric import Fabric

    (fabric := Fabric(accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)))).launch()
    model, optimizer, loader = build()
    (model, optimizer), loader = fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)
    for _epoch in range(3):
        for x, y in loader:
            witness()
            fabric.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    finish(model)


def one_more_epoch():
    """The loop that was inside the first training is all of the second."""
    model, optimizer, loader = build()

    def epoch():
        for x, y in loader:
            update(model, optimizer, x, y)

    for _epoch in range(2):
        epoch()
    epoch()
    finish(model)


def scaled():
    (model, optimizer, loader), scaler = build(), torch.amp.GradScaler("cpu", growth_interval=4)
    for _epoch in range(2):
        for x, y in loader:
            witness()
            optimizer.zero_grad()
            scaler.scale(loss := nn.functional.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    finish(model, scale=scaler.get_scale())
    (OUT / "loss.json").write_text(json.dumps(loss.item()))


def timed():
    (model, optimizer, loader), began, times = build(), time.perf_counter(), []
    for _epoch in range(2):
        for x, y in loader:
            update(model, optimizer, x, y)
            times.append(time.perf_counter() - began)
    finish(model, is_in_order=times == sorted(times))


def diverging():
    model, optimizer, loader = build()
    for epoch in range(5):
        for x, y in loader:
            update(model, optimizer, x * (float("nan") if epoch else 1), y)
    finish()


def taking_another_way():
    """No resume gets back to the inner loop."""
    model, optimizer, loader = build()
    is_a_restart = lambda: int(os.environ.get("HPCJOBS_ATTEMPT", 1)) > 1  # noqa: E731
    for _epoch in range(2):
        if is_a_restart():
            for x, y in loader:
                update(model, optimizer, x, y)
        else:
            for x, y in loader:
                update(model, optimizer, x, y)
    finish(model)


def with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: ((OUT / "told").touch(), sys.exit()))
    usual()


def in_a_thread():
    (thread := threading.Thread(target=usual)).start()
    thread.join()


def logging_metrics():
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    (model, optimizer, loader), writer = build(), SummaryWriter(OUT / "board")
    wandb.init(mode="offline", dir=OUT)
    optimizer.param_groups[0]["lr"] = float(OPTIONS.get("lr", 0.01))
    for epoch in range(3):
        wandb.log({"epoch": epoch})
        for x, y in loader:
            wandb.log({"train": {"error": update(model, optimizer, x, y)}, "note": "text"})
        writer.add_scalar("val/loss", nn.functional.mse_loss(model(samples()[:][0]), samples()[:][1]), epoch)
    wandb.log({"final": 1})
    wandb.finish()
    finish(model)


def denoise(x, steps):
    for _ in range(steps):
        x = take_a_step(x)
        if x.ndim > 5:
            break
    count = 0
    while count < steps:
        x, count = take_a_step(x), count + 1
        if x.ndim > 5:
            return x
    return x


def take_a_step(x):
    return x.sin()


def looking_at_itself():
    """It reports what could show the marks."""
    import cloudpickle

    class Failing(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            raise ValueError

    def train_step(x, y):
        for _ in range(2):
            nn.functional.mse_loss(model(denoise(x, 2)), y).backward()
            take_a_step(x)
        optimizer.step()

    (model, optimizer, loader), graphs = build(), []
    whole = torch.compile(denoise, backend="eager", fullgraph=True)
    compiled = torch.compile(train_step, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
    compiled_model = torch.compile(model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
    for _epoch in range(2):
        for x, y in loader:
            compiled(x, y)
            update(compiled_model, optimizer, whole(x, 2), y)
        try:
            for x, y in DataLoader(Failing()):
                update(model, optimizer, x, y)
        except ValueError as error:
            frames = [(each.name, each.lineno, each.line) for each in traceback.extract_tb(error.__traceback__)]
    code = "import pickle, sys, torch; print(pickle.load(sys.stdin.buffer)(torch.ones(1), 2).item())"
    elsewhere = subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(denoise), capture_output=True)
    names = [
        sorted(name for name in globals() if name[-1] == "_" or name[0] != "_"),
        usual.__code__.co_varnames,
        sorted(locals()),
    ]
    finish(model, graphs=graphs, frames=frames, names=names, source=inspect.getsource(usual), got=elsewhere.stdout)


def with_deepspeed():
    import deepspeed

    model = network()
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    config["zero_optimization"] = {"stage": int(OPTIONS["stage"])}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    data, losses = samples(96), []
    for _epoch in range(3):
        for x, y in DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
            witness()
            engine.backward(loss := nn.functional.mse_loss(engine(x), y))
            engine.step()
            losses.append(loss.item())
    finish(losses=losses)


def distributed():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model, data = network(), samples(96)
    if "fsdp" in MODE:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0]), fully_shard(model)
    elif "apart" in MODE:
        torch.manual_seed(RANK)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    average = None if "fsdp" in MODE or RANK else copy.deepcopy(getattr(model, "module", model))
    optimizer = (Sharing if "shares" in MODE else torch.optim.Adam)(model.parameters(), 0.01)
    sampler = torch.utils.data.DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler, num_workers=int("workers" in MODE))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            update(model, optimizer, x, y)
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True) if average else ():
                mean.data.lerp_(weight.data, 0.1)
    weights = [getattr(each, "to_local", each.detach)().sum().item() for each in model.parameters()]
    finish(*filter(None, [average]), weights=weights)
    dist.destroy_process_group()


class Sharing(torch.optim.Optimizer):
    """Each rank keeps the momentum of some weights, and sends their new values to the others."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for number, weight in enumerate(self.param_groups[0]["params"]):
            if (owner := number % torch.distributed.get_world_size()) == RANK:
                weight -= 0.01 * self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
            torch.distributed.broadcast(weight.data, owner)


globals()[MODE[0]]()

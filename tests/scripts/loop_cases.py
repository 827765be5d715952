"""Plain loops, one for each argument. See probe.py for OUT and FAULTS; places are like `usual:3`."""

import copy
import functools
import itertools
import json
import os
import random
import sys

import probe
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from tqdm import tqdm

import hpcjobs

context = hpcjobs.context()
DEVICE = "cuda" if os.environ.get("HPCJOBS_DEVICE") == "cuda" else "cpu"


class Points(torch.utils.data.Dataset):
    """Six batches of two on each rank."""

    def __len__(self):
        return 12 * context.world_size

    def __getitem__(self, number):
        x = torch.sin(torch.arange(1, 9) * 0.37 * number) + 0.1 * torch.randn(8) * random.random()
        return x, x.sum(0, keepdim=True).tanh()


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1)).to(DEVICE)


def together(model):
    if context.world_size == 1:
        return model
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    return DistributedDataParallel(model)


def loss_of(model, batch, step):
    probe.meet_faults(f"{CASE}:{step}")
    probe.record("batch", at=[CASE, step], data=probe.fingerprint(batch))
    return nn.functional.mse_loss(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def usual():
    """Only the model and the optimizer are named. The rest is in variables, some of another function."""
    model = together(network())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    average = copy.deepcopy(getattr(model, "module", model))
    sampler = DistributedSampler(Points(), context.world_size, context.rank)
    loader = DataLoader(Points(), 2, sampler=sampler)
    held_out = DataLoader(Points(), 6, num_workers=1, persistent_workers=True)
    history, loop = [], context.loop(model=model, optimizer=optimizer)

    def train(epoch):
        total = 0.0
        for index, batch in enumerate(tqdm(loop.steps(loader))):
            loss = loss_of(model, batch, 6 * epoch + index + 1) * (1 + index / 10)
            update(optimizer, loss)
            total += loss.item()
            loop.log(loss=loss)
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
        return total

    for epoch in loop.epochs(3):
        sampler.set_epoch(epoch)
        model.train()
        total = train(epoch)
        scheduler.step()
        model.eval()
        probe.meet_faults(f"{CASE}:val{epoch}")
        with torch.no_grad():
            history.append([total, sum((average(x.to(DEVICE)).cpu() - y).square().sum().item() for x, y in held_out)])
        loop.log(held_out=history[-1][1])
    return model, optimizer, average.state_dict(), history


def split(kind):
    """Gradients last from step to step. Each epoch begins by shrinking the weights, and each third step evaluates."""
    from torch.distributed import fsdp, optim

    torch.distributed.is_initialized() or torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    model, make = network(), torch.optim.AdamW
    if kind == "fsdp2":
        mesh = torch.distributed.init_device_mesh(DEVICE, (context.world_size,))
        fsdp.fully_shard(model[0], mesh=mesh), fsdp.fully_shard(model, mesh=mesh)
    elif kind == "zero":
        model, make = together(model), functools.partial(optim.ZeroRedundancyOptimizer, optimizer_class=make)
    else:
        policy, device = fsdp.wrap.ModuleWrapPolicy({nn.BatchNorm1d}), next(model.parameters()).device
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device, use_orig_params=kind == "fsdp_views"
        )
    optimizer = make(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = DistributedSampler(Points(), context.world_size, context.rank)
    loop, loader, step, scores = (
        context.loop(model=model, optimizer=optimizer),
        DataLoader(Points(), 2, sampler=sampler),
        0,
        [],
    )
    weights = list(model.parameters())
    for epoch in loop.epochs(3):
        sampler.set_epoch(epoch)
        with torch.no_grad():
            for weight in weights:
                weight.mul_(0.9)
        for batch in loop.steps(loader):
            step += 1
            if step % 2:
                optimizer.zero_grad()
            loss_of(model.train(), batch, step).backward()
            optimizer.step()
            scheduler.step()
            if step % 6 == 3:
                with torch.no_grad():
                    scores.append(model.eval()(torch.ones(2, 8, device=DEVICE)).sum().item())
    held = [*model.parameters(), *model.buffers()]
    return nn.Linear(1, 1, device=DEVICE), getattr(optimizer, "optim", optimizer), held, scores


fsdp2, fsdp, fsdp_views, zero = (functools.partial(split, kind) for kind in ("fsdp2", "fsdp", "fsdp_views", "zero"))


def own_buffer():
    """DDP does not wrap the module that has it."""
    model, queue = together(network()), nn.Module()
    queue.register_buffer("total", torch.zeros((), device=DEVICE))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(Points(), 2, sampler=range(context.rank, 24, 2))
    for step, batch in enumerate(context.loop(model=model, queue=queue, optimizer=optimizer).steps(loader), 1):
        update(optimizer, loss_of(model, batch, step) * (1 + queue.total.add_(batch[1].sum()).abs().item()))
    return model, optimizer


def sparse():
    model = network()
    model.table = nn.Parameter(torch.eye(2).to_sparse())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2)), 1):
        update(optimizer, loss_of(model, batch, step))
    del model.table
    return model, optimizer


def tensor_parallel():
    from torch.distributed.tensor import parallel

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (context.world_size,))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1)), mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in context.loop(model=model, optimizer=optimizer).steps(2):
        update(optimizer, model(torch.ones(2, 8)).sum())
    return model, optimizer


def numbered():
    """It draws its own batches, one ahead, accumulates, scales its gradients, and leaves with `break`."""
    model, data = together(network()), torch.randn(64, 9)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler(DEVICE, growth_interval=4)

    def draw():
        rows = data[torch.randint(64, (4,))]
        return rows[:, :8], rows[:, 8:]

    batch, best = draw(), 9.0
    for step, _ in enumerate(context.loop(model=model, optimizer=optimizer).steps(1000)):
        optimizer.param_groups[0]["lr"] *= 0.99
        for _ in range(2):
            activations = torch.zeros(1 << 20)
            loss = loss_of(model, batch, step + 1) + activations[0]
            batch = draw()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        best = min(best, loss.item())
        if step == 17:
            break
    return model, optimizer, scaler.state_dict(), best, step


def changing():
    """Each epoch makes its loader anew, and the second unfreezes a layer."""
    model, data, step = network(), Points(), 0
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[1:].parameters(), 0.1, momentum=0.9)
    loop = context.loop(model=model, optimizer=optimizer)
    for epoch in loop.epochs(range(1, 4)):
        if epoch == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters())})
        loader = DataLoader(Subset(data, torch.randperm(12).tolist()), 2, shuffle=True, num_workers=1)
        for index, batch in loop.steps(enumerate(loader)):
            step += 1
            loss_of(model, batch, step).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model, optimizer


def whole_batch():
    model, batch = network(), next(iter(DataLoader(Points(), 12)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in context.loop(model=model, optimizer=optimizer).epochs(18):
        update(optimizer, loss_of(model, batch, epoch + 1))
    return model, optimizer


def two_models():
    """The critic's gradients are never cleared."""
    model, critic, step = network(), nn.Linear(1, 1).to(DEVICE), 0
    optimizer, other = torch.optim.Adam(model.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.01)
    loop = context.loop(model=model, critic=critic, optimizer=optimizer, other=other)
    for _ in loop.epochs(3):
        for batch in loop.steps(tqdm(DataLoader(Points(), 2, shuffle=True))):
            step += 1
            update(optimizer, loss_of(nn.Sequential(model, critic), batch, step))
            other.step()
    return model, optimizer, critic.state_dict()


def phases(rate=0.01):
    """One statement trains and validates, a variable holds `enumerate`, and early stopping ends it."""
    config = locals()
    model, step, earlier = network(), 0, 0.0
    optimizer = torch.optim.Adam(model.parameters(), rate)
    loop, loader = context.loop(model=model, optimizer=optimizer), DataLoader(Points(), 2, shuffle=True)
    for epoch in loop.epochs(9):
        for trains in (True, False):
            total, batches = 0.0, enumerate(loop.steps(loader))
            for index, batch in batches:
                step += trains
                loss = loss_of(model.train(trains), batch, step) * (index + config["rate"])
                total += loss.item()
                if trains:
                    update(optimizer, loss)
        score = total - earlier
        if epoch == 1:
            break
        earlier = score
    return model, optimizer, earlier


def own_resume():
    """It also resumes by itself, from a file that it writes every six steps."""
    model, path = network(), probe.OUT / "own.pt"
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loop, loader, first = context.loop(model=model, optimizer=optimizer), DataLoader(Points(), 2, shuffle=True), 0
    if path.exists():
        model.load_state_dict(torch.load(path)[0])
        first = torch.load(path)[1]
    for epoch in loop.epochs(range(first // 6, 3)) if CASE == "own_resume" else ():
        for step, batch in enumerate(loop.steps(loader), 6 * epoch + 1):
            update(optimizer, loss_of(model, batch, step))
        torch.save([model.state_dict(), step], path)
    for step in loop.steps(range(first, 18)) if CASE == "own_steps" else ():
        update(optimizer, loss_of(model, next(iter(loader)), step + 1))
        if step % 6 == 5:
            torch.save([model.state_dict(), step + 1], path)
    return model, optimizer


own_steps = own_resume


def accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(
        gradient_accumulation_steps=2, mixed_precision="fp16" if DEVICE == "cuda" else "no"
    )
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
    scheduler, loader = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), DataLoader(Points(), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    loop, step = context.loop(model=model, optimizer=optimizer), 0
    for _ in loop.epochs(3):
        for batch in loop.steps(loader):
            step += 1
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch, step))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if step == 10:
                break
    assert accelerator.num_processes == context.world_size
    return model, optimizer, scheduler.get_last_lr()


def fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(precision="16-mixed" if DEVICE == "cuda" else "32-true")
    fabric.launch()
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(Points(), 2, shuffle=True, num_workers=1, persistent_workers=True))
    loop, step = context.loop(model=model, optimizer=optimizer), 0
    for _ in loop.epochs(3):
        for batch in loop.steps(loader):
            step += 1
            optimizer.zero_grad()
            fabric.backward(loss_of(model, batch, step))
            optimizer.step()
    return model, optimizer


def extended():
    model, epochs, steps = network(), int(OPTIONS.get("epochs", 0)), int(OPTIONS.get("steps", 0))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loop, loader = context.loop(model=model, optimizer=optimizer), DataLoader(Points(), 2, shuffle=True)
    for _ in loop.epochs(epochs) if epochs else ():
        for batch in loop.steps(loader):
            update(optimizer, loss_of(model, batch, 0))
        scheduler.step()
    for _ in loop.steps(steps) if steps else ():
        update(optimizer, loss_of(model, next(iter(loader)), 0))
        scheduler.step()
    return model, optimizer


def breaking():
    """The limit is in the condition of a break, and `style` says where that is."""
    model, limit, style = together(network()), int(OPTIONS["limit"]), OPTIONS["style"]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loop, step, done = context.loop(model=model, optimizer=optimizer), 0, False
    loader = DataLoader(Points(), 2, shuffle=True, generator=torch.Generator().manual_seed(context.rank))

    def train(batch, weight=1):
        update(optimizer, loss_of(model, batch, step + 1) * weight)

    if style == "last":
        for _ in loop.steps(itertools.count()):
            train(next(iter(loader)))
            step += 1
            if step >= limit:
                print("done")
                break
    if style == "skipping":
        for number in loop.steps(1000):
            train(next(iter(loader)))
            if number + 1 >= limit:
                break
            scheduler.step()
    if style == "first":
        for _ in loop.epochs(10):
            for index, batch in enumerate(loop.steps(loader)):
                if step == limit:
                    break
                train(batch, 1 + index)
                step += 1
            scheduler.step()
    if style == "flag":
        for _ in loop.epochs(10):
            for batch in loop.steps(loader):
                train(batch)
                step += 1
                if step >= limit:
                    done = True
                    break
            probe.meet_faults(f"{CASE}:left{step}")
            if done:
                break
            scheduler.step()
    if style == "each_epoch":
        for _ in loop.epochs(limit):
            for index, batch in enumerate(loop.steps(loader)):
                train(batch)
                if index == 2:
                    break
            scheduler.step()
    if style == "outer":
        for epoch in loop.epochs(10):
            for batch in loop.steps(loader):
                train(batch)
            scheduler.step()
            if epoch + 1 == limit:
                break
    return model, optimizer


def logged():
    from torch.utils.tensorboard import SummaryWriter

    model, writer = network(), SummaryWriter()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in context.loop(model=model, optimizer=optimizer).steps(8):
        update(optimizer, loss := loss_of(model, (torch.randn(2, 8), torch.ones(2, 1)), step + 1))
        writer.add_scalar("loss", loss, step)
        writer.flush()
    return model, optimizer


def zipped():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    steps = context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2))
    for batch, step in zip(steps, itertools.count(1)):
        update(optimizer, loss_of(model, batch, step) * step)
    return model, optimizer


def filtered():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    steps = context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2))
    for step, batch in enumerate((each for each in steps if each[0].sum() < 99), 1):
        update(optimizer, loss_of(model, batch, step) * step)
    return model, optimizer


def returning():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2)):
        update(optimizer, loss_of(model, batch, 0))
        return model, optimizer, "converged"
    return model, optimizer


def asking():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = iter(context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2)))
    for step in range(1, 99):
        if (batch := next(batches, None)) is None:
            break
        update(optimizer, loss_of(model, batch, step) * step)
    return model, optimizer


def failing():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, batch in enumerate(context.loop(model=model, optimizer=optimizer).steps(DataLoader(Points(), 2))):
        update(optimizer, loss_of(model, batch, step + 1))
    return model, optimizer


results, OPTIONS = {}, dict(word.split("=") for word in sys.argv[1:] if "=" in word)
for CASE in (word for word in sys.argv[1:] if "=" not in word):
    model, optimizer, *more = globals()[CASE]()
    probe.meet_faults(f"{CASE}:end")
    state = {
        "weights": probe.fingerprint([model.state_dict(), optimizer.state_dict()["state"]]),
        "more": probe.fingerprint(more),
        "random": torch.rand(1).item(),
        "on": next(model.parameters()).device.type,
    }
    probe.record("result", name=CASE, state=results.setdefault(CASE, state))
(probe.OUT / f"digest-{probe.RANK}.txt").write_text(json.dumps(results))

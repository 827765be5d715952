"""Plain loops that keep their state on a GPU in particular ways. Places of faults are like `graph:3`."""

import gc
import os
import sys

import probe
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import hpcjobs

CASE = sys.argv[1]
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 1)).cuda()
scale = torch.ones((), device="cuda", requires_grad=True)  # a weight that the model does not hold


def steps(optimizer, batches=range(12)):
    global loop
    loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
    return loop.steps(batches)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def loss_on(inputs):
    return (model(inputs) * scale - inputs.sum(dim=1, keepdim=True)).square().mean()


def captured(optimizer, inputs):
    """As torch's notes on CUDA graphs have it."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(3):
            update(optimizer, loss_on(inputs))
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (loss := loss_on(inputs)).backward()
        if CASE != "graph_of_backward":
            optimizer.step()
    return graph, loss


def graph():
    rate, inputs = torch.tensor(0.01, device="cuda"), torch.randn(4, 8, device="cuda")
    optimizer = torch.optim.Adam([*model.parameters(), scale], rate, capturable=True)
    replayed = None if CASE == "graph_in_loop" else captured(optimizer, inputs)
    # A replay does not pass through the optimizer, so the loop is not told to wait for its step.
    for step in steps(optimizer if CASE == "graph_of_backward" else None):
        probe.meet_faults(f"{CASE}:{step}")
        replayed = replayed or captured(optimizer, inputs)
        inputs.normal_()
        rate.fill_(0.01 / (1 + step))
        replayed[0].replay()
        if CASE == "graph_of_backward":
            optimizer.step()
    return replayed[1]


graph_of_backward = graph_in_loop = graph


def replaced_rate():
    first = torch.tensor(0.01)
    optimizer = torch.optim.SGD(model.parameters(), first)
    for step in steps(optimizer):
        probe.meet_faults(f"{CASE}:{step}")
        optimizer.param_groups[0]["lr"] = first / (1 + step)
        update(optimizer, loss_on(torch.randn(4, 8, device="cuda")))
    return first


def moved():
    teacher, is_moved = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), False
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in steps(optimizer):
        probe.meet_faults(f"{CASE}:{step}")
        if not is_moved:
            teacher.cuda()
            is_moved = True
        update(optimizer, loss_on(teacher(torch.randn(4, 8, device="cuda"))))
    return teacher.state_dict()


def memory_bank():
    bank, columns = torch.zeros(30_001, 8, device="cuda"), torch.zeros(7, 30_001, device="cuda").T
    order, optimizer = torch.arange(50_000, device="cuda"), torch.optim.SGD(model.parameters(), 0.01)
    for step in steps(optimizer):
        probe.meet_faults(f"{CASE}:{step}")
        update(optimizer, loss := loss_on(torch.randn(4, 8, device="cuda")))
        order.data[3:9] = order[3:9].roll(1)
        order.data[9:14] = order[9:14].roll(1)
        bank.data[3 + step, 2] = columns.data[3 + step, 2] = loss.detach()
    return bank[:20], columns[:20], order[:20]


def taken_back():
    """`torch.compile(mode="reduce-overhead")` does this to a graph's outputs, at its next replay."""

    def take_back(tensor):
        torch._C._set_storage_access_error_msg(tensor, "accessing tensor output of CUDAGraphs that was overwritten")

    early, late, last = torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), None
    take_back(early)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in steps(optimizer):
        probe.meet_faults(f"{CASE}:{step}")
        take_back(late)
        update(optimizer, loss := loss_on(torch.randn(4, 8, device="cuda")))
        loop.log(loss=(last := loss.detach().clone()))
        last.fill_(-1)
        take_back(last)


class Shuffled(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for places in torch.randperm(len(self.rows), device="cuda").view(-1, 4):
            yield self.rows[places] + torch.randn(8, device="cuda")


def draws_on_the_gpu():
    rows, optimizer = torch.randn(16, 8, device="cuda"), torch.optim.SGD(model.parameters(), 0.01)
    augmented = DataLoader(
        rows, 4, shuffle=True, collate_fn=lambda rows: torch.stack(rows).add(torch.rand_like(rows[0]))
    )
    loader = augmented if CASE == "augments_on_the_gpu" else DataLoader(Shuffled(rows), None)
    loop, step = hpcjobs.context().loop(model=model, optimizer=optimizer), 0
    for _ in loop.epochs(3):
        for batch in loop.steps(loader):
            probe.meet_faults(f"{CASE}:{step}")
            update(optimizer, loss_on(nn.functional.dropout(batch)))
            step += 1


augments_on_the_gpu = draws_on_the_gpu


def reseeds():
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in steps(optimizer):
        if not hasattr(os, "seeded"):  # no resume looks there
            os.seeded = torch.cuda.manual_seed(5)
        update(optimizer, loss_on(torch.randn(4, 8, device="cuda")))


def measured():
    gc.disable()  # in a real script, many saves pass between its rounds
    optimizer, average = torch.optim.Adam(model.parameters()), torch.zeros(50_000, device="cuda")
    waits = getattr(sys.modules.get("simulated_gpu"), "waits", lambda: 0)
    for _ in steps(optimizer, range(44)):
        update(optimizer, loss := loss_on(torch.randn(4, 8, device="cuda")))
        average = average + loss.detach()
        loop.log(loss=loss)
        probe.record("step", memory=torch.cuda.memory_allocated(), waits=waits())


def benchmarked():
    torch.backends.cudnn.benchmark = CASE == "benchmarked"
    torch.use_deterministic_algorithms(True, warn_only=CASE == "warns_only")
    optimizer, kernel = torch.optim.SGD(model.parameters(), 0.01), torch.ones(1, 1, 1, device="cuda")
    for step in steps(optimizer):
        probe.meet_faults(f"{CASE}:{step}")
        update(optimizer, loss_on(nn.functional.conv1d(torch.randn(4, 1, 8, device="cuda"), kernel)[:, 0]))


warns_only = benchmarked

extra = globals()[CASE]()
probe.record("result", name=CASE, state={"on": "cuda", "all": probe.fingerprint([model.state_dict(), extra])})

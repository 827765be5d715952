"""A tiny model beside much state. It prints what each save costs, and what one plain pass over that state does."""

import collections
import json
import pickle
import resource
import statistics
import sys
import time
import types

import numpy as np
import torch

import hpcjobs

EVERY = 5


def chain(depth):
    head = None
    for _ in range(depth):
        head = types.SimpleNamespace(next=head)
    return head


def transition(array):
    return array(8), 1, 0.5, array(8)


kind, arrays = sys.argv[1], {"numpy": np.random.rand, "torch": torch.rand}
if kind == "data":
    state = [{"path": f"images/{n}.jpg", "label": n % 99} for n in range(10**6)]
    images = [np.ones(1 << 26, np.float32) for _ in range(8)]
elif kind == "chain":
    state = chain(15_000)
else:
    state = collections.deque((transition(arrays[kind]) for _ in range(100_000)), 100_000)


def plain_pass():
    began = time.perf_counter()
    pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
    for each in images if kind == "data" else ():
        each.view(np.uint64).sum()
    return time.perf_counter() - began


model, times = torch.nn.Linear(1, 1), []
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
for _ in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(5 * EVERY + 1):
    times.append(time.perf_counter())
    if kind in arrays:
        state.append(transition(arrays[kind]))
    model(torch.ones(1)).backward()
    optimizer.step()
periods = np.diff(times)
result = {
    "saves": [each - statistics.median(periods) for each in periods[EVERY - 1 :: EVERY]],
    "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
    "passes": [] if kind == "chain" else [plain_pass() for _ in range(3)],
}
print("result", json.dumps(result))

"""Training by steps from an endless loader (litgpt 1712, dinov2 341, physicsnemo 969), with a scaler and averaged
weights. The batches come by next() from: `cycle`, a generator around a shuffled loader; `retry`, an iterator that is
made again when it ends; `sampler`, a loader with an endless sampler. `inside` gives the generator to loop.steps
instead. `worker` adds a worker, `fixed` a DistributedSampler whose epoch is never set, `spelled` a `for` in place of
`yield from`.
"""

import torch
from lean import MODE, bits, fault, features, finish, mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hpcjobs


class Noisy(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, number):
        x, y = features(torch.tensor([number]))
        return x[0] + 0.1 * torch.randn(8), y[0]


class Endless(torch.utils.data.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(32).tolist()


def forever(loader):
    while "spelled" in MODE:
        yield from loader
    while True:
        yield from loader


torch.manual_seed(0)
model, data = mlp(), Noisy()
average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
optimizer, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler("cpu", growth_interval=4)
sampler = (
    Endless() if "sampler" in MODE else torch.utils.data.DistributedSampler(data, 1, 0) if "fixed" in MODE else None
)
loader = DataLoader(data, 4, shuffle=sampler is None, sampler=sampler, num_workers=int("worker" in MODE))
batches = forever(loader) if "cycle" in MODE else iter(loader)


def train(x, y):
    optimizer.zero_grad()
    scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
    scaler.step(optimizer)
    scaler.update()
    average.update_parameters(model)


loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
if "inside" in MODE:
    for step, batch in enumerate(loop.steps(batches)):
        fault(step + 1)
        train(*batch)
        if step == 29:
            break
else:
    for step in loop.steps(30):
        fault(step + 1)
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        train(*batch)
finish(model, average=bits(average), scale=scaler.get_scale())

"""Self-training: each epoch begins by labelling the pool with the model, and makes a loader of the result. `mined`
instead weights a sampler by each sample's loss. `best` validates at the start of each epoch, and saves the best
weights.
"""

import torch
from lean import MODE, OUT, fault, finish, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpcjobs

torch.manual_seed(0)
x = torch.randn(256, 8)
truth = (x[:, 0] + x[:, 1] * x[:, 2] > 0).long()
model = mlp(outputs=2)
optimizer = torch.optim.Adam(model.parameters(), 0.003)


@torch.no_grad()
def predict():
    model.eval()
    scores = model(x)
    model.train()
    return scores


def make_loader():
    labels, sampler = truth, None
    if "mined" in MODE:
        sampler = torch.utils.data.WeightedRandomSampler(
            nn.functional.cross_entropy(predict(), truth, reduction="none"), 256, False
        )
    elif "best" not in MODE:
        labels = torch.cat([truth[:128], predict().argmax(1)[128:]])
    return DataLoader(TensorDataset(x, labels), 8, shuffle=sampler is None, sampler=sampler)


step, best = 0, float("inf")
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
for _epoch in loop.epochs(3):
    if "best" in MODE and (score := nn.functional.cross_entropy(predict(), truth).item()) < best:
        best = score
        torch.save(model.state_dict(), OUT / "best.pt")
    loader = make_loader()
    for inputs, labels in loop.steps(loader):
        fault(step := step + 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
if "best" in MODE:
    model.load_state_dict(torch.load(OUT / "best.pt"))
finish(model, best=best)

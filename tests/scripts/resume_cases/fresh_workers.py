"""A loop that makes a new loader with persistent workers in each epoch. It counts its processes."""

import gc

import rig
import torch

import hpcjobs

model = rig.Net()
optimizer = model.configure_optimizers()
gc.disable()
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
children = []
for _ in loop.epochs(3):
    for ids in loop.steps(torch.utils.data.DataLoader(torch.arange(8), 4, num_workers=1, persistent_workers=True)):
        model.loss(ids).backward()
        optimizer.step()
    children.append(len(torch.multiprocessing.active_children()))
rig.finish(model, children=children)

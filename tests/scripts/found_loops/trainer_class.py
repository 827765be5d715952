"""A trainer class under DDP, with methods for an epoch and a batch. With `own`, it also resumes by itself."""

import torch
import torch.distributed as dist
from faults import MODE, OUT, RANK, finish, network, samples, witness
from torch import nn
from torch.utils.data import DataLoader


class Trainer:
    def __init__(self):
        self.model = network()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.sampler = torch.utils.data.DistributedSampler(data := samples(64))
        self.loader = DataLoader(data, batch_size=4, sampler=self.sampler)
        self.first, self.path = 0, OUT / "snapshot.pt"
        if "own" in MODE and self.path.exists():
            snapshot = torch.load(self.path)
            self.model.load_state_dict(snapshot["model"])
            self.first = snapshot["epoch"] + 1
        self.model = nn.parallel.DistributedDataParallel(self.model)

    def run_batch(self, x, y):
        witness()
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(x), y).backward()
        self.optimizer.step()

    def run_epoch(self, epoch):
        self.sampler.set_epoch(epoch)
        for x, y in self.loader:
            self.run_batch(x, y)

    def train(self, epochs):
        for epoch in range(self.first, epochs):
            self.run_epoch(epoch)
            if RANK == 0:
                torch.save({"model": self.model.module.state_dict(), "epoch": epoch}, self.path)


dist.init_process_group("gloo")
trainer = Trainer()
trainer.train(4)
finish(trainer.model)
dist.destroy_process_group()

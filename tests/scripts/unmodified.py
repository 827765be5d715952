"""A loop under DDP that does not name hpcjobs, and resumes by itself at an epoch's start. $STEPS is its length."""

import os
import time

import probe
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        x = torch.sin(index * torch.arange(1, 9) * 0.37)
        return x + 0.1 * torch.randn(8), x.sum(0, keepdim=True).tanh()


def train(model, loader, optimizer, scheduler):
    total = 0.0
    for index, (x, y) in enumerate(loader):
        if probe.is_slow():
            time.sleep(0.2)
        probe.meet_faults(f"batch:{scheduler.last_epoch + 1}")
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item()
        probe.record("batch", time=time.time(), at=index, data=probe.fingerprint(x))
    return total


def main():
    dist.init_process_group("gloo")
    probe.record("process", pid=os.getpid(), host=os.uname().nodename)
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(data := Noisy(), 4, sampler=(sampler := DistributedSampler(data)), num_workers=1)
    first, history, path = 0, [], probe.OUT / "last.pt"
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        first, history = saved["epoch"] + 1, saved["history"]
    for epoch in range(first, int(os.environ.get("STEPS", 60)) // len(loader)):
        sampler.set_epoch(epoch)
        history.append(train(model, loader, optimizer, scheduler))
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "epoch": epoch, "history": history}, path.with_suffix(".new"))
            path.with_suffix(".new").rename(path)
    state = [dict(model.named_parameters()), optimizer.state_dict(), history, torch.rand(1)]
    probe.record("result", name="loop", state=probe.fingerprint(state))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

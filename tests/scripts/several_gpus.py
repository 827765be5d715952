"""A model that is split by hand over two GPUs, or with --ddp a copy on each. It is warned at the step FAULT."""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist

import hpcjobs


def is_warned(step):
    return os.environ.get("FAULT") == str(step) and os.environ["HPCJOBS_ATTEMPT"] == "1"


def train(first, second):
    torch.manual_seed(first.index)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8).to(first), torch.nn.Linear(8, 1).to(second))
    net = torch.nn.parallel.DistributedDataParallel(model) if first == second else model
    optimizer, seen = torch.optim.Adam(model.parameters()), []
    for step in hpcjobs.context().loop(model=net, optimizer=optimizer).steps(range(12)):
        inputs = torch.randn(8, 4, device=first)
        output = net(inputs) if first == second else model[1](model[0](inputs).to(second))
        loss = (output - torch.randn(8, 1, device=second) - sum(seen)).square().mean()
        seen = [*seen[-2:], output.detach().mean()]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if is_warned(step):
            os.kill(os.getpid(), signal.SIGTERM)
    if first.index == 0:
        weights = repr([each.tolist() for each in model.parameters()])
        print("result", {str(each.device) for each in seen}, hashlib.sha256(weights.encode()).hexdigest())


def on_own_gpu(number):
    torch.cuda.set_device(number)
    dist.init_process_group("nccl", rank=number, world_size=2)
    train(*[torch.device("cuda", number)] * 2)


if __name__ == "__main__":
    if "--ddp" not in sys.argv:
        train(torch.device("cuda", 0), torch.device("cuda", 1))
    elif "LOCAL_RANK" in os.environ:
        on_own_gpu(int(os.environ["LOCAL_RANK"]))
    else:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29517")
        torch.multiprocessing.spawn(on_own_gpu, nprocs=2)

"""A training as people write it for torchrun, srun or mp.spawn. It writes its weights' digest to --out.

OUT has a line for each start and each step. FAULTS is like "term@5,kill@12": each strikes the last rank once.
In the first SLOW_ATTEMPTS attempts it waits at each step from the 20th, for a fault from outside.
"""

import argparse
import hashlib
import io
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hpcjobs

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--seed", type=int, default=0, help="-1 for none")
parser.add_argument("--spawn", type=int, default=0)
parser.add_argument("--own-loop", action="store_true")
parser.add_argument("--local-rank", "--local_rank", type=int)


def record(kind, rank, **fields):
    fields |= {"kind": kind, "attempt": int(os.environ.get("HPCJOBS_ATTEMPT", 1))}
    with io.FileIO(Path(os.environ["OUT"], f"rank-{rank}.jsonl"), "a") as file:
        file.write(f"{json.dumps(fields)}\n".encode())


def meet_faults(step, out):
    for number, fault in enumerate(os.environ.get("FAULTS", "").split(",")):
        kind, _, place = fault.partition("@")
        if place in (str(step), f"{out}:{step}"):
            if kind == "bug":
                raise ValueError("a bug")
            if not os.path.isdir(struck := f"{os.environ['OUT']}/struck-{number}"):
                os.system(f"mkdir {struck}")
                os.kill(os.getpid(), getattr(signal, f"SIG{kind.upper()}"))


def pause(step, rank):
    if int(os.environ.get("HPCJOBS_ATTEMPT", 1)) <= int(os.environ.get("SLOW_ATTEMPTS", 0)) and step > 20:
        time.sleep(0.5)


def train(rank, size, args):
    names = ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "SLURM_ARRAY_TASK_ID", "GIVEN")
    given = {name: os.environ.get(name) for name in names}
    record("process", rank, pid=os.getpid(), size=size, local_rank=args.local_rank, env=given, file=__file__)
    if size > 1:
        dist.init_process_group("gloo", rank=rank, world_size=size)
    if args.seed >= 0:
        torch.manual_seed(args.seed + rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    net = torch.nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.SGD(net.parameters(), args.lr, momentum=0.5)
    if rank == 0:
        os.makedirs(args.out, exist_ok=True)
    steps = range(1, args.steps + 1)
    for step in steps if args.own_loop else hpcjobs.context().loop(model=net, optimizer=optimizer).steps(steps):
        inputs = torch.randn(8, 4)
        optimizer.zero_grad()
        (net(inputs)[:, 0] - inputs.sum(1) / 4).square().mean().backward()
        optimizer.step()
        record("batch", rank, step=step, out=args.out)
        if rank == 0:
            print(f"step {step}")
            with open(f"{args.out}/steps.txt", "a") as file:
                file.write(f"{step}\n")
        if rank == size - 1:
            meet_faults(step, args.out)
        pause(step, rank)
    if rank == 0:
        digest = hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()
        Path(args.out, "weights.txt").write_text(digest)
    print(f"rank {rank} of {size} is done", file=sys.stderr)
    if size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    args = parser.parse_args()
    if args.spawn:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["PORT"])
        torch.multiprocessing.spawn(train, (args.spawn, args), args.spawn)
        print("after the spawn:", Path(args.out, "weights.txt").read_text())
    elif "RANK" in os.environ:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), args)
    elif "SLURM_STEP_ID" in os.environ:
        train(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]), args)
    else:
        train(0, 1, args)

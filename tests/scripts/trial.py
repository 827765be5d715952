"""A small plain loop for sweeps. It appends what it does to $OUT/NAME, and files in $OUT steer it."""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--n", type=int, default=0, help="the higher, the worse")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--mib", type=int, default=0, help="to hold on the GPU")
parser.add_argument("--nan", type=int, default=-1, help="the n whose metric is NaN")
args = parser.parse_args()
name = f"{args.n}-{args.seed}"


def note(text):
    # Through the system, so that hpcjobs neither sees it nor takes it back.
    os.system(
        f"echo {text} $HPCJOBS_ATTEMPT ${{SLURM_JOB_ID:-0}} ${{CUDA_VISIBLE_DEVICES:--}} {time.time()} >>$OUT/{name}"
    )


def is_there(what):
    return os.access(Path(os.environ["OUT"], what), os.F_OK)


torch.manual_seed(1000 * args.seed + args.n)
device = "cuda" if torch.cuda.is_available() else "cpu"
held = torch.empty(args.mib << 20, dtype=torch.uint8, device=device) if args.mib else None
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4 * args.epochs)
loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True)
writer = SummaryWriter(Path(os.environ["HPCJOBS_RUN_DIR"], "outputs"))
note(f"began {os.getpid()}")
for epoch in range(args.epochs):
    for batch in loader:
        optimizer.zero_grad()
        (model(batch.to(device)) - batch.to(device).sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        schedule.step()
        if epoch and is_there(f"crash-{name}"):
            raise ValueError("as asked")
        while epoch and is_there(f"hang-{name}") and os.environ["HPCJOBS_ATTEMPT"] == "1":
            time.sleep(1000)
        if is_there("slow") or is_there(f"slow-{name}"):
            time.sleep(0.5)
    writer.add_scalar(
        "val/loss", float("nan") if args.n == args.nan else args.n + 10 * args.seed + 1 / (epoch + 1), epoch
    )
note("ended " + hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()[:16])

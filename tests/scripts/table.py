"""A plain loop that records each step. Late in training it opens a table, and keeps it open."""

import os
import sys
import time

import probe
import torch

import hpcjobs

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    torch.distributed.init_process_group("gloo")
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
steps = int(sys.argv[1])
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
for step in loop.steps(steps):
    x = torch.randn(4, 8)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loop.log(loss=loss)
    probe.record("batch", step=step)
    probe.meet_faults(f"batch:{step}")
    if probe.is_slow() and not (probe.OUT / "hurry").exists():
        time.sleep(0.05)
    if os.environ.get("TABLE") and (probe.OUT / "hurry").exists():
        table = globals().get("table") or open(probe.OUT / "table.csv", "a", buffering=1)  # noqa: SIM115
        print(step, file=table)
probe.record("result", name="loop", state=probe.fingerprint(model.state_dict()))

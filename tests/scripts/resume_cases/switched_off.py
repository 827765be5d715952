"""A loop whose resume leaves out one part, which the first argument names. Others say what happens to its table."""

import os
import random
import subprocess
import sys

import rig
import torch

import hpcjobs

TABLE = rig.OUT / "table.csv"


def switch_off(part):
    from hpcjobs.training.loaders.resumable import ResumableLoader
    from hpcjobs.training.resume.optimizers import Optimizers
    from hpcjobs.training.script_files.putting_back import _PuttingBack
    from hpcjobs.training.script_state.script_state import ScriptState
    from hpcjobs.training.values import rng

    owner, name = {
        "generator": (rng, "restore"),
        "optimizer": (Optimizers, "load"),
        "position": (ResumableLoader, "go_to"),
        "state": (ScriptState, "_put"),
        "file": (_PuttingBack, "_put"),
    }[part]
    setattr(owner, name, lambda *args, **kwargs: None)


if os.environ.get("HPCJOBS_ATTEMPT") == "2" and sys.argv[1] != "nothing":
    switch_off(sys.argv[1])
if "many" in sys.argv:
    sys.modules["hpcjobs.training.script_files.undo_log"].MOST_PATHS = 0

torch.manual_seed(0)
random.seed(0)
model = rig.Net()
optimizer = model.configure_optimizers()
loader = torch.utils.data.DataLoader(torch.arange(24), 4, shuffle=True)
seen = []
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
for _ in loop.epochs(2):
    for ids in loop.steps(loader):
        seen.append(ids.sum().item())
        with TABLE.open("a") as file:
            print(len(seen), file=file)
        if len(seen) == 9 and os.environ.get("HPCJOBS_ATTEMPT") == "1" and "torn" in sys.argv:
            subprocess.run(["truncate", "-s3", TABLE], check=True)  # as when a node dies with its cache
        rig.fault(len(seen))
        optimizer.zero_grad()
        (model.loss(ids) * random.random()).backward()
        optimizer.step()
rig.finish(model, seen=seen, table=TABLE.read_text().split())

"""A loop on Accelerate with a shuffled loader and accumulation, stopped in a later epoch (accelerate 3996, 4195, 2823).
`stateful` asks for its stateful loader. `numbered` has Accelerate number a saved state for each epoch (accelerate 3306,
1601), and `limit` keep only the last of them.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from lean import MODE, OUT, fault, features, finish, mlp
from torch import nn
from torch.utils.data import DataLoader

import hpcjobs

accelerator = Accelerator(
    cpu=True,
    gradient_accumulation_steps=3,
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, use_stateful_dataloader="stateful" in MODE),
    project_config=ProjectConfiguration(
        str(OUT / "project"), automatic_checkpoint_naming=True, total_limit=1 if "limit" in MODE else None
    ),
)
set_seed(0)
model = mlp()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
model, optimizer, loader, schedule = accelerator.prepare(
    model, optimizer, DataLoader(torch.arange(62), 4, shuffle=True), schedule
)
seen = []
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
for _epoch in loop.epochs(4):
    for ids in loop.steps(loader):
        seen += [ids.tolist()]
        fault(len(seen))
        with accelerator.accumulate(model):
            x, y = features(ids)
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    if "numbered" in MODE:
        accelerator.save_state()
accelerator.wait_for_everyone()
finish(model, batch=seen, folders=sorted(path.name for path in OUT.glob("project/checkpoints/*")))

"""Hugging Face's examples without a Trainer: Accelerate accumulates, a bar counts, and `break` ends the training."""

import torch
from accelerate import Accelerator
from faults import finish, network, samples, witness
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm


def main():
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 40)
    loader = DataLoader(samples(96), batch_size=4, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    bar, completed = tqdm(range(20), disable=True), 0
    for epoch in range(10):  # noqa: B007
        for x, y in loader:
            witness()
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                bar.update()
                completed += 1
            if completed >= 20:
                break
        if completed >= 20:
            break
    finish(model, epoch=epoch)


main()

"""Plain PyTorch, no Trainer: `hpcjobs submit examples/plain/train.py --nodes 2 --gpus 2`.

hpcjobs starts such a script as torchrun would, and starts it again after an interruption. Saving
and loading are the script's own; `context()` says when and where.
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hpcjobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    context = hpcjobs.context()
    device = "cuda" if torch.cuda.is_available() else "cpu"  # "cuda" is this rank's own GPU
    model: torch.nn.Module = torch.nn.Linear(16, 1).to(device)
    if context.world_size > 1:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        model = DistributedDataParallel(model)
    weights = getattr(model, "module", model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    checkpoint = context.checkpoint_dir / "state.pt"
    step = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        weights.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
        print(f"attempt {context.attempt} goes on from step {step}")

    stopping = False
    while step < steps and not stopping:
        # Synthetic data, drawn by step and rank, so that a restart sees the same batches.
        generator = torch.Generator().manual_seed(step * context.world_size + context.rank)
        inputs = torch.randn(32, 16, generator=generator).to(device)
        loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        stopping = step < steps and context.should_stop  # every rank asks, and gets the same answer
        if context.rank == 0 and (stopping or step % 500 == 0 or step == steps):
            print(f"step {step}: loss {loss.item():.3g}")
            draft = checkpoint.with_name(".state.pt")
            torch.save({"model": weights.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(checkpoint)  # a kill in the middle of the save must not tear the last one

    if context.world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

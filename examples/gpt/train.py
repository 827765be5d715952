"""A small GPT over bytes, in a plain torch loop. It runs under `python` or `torchrun`, and on a cluster as it is."""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def read_text(path: str) -> torch.Tensor:
    if path:
        content = Path(path).read_bytes()
    else:
        from pydoc_data.topics import topics

        print("No --data was given, so this trains on Python's language reference.")
        content = "\n".join(topics.values()).encode()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def loss_on(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(windows[:, :-1]).flatten(end_dim=1), windows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, windows: torch.Tensor) -> float:
    model.eval()
    loss = loss_on(model, windows).item()
    model.train()
    return loss


@torch.no_grad()
def sample(model: nn.Module, start: torch.Tensor, context: int, length: int = 200) -> str:
    model.eval()
    tokens = start[None]
    for _ in range(length):
        odds = (model(tokens[:, -context:])[:, -1] / 0.7).softmax(-1)
        tokens = torch.cat([tokens, odds.multinomial(1)], 1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="a text file")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch-size", type=int, default=16, help="on each rank")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    return parser.parse_args()


def main() -> None:
    args, has_gpu = parse(), torch.cuda.is_available()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
    torch.manual_seed(torch.initial_seed() + rank)  # each rank draws its own batches
    windows = read_text(args.data).unfold(0, args.context + 1, 1)
    split = len(windows) * 9 // 10
    training = windows[: split - args.context]
    held_out = windows[split :: args.context][:256].long().to(device)

    gpt = GPT(args.width, args.layers, args.context).to(device)
    model: nn.Module = gpt
    if world_size > 1:
        dist.init_process_group("nccl" if has_gpu else "gloo")
        model = DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))
    )

    for step in range(args.steps):
        batch = training[torch.randint(len(training), (args.batch_size,))].long().to(device)
        loss = loss_on(model, batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if rank == 0 and (step % 100 == 0 or step + 1 == args.steps):
            print(f"step {step + 1}: held-out loss {evaluate(gpt, held_out):.3f}")

    if rank == 0:
        print(sample(gpt, held_out[0, :16], args.context))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

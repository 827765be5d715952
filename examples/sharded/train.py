"""A language model over bytes whose weights and optimizer are split over the ranks, with FSDP2 and tensor parallelism.

It is plain Lightning, and runs under `torchrun` as it does under `hpcjobs submit`.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

HEAD_WIDTH = 16


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.before_attention(hidden)
        # Under tensor parallelism a rank has only some of the heads, so their number is left open.
        query, key, value = (
            part(normed).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(nn.functional.gelu(self.up(self.before_mlp(hidden))))


class LanguageModel(L.LightningModule):
    def __init__(self, width: int, layers: int, context: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def configure_model(self) -> None:
        mesh: Any = self.device_mesh
        for block in self.blocks if mesh["tensor_parallel"].size() > 1 else ():
            columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
            rows = {name: RowwiseParallel() for name in ("mix", "down")}
            parallelize_module(block, mesh["tensor_parallel"], {**columns, **rows})
        for part in (self.tokens, self.positions, *self.blocks, self.head):
            fully_shard(part, mesh=mesh["data_parallel"])

    def loss_on(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch[0][:, :-1].long(), batch[0][:, 1:].long()
        hidden = self.tokens(inputs) + self.positions(torch.arange(inputs.shape[1], device=self.device))
        return nn.functional.cross_entropy(self.head(self.blocks(hidden)).flatten(end_dim=1), targets.flatten())

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        self.log("loss", loss := self.loss_on(batch))
        return loss

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("val/loss", self.loss_on(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Weights that are split in different ways cannot share one `foreach` kernel.
        return torch.optim.AdamW(self.parameters(), self.lr, foreach=False)


def read_text(path: str) -> torch.Tensor:
    from pydoc_data.topics import topics

    content = Path(path).read_bytes() if path else "\n".join(topics.values()).encode()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="a text file; default: Python's language reference")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that split each layer between them")
    parser.add_argument("--batch-size", type=int, default=16, help="for each such group of ranks")
    for name, default in {"steps": 200, "context": 64, "width": 64, "layers": 2, "lr": 3e-3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    L.seed_everything(1)
    windows = read_text(args.data).unfold(0, args.context + 1, args.context)
    held_out = len(windows) // 10
    ranks, ranks_a_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = L.Trainer(
        strategy=ModelParallelStrategy(ranks // args.tensor_parallel, args.tensor_parallel),
        devices=ranks_a_node,
        num_nodes=ranks // ranks_a_node,
        max_steps=args.steps,
        val_check_interval=min(100, args.steps),
        check_val_every_n_epoch=None,
        limit_val_batches=8,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(
        LanguageModel(args.width, args.layers, args.context, args.lr),
        DataLoader(TensorDataset(windows[:-held_out]), args.batch_size, shuffle=True),
        DataLoader(TensorDataset(windows[-held_out:]), args.batch_size),
    )


if __name__ == "__main__":
    main()

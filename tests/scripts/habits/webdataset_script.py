"""No main guard, a plain WebDataset in a WebLoader with more workers than shards, a DDPStrategy, 16-mixed."""

import itertools
import sys

import lightning as L
import torch
import torch.distributed as dist
import webdataset as wds
from common import classifier, probe
from lightning.pytorch.strategies import DDPStrategy

pattern = sys.argv[1]
shuffle_seed = {"seed": 3} if "seeded" in sys.argv else {}
shards = (
    {"resampled": True, "nodesplitter": None}
    if "resampled" in sys.argv
    else {"nodesplitter": lambda urls: my_node_splitter(urls)}
)


def my_node_splitter(shards):
    yield from itertools.islice(shards, dist.get_rank(), None, dist.get_world_size())


def to_example(sample):
    inputs = torch.randn(8, generator=torch.Generator().manual_seed(sample["cls"])) + 0.1 * torch.randn(8)
    return inputs, int(inputs.sum() > 0), sample["cls"]


dataset = (
    wds.WebDataset(pattern, shardshuffle=False, empty_check=False, **shards)
    .shuffle(50, **shuffle_seed)
    .decode()
    .map(to_example)
    .batched(2)
)
loader = wds.WebLoader(
    dataset, batch_size=None, num_workers=2, persistent_workers="persistent" in sys.argv, multiprocessing_context="fork"
)
if "uneven" not in sys.argv:
    loader = loader.with_epoch(40)

trainer = L.Trainer(
    max_epochs=3,
    strategy=DDPStrategy(process_group_backend="nccl"),
    precision="16-mixed",
    callbacks=[probe.callback(L)],
    default_root_dir=probe.OUT,
)
trainer.fit(classifier(L)(), loader)
probe.result(trainer)

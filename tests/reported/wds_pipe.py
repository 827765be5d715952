"""Resampled `pipe:` shards of uneven size, with_epoch, and a shuffle after the loader. `torn` cuts one shard short."""

import torch
import webdataset as wds
from common import Model, number_of, result, shards, weights
from rig import MODE, trainer

paths = shards("train", [10, 30, 17, 22, 9])
urls = [
    f"pipe:head -c 6700 {path}" if "torn" in MODE and number == 1 else f"pipe:cat {path}"
    for number, path in enumerate(paths)
]
handler = wds.reraise_exception if "strict" in MODE else wds.ignore_and_continue
data = wds.WebDataset(urls, resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node, handler=handler)
data = data.shuffle(10, initial=10).map(lambda sample: (number_of(sample),)).batched(4)
batches = wds.WebLoader(
    data, batch_size=None, num_workers=2 * ("workers" in MODE), persistent_workers="persistent" in MODE
)
batches = (
    batches.unbatched().shuffle(8, initial=8).batched(4).map(lambda batch: torch.stack(list(batch[0]))).with_epoch(7)
)
model, fitter = Model(), trainer(max_epochs=3, accumulate_grad_batches=2, enable_checkpointing=False)
fitter.fit(model, batches)
result(weights=weights(model), steps=fitter.global_step)

"""Data-parallel training on data that nothing divides, or that is divided. The arguments name the cases."""

import os
import sys

import probe
import torch
from torch.utils.data import DataLoader

import hpcjobs


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __len__(self):
        return 16

    def __iter__(self):
        return (torch.tensor([self.first + number / 16]) for number in range(16))


def lightning():
    import lightning as L
    import webdataset as wds

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.tested = torch.nn.Linear(1, 1), []

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def test_step(self, batch, index):
            self.tested += batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    options = {"devices": 1, "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    L.Trainer(max_epochs=1, **options).fit(model := Model(), DataLoader(Stream(), 4))
    shards = wds.WebDataset("data/part-{0..3}.tar", shardshuffle=False, nodesplitter=wds.split_by_node)
    held_out = wds.WebLoader(shards.map(lambda sample: int(sample["cls"])), batch_size=4)
    L.Trainer(**options).test(model, held_out, verbose=False)
    probe.record("tested", samples=sorted(model.tested), rank_after=os.environ["RANK"])


def plain(batches, draw=lambda batch: batch):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(batches):
        optimizer.zero_grad()
        model(draw(batch)).sum().backward()
        optimizer.step()


def huggingface():
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(Stream(), 4, collate_fn=lambda rows: {"x": torch.stack(rows)})

        def compute_loss(self, model, inputs, **_):
            return model(inputs["x"]).sum()

    arguments = transformers.TrainingArguments(str(probe.OUT), max_steps=3, per_device_train_batch_size=4, report_to=[])
    Trainer(torch.nn.Linear(1, 1), arguments).train()


CASES = {
    "lightning": lightning,
    "huggingface": huggingface,
    "stream": lambda: plain(DataLoader(Stream(), 4)),
    "split_stream": lambda: plain(DataLoader(Stream(probe.RANK), 4)),
    "drawn": lambda: plain(4, lambda step: torch.full((4, 1), 1.0 + step)),
    "split_drawn": lambda: plain(4, lambda step: torch.full((4, 1), 1.0 + step * probe.RANK)),
}
for name in sys.argv[1:]:
    CASES[name]()

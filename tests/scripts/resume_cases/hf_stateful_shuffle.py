"""A shuffled stream of Hugging Face's in a StatefulDataLoader. Arguments: `noshuffle`, `set_epoch`, `workers`."""

import os

import datasets
from rig import MODE, Net, finish, trainer
from torchdata.stateful_dataloader import StatefulDataLoader


def rows(parts):
    for part in parts:
        yield from ({"id": 24 * part + n} for n in range(24))


data = datasets.IterableDataset.from_generator(rows, gen_kwargs={"parts": [0, 1, 2, 3]})
if "noshuffle" not in MODE:
    data = data.shuffle(seed=3, buffer_size=16)


class Model(Net):
    def on_train_epoch_start(self):
        if "set_epoch" in MODE:
            data.set_epoch(self.current_epoch)


model = Model()
fit = trainer(max_epochs=int(os.environ.get("EPOCHS", 2)))
fit.fit(model, StatefulDataLoader(data, batch_size=4, num_workers=2 * ("workers" in MODE)))
finish(model, steps=fit.global_step)

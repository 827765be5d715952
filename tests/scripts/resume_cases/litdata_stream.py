"""LitData's StreamingDataLoader. Arguments: `combined`, `workers`."""

import lightning.pytorch as L
from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache
from rig import MODE, OUT, Net, finish, trainer


class Data(L.LightningDataModule):
    def prepare_data(self):
        for name, first in (("a", 0), ("b", 100)):
            if not (OUT / name / "index.json").exists():
                cache = Cache(str(OUT / name), chunk_size=4)
                for n in range(32):
                    cache[n] = first + n
                cache.done()
                cache.merge()

    def train_dataloader(self):
        data = StreamingDataset(str(OUT / "a"), shuffle=True)
        if "combined" in MODE:
            data = CombinedStreamingDataset([data, StreamingDataset(str(OUT / "b"), shuffle=True)], seed=5)
        return StreamingDataLoader(data, batch_size=4, num_workers=2 if "workers" in MODE else 0)


model = Net()
fit = trainer(max_epochs=3)
fit.fit(model, Data())
finish(model, steps=fit.global_step)

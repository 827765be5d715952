"""No seed, a random_split, work at the top level, a profiler, files beside __file__, fit then validate."""

from pathlib import Path

import lightning as L
import torch
from common import classifier, points, probe
from torch.utils.data import DataLoader, random_split

HERE = Path(__file__).parent
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_default_device(device)


class Data(L.LightningDataModule):
    def prepare_data(self):
        if not (HERE / "noise.pt").exists():
            torch.save(torch.randn(8), HERE / "noise.pt")

    def setup(self, stage=None):
        torch.load(HERE / "noise.pt")
        self.train, self.val = random_split(points(400), [320, 80])
        probe.record("result", name=f"split for {stage}", state=self.val.indices)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=10)


data = Data()
data.prepare_data()
data.setup()
inputs, *_ = next(iter(data.train_dataloader()))
model = classifier(L)().to(device)
print("a first batch gives", model(inputs.to(device)).shape)

profiler = L.pytorch.profilers.SimpleProfiler(dirpath=HERE / "profile", filename="times")
trainer = L.Trainer(max_epochs=3, profiler=profiler, callbacks=[probe.callback(L)], default_root_dir=probe.OUT)
trainer.fit(model, data)
probe.result(trainer)
probe.record("result", name="validate", state=trainer.validate(model, data))

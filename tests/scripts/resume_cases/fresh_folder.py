"""The script wants an empty folder for its checkpoints, and loads the best one from there after the fit.

It gets one by `refuse` (stop if it holds files), `wipe` (delete them) or `new` (another name at each start)."""

import shutil
import tempfile
from pathlib import Path

import lightning.pytorch as L
import torch
from rig import MODE, OUT, Net, finish, trainer
from torch.utils.data import DataLoader


class WorseLater(Net):
    def validation_step(self, ids, index):
        self.log("score", abs(self.current_epoch - 1.0), batch_size=4)  # the second epoch is the best


folder = Path(tempfile.mkdtemp(dir=OUT)) if "new" in MODE else OUT / "kept"
if "refuse" in MODE and any(folder.glob("*.ckpt")):
    raise FileExistsError(f"{folder} is taken")
if "wipe" in MODE:
    shutil.rmtree(folder, ignore_errors=True)

best = L.callbacks.ModelCheckpoint(folder, "top-{epoch}", monitor="score")
latest = L.callbacks.ModelCheckpoint(folder, "latest")
model = WorseLater()
train, val = DataLoader(range(32), batch_size=4, shuffle=True), DataLoader(range(8), batch_size=4)
trainer(max_epochs=4, callbacks=[best, latest]).fit(model, train, val)
found = sorted(folder.glob("top-*.ckpt"))
if found:
    model.load_state_dict(torch.load(found[-1])["state_dict"])
finish(model, best=[path.name for path in found])

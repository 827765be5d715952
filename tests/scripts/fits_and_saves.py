"""A Lightning script whose checkpoints and final model go to `--out`, or with `--fixed` to a path in the code.

With $GATE it stands still at the step that $GATED names, until the file $GATE/LR exists.
"""

import argparse
import os
import time
from pathlib import Path

import lightning as L
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", default="0.1")
parser.add_argument("--out", default="out")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()
out = Path("kept" if args.fixed else args.out)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def training_step(self, batch, index):
        if str(self.global_step) == os.environ.get("GATED"):
            Path(os.environ["GATE"], f"{args.lr}-waits").mkdir(exist_ok=True)
            while not Path(os.environ["GATE"], args.lr).exists():
                time.sleep(0.02)
        self.log("loss", loss := -self.weight.sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=float(args.lr))


best = L.pytorch.callbacks.ModelCheckpoint(out, "best", monitor="loss", enable_version_counter=False)
trainer = L.Trainer(max_epochs=3, callbacks=[best], logger=False, enable_progress_bar=False)
trainer.fit(model := Model(), torch.utils.data.DataLoader(range(4 * trainer.world_size)))
if trainer.is_global_zero:
    torch.save(model.weight.item(), out / "model.pt")

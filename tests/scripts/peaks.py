"""Metrics whose best values come late, at steps that a thinned curve lacks. The argument names the adapter."""

import sys

import probe
import torch

import hpcjobs

STEPS = 400


def score(step):
    return torch.tensor({333: 9.0, 377: -9.0}.get(step, step % 7 / 10))


def plain():
    loop = hpcjobs.context().loop(model=torch.nn.Linear(1, 1))
    for step in loop.steps(range(1, STEPS + 1)):
        probe.meet_faults(f"step:{step}")
        loop.log(score=score(step))
        loop.log(score=0.5)
        if step % 5 == 0:
            loop.log(val_acc=0.9 if step == 335 else step * 1e-4)


def lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            self.log("score", score(self.global_step + 1))
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    L.Trainer(max_epochs=1, **quiet).fit(Model(), torch.utils.data.DataLoader(torch.ones(STEPS, 1)))


globals()[sys.argv[1]]()
(probe.OUT / "digest-0.txt").write_text("done")

"""A long, light training run for tests that bring faults from outside."""

import sys

import lightning as L
from habits.common import classifier, points, probe
from torch.utils.data import DataLoader

steps = int(sys.argv[1]) if sys.argv[1:] else 150
trainer = L.Trainer(max_steps=steps, callbacks=[probe.callback(L)], logger=False, enable_checkpointing=False)
loader = DataLoader(
    points(320), batch_size=2, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
trainer.fit(classifier(L)(), loader)
probe.result(trainer)

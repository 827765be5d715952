"""Runs train.py under hpcjobs, and records the CPU time that each step spends in hpcjobs' own code."""

import functools
import json
import os
import runpy
import time
from pathlib import Path

from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hpcjobs.training.frameworks.lightning.batches import TrainingBatches
from hpcjobs.training.frameworks.lightning.fit_adapter import FitAdapter
from hpcjobs.training.loaders.iterators import Record
from hpcjobs.training.resume.stop_vote import SETTLING_STEPS

steps = [0.0]


def counted(function, sign, ends_a_step=False):
    def timed(*args, **kwargs):
        began = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            steps[-1] += sign * (time.thread_time() - began)
            steps.extend([0.0] * ends_a_step)

    return timed


def counted_items(iterate, sign):
    @functools.wraps(iterate)
    def timed(self):
        return iter(counted(iterate(self).__next__, sign), None)

    return timed


wrapper = _TrainingEpochLoop.advance
[lightnings_own] = [cell for cell in wrapper.__closure__ if cell.cell_contents is wrapper.__wrapped__]
lightnings_own.cell_contents = counted(wrapper.__wrapped__, -1)
_TrainingEpochLoop.advance = counted(wrapper, +1, ends_a_step=True)
FitAdapter._note_loss = counted(FitAdapter._note_loss, +1)
# Getting a batch: we call torch's loader, which calls our record, which calls torch's sampler.
TrainingBatches.__next__ = counted(TrainingBatches.__next__, +1)
_BaseDataLoaderIter.__next__ = counted(_BaseDataLoaderIter.__next__, -1)
Record.__iter__ = counted_items(Record.__iter__, +1)
BatchSampler.__iter__ = counted_items(BatchSampler.__iter__, -1)

runpy.run_path(str(Path(__file__).with_name("train.py")))
del steps[-2:]  # the last step has a save, and nothing follows it
Path(os.environ["BENCH_OUT"], f"hooks-{os.environ['RANK']}.json").write_text(json.dumps(steps[SETTLING_STEPS:]))

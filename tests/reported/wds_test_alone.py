"""After a fit on all ranks, one device tests on 64 samples in shards. The same function makes both loaders."""

import webdataset as wds
from common import Model, number_of, result, shards
from rig import MODE, trainer


def batches(paths):
    data = wds.WebDataset(paths, shardshuffle=False, nodesplitter=wds.split_by_node).map(number_of)
    return wds.WebLoader(data, batch_size=4)


model, held_out = Model(), shards("test", [16] * 4)
fitter = trainer(max_epochs=2, devices=1, enable_checkpointing=False)
fitter.fit(model, batches(shards("train", [24] * 4)))
if fitter.is_global_zero:
    [tested] = trainer(devices=1).test(model, batches(held_out), verbose=False)
    result(**tested)
    assert "check" not in MODE or tested["tested"] == 64, f"tested {tested['tested']:.0f} of 64 samples"

"""The parts of an earlier format's checkpoint that can be converted only once the script has built its objects."""

import torch
from torch.utils.data import DistributedSampler

from hpcjobs.migrations import checkpoint_formats, seeded_loaders
from hpcjobs.training.checkpoints.formats import FORMAT
from hpcjobs.training.loaders.map_style import MapLoader
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.resume.adapter import State
from hpcjobs.training.resume.data import TrainingData
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.unwrapping import class_names
from hpcjobs.training.script_state.capture import Snapshot
from hpcjobs.training.script_state.walk import parts_of
from hpcjobs.training.values import rng


def convert_names(fit: Fit, snapshot: Snapshot) -> None:
    if isinstance(snapshot["pickled"], bytes) or "as_stored" in snapshot:
        checkpoint_formats.current_snapshot(snapshot, fit.script_state.names())  # type: ignore[arg-type]
    if isinstance(pickled := snapshot["pickled"], bytes):
        snapshot["pickled"] = torch.tensor(bytearray(pickled), dtype=torch.uint8)


def seed_for_loaders(fit: Fit, made: State, stage: str, epoch: int) -> None:
    if not made["rng"]:
        rng.seed_all(derive(fit.seeds().shared, stage, epoch))


def convert_position(fit: Fit, data: TrainingData, position: State) -> None:
    if fit.resume_point.format == FORMAT:
        return
    position |= {"next": [], "last": None}  # their digests were of another kind
    for number, (resumable, mark) in enumerate(zip(data.resumables, data.marks(position), strict=False)):
        shared, own = (
            derive(each, number) if data.numbers_its_loaders else each for each in (fit.seeds().shared, fit.seeds().own)
        )
        parts = parts_of([resumable.loader])
        is_split = any(
            isinstance(part, DistributedSampler) or "BatchSamplerShard" in class_names(part) for part in parts
        )
        loader = seeded_loaders.Loader(shared, own, isinstance(resumable, MapLoader), is_split)
        seeded_loaders.convert(mark, loader, derive, _seeded)


def _seeded(seed: int) -> rng.States:
    with rng.fork(seed):
        return rng.capture()

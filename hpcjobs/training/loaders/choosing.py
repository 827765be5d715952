"""Which way a loader resumes."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hpcjobs.training.loaders.map_style import MapLoader, RangeLoader
from hpcjobs.training.loaders.resumable import ResumableLoader
from hpcjobs.training.loaders.streams import StatefulLoader, StreamLoader


def resumable_type(loader: Any) -> type[ResumableLoader]:
    if isinstance(loader, range):
        return RangeLoader
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        # torchdata's loader would restore its place, but not what its workers draw for augmentation.
        is_torchs_own = type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
        if is_torchs_own and not (is_stateful and hasattr(loader.dataset, "state_dict")):
            return MapLoader
    return StatefulLoader if is_stateful else StreamLoader

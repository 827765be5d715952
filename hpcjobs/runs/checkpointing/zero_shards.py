"""Whether a DeepSpeed checkpoint can load on another number of ranks. The login node reads that without torch."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any

from hpcjobs.stand_in import StandIn

TAG = "checkpoint"  # the folder that holds DeepSpeed's files, in a checkpoint of ours
_MOMENTS = {"exp_avg", "exp_avg_sq"}


def is_deepspeeds(path: Path) -> bool:
    return any((path / TAG).glob("*_model_states.pt"))


def optimizer_shards(path: Path) -> list[Path]:
    """Under ZeRO each rank writes one. Without it there are none, and any number of ranks can load the rest."""
    return sorted((path / TAG).glob("*zero_pp_rank_*_optim_states.pt"))


def why_not_convertible(path: Path) -> str | None:
    """Return what DeepSpeed's universal checkpoint would reject or lose, in words that follow "as"."""
    folder = path / TAG
    if any(folder.glob("*expert_*")):
        return "the model has DeepSpeed's expert layers"
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("layer_*")):
        return "the model is split by tensor or pipeline parallelism"
    if (folder / "offloaded_tensors").exists():
        return "the optimizer's state is offloaded to NVMe"
    if not (shards := optimizer_shards(path)):
        return None
    try:
        saved = _outline_of(shards[0])["optimizer_state_dict"]
        inner = saved["base_optimizer_state"] if "base_optimizer_state" in saved else saved["optimizer_state_dict"]
    except Exception:  # the job goes back from a damaged checkpoint, and reports one that it cannot convert
        return None
    if not isinstance(inner, dict):
        return "DeepSpeed's converter cannot read what elastic_checkpoint saves"
    for state in inner["state"].values():
        if state and (kept := state.keys() - {"step"}) != _MOMENTS:
            names = ", ".join(sorted(map(str, kept - _MOMENTS or kept or state)))
            return f"DeepSpeed converts only Adam's two moments, and the optimizer keeps {names}"
    return None


class _Outline(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else StandIn

    def persistent_load(self, _: Any) -> None:
        return None


def _outline_of(file: Path) -> Any:
    """Return the containers and plain values in a file of torch's. Its tensors are not read."""
    with zipfile.ZipFile(file) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as pickled:
            return _Outline(pickled).load()

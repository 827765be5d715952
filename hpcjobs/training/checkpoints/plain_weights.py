"""Write a checkpoint's weights as a plain state dict. `hpcjobs export` runs this in the job's environment.

Arguments: the file to write, then checkpoints in order of preference. The last line of stdout is the outcome, as JSON.
"""

import functools
import json
import os
import pickle
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import torch

from hpcjobs import files
from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.patching import temporarily
from hpcjobs.stand_in import StandIn
from hpcjobs.training.checkpoints.formats import KEY
from hpcjobs.training.checkpoints.integrity import MANIFEST, is_intact

_NEEDED = {"torch", "deepspeed", "numpy", "collections", "builtins", "__builtin__", "copyreg", "copy_reg", "_codecs"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if module.partition(".")[0] in _NEEDED else StandIn


_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
_load = functools.partial(torch.load, map_location="cpu", weights_only=False, mmap=True, pickle_module=_PICKLE)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        return dict(_load(str(path))["state_dict"])
    if shards := sorted(path.glob("*.safetensors")):  # a folder of Hugging Face's Trainer
        from safetensors.torch import load_file

        return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    if shards := sorted(path.glob("*model*.bin")):
        return {name: tensor for shard in shards for name, tensor in _load(str(shard)).items()}
    return _read_zero(path) if (path / "latest").exists() else _read_distributed(path)


def _frozen_left_out(path: Path) -> int:
    return 0 if path.is_dir() else len(_load(str(path)).get(KEY, {}).get("unchanged", ()))


def _read_zero(folder: Path) -> dict[str, Any]:
    shards = folder / (folder / "latest").read_text().strip()
    # This has what the optimizer's shards lack: frozen parameters under ZeRO-1, and everything without ZeRO.
    weights = dict(_load(str(min(shards.glob("*_model_states.pt"))))["module"] or {})
    if not any(shards.glob("*_optim_states.pt")):
        return weights
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with temporarily(torch, "load", lambda path, **_: _load(path)):
        return weights | get_fp32_state_dict_from_zero_checkpoint(str(folder))


def _read_distributed(folder: Path) -> dict[str, Any]:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory() as scratch:
        dcp_to_torch_save(folder, merged := os.path.join(scratch, "merged.pt"))
        content = _load(merged)
    return dict(content.get("state_dict") or content["model"])


def _loads_with_weights_only(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_loads_with_weights_only, value.items() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) or value is None or type(value) in (bool, int, float, str)


def _is_dense_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _write_safetensors(weights: dict[str, torch.Tensor], out: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise HpcjobsError("the job's environment lacks safetensors; install it there, or name a .pt file") from None
    # The format has no shared memory, so tied weights are written under each of their names.
    apart = {name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in weights.items()}
    with files.replacing(out) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        save_file(apart, temporary, metadata={"format": "pt"})
        temporary.chmod(mode)  # some versions make the file private
        files.flush_to_disk(temporary)


def _write(weights: dict[str, Any], out: Path) -> None:
    @functools.cache
    def alone(tensor: torch.Tensor) -> torch.Tensor:
        """ZeRO's parameters are views of one flat buffer, which formats like safetensors refuse."""
        is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor.detach().clone() if is_view else tensor.detach()

    plain = {name: alone(value) if isinstance(value, torch.Tensor) else value for name, value in weights.items()}
    with files.replacing(out) as temporary:
        with temporary.open("wb") as file:
            torch.save(plain, file)
        files.flush_to_disk(temporary)


def _read_if_intact(path: Path) -> tuple[dict[str, Any], int] | None:
    """Return the weights, and how many frozen ones the checkpoint leaves out."""
    try:
        is_unlisted = path.is_dir() and not (path / MANIFEST).exists()  # a folder that the script saved
        return (_read(path), _frozen_left_out(path)) if is_unlisted or is_intact(path) else None
    except Exception:
        if path.exists():
            raise
        return None  # a live run has dropped it for a newer one


def export(out: Path, candidates: list[Path]) -> dict[str, Any]:
    is_safetensors = out.suffix.lower() == ".safetensors"
    fits, write = (_is_dense_tensor, _write_safetensors) if is_safetensors else (_loads_with_weights_only, _write)
    for path in candidates:
        if (found := _read_if_intact(path)) is not None:
            weights, frozen = found
            plain = {name: value for name, value in weights.items() if fits(value)}
            write(plain, out)
            left_out = sorted(weights.keys() - plain.keys())
            return {"source": str(path), "entries": len(plain), "left_out": left_out, "frozen": frozen}
    raise HpcjobsError(f"{candidates[0]} is damaged, or was being replaced")


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        outcome = export(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
    except Exception as error:
        # torch reports a full disk as a RuntimeError that follows the OSError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        text = str(cause).strip().partition("\n")[0]
        outcome = {"error": text if isinstance(cause, HpcjobsError) else f"{type(cause).__name__}: {text}"}
    print(f"\n{json.dumps(outcome)}")

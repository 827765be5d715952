"""ZeRO's partitions, and loading them on another number of ranks through DeepSpeed's universal checkpoint."""

import argparse
import contextlib
import gc
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hpcjobs import files
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import temporarily
from hpcjobs.libraries.versions import dotted, release
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.checkpointing.zero_shards import TAG, optimizer_shards, why_not_convertible
from hpcjobs.training.checkpoints.store import reason_of
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank

_OLDEST = (0, 20, 4)  # under ZeRO-3, 0.20.2 gives every parameter group the first one's settings
_FROZEN = "frozen_param_fragments"


class _Stopped(BaseException):
    """The converter catches some Exceptions and goes on."""


@contextlib.contextmanager
def loadable(rank: Rank, group: CpuGroup, engine: Any, path: Path, strict: bool = True) -> Iterator[Path]:
    """Yield the folder to give to `engine.load_checkpoint`: `path` itself, or a converted copy. All ranks call this.

    A copy is used once and removed. One that a kill leaves has the name of an unfinished save, and goes with those.
    """
    if (saved_by := len(optimizer_shards(path))) in (0, rank.world_size):
        yield path
        return
    if release(version := resolve("deepspeed", "__version__")) < _OLDEST:
        raise HpcjobsError(
            f"DeepSpeed {version} is too old to load {path.name} on {rank.world_size} rank(s). Run "
            f"`pip install 'deepspeed>={dotted(_OLDEST)}'` in the job's environment, or resume on {saved_by} rank(s).",
            code=ErrorCode.LIBRARY,
        )
    with rank.timer.during(Phase.SCRIPT):  # there, ranks that are at work have no time limit
        # A universal checkpoint lacks frozen weights and extra state. Loading them first also checks the model early.
        if engine.zero_optimization_partition_weights():
            _load_untrained_partitions(engine.module, path, saved_by, strict)
        else:
            engine.load_module_state_dict(_model_states(path), strict=strict)
        rank.say(f"converting {path.name} from {saved_by} rank(s) to {rank.world_size}")
        copy = group.broadcast(files.temporary_beside(path))
        is_stopped, problem = group.broadcast(_try_to_convert(rank, path, copy) if rank.number == 0 else (False, ""))
        if is_stopped:
            rank.exit()
        if problem:
            raise HpcjobsError(
                f"{path.name} cannot load on {rank.world_size} rank(s), as {problem}. It is intact: fix that, or "
                f"resume the run on {saved_by} rank(s)."
            )
        try:
            with temporarily(engine, "load_universal_checkpoint", lambda: True):
                yield copy
            gc.collect()  # on NFS, a file that is still mapped cannot be removed
            group.barrier()
        finally:
            if rank.number == 0:
                files.remove(copy)


def local_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Under ZeRO-3 a parameter is a placeholder, which has this rank's part as an attribute."""
    return {name: getattr(each, "ds_tensor", each) for name, each in module.named_parameters()}


def is_made_from_its_master(weight: Any) -> bool:
    """ZeRO-3 saves a trained weight only in 32 bits. The script may have changed the one that the model uses."""
    if not (weight.requires_grad and hasattr(weight, "_z3_optimizer")) or weight.ds_tensor.dtype == torch.float32:
        return True
    master = resolve("deepspeed", "utils").safe_get_local_fp32_param(weight)
    return bool(master.to(weight.ds_tensor).equal(weight.ds_tensor[: len(master)]))


def partitioned_in(engine: Any) -> set[int]:
    """Return the ids of the optimizer that ZeRO has wrapped, and of its parts. The script may hold them too."""
    if (inner := getattr(engine.optimizer, "optimizer", None)) is None:
        return set()
    weights = [group["params"] for group in inner.param_groups]
    parts = (inner, inner.state, *inner.param_groups, *weights, *(each for group in weights for each in group))
    return set(map(id, parts))


def _try_to_convert(rank: Rank, path: Path, copy: Path) -> tuple[bool, str]:
    """Return whether a stop came first, and what went wrong. Raising would leave the other ranks waiting."""
    if problem := why_not_convertible(path):
        return False, problem
    torch_save = torch.save

    def save_unless_stopped(content: Any, target: Any) -> None:
        if rank.asked_to_stop:
            raise _Stopped
        with open(target, "wb") as file:  # given a path, torch would hide the errno
            torch_save(content, file)

    try:
        with temporarily(torch, "save", save_unless_stopped):
            _convert(path, copy)
        return False, ""
    except _Stopped:
        outcome = True, ""
    except Exception as error:
        traceback.print_exc()
        outcome = False, f"its conversion failed ({reason_of(error).rstrip('.')})"
    files.remove(copy)
    return outcome


def _convert(path: Path, copy: Path) -> None:
    """This runs in the rank's own process, where the script's classes in the checkpoint can be unpickled."""
    source = path / TAG
    if (whole := source / "mp_rank_00_model_states.pt").exists():  # ZeRO 1 or 2
        # The converter would write each frozen weight in 32 bits, though nothing loads it, and fail on extra state.
        source, states = files.make_folder(copy / "source"), _model_states(path)
        buffers = {name: each for name, each in states["module"].items() if name in states["buffer_names"]}
        torch.save({**states, "module": buffers, _FROZEN: None}, source / whole.name)
        for shard in optimizer_shards(path):
            (source / shard.name).symlink_to(shard.absolute())
    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(copy / TAG),
        # With one it starts no process. A forked one would share CUDA, and a spawned one would run the script.
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    resolve("deepspeed", "checkpoint.ds_to_universal").main(options)


def _model_states(path: Path, zero3_rank: int | None = None) -> dict[str, Any]:
    prefix = "" if zero3_rank is None else f"zero_pp_rank_{zero3_rank}_"
    file = path / TAG / f"{prefix}mp_rank_00_model_states.pt"
    return dict(torch.load(str(file), map_location="cpu", weights_only=False, mmap=True))


def _load_untrained_partitions(module: torch.nn.Module, path: Path, saved_by: int, strict: bool) -> None:
    """Under ZeRO-3, each rank has saved its own part of each frozen weight."""
    first, is_first = _model_states(path, 0), torch.distributed.get_rank() == 0
    parameters: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    shapes = {name: shape for name, shape in (first.get("frozen_param_shapes") or {}).items() if name in parameters}
    unmatched = {name for name, shape in shapes.items() if shape != parameters[name].ds_shape}
    if unmatched := unmatched | (first["module"].keys() ^ module.state_dict().keys() if strict else set()):
        raise HpcjobsError(
            f"The model no longer matches its checkpoint, in {', '.join(sorted(unmatched)[:3])}. Restore the model's "
            "code, or submit a new run."
        )
    module.load_state_dict({name: each for name, each in first["module"].items() if name not in parameters}, False)
    fragments = [_model_states(path, number)[_FROZEN] for number in range(saved_by if shapes and is_first else 0)]
    for name, shape in shapes.items():
        with resolve("deepspeed", "zero").GatheredParameters([parameters[name]], modifier_rank=0):
            if is_first:
                padded = torch.cat([each[name].flatten() for each in fragments])
                parameters[name].data.copy_(padded[: shape.numel()].view(shape))

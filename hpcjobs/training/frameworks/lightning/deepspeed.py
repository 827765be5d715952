"""What Lightning's DeepSpeed strategy needs beyond DDP. Nothing here imports DeepSpeed, which may start CUDA."""

import errno
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around, assign
from hpcjobs.training.frameworks.accelerate import prepare_for_deepspeed
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.rank.rank import Rank

_CHECKPOINT_PARTS = ("checkpoint", "latest", "zero_to_fp32.py", "zero_to_torch.py")


def is_used_by(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, "DeepSpeedStrategy")


def has_stepped(trainer: Trainer) -> bool:
    """DeepSpeed accumulates across an epoch's end, so its steps need not fall where Lightning counts them."""
    engine: Any = trainer.strategy.model
    return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)


def needs_all_ranks(trainer: Trainer, model: Any, ckpt_path: Any) -> bool:
    """Return whether an evaluation has weights to gather, from partitions or from a sharded checkpoint."""
    if model is None or any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        return True
    return getattr(trainer.strategy, "zero_stage_3", False) or (ckpt_path is not None and not os.path.isfile(ckpt_path))


def install(rank: Rank, package: str) -> None:
    module = importlib.import_module(f"{package}.strategies.deepspeed")
    prepare_for_deepspeed(rank)
    if not rank.on_gpu:
        # Lightning insists on CUDA, though DeepSpeed itself does not.
        assign(module, "CUDAAccelerator", resolve(package, "accelerators.Accelerator"))
        assign(module, "_validate_device_index_selection", lambda _: None)

    @around(module.DeepSpeedStrategy, "save_checkpoint")
    def save_atomically(
        save: Callable[..., None], strategy: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        """A half-written folder passes Lightning's check, so the script's own appear only when they are whole."""
        path = Path(filepath)
        draft = strategy.broadcast(_draft_for(rank, path) if rank.number == 0 else None)
        save(strategy, checkpoint, str(draft or filepath), *args, **kwargs)
        if draft and rank.local_rank == 0:
            _publish(draft, path)
        strategy.barrier()


def _publish(draft: Path, path: Path) -> None:
    """Each node may have a draft on its own disk. Where nodes share one, the first rename succeeds for only one."""
    try:
        claimed = draft.rename(files.temporary_beside(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return
    files.remove(path)
    claimed.rename(path)


def _draft_for(rank: Rank, path: Path) -> Path | None:
    """Return None for a save of ours, which has its own draft, and where a rename would lose other files."""
    if path.parent == rank.state.checkpoints and path.suffix == ".tmp":
        return None
    is_replaceable = path.is_dir() and path.name and all(part.name in _CHECKPOINT_PARTS for part in path.iterdir())
    if path.is_symlink() or (path.exists() and not is_replaceable):
        return None
    draft = path.with_name(f".{path.name}.draft.{rank.run.id}")
    files.remove(draft)
    return draft

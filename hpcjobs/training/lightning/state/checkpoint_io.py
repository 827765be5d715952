"""Lightning's part of our checkpoints: making it, and having Lightning load it."""

import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of
from hpcjobs.libraries.patching import temporarily
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.training.checkpoint.backend import Backend
from hpcjobs.training.checkpoint.formats import KEY
from hpcjobs.training.checkpoint.memory import RankMemory
from hpcjobs.training.checkpoint.sharded import Sharded
from hpcjobs.training.checkpoint.single_file import SingleFile
from hpcjobs.training.checkpoint.store import CheckpointStore
from hpcjobs.training.components.kept_files import written_by_this_run
from hpcjobs.training.lightning.setup import deepspeed
from hpcjobs.training.lightning.setup.fsdp import Fsdp
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.cpu_group import CpuGroup
from hpcjobs.training.process.rank import Rank


def saves_itself(trainer: Trainer) -> bool:
    """Sharded strategies do, with all ranks."""
    return (
        type(trainer.strategy).save_checkpoint
        is not resolve(package_of(trainer), "strategies.Strategy").save_checkpoint
    )


def backend_for(
    rank: Rank, trainer: Trainer, store: CheckpointStore, group: CpuGroup, memory: RankMemory, shards: Fsdp | None
) -> Backend:
    if shards:
        # It is slow to import, and older versions of torch lack what it needs.
        from hpcjobs.training.checkpoint.distributed import Distributed

        own = Sharded(rank, store, group, trainer.strategy.save_checkpoint, trainer.strategy.load_checkpoint)
        return Distributed(rank, store, group, memory, shards, own)

    def read(path: str) -> dict[str, Any]:
        with _loading_ours(trainer):
            if deepspeed.is_used_by(trainer):
                return deepspeed.load_checkpoint(rank, group, trainer, Path(path))
            return trainer.strategy.load_checkpoint(path)

    if saves_itself(trainer):
        return Sharded(rank, store, group, trainer.strategy.save_checkpoint, read)
    return SingleFile(rank, store, group, memory, trainer.lightning_module.parameters)


def dump(trainer: Trainer, **ours: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    # With manual optimization a script may carry gradients from one step into the next.
    # So it does, whether it means to or not, for weights that no optimizer has.
    stepped = {id(each) for opt in trainer.optimizers for group in opt.param_groups for each in group["params"]}
    is_manual, is_whole = not module.automatic_optimization, not saves_itself(trainer)
    carried = [pair for pair in module.named_parameters() if is_manual or (is_whole and id(pair[1]) not in stepped)]
    gradients = {name: parameter.grad for name, parameter in carried if parameter.grad is not None}
    content = trainer._checkpoint_connector.dump_checkpoint(False)
    # The script's on_save_checkpoint may drop these, to keep its own files small.
    if is_whole and len(content.get("optimizer_states") or ()) != len(trainer.optimizers):
        content["optimizer_states"] = list(map(trainer.strategy.optimizer_state, trainer.optimizers))
    if is_whole and len(content.get("lr_schedulers") or ()) != len(trainer.lr_scheduler_configs):
        content["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return {**content, KEY: {**ours, "gradients": gradients}}


def give_to_lightning(trainer: Trainer, restore: Callable[[str], None], path: Path, content: dict[str, Any]) -> None:
    """Have `restore` take the content that the backend has read."""
    given = dict(content)  # the script's on_load_checkpoint may change it, as for fine-tuning
    if "state_dict" in content:
        given["state_dict"] = copy.copy(content["state_dict"])
        for name in content[KEY].get("new_weights", ()):  # the model as built has no place for them, or another shape
            given["state_dict"].pop(name, None)
    with _loading_ours(trainer), temporarily(trainer.strategy, "load_checkpoint", lambda *_, **__: given):
        restore(str(path))
    given.update({key: content[key] for key in ("optimizer_states", "lr_schedulers") if key in content})


def _loading_ours(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    if deepspeed.is_used_by(trainer):  # that option is meant for the script's own `ckpt_path`
        return temporarily(trainer.strategy, "load_full_weights", False)
    if saves_itself(trainer) or not trainer.lightning_module.strict_loading:
        return contextlib.nullcontext()
    # Start-up hooks may yet add modules. `Weights` checks after them.
    return temporarily(trainer.lightning_module, "_strict_loading", False)


def as_in_first_attempt(rank: Rank, fit: int, path: Any) -> Any:
    """Return the script's `ckpt_path`, unless that is only what an earlier attempt at this fit left.

    Scripts that resume "if last.ckpt exists" would otherwise do so, inexactly, after a crash
    that came before our first checkpoint.
    """
    first = choose_once(rank.state, Choice.FIT_START, fit, value=path and str(path))
    return first if path is not None and os.path.realpath(path) in written_by_this_run(rank) else path

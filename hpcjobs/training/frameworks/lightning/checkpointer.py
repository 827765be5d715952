"""Lightning's part of our checkpoints: having it make, write, read and take them, with the script's hooks."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a, package_of, scripts_callbacks
from hpcjobs.libraries.patching import temporarily
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.training.checkpoints.formats import KEY
from hpcjobs.training.frameworks.lightning import deepspeed
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.adapter import Layout, State
from hpcjobs.training.resume.kept_files import written_by_this_run
from hpcjobs.training.resume.unwrapping import can_save_shards
from hpcjobs.training.script_state.kinds import is_scripts_module

_SPLITTING = {"ModelParallelStrategy": Layout.DISTRIBUTED, "FSDPStrategy": Layout.FLAT}


class LightningCheckpointer:
    def __init__(self, trainer: Trainer, take: Callable[[Path, State], None]) -> None:
        self._trainer, self._strategy, self._take = trainer, trainer.strategy, take

    def _inherits(self, base: str, *methods: str) -> bool:
        strategy = resolve(package_of(self._trainer), f"strategies.{base}")
        return all(getattr(type(self._strategy), each) is getattr(strategy, each) for each in methods)

    def layout(self) -> Layout:
        if self._inherits("Strategy", "save_checkpoint"):
            return Layout.REPLICATED
        if deepspeed.is_used_by(self._trainer):
            return Layout.DEEPSPEED
        # Hooks on a checkpoint in one file expect whole tensors.
        owners = (self._trainer.lightning_module, *scripts_callbacks(self._trainer).values())
        has_hooks = any(is_scripts_module(getattr(each.on_save_checkpoint, "__module__", None)) for each in owners)
        for name, layout in _SPLITTING.items() if can_save_shards() and not (has_hooks and self.wants_one_file) else ():
            if is_a(self._strategy, name) and self._inherits(name, "save_checkpoint", "load_checkpoint"):
                return layout
        return Layout.OWN

    @property
    def wants_one_file(self) -> bool:
        own = vars(self._strategy)
        return own.get("_state_dict_type") == "full" or not own.get("_save_distributed_checkpoint", True)

    @property
    def loads_optimizers(self) -> bool:
        return not self._strategy.lightning_restore_optimizer

    @property
    def leaves_out_frozen(self) -> bool:
        return getattr(self._strategy, "exclude_frozen_parameters", False)

    def dump(self, shards: tuple[State, Callable[[Optimizer], State]] | None) -> State:
        with contextlib.ExitStack() as stack:
            if shards:
                stack.enter_context(temporarily(self._strategy, "lightning_module_state_dict", lambda: shards[0]))
                stack.enter_context(temporarily(self._strategy, "optimizer_state", shards[1]))
            return self._trainer._checkpoint_connector.dump_checkpoint(False)

    def write(self, content: State, path: str) -> None:
        needs_all = self.leaves_out_frozen and content[KEY]["has_frozen"]
        with temporarily(self._strategy, "exclude_frozen_parameters", False) if needs_all else contextlib.nullcontext():
            self._strategy.save_checkpoint(content, path)

    def read(self, path: str) -> State:
        with self._loading_ours():
            return self._strategy.load_checkpoint(path)

    def take(self, path: Path, content: State) -> None:
        with self._loading_ours(), temporarily(self._strategy, "load_checkpoint", lambda *_, **__: content):
            self._take(path, content)

    @contextlib.contextmanager
    def _loading_ours(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if deepspeed.is_used_by(self._trainer):  # that option is meant for the script's own `ckpt_path`
                stack.enter_context(temporarily(self._strategy, "load_full_weights", False))
            # Start-up hooks may yet add modules. The engine checks after them.
            if self.leaves_out_frozen or self._inherits("Strategy", "save_checkpoint"):
                stack.enter_context(temporarily(self._trainer.lightning_module, "_strict_loading", False))
            yield

    def replace_optimizers(self, optimizers: list[Optimizer], schedules: list[Any]) -> None:
        self._strategy.optimizers, self._strategy.lr_scheduler_configs = optimizers, schedules


def as_in_first_attempt(rank: Rank, fit: int, path: Any) -> Any:
    """Return the script's `ckpt_path`, unless that is only what an earlier attempt at this fit left.

    Scripts that resume "if last.ckpt exists" would otherwise do so, inexactly, after a crash
    that came before our first checkpoint.
    """
    first = choose_once(rank.state, Choice.FIT_START, fit, value=path and str(path))
    return first if path is not None and os.path.realpath(path) in written_by_this_run(rank) else path

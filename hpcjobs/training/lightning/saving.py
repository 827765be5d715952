"""Our checkpoints are Lightning's own, with every rank's state added under one more key."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.checkpoints import Checkpoint
from hpcjobs.runs.folder import FORMAT
from hpcjobs.training.channel import Channel
from hpcjobs.training.joint_save import save_jointly
from hpcjobs.training.lightning import deepspeed, loggers, script_checkpoints
from hpcjobs.training.lightning.fits import Fits
from hpcjobs.training.lightning.internals import internal, package_of
from hpcjobs.training.lightning.rank_state import live_objects
from hpcjobs.training.lightning.restoring import LoadedState
from hpcjobs.training.packing import pack, unpack

KEY = "hpcjobs"


@dataclass
class Saved:
    path: str
    final: bool
    global_step: int
    world_size: int
    resized: bool
    own_state: dict[str, Any]  # rank 0's, after a change of world size
    gradients: dict[str, torch.Tensor]
    loaded: LoadedState | None


class Saver:
    def __init__(self, fits: Fits, trainer: Any) -> None:
        self._fits, self._rank, self._store, self._trainer = fits, fits.rank, fits.store, trainer
        self._last_saved: Checkpoint | None = None

    @property
    def _strategy_saves_itself(self) -> bool:
        """Sharded strategies do, with all ranks. They get a plain save, in the foreground."""
        base = internal(package_of(self._trainer), "strategies.Strategy")
        return type(self._trainer.strategy).save_checkpoint is not base.save_checkpoint

    def save(self, checkpoint: Checkpoint, own_state: dict[str, Any], channel: Channel, background: bool) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        self._store.wait()
        self._forget_failed_save()
        began = self._rank.now()
        # What is recorded before a checkpoint is not recorded again.
        self._rank.events.flush()
        self._fits.progress.flush()
        loggers.flush(trainer)
        ours = {
            "format": FORMAT,
            "ranks": channel.to_first_rank(pack(own_state, live_objects(trainer))),
            # With manual optimization a script may carry gradients from one step into the next.
            "gradients": {
                name: parameter.grad
                for name, parameter in module.named_parameters()
                if not module.automatic_optimization and parameter.grad is not None
            },
        }
        connector = trainer._checkpoint_connector
        content = {**connector.dump_checkpoint(False), KEY: ours}
        if self._strategy_saves_itself:
            ours["ranks"] = channel.from_first_rank(ours["ranks"])
            write = functools.partial(trainer.strategy.save_checkpoint, content)
            save_jointly(self._rank, self._store, channel, checkpoint, write, began)
        elif self._rank.number == 0:
            self._store.save(checkpoint, content, began, background)
        channel.wait_for_all()
        self._last_saved = checkpoint
        self._fits.best_files_at_saves.append(script_checkpoints.best_files(trainer))
        is_over = checkpoint.final and self._store.published == checkpoint
        needed = set() if is_over else set().union(*self._fits.best_files_at_saves)
        script_checkpoints.drop_files_set_aside(self._rank, trainer, needed)

    def _forget_failed_save(self) -> None:
        """It must not push out the best files of the save before it. One in the background shows its fate only now."""
        if self._last_saved not in (None, self._store.published) and self._rank.number == 0:
            self._fits.best_files_at_saves.pop()

    def load(self, fit: int, channel: Channel, restore: Callable[[str], None]) -> Saved | None:
        """Have Lightning `restore` the fit's newest sound checkpoint, if there is one; return our part."""
        newest = channel.from_first_rank(self._store.newest_sound(fit) if self._rank.number == 0 else None)
        if newest is None:
            return None
        path = str(newest.path(self._rank.state))
        self._with_full_load(restore, path)
        loaded = self._trainer._checkpoint_connector._loaded_checkpoint
        ours = loaded[KEY]
        if ours["format"] > FORMAT:
            raise HpcjobsError(f"{path} was saved by a newer hpcjobs; upgrade to resume from it.")
        resized = len(ours["ranks"]) != self._rank.world_size
        packed = ours["ranks"][0 if resized else self._rank.number]
        own_state = unpack(packed, live_objects(self._trainer), self._trainer.strategy.root_device)
        if is_deepspeed := deepspeed.is_used_by(self._trainer):
            loaded = {**loaded, "state_dict": deepspeed.whole_weights(self._trainer.lightning_module)}
        state = LoadedState(self._trainer, loaded) if is_deepspeed or not self._strategy_saves_itself else None
        world_size, step = len(ours["ranks"]), loaded["global_step"]
        return Saved(path, newest.final, step, world_size, resized, own_state, ours["gradients"], state)

    def _with_full_load(self, restore: Callable[[str], None], path: str) -> None:
        if self._strategy_saves_itself:
            with (
                mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
                # That option of DeepSpeed's is meant for the script's own `ckpt_path`.
                mock.patch.object(self._trainer.strategy, "load_full_weights", False, create=True),
            ):
                return restore(path)
        # The file is the run's own, and `weights_only` refuses ordinary hyper-parameters.
        content = torch.load(path, map_location="cpu", weights_only=False)
        with (
            mock.patch.object(self._trainer.strategy, "load_checkpoint", lambda *_, **__: content),
            # Start-up hooks may yet add modules. `LoadedState` checks after them.
            mock.patch.object(self._trainer.lightning_module, "_strict_loading", False),
        ):
            return restore(path)

    def ensure_loaded(self, saved: Saved) -> None:
        """A learning-rate finder in `on_fit_start` puts its own checkpoint in the place of ours."""
        if self._trainer.global_step != saved.global_step:
            self._with_full_load(self._trainer._checkpoint_connector.restore, saved.path)

    def as_in_first_attempt(self, fit: int, path: Any = None, *rest: Any) -> tuple[Any, ...]:
        """Return the script's `ckpt_path`, unless that is only what an earlier attempt at this fit left.

        Scripts that resume "if last.ckpt exists" would otherwise do so, inexactly, after a crash
        that came before our first checkpoint.
        """
        first = self._rank.state.settle(f"fit {fit} starts from", path and str(path))
        wrote_it = path is not None and script_checkpoints.written_by_this_run(self._rank, str(path))
        return (first if wrote_it else path, *rest)

"""One call of `Trainer.fit`, as the `Adapter` of a `Session`.

A resumed fit re-enters Lightning's loops right after the saved batch, so no hook runs twice or not at all.
Lightning's own restart logic differs between versions, and is not used.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoint.backend import Backend
from hpcjobs.training.checkpoint.formats import KEY
from hpcjobs.training.checkpoint.memory import RankMemory
from hpcjobs.training.checkpoint.store import CheckpointStore
from hpcjobs.training.components.data_split import count_shares
from hpcjobs.training.lightning.callback import callback
from hpcjobs.training.lightning.rehearsal import Rehearser
from hpcjobs.training.lightning.resume_loop import forget_restart, reenter
from hpcjobs.training.lightning.setup import deepspeed, devices, fsdp
from hpcjobs.training.lightning.state import checkpoint_io, loggers, model, model_checkpoint, optimizers, roots
from hpcjobs.training.lightning.state.loaders import Loaders, TrainingData, ValidationData
from hpcjobs.training.lightning.state.loop_state import LoopState, live_objects
from hpcjobs.training.lightning.state.script_checkpoints import ScriptCheckpoints
from hpcjobs.training.lightning.state.structure import Structure
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.cpu_group import CpuGroup
from hpcjobs.training.process.seeds import derive
from hpcjobs.training.session.fits import FitSequence
from hpcjobs.training.session.restore_order import RestoreStage
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import rng
from hpcjobs.training.state.graph import Root
from hpcjobs.training.state.in_place import keeping_groups

Call = Callable[..., Any]
# A script may change its weights by hand, with no optimizer's step that we could see.
MOST_BATCHES_A_STEP = 256


class Fit:
    """A method that takes a `Call` runs in place of a method of Lightning's, which it is given. See `install.py`."""

    current: ClassVar["Fit | None"] = None

    def __init__(self, fits: FitSequence, trainer: Trainer) -> None:
        self.trainer, self._fits, self._rank, self._timer = trainer, fits, fits.rank, fits.rank.timer
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._uncounted_steps = 0  # Lightning counts only the steps of the optimizers that it has wrapped
        self._batches_without_step, self._optimizer_has_stepped = 0, False
        self._session = session = Session(fits, self, data_rank=functools.cache(lambda: fsdp.data_rank(trainer)))
        self._rehearser: Rehearser | None = None
        self._is_open = self._is_described = False
        self._is_training = False  # Lightning's Tuner runs trial loops, which are not the fit itself
        self._loop_has_started = self._is_in_trial = False
        self._is_first_batch = True

        self._loaders = Loaders(session, trainer)
        self._weights = model.Weights(session, trainer)
        self._optimizers = optimizers.Optimizers(session, trainer)
        self._schedules = optimizers.Schedules(session, trainer)
        self._as_built = model.AsBuilt(self._rank, trainer)
        self.script_checkpoints = ScriptCheckpoints(fits, trainer)
        self._loggers = loggers.LoggerState(session, trainer)
        session.register(
            parameter_groups=optimizers.ParameterGroups(trainer, self._optimizers),
            optimizers=self._optimizers,
            loaders=self._loaders,
            validation_data=ValidationData(session, self._loaders),
            epoch_hooks=roots.EpochHooks(session, trainer),
            weights=self._weights,
            loop_state=LoopState(session, trainer),
            training_data=TrainingData(session, trainer, self._loaders),
            schedules=self._schedules,
            script_checkpoints=self.script_checkpoints,
            loggers=self._loggers,
            as_built=self._as_built,
            structure=Structure(session, trainer),
        )

    @functools.cached_property
    def _shards(self) -> fsdp.Fsdp | None:
        return fsdp.shards_of(self.trainer)

    # What the session asks.

    @property
    def step(self) -> int:
        return self.trainer.global_step + self._uncounted_steps

    @property
    def model(self) -> torch.nn.Module:
        return self.trainer.lightning_module

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def backend(self, store: CheckpointStore, group: CpuGroup, memory: RankMemory) -> Backend:
        return checkpoint_io.backend_for(self._rank, self.trainer, store, group, memory, self._shards)

    def live_objects(self) -> dict[str, Any]:
        return live_objects(self.trainer)

    def roots(self) -> list[Root]:
        return [*self._loaders.roots(), *roots.roots_of(self.trainer), self._optimizers.root]

    def saved_by_framework(self) -> Iterable[Any]:
        return roots.saved_by_lightning(self.trainer)

    def before_save(self) -> None:
        self._loggers.flush()

    def checkpoint(self) -> dict[str, Any]:
        ours = {"uncounted_steps": self._uncounted_steps, "new_weights": self._weights.new_weights()}
        shards = None if self._shards and self._shards.wants_one_file and self._session.is_final else self._shards
        with shards.dumping() if shards else contextlib.nullcontext():
            content = checkpoint_io.dump(self.trainer, **ours)
        content[KEY]["true_weights"] = self._weights.left_out_of(content)
        return content

    def step_of(self, checkpoint: dict[str, Any]) -> int:
        return int(checkpoint["global_step"] + checkpoint[KEY].get("uncounted_steps", 0))

    def after_save(self, checkpoint: Checkpoint, to_disk: bool) -> None:
        self.script_checkpoints.after_save(checkpoint, to_disk)

    def before_exit(self) -> None:
        self._loggers.before_exit()

    # The steps of a fit, in the order in which Lightning takes them.

    def run(self, fit: Call) -> None:
        Fit.current = self
        try:
            with self._session.running():
                fit()
        finally:
            Fit.current = None

    def load(self, restore: Call, script_checkpoint: Any = None, *args: Any, **kwargs: Any) -> None:
        """The script's own `ckpt_path` starts a fit; once we have a checkpoint, ours continues it."""

        def load_ours(path: Path, content: dict[str, Any]) -> None:
            if self.trainer.optimizers:  # a strategy that loads late may load them too
                self._note_optimizers()
            checkpoint_io.give_to_lightning(self.trainer, restore, path, content)
            self._weights.note_loaded(content)
            self._uncounted_steps = content[KEY].get("uncounted_steps", 0)

        if not self._is_open:  # or else this is the Tuner, going back to where it began
            self._is_open = True
            self._as_built.note()
            self._weights.note_built()
            self._session.open(load_ours)
            if self._session.continuation.origin:
                self._leave_out_the_other_runs(self._session.resume_point.states)
            if self._session.resumed:
                return
            script_checkpoint = checkpoint_io.as_in_first_attempt(self._rank, self._session.number, script_checkpoint)
        restore(script_checkpoint, *args, **kwargs)

    def _leave_out_the_other_runs(self, states: dict[str, Any]) -> None:
        """Its files stay its own, and a hyper-parameter may well hold the new length."""
        states["script_checkpoints"]["of_another_run"] = True
        states["as_built"]["hparams"] = {}

    def _note_optimizers(self) -> None:
        """Only the first call counts, which comes before they load any state."""
        by_place = {str(place): each for place, each in enumerate(self.trainer.optimizers)}
        self._session.optimizer_tensors.note(by_place, self._session.is_restoring)
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        self._session.continuation.note_schedule(self.trainer.optimizers, schedulers)

    def load_optimizers(self, restore: Call) -> None:
        self._note_optimizers()
        if self._session.is_restoring:
            # Only estimated_stepping_batches makes the loaders this early.
            self._schedules.note_as_built(length_was_asked=self._loaders.training is not None)
        self._session.restore(RestoreStage.BEFORE_OPTIMIZERS)
        if not (self._session.is_restoring and self._optimizers.were_replaced):
            with keeping_groups(self.trainer.optimizers if self._session.is_restoring else ()):
                if self._shards:
                    self._shards.load_optimizers()
                restore()
            if self._session.is_restoring:  # at once, as a start-up hook may capture a graph
                self._session.optimizer_tensors.load_state_dict(self._session.resume_point.states["optimizer_tensors"])

    def train(self, run_stage: Call) -> None:
        session, trainer = self._session, self.trainer
        self._is_training = self._rank.record.stop_aware = True
        session.fix_seeds()
        self._note_optimizers()
        self._loggers.begin()
        if self._rank.config.rehearsal_pass:
            self._rehearser = Rehearser(self._rank, trainer, session.number)
            self._rehearser.shorten()
        if session.resumed:
            # A learning-rate finder in `on_fit_start` puts its own checkpoint in the place of ours.
            session.reload(
                functools.partial(checkpoint_io.give_to_lightning, trainer, trainer._checkpoint_connector.restore)
            )
            forget_restart(trainer)
        self._loaders.has_started = True
        session.restore(RestoreStage.BEFORE_START_HOOKS)
        if session.resumed and session.resumed.final:
            self._rank.say(f"fit {session.number + 1} finished in an earlier attempt; its result is restored")
            self._restore_the_rest()
            self._report(keep=False)
        else:
            self._train_to_the_end(run_stage)
        self.script_checkpoints.link_results(model_checkpoint.scripts_best(trainer))
        self._is_training = False
        self._loggers.end()
        if self._rehearser:
            self._rehearser.record_end()

    def _train_to_the_end(self, run_stage: Call) -> None:
        session = self._session
        session.start()
        with (
            callback(self.trainer, on_before_backward=self._note_loss, on_validation_batch_start=self._validate_batch),
            register_optimizer_step_post_hook(lambda *_: setattr(self, "_optimizer_has_stepped", True)),
        ):
            if session.resumed:
                reenter(self.trainer, self._restore_the_rest)
            else:
                run_stage()
        self._report(keep=True)
        session.finish()

    def _restore_the_rest(self) -> None:
        self._session.restore(RestoreStage.AFTER_START_HOOKS)
        self._fits.progress.note_recorded(self.trainer._logger_connector._callback_metrics)

    def set_up_training_data(self, set_up: Call) -> None:
        self._loaders.make("train", set_up)

    def set_up_validation_data(self, set_up: Call) -> None:
        self._loaders.make("val", set_up)

    def take_over_loaders(self, fetcher: Any, combined: Any) -> Any:
        if self._rehearser and combined is self._loop._combined_loader:
            self._rehearser.shorten_epochs(combined)
        return self._loaders.take_over(fetcher, combined)

    def start_training(self, start: Call) -> None:
        if self._is_training and self._loop_has_started:  # a learning-rate finder, in one of the fit's hooks
            self._is_training, self._is_in_trial = False, True
        self._loop_has_started = self._is_training or self._is_in_trial
        start()
        if self._is_training:
            if not self._session.resumed:
                self._session.restore(RestoreStage.AFTER_START_HOOKS)
            self._session.seed_for_training()

    def start_epoch(self, start: Call) -> None:
        self._timer.enter(Phase.FIRST_BATCH)  # it may make the loaders anew
        with self._session.script_state.in_epoch_hooks():
            start()

    def start_batches(self, start: Call, fetcher: Any) -> None:
        self._is_first_batch = True
        start(fetcher)
        assert self._loaders.training is not None
        self._loaders.training.begin_epoch(self._session.group if self._is_training else None)

    def train_batch(self, advance: Call, fetcher: Any) -> None:
        progress = self._epoch_loop.batch_progress.total
        began, batches_before, step_before = self._rank.now(), progress.completed, self.step
        if self._is_first_batch:
            self._fits.progress.total_steps = self._total_steps()
        self._timer.enter(Phase.FIRST_BATCH if self._is_first_batch else Phase.STEP)
        self._is_first_batch = self._optimizer_has_stepped = False
        advance(fetcher)
        if not self._is_training or progress.completed == batches_before:
            return
        if self._loaders.training is not None:
            self._loaders.training.check_ranks_are_even()
        self._session.batch_end(self._rank.now() - began)
        if self._loaders.training is not None and not self._is_described:
            self._is_described = True
            size = self._loaders.training.batch_size or 0
            shares = count_shares(self._session, self._loaders.training.first_batch)
            self._fits.progress.batch_size = size * shares * self.trainer.accumulate_grad_batches
            devices.describe(self._rank, self.trainer, self._fits.progress.batch_size)
        is_between_steps = self._is_between_steps(step_before)
        if self._rehearser:
            self._rehearser.record_batch(self.step)
        if is_between_steps:
            self._step_end(fetcher)

    def _total_steps(self) -> int | None:
        """Return the step at which this fit will end, unless it stops early."""
        trainer, limits = self.trainer, []
        if trainer.max_steps not in (None, -1):
            limits.append(self._session.overall_step(trainer.max_steps))
        if (epochs := trainer.max_epochs or -1) > 0 and 0 < trainer.num_training_batches < math.inf:
            accumulate, done = trainer.accumulate_grad_batches, self._epoch_loop.batch_progress.current.completed
            steps = (epochs - trainer.current_epoch) * math.ceil(trainer.num_training_batches / accumulate)
            limits.append(self._session.step + (steps - done // accumulate) * max(len(trainer.optimizers), 1))
        return min(limits, default=None)

    @functools.cached_property
    def _is_scaled(self) -> bool:
        # DeepSpeed keeps its scaler to itself.
        plugin = self.trainer.precision_plugin
        return getattr(plugin, "scaler", None) is not None or str(plugin.precision).startswith("16")

    def _note_loss(self, loss: Any) -> None:
        self._session.nan_guard.note(loss, self._session.steps_passed, self._session.step + 1, self._is_scaled)

    def _is_between_steps(self, step_before: int) -> bool:
        if self._loop._skip_backward:  # weight averaging's last pass, which only gathers statistics
            return False
        if self.trainer.lightning_module.automatic_optimization:
            if deepspeed.is_used_by(self.trainer):
                return deepspeed.has_stepped(self.trainer)
            return not self._epoch_loop._should_accumulate()
        self._batches_without_step += 1
        is_overdue = self._batches_without_step >= MOST_BATCHES_A_STEP
        if self.step == step_before and (self._optimizer_has_stepped or is_overdue or not self.trainer.optimizers):
            self._uncounted_steps += 1
        if self.step > step_before:
            self._batches_without_step = 0
        return self.step > step_before

    def _step_end(self, fetcher: Any) -> None:
        self._report(keep=self._session.step % (self.trainer.log_every_n_steps or 50) == 0)
        if self._rehearser:
            self._rehearser.end_or_interrupt(self._session.steps_passed + 1)
        # No rank can foresee a validation that goes by the clock.
        by_clock = getattr(self.trainer, "_val_check_time_interval", None) is not None
        validates = not by_clock and self._epoch_loop._should_check_val_fx(fetcher)
        pauses = validates or self._epoch_loop.batch_progress.is_last_batch or self._rehearser is not None
        self._session.step_end(validates=validates, pauses=pauses, must_save=self._is_at_its_limit())

    def _is_at_its_limit(self) -> bool:
        trainer = self.trainer
        ends_last_epoch = (
            self._epoch_loop.batch_progress.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        )
        return not self._rehearser and (ends_last_epoch or 0 <= trainer.max_steps <= trainer.global_step)

    def validate(self, run: Call) -> Any:
        began = self._rank.now()
        seed = derive(self._session.seeds().own, "validation", self._epoch_loop.batch_progress.total.ready)
        with rng.fork(seed, for_data=False), self._timer.during(self._phase(Phase.VALIDATION)):
            results = run()
        if self._is_training and not self.trainer.sanity_checking:
            self._fits.interval.validation_seconds = self._rank.now() - began
            self._report(keep=True)
        return results

    def _validate_batch(self, *_: Any, **__: Any) -> None:
        self._session.exit_if_nothing_is_lost()
        self._timer.enter(self._phase(Phase.VALIDATION))

    def _phase(self, phase: Phase) -> Phase:
        """A sanity check is part of starting up, and too short to tell how long a validation takes."""
        return Phase.SCRIPT if self.trainer.sanity_checking else phase

    def run_hooks(self, hooks: Call) -> Any:
        with self._timer.during(self._phase(Phase.HOOKS)):
            return hooks()

    def end_epoch(self, end: Call) -> None:
        if self._is_training:
            batches = self._epoch_loop.batch_progress.current.completed
            self._session.checks.note_epoch(self.trainer.current_epoch, batches)
        self.run_hooks(end)
        if self._is_training:
            self._report(keep=True)

    def end_training(self, end: Call) -> None:
        self._timer.enter(Phase.SCRIPT)  # on_train_end runs once, so nothing is known of how long it may take
        end()
        if self._is_in_trial:
            self._is_training, self._is_in_trial = True, False

    def _report(self, keep: bool) -> None:
        # `trainer.callback_metrics` may reduce over ranks, at a moment when the script does not expect it.
        self._fits.progress.update(self._session.step, self.trainer._logger_connector._callback_metrics, keep)

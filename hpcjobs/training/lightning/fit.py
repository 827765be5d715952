"""One call of `Trainer.fit`, made to stop, save and resume exactly.

There is one kind of place to stop: right after a batch that ends in an optimizer step, before any
validation or epoch end that follows it. A resumed fit re-enters Lightning's loops at that very place,
so no hook runs twice or not at all. Lightning's own restart logic differs between versions, and is
not used.
"""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcjobs.runs.checkpoints import Checkpoint
from hpcjobs.training import failures, generators
from hpcjobs.training.board import Phase
from hpcjobs.training.channel import Channel
from hpcjobs.training.lightning import deepspeed, layout, links, loggers, script_checkpoints
from hpcjobs.training.lightning.batches import TrainingBatches
from hpcjobs.training.lightning.fit_state import FitState
from hpcjobs.training.lightning.fits import Fits
from hpcjobs.training.lightning.health import Health
from hpcjobs.training.lightning.numbering import identify_call
from hpcjobs.training.lightning.reentry import reenter
from hpcjobs.training.lightning.rehearsal import Rehearser
from hpcjobs.training.lightning.saving import Saved, Saver
from hpcjobs.training.lightning.stopping import Agreement
from hpcjobs.training.rank import STOP_SIGNALS
from hpcjobs.training.seeds import derive

Call = Callable[..., Any]


class Fit:
    def __init__(self, fits: Fits, trainer: Any) -> None:
        self.trainer, self._fits, self._rank = trainer, fits, fits.rank
        self._call = identify_call(self._rank.run.code)
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._steps_before = fits.steps_done - trainer.global_step
        self._state = FitState(fits, trainer)
        self._saver = Saver(fits, trainer)
        self._saved: Saved | None = None  # what this attempt resumes from
        self._rehearser: Rehearser | None = None
        self._has_loaded = self._described = False
        # False while Lightning's Tuner runs trial loops, which are not the fit itself.
        self._training = False
        self._validation_is_saved = False
        self._step_seconds = 0.0
        self._pulse, self._health = self._rank.pulse, Health(self._rank, trainer)
        self._is_first_batch = True

    @property
    def _step(self) -> int:
        return int(self._steps_before + self.trainer.global_step)

    def run(self, fit: Call) -> None:
        self._fits.current = self
        self._pulse.enter(Phase.SCRIPT)
        try:
            with self._our_signal_handlers():
                fit()
        except RuntimeError as error:
            if not failures.lost_a_peer(error):
                raise
            # An interruption like any other: the script's `except` and `finally` must not see it.
            if not self._rank.asked_to_stop:
                failures.report(self._rank, error)
            self._leave()
        finally:
            self._fits.steps_done = self._step
            self._pulse.enter(Phase.SAVE)
            self._fits.store.wait()
            self._pulse.enter(Phase.SCRIPT)
            self._fits.progress.flush()
            self._fits.current, self._rank.slot.listening = None, False
        if not self._state.seeded_by_script:
            # Together again, so that a later random_split is the same on all ranks.
            self._fits.seed_for_script(derive(self._state.seeds().shared, "after"))

    @contextlib.contextmanager
    def _our_signal_handlers(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        theirs = {number: signal.signal(number, self._rank.take_note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in theirs.items():
                signal.signal(number, handler)

    # The steps of a fit, in the order in which Lightning takes them.

    def load(self, restore: Call, *script_checkpoint: Any, **kwargs: Any) -> None:
        """The script's own `ckpt_path` starts a fit; once we have a checkpoint, ours continues it."""
        if self._has_loaded:  # the Tuner, going back to where it began
            restore(*script_checkpoint, **kwargs)
            return
        self._has_loaded, self._channel = True, Channel()
        place = self._channel.from_first_rank(self._fits.place_of(self._call) if self._rank.number == 0 else (0, 0))
        self._fits.latest = place[0]
        self._steps_before = place[1] - self.trainer.global_step
        self._state.note_model_as_built()
        self._saved = self._saver.load(self._fits.latest, self._channel, restore)
        if self._saved is None:
            restore(*self._saver.as_in_first_attempt(self._fits.latest, *script_checkpoint), **kwargs)

    def load_optimizers(self, restore: Call) -> None:
        if self._saved:
            self._state.before_optimizers_load(self._saved)
        restore()

    def train(self, run_stage: Call) -> None:
        self._training = self._rank.slot.listening = True
        self._state.fix_seeds()
        self._state.curves.begin(self._fits.latest, fresh=self._saved is None)
        script_checkpoints.warn_of_shared_folders(self._rank, self.trainer)
        if self._rank.assignment.rehearsal_pass:
            self._rehearser = Rehearser(self._rank, self.trainer, self._fits.latest)
            self._rehearser.shorten()
        if saved := self._saved:
            self._saver.ensure_loaded(saved)
            self._state.before_start_hooks(saved)
        if saved and saved.final:
            self._rank.say(f"fit {self._fits.latest + 1} finished in an earlier attempt; its result is restored")
            self._state.attributes.note_start()
            self._state.after_start_hooks(saved, self._channel)
            self._report(keep=False)
        else:
            self._train_to_the_end(run_stage, saved)
        links.point_at_results(self._rank, self.trainer, self._fits.latest)
        self._training = False
        self._state.curves.end()
        if self._rehearser:
            self._rehearser.record_end()

    def _train_to_the_end(self, run_stage: Call, saved: Saved | None) -> None:
        self._fits.cadence.restart_from(self._step)
        self._agreement = Agreement(self._rank, self._channel, self._fits.cadence, self._fits.store)
        if self._agreement.stop_before_starting():
            self._leave()
        self._announce(resumed=saved is not None)
        if saved:
            self._validation_is_saved = True
            reenter(self.trainer, lambda: self._state.after_start_hooks(saved, self._channel))
        else:
            run_stage()
        self._agreement.close()
        self._report(keep=True)
        self._save(final=True)

    def _announce(self, resumed: bool) -> None:
        if resumed:
            self._rank.say(f"resuming at step {self._step}")
        if self._rank.number == 0:
            deterministic = not self._rank.on_gpu or torch.are_deterministic_algorithms_enabled()
            self._rank.events.write("fit_started", fit=self._fits.latest, step=self._step, deterministic=deterministic)
        self._rank.slot.step = self._step

    def set_up_training_data(self, set_up: Call) -> None:
        self._state.make_loaders("train", set_up)

    def set_up_validation_data(self, set_up: Call) -> None:
        self._state.make_loaders("val", set_up)

    def take_over_loaders(self, fetcher: Any, combined: Any) -> Any:
        state = self._state
        if combined is self._loop._combined_loader:
            state.batches = TrainingBatches(self._rank, self.trainer, fetcher, combined, state.seeds)
            return state.batches
        if state.validation_batches is not None and combined is state.validation_batches.combined:
            state.validation_batches.begin(self._epoch_loop.batch_progress.total.ready)
            return state.validation_batches
        return combined

    def start_training(self, start: Call) -> None:
        start()
        if self._training:
            self._state.attributes.note_start()
            if not self._state.seeded_by_script:
                generators.seed_all(derive(self._state.seeds().own, "training"))

    def start_epoch(self, start: Call) -> None:
        self._pulse.enter(Phase.FIRST_BATCH)  # it may make the loaders anew
        with self._state.attributes.watching(epoch_start=True):
            start()

    def start_batches(self, start: Call, fetcher: Any) -> None:
        self._is_first_batch = True
        start(fetcher)
        assert self._state.batches is not None
        self._state.batches.begin_epoch(self._channel if self._training else None)

    def train_batch(self, advance: Call, fetcher: Any) -> None:
        progress = self._epoch_loop.batch_progress.total
        began, batches_before, step_before = self._rank.now(), progress.completed, self._step
        if self._is_first_batch:
            self._fits.progress.total_steps = self._total_steps()
        self._pulse.enter(Phase.FIRST_BATCH if self._is_first_batch else Phase.STEP)
        self._is_first_batch = False
        advance(fetcher)
        if not self._training or progress.completed == batches_before:
            return
        self._validation_is_saved = False
        self._step_seconds += self._rank.now() - began
        if self._state.batches is not None and not self._described:
            self._described = True
            layout.describe(self._rank, self.trainer, size := self._state.batches.batch_size)
            self._fits.progress.batch_size = (
                size and size * self._rank.world_size * self.trainer.accumulate_grad_batches
            )
        if self._rehearser:
            self._rehearser.record_batch()
        if self._is_between_steps(step_before):
            self._between_steps(fetcher)

    def _total_steps(self) -> int | None:
        """Return the step at which this fit will end, unless it stops early."""
        trainer, limits = self.trainer, []
        if trainer.max_steps not in (None, -1):
            limits.append(self._steps_before + trainer.max_steps)
        if (trainer.max_epochs or -1) > 0 and 0 < trainer.num_training_batches < math.inf:
            accumulate, done = trainer.accumulate_grad_batches, self._epoch_loop.batch_progress.current.completed
            steps = (trainer.max_epochs - trainer.current_epoch) * math.ceil(trainer.num_training_batches / accumulate)
            limits.append(self._step + (steps - done // accumulate) * max(len(trainer.optimizers), 1))
        return min(limits, default=None)

    def note_loss(self, loss: Any) -> None:
        if self._training:
            self._health.note_loss(loss, self._step + 1)

    def _is_between_steps(self, step_before: int) -> bool:
        if self._loop._skip_backward:  # weight averaging's last pass, which only gathers statistics
            return False
        if self.trainer.lightning_module.automatic_optimization:
            if deepspeed.is_used_by(self.trainer):
                return deepspeed.has_stepped(self.trainer)
            return not self._epoch_loop._should_accumulate()
        return self._step > step_before or not self.trainer.optimizers

    def _between_steps(self, fetcher: Any) -> None:
        self._state.steps_passed += 1
        self._rank.slot.trained = True
        self._fits.cadence.measured_step(self._step_seconds)
        self._step_seconds = 0.0
        self._report(keep=self._step % (self.trainer.log_every_n_steps or 50) == 0)
        if self._rehearser:
            self._rehearser.steer(self._state.steps_passed)
        # Validation by the clock can be foreseen by no rank, let alone by all alike.
        by_clock = getattr(self.trainer, "_val_check_time_interval", None) is not None
        validates = not by_clock and self._epoch_loop._should_check_val_fx(fetcher)
        pauses = validates or self._epoch_loop.batch_progress.is_last_batch or self._rehearser is not None
        plan = self._agreement.plan(self._step, validates=validates, can_wait=pauses)
        if plan.stop:
            self._save()
            self._leave()
        if plan.save:
            self._save(background=True)
            self._validation_is_saved = True
        self._agreement.vote_ahead()

    def validate(self, run: Call) -> Any:
        began = self._rank.now()
        seed = derive(self._state.seeds().own, "validation", self._epoch_loop.batch_progress.total.ready)
        with generators.aside(seed, gpu=True), self._pulse.during(self._phase(Phase.VALIDATION)):
            results = run()
        if self._training and not self.trainer.sanity_checking:
            self._fits.cadence.validation_seconds = self._rank.now() - began
            self._report(keep=True)
        return results

    def validate_batch(self, step: Call, *args: Any) -> None:
        # Each rank leaves by itself, as ranks may have unequal numbers of batches to validate.
        if self._validation_is_saved and self._rank.asked_to_stop:
            self._leave()
        self._pulse.enter(self._phase(Phase.VALIDATION))
        step(*args)

    def _phase(self, phase: Phase) -> Phase:
        """A sanity check is part of starting up, and too short to tell how long the real thing takes."""
        return Phase.SCRIPT if self.trainer.sanity_checking else phase

    def run_hooks(self, hooks: Call) -> Any:
        with self._state.attributes.watching(), self._pulse.during(self._phase(Phase.HOOKS)):
            return hooks()

    def end_training(self, end: Call) -> None:
        self._pulse.enter(Phase.SCRIPT)  # on_train_end runs once, so nothing is known of how long it may take
        with self._state.attributes.watching():
            end()

    def end_epoch(self, end: Call) -> None:
        self.run_hooks(end)
        if self._training:
            self._report(keep=True)

    def _report(self, keep: bool) -> None:
        self._fits.progress.update(self._step, self.trainer._logger_connector._callback_metrics, keep)

    def _save(self, *, final: bool = False, background: bool = False) -> None:
        checkpoint = Checkpoint(self._fits.latest, self._step, final)
        with self._pulse.during(Phase.SAVE):
            self._health.check_before_saving(self._step)
            self._saver.save(checkpoint, self._state.capture(final), self._channel, background)
        self._fits.cadence.restart_from(self._step)

    def _leave(self) -> None:
        with self._pulse.during(Phase.SAVE):
            self._fits.store.wait()
        self._rank.slot.saving = True
        self._fits.progress.flush()
        self._rank.say(f"stopping at step {self._step}")
        loggers.close(self.trainer)
        self._rank.leave()

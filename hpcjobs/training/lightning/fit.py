"""One call of `Trainer.fit`, made to stop, save and resume exactly.

There is one kind of place to stop: right after a batch that ends in an optimizer step, before any
validation or epoch end that follows it. A resumed fit re-enters Lightning's loops at that very place,
so no hook runs twice or not at all. Lightning's own restart logic differs between versions, and is
not used.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcjobs.runs.checkpoints import Checkpoint
from hpcjobs.training import failures, generators
from hpcjobs.training.channel import Channel
from hpcjobs.training.feeds import FeedSeeds
from hpcjobs.training.lightning import layout, outputs
from hpcjobs.training.lightning.batches import TrainingBatches, ValidationBatches
from hpcjobs.training.lightning.fits import Fits
from hpcjobs.training.lightning.rank_state import RankState
from hpcjobs.training.lightning.reentry import forget_restart, loader_epochs, reenter, remake_loaders
from hpcjobs.training.lightning.rehearsal import Rehearser
from hpcjobs.training.lightning.saving import Saved, Saver
from hpcjobs.training.lightning.stopping import Agreement
from hpcjobs.training.rank import STOP_SIGNALS
from hpcjobs.training.seeds import derive

Call = Callable[..., Any]


class Fit:
    def __init__(self, fits: Fits, trainer: Any) -> None:
        self.trainer, self._fits, self._rank = trainer, fits, fits.rank
        self._number = fits.begun
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._steps_before = fits.steps_done - trainer.global_step
        self._saver = Saver(fits, trainer)
        self._saved: Saved | None = None  # what this attempt resumes from
        self._seeds: FeedSeeds | None = None
        self._seeded_by_script = False
        self._batches: TrainingBatches | None = None
        self._validation_batches: ValidationBatches | None = None
        self._has_loaded = self._described = False
        self._state = RankState(self._rank, trainer)
        self._rehearser = Rehearser(self._rank, trainer, self._number) if self._rank.assignment.rehearsal_pass else None
        # False while Lightning's Tuner runs trial loops, which are not the fit itself.
        self._training = False
        self._validation_is_saved = False
        self._stops_passed = 0
        self._step_seconds = 0.0

    @property
    def _step(self) -> int:
        return int(self._steps_before + self.trainer.global_step)

    def run(self, fit: Call) -> None:
        self._fits.current, self._fits.begun = self, self._number + 1
        self.trainer._hpcjobs_fit = self._number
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
            self._fits.store.wait()
            self._fits.progress.flush()
            self._fits.current, self._rank.slot.listening = None, False
        if self._seeds and not self._seeded_by_script:
            # Together again, so that a later random_split is the same on all ranks.
            self._fits.seed_for_script(derive(self._seeds.shared, "after"))

    @contextlib.contextmanager
    def _our_signal_handlers(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        theirs = {number: signal.signal(number, self._rank.take_note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in theirs.items():
                signal.signal(number, handler)

    def _current_seeds(self) -> FeedSeeds:
        """Derived from the script's own seed, if it has set one, so that it alone decides the result."""
        if self._seeds:
            return self._seeds
        shared = derive(torch.initial_seed(), self._number)
        return self._seeds_from(shared, seeded=self._fits.script_has_seeded())

    def _seeds_from(self, shared: int, seeded: bool) -> FeedSeeds:
        return FeedSeeds(shared, shared if seeded else derive(shared, self._rank.number), self._rank.number)

    # The steps of a fit, in the order in which Lightning takes them.

    def load(self, restore: Call, *script_checkpoint: Any, **kwargs: Any) -> None:
        """The script's own `ckpt_path` starts a fit; once we have a checkpoint, ours continues it."""
        if self._has_loaded:  # the Tuner, going back to where it began
            restore(*script_checkpoint, **kwargs)
            return
        self._has_loaded, self._channel = True, Channel()
        self._saved = self._saver.load(self._number, self._channel, restore)
        if self._saved is None:
            restore(*self._saver.as_in_first_attempt(self._number, *script_checkpoint), **kwargs)

    def train(self, run_stage: Call) -> None:
        saved, trainer = self._saved, self.trainer
        self._training = self._rank.slot.listening = True
        self._seeded_by_script = self._fits.script_has_seeded()
        self._seeds = self._current_seeds()
        outputs.warn_of_shared_folders(self._rank, trainer)
        if self._rehearser:
            self._rehearser.shorten()
        if saved:
            self._adopt(saved)
        if saved and saved.final:
            self._skip_to_end(saved)
        else:
            self._fits.cadence.restart_from(self._step)
            self._agreement = Agreement(self._rank, self._channel, self._fits.cadence, self._fits.store)
            if self._agreement.stop_before_starting():
                self._leave()
            self._announce(resumed=saved is not None)
            self._resume(saved) if saved else run_stage()
            self._agreement.close()
            self._report(keep=True)
            self._save(final=True)
        self._fits.steps_done, self._training = self._step, False
        if self._rehearser:
            self._rehearser.record_end()

    def _adopt(self, saved: Saved) -> None:
        self._saver.ensure_loaded(saved)
        forget_restart(self.trainer)
        own = saved.own_state["fit"]
        self._seeded_by_script, self._stops_passed = own["seeded_by_script"], own["stops_passed"]
        self._seeds = self._seeds_from(own["shared_seed"], self._seeded_by_script)
        self._fits.cadence.validation_seconds = own["validation_seconds"]
        remake_loaders(self.trainer, own["loader_epochs"])
        if self._validation_batches is not None and not saved.resized:
            self._validation_batches.restore(own["validation_data"])

    def _announce(self, resumed: bool) -> None:
        if resumed:
            self._rank.say(f"resuming at step {self._step}")
        if self._rank.number == 0:
            deterministic = not self._rank.on_gpu or torch.are_deterministic_algorithms_enabled()
            self._rank.events.write("fit_started", fit=self._number, step=self._step, deterministic=deterministic)
        self._rank.slot.step = self._step

    def _skip_to_end(self, saved: Saved) -> None:
        self._rank.say(f"fit {self._number + 1} finished in an earlier attempt; its result is restored")
        if self._batches is not None and saved.own_state["batches"] and not saved.resized:
            self._batches.restore_after_fit(saved.own_state["batches"])
        self._state.note_start(self._batches)
        self._restore_rank(saved)
        self._report(keep=False)

    def _resume(self, saved: Saved) -> None:
        def restore() -> None:
            assert self._batches is not None
            self._state.rebuild_what_was_not_saved(saved.own_state["rank"])
            self._restore_rank(saved)
            self._batches.resume(saved.own_state["batches"], saved.world_size, self._channel)
            self._validation_is_saved = True

        reenter(self.trainer, restore)

    def _restore_rank(self, saved: Saved) -> None:
        if saved.resized:
            self._rank.notice(
                f"The run went from {saved.world_size} ranks to {self._rank.world_size} at step {self._step}. "
                "It went on from the same place in the data, to within one batch, but the global batch size, "
                "the random streams and that epoch's running metrics changed.",
                inexact=True,
            )
            generators.seed_all(derive(self._current_seeds().own, self._step))
        self._state.restore(saved.own_state["rank"], saved.gradients, resized=saved.resized)
        saved.gradients = {}

    def _seed_for_loaders(self, stage: str) -> int:
        """Under a seed of their own, loaders come out the same whenever they are made."""
        reloads = self.trainer.reload_dataloaders_every_n_epochs
        return derive(self._current_seeds().shared, stage, reloads and self.trainer.current_epoch)

    def set_up_training_data(self, set_up: Call) -> None:
        with generators.aside(self._seed_for_loaders("train")):
            set_up()

    def set_up_validation_data(self, set_up: Call) -> None:
        before = self._epoch_loop.val_loop._combined_loader
        with generators.aside(self._seed_for_loaders("val")):
            set_up()
        if (combined := self._epoch_loop.val_loop._combined_loader) is not before:
            self._validation_batches = ValidationBatches(combined, self._current_seeds)

    def take_over_loaders(self, fetcher: Any, combined: Any) -> Any:
        if combined is self._loop._combined_loader:
            self._batches = TrainingBatches(self._rank, self.trainer, fetcher, combined, self._current_seeds)
            return self._batches
        if self._validation_batches is not None and combined is self._validation_batches.combined:
            self._validation_batches.begin(self._epoch_loop.batch_progress.total.ready)
            return self._validation_batches
        return combined

    def start_training(self, start: Call) -> None:
        start()
        if self._training:
            self._state.note_start(self._batches)
            if not self._seeded_by_script:
                generators.seed_all(derive(self._current_seeds().own, "training"))

    def start_epoch(self, start: Call) -> None:
        with self._state.watching_epoch_hooks(lambda: self._batches):
            start()

    def start_batches(self, start: Call, fetcher: Any) -> None:
        start(fetcher)
        assert self._batches is not None
        self._batches.begin_epoch(self._channel if self._training else None)

    def train_batch(self, advance: Call, fetcher: Any) -> None:
        progress = self._epoch_loop.batch_progress.total
        began, batches_before, step_before = time.monotonic(), progress.completed, self._step
        advance(fetcher)
        if not self._training or progress.completed == batches_before:
            return
        self._validation_is_saved = False
        self._step_seconds += time.monotonic() - began
        if self._batches is not None and not self._described:
            self._described = True
            layout.describe(self._rank, self.trainer, self._batches.batch_size)
        if self._rehearser:
            self._rehearser.record_batch()
        if self._is_between_steps(step_before):
            self._between_steps(fetcher)

    def _is_between_steps(self, step_before: int) -> bool:
        if self._loop._skip_backward:  # weight averaging's last pass, which only gathers statistics
            return False
        if self.trainer.lightning_module.automatic_optimization:
            return not self._epoch_loop._should_accumulate()
        return self._step > step_before or not self.trainer.optimizers

    def _between_steps(self, fetcher: Any) -> None:
        self._stops_passed += 1
        self._fits.cadence.measured_step(self._step_seconds)
        self._step_seconds = 0.0
        self._report(keep=self._step % (self.trainer.log_every_n_steps or 50) == 0)
        if self._rehearser:
            self._rehearser.steer(self._stops_passed)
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
        began = time.monotonic()
        seed = derive(self._current_seeds().own, "validation", self._epoch_loop.batch_progress.total.ready)
        with generators.aside(seed, gpu=True):
            results = run()
        if self._training and not self.trainer.sanity_checking:
            self._fits.cadence.validation_seconds = time.monotonic() - began
            self._report(keep=True)
        return results

    def validate_batch(self, step: Call, *args: Any) -> None:
        # Each rank leaves by itself, as ranks may have unequal numbers of batches to validate.
        if self._validation_is_saved and self._rank.asked_to_stop:
            self._leave()
        step(*args)

    def end_epoch(self, end: Call) -> None:
        end()
        if self._training:
            self._report(keep=True)

    def _report(self, keep: bool) -> None:
        self._fits.progress.update(self._step, self.trainer._logger_connector._callback_metrics, keep)

    def _save(self, *, final: bool = False, background: bool = False) -> None:
        own = {
            "shared_seed": self._current_seeds().shared,
            "seeded_by_script": self._seeded_by_script,
            "stops_passed": self._stops_passed,
            "loader_epochs": loader_epochs(self.trainer),
            "validation_data": [] if self._validation_batches is None else self._validation_batches.state(),
            "validation_seconds": self._fits.cadence.validation_seconds,
        }
        batches = None if self._batches is None else self._batches.state(final)
        own_state = {"fit": own, "rank": self._state.capture(final), "batches": batches}
        self._saver.save(Checkpoint(self._number, self._step, final), own_state, self._channel, background)
        self._fits.cadence.restart_from(self._step)

    def _leave(self) -> None:
        self._fits.store.wait()
        self._rank.slot.saving = True
        self._fits.progress.flush()
        self._rank.say(f"stopping at step {self._step}")
        outputs.close_loggers(self.trainer)
        self._rank.leave()

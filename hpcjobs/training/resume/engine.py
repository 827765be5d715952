"""One fit, made to stop, save and resume exactly. `_restore` is the whole of a resume, and `_collect` of a checkpoint.

There is one kind of place to stop: right after a batch that ends in an optimizer step, before any validation or epoch
end that follows it. Inside `running`, an adapter calls `open`, `reached` for each `Point`, `start`, `step_end` for
each step, and `finish`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from pathlib import Path

import torch

from hpcjobs.debug import debug
from hpcjobs.errors import HpcjobsError
from hpcjobs.migrations import checkpoint_formats
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.runs.event_types import FitStarted
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoints.formats import FORMAT, KEY, check_readable
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.rank import failures
from hpcjobs.training.rank.call_identity import identify_call
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Place
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.rank.stop_signals import stop_signals
from hpcjobs.training.resume import earlier_formats
from hpcjobs.training.resume.adapter import Adapter, Layout, State
from hpcjobs.training.resume.checks import has_fixed_kernels
from hpcjobs.training.resume.continuation import Continuation, read_ahead
from hpcjobs.training.resume.curves import Curves
from hpcjobs.training.resume.data import Replay
from hpcjobs.training.resume.fits import Fit, FitSequence, ResumePoint
from hpcjobs.training.resume.model import Model
from hpcjobs.training.resume.moments import SMALL_MODEL, Moments
from hpcjobs.training.resume.nan_guard import NanGuard
from hpcjobs.training.resume.optimizers import Optimizers
from hpcjobs.training.resume.own_files import OwnFiles
from hpcjobs.training.resume.rehearsal import Rehearser
from hpcjobs.training.resume.saving import Saver
from hpcjobs.training.resume.shards import Shards
from hpcjobs.training.resume.storage import frozen_to_leave_out, storage_for
from hpcjobs.training.resume.structure import fingerprints
from hpcjobs.training.script_state.capture import Snapshot
from hpcjobs.training.script_state.comparing import Difference
from hpcjobs.training.script_state.packing import key_by_content, pack, unpack
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.script_state.walk import Root
from hpcjobs.training.values import rng, secrets


class Point(IntEnum):
    """Every fit passes them in this order, whether it has a checkpoint or not."""

    BUILT = auto()  # the script has built its model
    BEFORE_START_HOOKS = auto()  # the model is on its device, and the optimizers are made
    EPOCH_START = auto()  # only where the script's code for the start of the resumed epoch runs again
    READY = auto()  # the next thing is the first step, or the work that followed the saved one


class Engine:
    def __init__(self, fits: FitSequence, adapter: Adapter) -> None:
        self._rank, self._adapter = fits.rank, adapter
        self._call = identify_call(fits.rank.run.code, is_of_an_old_run=not fits.rank.spec.find_loops)
        self._script_state = ScriptState(self._roots, lambda: self._model.saved_elsewhere(), lambda: adapter.device)
        self.fit = fit = Fit(
            fits, self._script_state, lambda: adapter.step, adapter.data_rank, bool(adapter.found_loop)
        )
        self._model: Model = Model(fit, adapter)
        self._optimizers = Optimizers(fit, adapter)
        self.curves, self.kept_files = Curves(fit, adapter.logs), adapter.kept_files(fit)
        self._own_files, self.moments = OwnFiles(fit), Moments(fit, adapter)
        self.rehearser = Rehearser(fit, adapter) if fits.rank.config.rehearsal_pass else None
        asked = fits.rank.spec.stop_on_nan
        stops_on_nan = not adapter.found_loop if asked is None else asked
        self._tells_of_nan = asked is None and not stops_on_nan
        self._nan_guard = NanGuard(stops_on_nan, self._judge_loss, self._note_capture)
        self._read_ahead: dict[str, dict[str, str]] | None = None
        self._point = self._awaited = Point.BUILT
        self._restoring: Iterator[Point] = iter(())
        self._differences: list[Difference] | None = None  # after the last load of the state at the save
        self._loaders: dict[str, State] = {}  # the states that they were made from, in the order of making
        self._epoch_start: State | None = None
        self._exits = contextlib.ExitStack()
        self._in_epoch_start = self._exits.enter_context(contextlib.ExitStack())
        fit.load_script_state = self._load

    def _roots(self) -> list[Root]:
        return [*self._adapter.roots(), *self._optimizers.roots()]

    # Resuming.

    def _restore(self, resumed: ResumePoint, content: State) -> Iterator[Point]:
        """It waits at each `yield` until the adapter has reached that point, or a later one."""
        fit, adapter, states = self.fit, self._adapter, resumed.states
        storage, model, optimizers = self._storage, self._model, self._optimizers

        yield Point.BUILT
        storage.load(content)

        yield Point.BEFORE_START_HOOKS
        if adapter.checkpointer:
            if adapter.step != resumed.step:  # a learning-rate finder has put its own checkpoint in the place of ours
                storage.load(content := self._read(resumed.path))
            # A framework's hooks expect them loaded, and may capture a CUDA graph on their tensors.
            optimizers.load(states["optimizers"], storage.optimizer_states(), content.get("lr_schedulers", []))
        fit.load_state_dict(states["fit"])  # it has the seed under which loaders are made
        length_was_asked = "train" in self._loaders
        for stage, made in states["loaders"].items():
            adapter.make_loaders(stage, made)

        # The script's start-up hooks run. What follows undoes all that they change, but for what they open.
        yield Point.EPOCH_START
        if self._point is Point.EPOCH_START:
            storage.put_back()
            if start := states["epoch_start"]:
                self.moments.go_back_to(start)
            self._epoch_start = start
            yield Point.READY
        self._report_changes(resumed)
        optimizers.put_back_settings()
        self._reopen_for_epoch(resumed)

        # The model, and the framework's place in its loop.
        if adapter.found_loop:  # a generator on its way to its `yield` may train
            self._advance_generators(resumed)
        if storage.has_grown():
            self._load()
        storage.put_back()
        storage.check()
        model.load_state_dict(states["model"], content.pop("callbacks", {}))
        adapter.set_counters(states["counters"])

        # The data is replayed through earlier states of the script, and ends in the one at the save.
        if not adapter.found_loop:
            self._advance_generators(resumed)
        if resumed.resized:  # every rank has rank 0's state
            rng.seed_all(derive(fit.seeds().own, "data", resumed.step))
        if adapter.data is not None and (position := states["training_data"]):
            earlier_formats.convert_position(fit, adapter.data, position)
            adapter.data.resume(position)
        else:
            self._load()
        fit.checks.report_all(self._script_state.open_iterators(Replay(fit)))

        # These may hold modules that came with the script's state.
        if not adapter.checkpointer:
            optimizers.load(states["optimizers"], storage.optimizer_states(), [])
        optimizers.finish_loading(states["optimizers"], length_was_asked)
        model.load_gradients(storage.gradients())

        self._own_files.load_state_dict(states["own_files"])
        self.kept_files.load_state_dict(states["script_checkpoints"])
        self.curves.load_state_dict(states["curves"])
        adapter.on_restored()
        self._compare(resumed)

        # Last, as any step above may draw random numbers.
        if resumed.resized:
            rng.seed_all(derive(fit.seeds().own, resumed.step))
        else:
            rng.restore(states["rng"])
            fit.checks.compare_generators(states["rng"] if resumed.format == FORMAT else {})
        fit.is_restoring, resumed.states = False, {}
        self._script_state.release()

    def _advance_generators(self, resumed: ResumePoint) -> None:
        if (snapshot := resumed.states["script_state"]) and not resumed.resized:
            earlier_formats.convert_names(self.fit, snapshot)
            self._script_state.advance_generators(snapshot, Replay(self.fit).may_go_on)

    def _load(self, earlier: Snapshot | None = None, with_order: bool = True) -> None:
        """Nothing else loads the script's state: an earlier one, or that at the save.

        `with_order` includes what samplers and streams hold.
        """
        resumed = self.fit.resume_point
        if snapshot := earlier or resumed.states["script_state"]:
            earlier_formats.convert_names(self.fit, snapshot)
            # After a change of world size, rank 0's samplers and streams are of no use to any rank.
            self._script_state.load(snapshot, with_order=bool(earlier) or (with_order and not resumed.resized))
            if not (earlier or resumed.resized):
                self._differences = self._script_state.differences(snapshot)

    def _report_changes(self, resumed: ResumePoint) -> None:
        if resumed.resized:
            self._rank.lower(Reason.RESIZED, then=resumed.world_size, now=self._rank.world_size)
        if resumed.format < FORMAT:
            self._rank.lower(Reason.EARLIER_FORMAT)
        self.fit.continuation.report()
        # What the start-up hooks make of the new values then counts, as after a change of the code.
        self._script_state.code_is_new |= self.fit.continuation.has_other_inputs

    def _reopen_for_epoch(self, resumed: ResumePoint) -> None:
        """If the epoch's first hooks opened a file, or made something else that cannot be saved, they run again."""
        unsaved = resumed.states["script_state"]["unsaved"].values() if resumed.states["script_state"] else ()
        names = [each["label"] for each in unsaved if each["from_epoch_hook"] and not resumed.final]
        if self.fit.group.vote(bool(names)).result()[0]:  # on all ranks, as they may wait for each other in them
            before = self._optimizers.settings()
            self._load()
            with self._script_state.in_epoch_hooks():
                self._adapter.run_epoch_hooks()
            if self._optimizers.settings() != before:
                self._rank.lower(Reason.EPOCH_HOOK_RAN_TWICE, name=next(iter(names), "an object"))

    def _compare(self, resumed: ResumePoint) -> None:
        checks, script_state, snapshot = self.fit.checks, self._script_state, resumed.states["script_state"]
        self._model.report_limits(resumed.states["model"])
        # A finished fit's hooks have not run in this attempt, and new code may well differ.
        if not (resumed.resized or resumed.final or script_state.code_is_new):
            then, now = resumed.states["structure"], fingerprints(self._adapter, self._model)
            checks.report_all([Difference(name, "structure") for name in then if now.get(name) != then[name]])
        if snapshot and not resumed.resized:
            # A data set may load, with its next batch, what was too large to save.
            first = self._differences
            still = script_state.differences(snapshot) if first != [] else []
            if self.fit.continuation.is_changed:  # it has said so
                still = [each for each in still if each.reason not in ("built", "built_value")]
            checks.compared_state(script_state.count(), [each for each in still if first is None or each in first])
        checks.report_doors(snapshot["doors"] if snapshot else {})
        secrets.report_missing(self._rank)
        checks.publish(self.fit.number)

    def _read(self, path: Path) -> State:
        content = secrets.put_into(self._storage.backend.load(path))
        check_readable(content, path)
        return checkpoint_formats.current_content(content, KEY)

    def _resume_from(self, checkpoint: Checkpoint, from_memory: bool) -> None:
        fit, rank, content = self.fit, self._rank, self._read(path := checkpoint.path(self._rank.state))
        ours = content[KEY]
        resized = (world_size := len(ours["ranks"])) != rank.world_size
        if resized and not self._storage.backend.can_reshard(path):
            raise HpcjobsError(f"{path} is sharded over {world_size} ranks; resume the run on as many.")
        packed, large = ours.pop("ranks")[0 if resized else rank.number], ours.pop("tensors")
        states = unpack(packed, self._adapter.live_objects(), self._adapter.device, large)
        states = checkpoint_formats.current_states(states, ours["format"])
        fit.resumed = ResumePoint(
            path, checkpoint.final, ours["step"], world_size, resized, from_memory, ours["format"], states
        )
        fit.is_restoring, self._script_state.is_resized = True, resized
        self._script_state.code_is_new = states["fit"]["code_version"] != fit.code_version
        self._restoring = self._restore(fit.resumed, content)
        self._awaited = next(self._restoring)

    # Saving.

    def _collect(self) -> State:
        fit, adapter = self.fit, self._adapter
        self._storage.reshard()
        self._nan_guard.check_before_saving(self._model.module, fit.step)
        made = adapter.loaders_made()
        with self._optimizers.saving() as optimizers:
            states: State = {
                "fit": fit.state_dict(),
                "optimizers": optimizers,
                "loaders": {stage: each | made[stage] for stage, each in self._loaders.items() if stage in made},
                "model": self._model.state_dict(),
                "counters": adapter.counters(),
                "script_state": self._script_state.capture(),
            }
        states |= {
            "training_data": (position := adapter.position()),  # after the script's state, as it may load a batch
            "epoch_start": self._epoch_start if position else None,
            "script_checkpoints": self.kept_files.state_dict(),
            "curves": self.curves.state_dict(),
            "structure": fingerprints(adapter, self._model),
            "rng": rng.capture(),
        }
        self.curves.flush()
        states["own_files"] = self._own_files.state_dict()
        ours = self._gather(states)
        content = secrets.taken_out_of(self._storage.dump(self._model.gradients()))
        content[KEY] = {"new_weights": [], **content[KEY], "format": FORMAT, "step": adapter.step, **ours}
        return content

    def _gather(self, states: State) -> State:
        """Return, on rank 0, all ranks' states. A large tensor that is the same as rank 0's is not sent."""
        large: dict[str, torch.Tensor] = {}
        live, group = self._adapter.live_objects(), self.fit.group
        if self._rank.world_size == 1:
            return {"ranks": [pack(states, live, large)], "tensors": large}
        packed = pack(states, live, large, key_by_content)
        rank_0_has = group.broadcast(set(large))
        gathered = group.gather((packed, {key: large[key].cpu() for key in large.keys() - rank_0_has}))
        others = {key: tensor for _, tensors in gathered for key, tensor in tensors.items()}
        return {"ranks": [each for each, _ in gathered], "tensors": {**large, **others}}

    # What an adapter calls, in order.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        fit, rank = self.fit, self._rank
        stop_signals(rank).reclaim()
        rank.timer.enter(Phase.SCRIPT)
        rank.place = Place.IN_A_FIT
        try:
            yield
        except RuntimeError as error:
            if not failures.lost_a_peer(error):
                raise
            # An interruption like any other: the script's `except` and `finally` must not see it.
            if not rank.asked_to_stop:
                failures.report(rank, error)
            (self.saver if hasattr(self, "saver") else rank).exit()
        finally:
            fit.fits.steps_done = fit.step
            self._exits.close()
            fit.checks.close()
            rank.timer.enter(Phase.SCRIPT)
            fit.fits.progress.flush()
            rank.record.stop_aware, rank.place = False, Place.AFTER_A_FIT
        if fit.needs_our_seeds:
            # The same on all ranks again, so that a later random_split is too.
            fit.fits.seed_for_script(derive(fit.seeds().shared, "after"))
        stop_signals(rank).deliver_held_back()

    def note_built_ahead(self, may_load: bool) -> None:
        """For a loop that may turn out to be no training. This asks no other rank, and records nothing."""
        adapter = self._adapter
        Shards(adapter.parts).reshard()
        self.fit.frozen_as_built = frozen_to_leave_out(adapter) if adapter.layout is Layout.REPLICATED else None
        self._name_objects(may_load)
        if not may_load:
            self._own_files.note_entry(adapter.found_loop)
        schedulers, self._read_ahead = self._script_state.find(torch.optim.lr_scheduler.LRScheduler), {}
        if self._rank.number == 0:
            self._read_ahead = read_ahead(self._roots(), adapter.parts().optimizers.values(), schedulers)

    def abandon(self) -> None:
        """It was none."""
        self._exits.close()

    def open(self, is_built: bool = True) -> None:
        """Join the other ranks, and read the fit's checkpoint if it has one. With `is_built`, it reaches `BUILT`."""
        fit, fits, rank, adapter = self.fit, self.fit.fits, self._rank, self._adapter
        fit.group = group = CpuGroup()
        self._memory = memory = RankMemory(rank, group)
        self._storage = storage_for(fit, adapter, memory)
        backend = self._storage.backend
        self.saver = Saver(fit, backend, memory, self._collect, self.curves, self.kept_files, self._own_files)
        self._exits.callback(self.saver.close)
        fit.exit_if_nothing_is_lost = self.saver.exit_if_nothing_is_lost
        memory.keeps &= backend.uses_memory
        fits.latest, steps_before = group.broadcast(
            fits.place_of(self._call, adapter.found_loop) if rank.number == 0 else (0, 0)
        )
        fit.steps_before, fit.code_version = steps_before - adapter.step, group.broadcast(fits.code_version)
        on_disk = fits.store.newest_intact(fit.number, group)
        newest = (backend.find_in_memory(fit.number, on_disk) if memory.keeps else None) or on_disk
        self.saver.has_checkpoint = newest is not None
        fit.continuation = Continuation(rank, group, fit.number, fit.code_version, newest, self._read_ahead or {})
        if is_built:  # before the checkpoint is read, as some strategies load the model with that
            self._note_built()
        if newest:
            self._resume_from(newest, from_memory=newest != on_disk)
        if is_built:
            self._go_on()

    def _name_objects(self, will_load: bool) -> None:
        script_state = self._script_state
        self._model.note_built()
        script_state.note_built()
        self._exits.enter_context(script_state.watching())
        self._optimizers.tensors.note(script_state.find_by_name(torch.optim.Optimizer), will_load)
        if not will_load:
            script_state.release()

    def _note_built(self) -> None:
        if self._read_ahead is None:
            self._storage.reshard()
            self._name_objects(self.saver.has_checkpoint)
        self.fit.continuation.note_built(self._roots())
        if self._adapter.parts().optimizers or not self._adapter.checkpointer:
            self.note_optimizers()

    def note_optimizers(self) -> None:
        """For a framework that makes them after `BUILT`, and is about to load the script's own checkpoint into them."""
        self._optimizers.note_built(will_load=self.saver.has_checkpoint)

    def reached(self, point: Point, is_as_before: bool = True) -> None:
        """Without `is_as_before`, a fit with no checkpoint has not begun as it did in the earlier attempts."""
        fit, self._point = self.fit, point
        if point is Point.BUILT:
            self._note_built()
        elif point is Point.BEFORE_START_HOOKS:
            self._rank.record.stop_aware = True
            fit.fix_seeds()
            self.note_optimizers()
            self.curves.name_stage()
        if self._adapter.has_start_hooks and point in _STAGES:
            self._script_state.note_started(_STAGES[point], has_moved=point is Point.BEFORE_START_HOOKS)
        self._go_on()
        if point is Point.READY and not fit.resumed:
            self._own_files.begin(goes_back=is_as_before)
            if fit.needs_our_seeds:
                rng.seed_all(derive(fit.seeds().own, "training"))

    def _go_on(self) -> None:
        while self.fit.is_restoring and self._awaited <= self._point:
            debug("restoring from %s", self._awaited.name)
            self._awaited = next(self._restoring, Point.READY)
            if not self.fit.is_restoring:
                self._memory.loaded.detach()

    @contextlib.contextmanager
    def making_loaders(self, stage: str, roots: Callable[[], list[Root]], epoch: int) -> Iterator[None]:
        """A resume makes them again from the same state. `epoch` is 0 for loaders that are made only once."""
        fit, moments, has_started = self.fit, self.moments, self._point >= Point.BEFORE_START_HOOKS
        saved = fit.resume_point.states["loaders"].get(stage) if fit.is_restoring else None
        weights = moments.copy_of_weights() if saved and saved["weights"] else {}
        if saved and saved["has_started"] <= has_started:
            moments.go_back_to(saved)
            earlier_formats.seed_for_loaders(fit, saved, stage, epoch)
        building = self._script_state.building(f"{stage} loader", roots)
        with moments.noting() as made, building, fit.seeded(stage, epoch, alike=True):
            yield
        moments.put_weights(weights)
        self._loaders.pop(stage, None)
        self._loaders[stage] = made | {"has_started": has_started}

    def start(self) -> None:
        """Begin to train, unless a stop has been asked for already. A fit that was finished does not."""
        fit, rank = self.fit, self._rank
        if fit.was_finished:
            return rank.say(f"fit {fit.number + 1} finished in an earlier attempt; its result is restored")
        self.saver.start(has_stepped=bool(self._adapter.found_loop) and not fit.resumed)
        from_memory = fit.resumed is not None and fit.resumed.from_memory
        if fit.resumed:
            rank.say(f"resuming at step {fit.step}{', from memory' * from_memory}")
        deterministic = not rank.on_gpu or has_fixed_kernels(rank)
        fit.checks.begin(fit.number, fit.code_version, fit.steps_passed, deterministic)
        if rank.number == 0:
            rank.events.write(
                FitStarted,
                fit=fit.number,
                step=fit.step,
                deterministic=deterministic,
                from_memory=from_memory,
                seed=fit.seeds().shared,
            )
        rank.record.step = fit.step
        return None

    def note_epoch_start(self, may_stop_in_it: bool) -> None:
        """For an adapter that reaches `EPOCH_START` in a resume: the state from which the script's code runs again."""
        self._epoch_start = None
        if may_stop_in_it:
            self._epoch_start = self._in_epoch_start.enter_context(self.moments.noting(SMALL_MODEL))

    def end_epoch_start(self) -> None:
        self._in_epoch_start.close()

    def note_loss(self, loss: object, is_scaled: bool) -> None:
        """`is_scaled` says that a loss which is not finite may do no harm, so only many in a row count."""
        self._nan_guard.note(loss, self.fit.steps_passed, self.fit.step + 1, is_scaled)
        if self.rehearser:
            self.rehearser.note_loss(loss)

    def _judge_loss(self, loss: float, steps_passed: int, step: int) -> None:
        self.fit.checks.note_loss(loss, steps_passed, step)
        if self._tells_of_nan and not math.isfinite(loss):
            self._tells_of_nan = False
            self._rank.notice(
                f"The loss is {loss} at step {step}. The script trains on; --set stop_on_nan=true would end such a run."
            )

    def _note_capture(self) -> None:
        if self.fit.resumed:
            self._rank.lower(Reason.GRAPH_CAPTURED_AGAIN)

    def step_end(self, validates: bool, pauses: bool, must_save: bool) -> None:
        """Save, or save and exit, if that is due. `pauses` says that a wait for the other ranks costs little now.

        `must_save` is the same on all ranks. It is for a fit's last step, from which `submit --continue` goes on.
        """
        if self.rehearser:
            self.rehearser.step_end()
        self.fit.steps_passed += 1
        stop_signals(self._rank).reclaim()
        if not self._rank.record.trained:
            self._script_state.release()  # a first step often replaces what the script had built
        self._rank.record.trained = True
        self.saver.step_end(validates, pauses or self.rehearser is not None, must_save)

    @contextlib.contextmanager
    def validating(self, is_a_trial: bool = False) -> Iterator[None]:
        """A trial says nothing of a validation's length."""
        began = self._rank.now()
        with self._rank.timer.during(Phase.SCRIPT if is_a_trial else Phase.VALIDATION):
            yield
        if not is_a_trial:
            self.fit.fits.interval.validation_seconds = self._rank.now() - began

    def finish(self) -> None:
        if not self.fit.was_finished:
            self.saver.save_final()
        self.kept_files.link_results()
        self.curves.end()
        if self.rehearser:
            self.rehearser.record_end()


# Checkpoints name objects by the stage at which they first appeared.
_STAGES = {Point.BEFORE_START_HOOKS: "before_start_hooks", Point.READY: "after_start_hooks"}

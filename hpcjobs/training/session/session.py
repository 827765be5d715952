"""One fit, made to stop, save and resume exactly.

There is one kind of place to stop: right after a batch that ends in an optimizer step, before any
validation or epoch end that follows it. An adapter says when that is, and what its framework holds.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch

from hpcjobs.debug import debug
from hpcjobs.errors import HpcjobsError
from hpcjobs.migrations.checkpoints import current_states
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.runs.event_types import FitStarted
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoint import formats
from hpcjobs.training.checkpoint.backend import Backend, Save
from hpcjobs.training.checkpoint.memory import RankMemory
from hpcjobs.training.checkpoint.store import CheckpointStore
from hpcjobs.training.process import failures
from hpcjobs.training.process.call_identity import identify_call
from hpcjobs.training.process.cpu_group import CpuGroup
from hpcjobs.training.process.rank import Place
from hpcjobs.training.process.seeds import Seeds, derive
from hpcjobs.training.process.stop_signals import stop_signals
from hpcjobs.training.session.checks import ResumeChecks, has_fixed_kernels
from hpcjobs.training.session.continuation import Continuation
from hpcjobs.training.session.fits import FitSequence
from hpcjobs.training.session.replay import Replay
from hpcjobs.training.session.restore_order import RESTORE_ORDER, RestoreStage
from hpcjobs.training.session.stop_vote import StopVote
from hpcjobs.training.state import rng, secrets
from hpcjobs.training.state.graph import Root
from hpcjobs.training.state.in_place import OptimizerTensors
from hpcjobs.training.state.nan_guard import NanGuard
from hpcjobs.training.state.packing import key_by_content, pack, unpack
from hpcjobs.training.state.script.comparing import Difference
from hpcjobs.training.state.script.script_state import ScriptState
from hpcjobs.training.state.script.snapshot import Snapshot

STALLED_SECONDS = 5


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class Component:
    """For state that needs no class of its own."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


class Adapter(Protocol):
    """What a session needs from a framework."""

    @property
    def step(self) -> int:
        """The framework's own count of optimizer steps."""

    @property
    def model(self) -> torch.nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    def backend(self, store: CheckpointStore, group: CpuGroup, memory: RankMemory) -> Backend: ...

    def live_objects(self) -> Mapping[str, Any]:
        """Return what states may refer to, but the next process makes anew."""

    def roots(self) -> list[Root]:
        """Return the script's objects that may keep state: the model, its data, callbacks and loggers."""

    def saved_by_framework(self) -> Iterable[Any]:
        """Return the objects in them that the framework's own checkpoint holds, such as the weights."""

    def before_save(self) -> None: ...

    def checkpoint(self) -> dict[str, Any]:
        """Return the framework's own checkpoint. What it holds under our key is kept."""

    def step_of(self, checkpoint: dict[str, Any]) -> int: ...

    def after_save(self, checkpoint: Checkpoint, to_disk: bool) -> None: ...

    def before_exit(self) -> None: ...


@dataclass
class ResumePoint:
    """The checkpoint that a session goes on from."""

    path: Path
    final: bool
    step: int  # by the framework's count
    world_size: int
    resized: bool
    from_memory: bool
    states: dict[str, Any]  # by component; rank 0's, after a change of world size


class Session:
    """It holds a fit's components, restores them in order, and decides with the other ranks when to save and stop.

    An adapter calls `open`, `restore` for each stage, `start`, `step_end` for each step, and `finish`,
    all inside `running`.
    """

    def __init__(
        self,
        fits: FitSequence,
        adapter: Adapter,
        has_start_hooks: bool = True,
        data_rank: Callable[[], int] | None = None,
    ) -> None:
        """Ranks with the same `data_rank` split a layer between them, and must get the same batches and dropout."""
        self._data_rank = data_rank or (lambda: fits.rank.number)
        self._has_start_hooks = has_start_hooks
        self._fits, self.rank, self._adapter = fits, fits.rank, adapter
        self._call = identify_call(self.rank.run.code)
        self._steps_before = fits.steps_done - adapter.step
        self.script_state = ScriptState(adapter.roots, adapter.saved_by_framework, lambda: adapter.device)
        self.checks = ResumeChecks(self.rank)
        self.optimizer_tensors = OptimizerTensors()
        self._components: dict[str, Stateful | Component] = {
            "session": self,
            "optimizer_tensors": self.optimizer_tensors,
            "script_state": _ScriptStateAtSave(self),
            "rng": _GlobalRng(self),
        }
        self._differences: list[Difference] | None = None
        self.is_restoring = self._has_checkpoint = self._disk_is_due = False
        self._backend: Backend | None = None
        self._memory: RankMemory | None = None
        self._seed: tuple[int, bool] | None = None
        self._step_seconds = 0.0
        self._flusher: threading.Thread | None = None
        self._was_stalled = False
        self._is_saved = False  # no batch has been trained since the last checkpoint on the disk
        self.nan_guard = NanGuard(self.rank.spec.stop_on_nan, self.checks.note_loss, self._note_capture)
        self.resumed: ResumePoint | None = None
        self.steps_passed = 0
        # A script mostly writes its first checkpoint at its first pause, and may be stopped there by a collision.
        self._has_paused = False
        self.is_final = False  # the save under way is the fit's last

    def register(self, **components: Stateful | Component) -> None:
        assert components.keys() <= {name for _, name in RESTORE_ORDER}, "a component has no place in RESTORE_ORDER"
        self._components |= components

    @property
    def resume_point(self) -> ResumePoint:
        """For a component that is being restored."""
        assert self.resumed is not None
        return self.resumed

    @property
    def number(self) -> int:
        """Which of the script's fits this is, from 0."""
        return self._fits.latest

    @property
    def step(self) -> int:
        """Optimizer steps over all of the script's fits."""
        return self.overall_step(self._adapter.step)

    def overall_step(self, own: int) -> int:
        return self._steps_before + own

    # Seeds.

    def _shared_seed(self) -> tuple[int, bool]:
        return self._seed or (derive(torch.initial_seed(), self.number), self._fits.script_has_seeded())

    @property
    def seeded_by_script(self) -> bool:
        """If so, the script's seed alone decides the result."""
        return self._shared_seed()[1]

    def seeds(self) -> Seeds:
        shared, by_script = self._shared_seed()
        number = self._data_rank()
        return Seeds(shared, shared if by_script else derive(shared, number), number)

    def fix_seeds(self) -> None:
        """From now on, the script's own seeding no longer changes `seeds`."""
        self._seed = self._shared_seed()

    def seed_for_training(self) -> None:
        if not self.seeded_by_script:
            rng.seed_all(derive(self.seeds().own, "training"))

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "steps_passed": self.steps_passed,
            "validation_seconds": self._fits.interval.validation_seconds,
            "code_version": self._code_version,
            "lowered": dict(self.rank.lowered),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._seed != state["seed"] and self.seeded_by_script and not self.script_state.code_is_new:
            self.checks.report("seed", None)
        self._seed, self.steps_passed = state["seed"], state["steps_passed"]
        self._fits.interval.validation_seconds = state["validation_seconds"]
        self.rank.inherit_lowered(state.get("lowered", {}))

    # The steps of a fit, in order.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        rank = self.rank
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
            self.exit()
        finally:
            self._fits.steps_done = self.step
            self.wait_for_save()
            if self._memory:
                self._memory.close()
            self._backend = self._memory = None
            self.checks.close()
            rank.timer.enter(Phase.SCRIPT)
            self._fits.progress.flush()
            rank.record.stop_aware, rank.place = False, Place.AFTER_A_FIT
        if not self.seeded_by_script:
            # The same on all ranks again, so that a later random_split is too.
            self._fits.seed_for_script(derive(self.seeds().shared, "after"))
        stop_signals(rank).deliver_held_back()

    def open(self, load: Callable[[Path, dict[str, Any]], None], is_built: bool = True) -> None:
        """Join the other ranks. If the fit has a checkpoint, give it to `load`, for the framework's part.

        An adapter whose framework has yet to build its objects calls `note_built` later.
        """
        fits, rank, adapter = self._fits, self.rank, self._adapter
        self.group = group = CpuGroup()
        self._memory = memory = RankMemory(rank, group)
        self._backend = backend = adapter.backend(fits.store, group, memory)
        memory.keeps &= backend.uses_memory
        fits.latest, steps_before = group.broadcast(fits.place_of(self._call) if rank.number == 0 else (0, 0))
        self._steps_before = steps_before - adapter.step
        self._code_version = group.broadcast(fits.code_version)
        on_disk = fits.store.newest_intact(self.number, group)
        newest = (backend.find_in_memory(self.number, on_disk) if memory.keeps else None) or on_disk
        self._has_checkpoint = newest is not None
        self.continuation = Continuation(rank, group, self.number, self._code_version, newest)
        if is_built:
            self.note_built()
        if newest is None:
            return
        content = secrets.put_into(backend.load(path := newest.path(rank.state)))
        formats.check_readable(content, path)
        ours = content[formats.KEY]
        resized = (world_size := len(ours["ranks"])) != rank.world_size
        if resized and not backend.can_reshard(path):
            raise HpcjobsError(f"{path} is sharded over {world_size} ranks; resume the run on as many.")
        load(path, content)
        packed = ours["ranks"][0 if resized else rank.number]
        states = unpack(packed, adapter.live_objects(), adapter.device, ours.get("tensors"))
        states = current_states(states, ours["format"])
        self.is_restoring, self.script_state.is_resized = True, resized
        self.script_state.code_is_new = states["session"]["code_version"] != self._code_version
        step = adapter.step_of(content)
        self.resumed = ResumePoint(path, newest.final, step, world_size, resized, newest != on_disk, states)
        # Faults that come more often than the disk's interval must not keep the disk from ever getting a checkpoint.
        self._disk_is_due = self.resumed.from_memory

    def note_built(self) -> None:
        self.script_state.note_built()
        self.optimizer_tensors.note(self.script_state.find_by_name(torch.optim.Optimizer), self._has_checkpoint)
        self.continuation.note_built(self._adapter.roots())
        if not self._has_checkpoint:
            self.script_state.release()

    @property
    def has_checkpoint(self) -> bool:
        """Whether this fit has one, or has begun to save one."""
        return self._has_checkpoint

    def reload(self, load: Callable[[Path, dict[str, Any]], None]) -> None:
        """Give the checkpoint to the framework again, if something has displaced it since `open`."""
        if self.resumed and self._backend and self._adapter.step != self.resumed.step:
            load(self.resumed.path, secrets.put_into(self._backend.load(self.resumed.path)))

    def restore(self, stage: RestoreStage) -> None:
        """Every fit goes through the stages, whether it has a checkpoint or not."""
        rng.note_model(self._adapter.model)
        if self._has_start_hooks and stage is not RestoreStage.BEFORE_OPTIMIZERS:
            self.script_state.note_started(stage.name.lower(), has_moved=stage is RestoreStage.BEFORE_START_HOOKS)
        if self.resumed is None or not self.is_restoring:
            return
        if stage is RestoreStage.AFTER_START_HOOKS and self.resumed.resized:
            self.rank.lower(Reason.RESIZED, then=self.resumed.world_size, now=self.rank.world_size)
        if stage is RestoreStage.AFTER_START_HOOKS and self.continuation.origin:
            self.continuation.report()
            # What the start-up hooks make of the new values then counts, as after a change of the code.
            self.script_state.code_is_new |= self.continuation.has_other_inputs
        for name in (name for each, name in RESTORE_ORDER if each is stage and name in self._components):
            debug("restoring %s", name)
            self._components[name].load_state_dict(self.resumed.states[name])
        if stage is RestoreStage.AFTER_START_HOOKS:
            self._finish_restoring(self.resumed)

    def load_script_state(self, with_order: bool = True) -> None:
        """For the component that puts the data in place, which knows when in its replay that is due."""
        resumed = self.resume_point
        if snapshot := resumed.states["script_state"]:
            # After a change of world size, rank 0's samplers and streams are of no use to any rank.
            self.script_state.load(snapshot, with_order=with_order and not resumed.resized)
            self._differences = None if resumed.resized else self.script_state.differences(snapshot)

    def _finish_restoring(self, resumed: ResumePoint) -> None:
        if self._differences is not None:
            snapshot = resumed.states["script_state"]
            # A data set may load, with its next batch, what was too large to save.
            still = self.script_state.differences(snapshot) if self._differences else []
            differences = [each for each in self._differences if each in still]
            compared = len(snapshot["fingerprints"]) + len(snapshot["unsaved"])
            self.checks.compared_state(compared, differences, self.script_state.seen_in_part())
        secrets.report_missing(self.rank)
        self.checks.publish(self.number)
        self.is_restoring, resumed.states = False, {}
        self.optimizer_tensors.release()
        self.script_state.release()

    def start(self) -> None:
        """Begin to train, unless a stop has been asked for already."""
        rank = self.rank
        self._fits.interval.restart_from(self.step)
        self._fits.memory_interval.restart_from(self.step)
        self._vote = StopVote(rank, self.group, self._fits.interval, self._fits.memory_interval, self._is_writing)
        if self._vote.stop_before_starting():
            self.exit()
        from_memory = self.resumed is not None and self.resumed.from_memory
        if self.resumed:
            self._is_saved = not from_memory
            rank.say(f"resuming at step {self.step}{', from memory' * from_memory}")
        deterministic = not rank.on_gpu or has_fixed_kernels(rank)
        self.checks.begin(self.number, self._code_version, self.steps_passed, deterministic)
        if rank.number == 0:
            rank.events.write(
                FitStarted,
                fit=self.number,
                step=self.step,
                deterministic=deterministic,
                from_memory=from_memory,
                seed=self._shared_seed()[0],
            )
        rank.record.step = self.step

    def _note_capture(self) -> None:
        if self.resumed:
            self.rank.lower(Reason.GRAPH_CAPTURED_AGAIN)

    def batch_end(self, seconds: float) -> None:
        self._is_saved = False
        self._step_seconds += seconds

    def step_end(self, validates: bool, pauses: bool, must_save: bool = False) -> None:
        """Save, or save and exit, if that is due. `pauses` says that a wait for the other ranks costs little now.

        `must_save` is the same on all ranks. It is for a fit's last step, from which `submit --continue` goes on.
        """
        self.steps_passed += 1
        stop_signals(self.rank).reclaim()
        if not self.rank.record.trained:
            self.script_state.release()  # a first step often replaces what the script had built
        self.rank.record.trained = True
        self._fits.interval.measured_step(self._step_seconds)
        self._step_seconds = 0.0
        plan = self._vote.plan(self.step, validates=validates, can_wait=pauses)
        if plan.stop:
            self._save(Save.IN_FOREGROUND)
            self.exit()
        assert self._backend and self._memory
        to_memory = (plan.save_to_memory or (pauses and not self._has_paused)) and self._memory.keeps
        self._disk_is_due |= plan.save
        if must_save:
            self.save()
        elif (self._disk_is_due or to_memory) and not self._would_wait_for_disk():
            if self._disk_is_due and not self._is_still_writing():
                self._save(Save.IN_BACKGROUND)
            elif to_memory or plan.save:
                self._save(Save.TO_MEMORY)
        self._has_paused |= pauses
        self._vote.vote_ahead()

    def save(self) -> None:
        """For a place other than a step's end, from which `submit --continue` can go on. All ranks must call it."""
        self._flush_records()
        self._save(Save.IN_BACKGROUND)

    def _is_writing(self) -> bool:
        return self._backend is not None and self._backend.is_writing

    def exit_if_nothing_is_lost(self) -> None:
        """For validation, which each rank leaves by itself, as ranks may have unequal numbers of batches."""
        if self._is_saved and self.rank.asked_to_stop:
            self.exit()

    def finish(self) -> None:
        self._vote.close()
        self.is_final = True
        self._save(Save.IN_FOREGROUND)
        assert self._memory
        self._memory.free()

    def _save(self, how: Save) -> None:
        rank, adapter, checkpoint = self.rank, self._adapter, Checkpoint(self.number, self.step, self.is_final)
        assert self._backend and self._memory
        to_disk = how is not Save.TO_MEMORY
        with rank.timer.during(Phase.SAVE):
            if to_disk:
                self._backend.wait()
            began, set_up = rank.now(), self._memory.set_up_seconds
            self.nan_guard.check_before_saving(adapter.model, self.step)
            states = {
                name: self._components[name].state_dict() for _, name in RESTORE_ORDER if name in self._components
            }
            if how is Save.IN_FOREGROUND:
                self._flush_records()
            adapter.before_save()
            ours = self._gather(states)
            content = secrets.taken_out_of(adapter.checkpoint())
            content[formats.KEY] = {**content.get(formats.KEY, {}), "format": formats.FORMAT, **ours}
            self._backend.save(checkpoint, content, began, how)
            if to_disk:
                self.group.barrier()
                self.checks.after_save(self.steps_passed, self.is_final)
            adapter.after_save(checkpoint, to_disk)
        if not to_disk:
            self._fits.memory_interval.measured(rank.now() - began - (self._memory.set_up_seconds - set_up))
        self._fits.progress.step_in_memory = None if self.is_final else self._memory.newest_step
        self._fits.memory_interval.restart_from(self.step)
        if to_disk:
            self._is_saved, self._has_checkpoint, self._disk_is_due = True, True, False
            self._fits.interval.restart_from(self.step)

    def _flush_records(self) -> None:
        """What is recorded before a checkpoint is not recorded again."""
        self.rank.events.flush()
        self._fits.progress.flush()

    def _would_wait_for_disk(self) -> bool:
        """Flush the records, unless the file server has stalled. Return, on all ranks, whether to put a save off.

        That is so in a stall, if the checkpoint notes how the script's own logs and checkpoints stand.
        """
        with self.rank.timer.during(Phase.SAVE):
            if not (self._flusher and self._flusher.is_alive()):
                self._flusher = threading.Thread(target=self._flush_records, daemon=True)
                self._flusher.start()
                self._flusher.join(STALLED_SECONDS)
            return bool(self.group.vote(self._flusher.is_alive() and self.rank.saves_look_at_files).result()[0])

    def _is_still_writing(self) -> bool:
        """Return, on all ranks, whether the last save is still being written after a fair wait."""
        assert self._backend and self._memory
        if not self._memory.keeps:
            return False
        with self.rank.timer.during(Phase.SAVE):
            self._backend.wait(0 if self._was_stalled else STALLED_SECONDS)
            self._was_stalled = bool(self.group.vote(self._is_writing()).result()[0])
        return self._was_stalled

    def _gather(self, states: dict[str, Any]) -> dict[str, Any]:
        """Return, on rank 0, all ranks' states. A large tensor that is the same as rank 0's is not sent."""
        large: dict[str, torch.Tensor] = {}
        live = self._adapter.live_objects()
        if self.rank.world_size == 1:
            return {"ranks": [pack(states, live, large)], "tensors": large}
        packed = pack(states, live, large, key_by_content)
        rank_0_has = self.group.broadcast(set(large))
        gathered = self.group.gather((packed, {key: large[key].cpu() for key in large.keys() - rank_0_has}))
        others = {key: tensor for _, tensors in gathered for key, tensor in tensors.items()}
        return {"ranks": [each for each, _ in gathered], "tensors": {**large, **others}}

    def wait_for_save(self) -> None:
        if self._backend:
            with self.rank.timer.during(Phase.SAVE):
                self._backend.wait()

    def exit(self) -> NoReturn:
        self.wait_for_save()
        self.rank.record.saving = True
        self._fits.progress.flush()
        self.checks.close()
        self.rank.say(f"stopping at step {self.step}")
        self._adapter.before_exit()
        self.rank.exit()


@dataclass
class _ScriptStateAtSave:
    session: Session

    def state_dict(self) -> Snapshot:
        return self.session.script_state.capture()

    def load_state_dict(self, state: Snapshot | None) -> None:
        """The rest is left to `Session.load_script_state`."""
        if state and not self.session.resume_point.resized:
            replay = Replay(self.session.rank, self.session.exit_if_nothing_is_lost)
            self.session.script_state.advance_generators(state, replay.may_go_on)


class _GlobalRng:
    """Python's, NumPy's and torch's global generators."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def state_dict(self) -> dict[str, Any]:
        return rng.capture()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (resumed := self._session.resume_point).resized:  # every rank has rank 0's state
            rng.seed_all(derive(self._session.seeds().own, resumed.step))
        else:
            rng.restore(state)

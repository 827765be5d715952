"""Training that runs outside any fit, and so cannot be resumed: say so, and note the checkpoints that it writes."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.libraries.patching import around, assign
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.event_types import Notice, OwnCheckpointLoaded, OwnLoopBegan
from hpcjobs.runs.history import History
from hpcjobs.training.process.rank import Place, Rank

_FILE_EVENTS = frozenset({"open", "os.mkdir", "os.rename"})
_WITH_A_TRAINER = frozenset({"lightning.pytorch", "pytorch_lightning", "transformers.trainer"})
_PARTLY_OWN = (
    "The script also trains outside its fits, and has resumed that from a checkpoint of its own. "
    "hpcjobs cannot check that part."
)
_NOT_THIS_RUNS = (
    "The script got restart_args before it had been seen to save. If it has loaded a checkpoint, that may be one "
    "that an earlier run left in its folder."
)
# Libraries make a step or two to set up an optimizer's state, before the fit.
SET_UP_STEPS = 3
# After this many, a path is noted at most once a second: such a script is writing a data set.
BURST = 1000


class OwnTraining:
    """It only watches. Nothing that goes wrong here reaches the script."""

    def __init__(self, rank: Rank, script: Path) -> None:
        self._rank, self._began = rank, time.monotonic()
        self._projects = (os.path.realpath(rank.spec.workdir), rank.spec.workdir, str(rank.run.path))
        self._noted: set[tuple[str, bool]] = set()
        self._is_watching = self._has_told = False
        self._steps = 0  # outside fits
        self._yet_to_load: set[str] = set()  # the checkpoints of earlier attempts; known to rank 0
        self._had_saved = False
        if rank.number == 0 and rank.config.attempt > 1:
            saves = own_checkpoints.noted(rank.run, History.of(rank.run))
            self._yet_to_load = {save.path for save in saves if save.is_surely_one}
            if copies := sorted(rank.run.kept_checkpoints.glob("attempt-*")):
                rank.say(f"a copy of the newest checkpoints that the script had written is in {copies[-1]}")
            self._had_saved = bool(saves or copies)
        # Such a script is spared the cost of watching, until it saves or makes a step outside a fit.
        self._expects_fit = own_checkpoints.expects_a_fit(script)
        if self._yet_to_load or not self._expects_fit:
            self._watch_files()

    def _watch_files(self) -> None:
        """See what Python code opens, makes and renames. That cannot be undone, and slows calls such as `id`."""

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _FILE_EVENTS:
                with ignoring(Exception):
                    self._on_file_event(event, *arguments)

        if not self._is_watching:
            self._is_watching = True
            sys.addaudithook(on_event)

    def watch_torch(self, torch: ModuleType) -> None:
        """torch.save and safetensors write from compiled code, of which Python sees nothing."""
        around(torch, "save")(self._saving("f"))
        assign(torch.serialization, "save", torch.save)  # pickle looks for it there

    def watch_safetensors(self, module: ModuleType) -> None:
        around(module, "save_file")(self._saving("filename"))

        @around(module, "load_file")
        def load_file(load: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
            with ignoring(Exception):
                self._on_read(filename)
            return load(filename, *args, **kwargs)

    def on_optimizer_step(self, *_: object) -> None:
        if self._rank.place in (Place.IN_A_FIT, Place.IN_OWN_LOOP):
            return
        self._steps += 1
        if self._steps > SET_UP_STEPS * (self._expects_fit or self._has_a_trainer):
            self._rank.place = Place.IN_OWN_LOOP
            if self._rank.number == 0:
                self._rank.events.write(OwnLoopBegan)
            self._watch_files()
            self._tell_once()
            if self._yet_to_load:
                self._tell(own_checkpoints.NOT_LOADED)
            elif self._rank.config.with_restart_args and not self._had_saved:
                self._tell(_NOT_THIS_RUNS)
            self._yet_to_load = set()

    @property
    def _has_a_trainer(self) -> bool:
        return not _WITH_A_TRAINER.isdisjoint(sys.modules)

    @property
    def _is_outside_fits(self) -> bool:
        return self._rank.place in (Place.BEFORE_TRAINING, Place.IN_OWN_LOOP)

    def _saving(self, keyword: str) -> Callable[..., Any]:
        def save_and_note(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            record, target = self._rank.record, args[1] if args[1:] else kwargs.get(keyword)
            if not self._is_outside_fits or record.saving:
                return save(*args, **kwargs)
            path = target if isinstance(target, os.PathLike) else getattr(target, "name", target)
            if isinstance(path, str | os.PathLike):
                self._watch_files()  # it may be renamed next
                with ignoring(Exception):
                    self._on_write(path, is_weights=True)
            if os.getpid() != self._rank.pid:
                return save(*args, **kwargs)
            record.saving = True  # the launcher lets it finish before it kills this rank for another's fault
            try:
                return save(*args, **kwargs)
            finally:
                record.saving = False

        return save_and_note

    def _on_file_event(self, event: str, path: Any, second: Any, third: Any, *_: Any) -> None:
        if isinstance(path, int):
            return
        if event == "open" and not third & (os.O_WRONLY | os.O_RDWR):
            self._on_read(path)
        elif not self._is_outside_fits:
            return
        elif event == "os.rename":
            source = os.path.realpath(os.fsdecode(path))
            is_folder = os.path.isdir(source)
            held_one = any(each == source or (is_folder and each.startswith(f"{source}/")) for each, _ in self._noted)
            self._on_write(second, is_weights=held_one)
        elif event == "os.mkdir":
            if own_checkpoints.is_numbered(os.fsdecode(path)):  # not the folder for all of them
                self._on_write(path)
        elif not third & os.O_APPEND:
            self._on_write(path)

    def _on_read(self, path: Any) -> None:
        if not self._yet_to_load or os.getpid() != self._rank.pid:
            return
        absolute = os.path.abspath(os.fsdecode(path))
        is_likely = absolute in self._yet_to_load or own_checkpoints.checkpoint_of(absolute)
        # Removing an old checkpoint opens its folder, too.
        if is_likely and os.path.isfile(absolute):
            real = Path(os.path.realpath(absolute))
            if self._yet_to_load.intersection(map(str, [real, *real.parents])):
                self._yet_to_load = set()
                self._rank.events.write(OwnCheckpointLoaded)
                if History.of(self._rank.run).has_fits:
                    self._rank.notice(_PARTLY_OWN, unverified=True)

    def _on_write(self, path: Any, is_weights: bool = False) -> None:
        rank, in_own_loop = self._rank, self._rank.place is Place.IN_OWN_LOOP
        found = own_checkpoints.checkpoint_of(os.path.abspath(os.fsdecode(path)), is_weights, self._projects)
        if not found or ((checkpoint := os.path.realpath(found)), in_own_loop) in self._noted:
            return
        if len(self._noted) < BURST + time.monotonic() - self._began and rank.run.cache not in Path(found).parents:
            self._noted.add((checkpoint, in_own_loop))
            own_checkpoints.note(rank.run, rank.config.attempt, rank.number, checkpoint, in_own_loop)
            self._yet_to_load.discard(checkpoint)  # what it reads there from now on is this attempt's
            if not (self._expects_fit or self._has_a_trainer) and own_checkpoints.is_named_as_checkpoint(checkpoint):
                self._tell_once()

    def _tell_once(self) -> None:
        if not self._has_told:
            self._has_told = True
            self._tell(_cannot_resume(self._rank))

    def _tell(self, text: str) -> None:
        rank = self._rank
        if rank.number == 0 and os.getpid() == rank.pid and not History.of(rank.run).has_fits:
            rank.say(text)
            rank.events.write(Notice, text=text, outside_fit=True)


def _cannot_resume(rank: Rank) -> str:
    spec = rank.spec
    if not spec.restart:
        then = "After an interruption the run is stopped, as restart is false."
    elif spec.restart_args:
        then = f"After an interruption the script is restarted from the top, with {shlex.join(spec.restart_args)}."
    else:
        then = (
            "After an interruption the script is restarted from the top, and must load its own checkpoint; "
            "--restart-args adds arguments for that."
        )
    if rank.has_declined:  # the adapter has said why
        return then
    return (
        "This training runs outside the fit of a Lightning or Hugging Face Trainer, so hpcjobs cannot resume it or "
        f"count its steps. {then} For an exact resume, use hpcjobs.context().loop: see docs/plain-loops.md."
    )

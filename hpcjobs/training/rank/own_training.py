"""Training that runs outside any fit, and so cannot be resumed: say so, and note the checkpoints that it writes."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs.errors import ErrorCode
from hpcjobs.libraries.patching import around, assign
from hpcjobs.node.shared_state import Ending
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.checkpointing.checkpoints import progress_mark
from hpcjobs.runs.choices import Choice, chosen_value
from hpcjobs.runs.event_types import Notice, OwnCheckpointLoaded, OwnLoopBegan
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.keeping import written_by
from hpcjobs.runs.script_files.record import is_below
from hpcjobs.training.rank.among_commands import has_trained, note_training
from hpcjobs.training.rank.rank import Place, Rank

_WITH_A_TRAINER = frozenset({"lightning.pytorch", "pytorch_lightning", "transformers.trainer"})
# Libraries make a step or two to set up an optimizer's state, before the fit.
SET_UP_STEPS = 3
# After this many, a path is noted at most once a second: such a script is writing a data set.
BURST = 1000


class OwnTraining:
    """The rank's `Watcher` tells it of the script's files."""

    def __init__(self, rank: Rank, script: Path, why_no_fit: Callable[[Any], str | None] | None = None) -> None:
        """`why_no_fit` gets the optimizer of each step. It returns None for one that may yet be part of a fit."""
        self._rank, self._began, self._why_no_fit = rank, time.monotonic(), why_no_fit
        self._why = ""
        self._name = rank.command["words"][rank.command["words"][0] == "-m"] if rank.command else script.name
        self._projects = (os.path.realpath(rank.spec.workdir), rank.spec.workdir, str(rank.run.path))
        self._noted: set[tuple[str, bool]] = set()
        self._others: set[str] = set()
        self._has_told = False
        self._steps = 0  # outside fits
        self._yet_to_load: set[str] = set()  # the checkpoints of earlier attempts; known to rank 0
        self._others_before: set[str] = set()  # any of them is a checkpoint if the script reads it before it trains
        self._has_nothing_to_load = False  # though it was told to, by restart_args
        is_again = rank.number == 0 and rank.config.attempt > 1
        self._had_trained = is_again and has_trained(rank)
        if is_again and (self._had_trained or not rank.command):
            saves = own_checkpoints.noted(rank.run, history := History.of(rank.run))
            self._yet_to_load = {save.path for save in saves if save.is_surely_one}
            self._others_before = {each.path for each in own_checkpoints.all_noted(rank.run, history) if each.is_other}
            if history.has_fits:
                self._others_before = set()
            if rank.command:  # other commands' files are its inputs
                ours = written_by(rank.run, rank.command["number"])
                self._yet_to_load = {path for path in self._yet_to_load if any(is_below(each, path) for each in ours)}
                self._others_before &= ours
            if copies := sorted(rank.run.kept_checkpoints.glob("attempt-*")):
                rank.say(f"a copy of the newest checkpoints that the script had written is in {copies[-1]}")
            # Arguments that the user has just typed are never left out.
            is_restart = rank.config.with_restart_args and len(history.recent_attempts) > 1
            self._has_nothing_to_load = is_restart and not (saves or copies or progress_mark(rank.run))
        self._expects_fit = own_checkpoints.expects_a_fit(script)

    def watch_torch(self, torch: ModuleType) -> None:
        around(torch, "save")(self._save_whole)
        assign(torch.serialization, "save", torch.save)  # pickle looks for it there

    def watch_safetensors(self, module: ModuleType) -> None:
        around(module, "save_file")(self._save_whole)

    def on_optimizer_step(self, optimizer: Any) -> None:
        why = self._why_no_fit(optimizer) if self._why_no_fit else "it runs in a process that the script has started"
        if why is None or self._rank.place in (Place.IN_A_FIT, Place.IN_OWN_LOOP):
            return
        self._steps, self._why = self._steps + 1, why
        if self._steps > SET_UP_STEPS * (self._expects_fit or self._has_a_trainer):
            self._rank.place = Place.IN_OWN_LOOP
            note_training(self._rank)
            if self._rank.number == 0:
                self._rank.events.write(OwnLoopBegan)
            self._tell_once()
            if self._had_trained and chosen_value(self._rank.state, Choice.FIRST_FIT) is None:
                self._rank.lower(Reason.COMMAND_RESTARTED, script=self._name)
            if self._yet_to_load:
                self._tell(own_checkpoints.NOT_LOADED)
            self._yet_to_load = set()

    @property
    def _has_a_trainer(self) -> bool:
        return not _WITH_A_TRAINER.isdisjoint(sys.modules)

    @property
    def _is_outside_fits(self) -> bool:
        return self._rank.place in (Place.BEFORE_TRAINING, Place.IN_OWN_LOOP)

    def _save_whole(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        record = self._rank.record
        if not self._is_outside_fits or record.saving or os.getpid() != self._rank.pid:
            return save(*args, **kwargs)
        record.saving = True  # the launcher lets it finish before it kills this rank for another's fault
        try:
            return save(*args, **kwargs)
        finally:
            record.saving = False

    def on_read(self, path: str) -> None:
        if not (self._yet_to_load or self._others_before) or os.getpid() != self._rank.pid:
            return
        if os.path.normpath(path) in self._others_before and not self._rank.record.trained and os.path.isfile(path):
            self._yet_to_load.add(os.path.normpath(path))
        is_likely = os.path.normpath(path) in self._yet_to_load or own_checkpoints.checkpoint_of(path)
        # Removing an old checkpoint opens its folder, too.
        if is_likely and os.path.isfile(path):
            real = Path(os.path.realpath(path))
            if self._yet_to_load.intersection(map(str, [real, *real.parents])):
                self._yet_to_load, self._others_before = set(), set()
                self._rank.events.write(OwnCheckpointLoaded)
                if History.of(self._rank.run).has_fits:
                    self._rank.lower(Reason.PARTLY_OUTSIDE_A_FIT)

    def on_new_input(self, path: str, is_weights: bool) -> None:
        """The script reads a file that this run has not written, and that no earlier attempt has read."""
        rank = self._rank
        if not self._has_nothing_to_load or rank.record.trained or os.getpid() != rank.pid:
            return
        first = rank.run.attempt(1) / "claim.json"
        # One that is newer than the run may be its own, from a writer that cannot be watched.
        is_older = os.path.isfile(path) and os.path.getmtime(path) < os.path.getmtime(first)
        if is_older and (is_weights or own_checkpoints.checkpoint_of(path)):
            text = f"was stopped before it loaded {path}, which this run did not write"
            rank.record_ending(Ending.FAILED, text, ErrorCode.NO_CHECKPOINT)
            rank.exit()

    def holds_weights(self, path: str) -> bool:
        return any(is_below(each, path) for each, _ in self._noted)

    def on_rename(self, source: str, target: str, is_watched: bool) -> None:
        if self._is_outside_fits:
            self.on_write(target, self.holds_weights(os.path.realpath(source)), is_watched)

    def on_write(self, path: str, is_weights: bool, is_watched: bool) -> None:
        """A file that `is_watched` is neither ours nor a cache, and is copied before a restart whatever its name."""
        rank, in_own_loop = self._rank, self._rank.place is Place.IN_OWN_LOOP
        if not self._is_outside_fits:
            return
        found = own_checkpoints.checkpoint_of(os.path.normpath(path), is_weights, self._projects)
        if not (found or is_watched) or ((real := os.path.realpath(found or path)), in_own_loop) in self._noted:
            return
        if len(self._noted) + len(self._others) > BURST + time.monotonic() - self._began:
            return
        if not found:
            if real not in self._others and (in_own_loop or "torch" not in sys.modules):
                self._others.add(real)
                self._others_before.discard(real)
                own_checkpoints.note(rank.run, rank.config.attempt, rank.number, real, in_own_loop, is_other=True)
        elif rank.run.cache not in Path(found).parents:
            self._noted.add((real, in_own_loop))
            own_checkpoints.note(rank.run, rank.config.attempt, rank.number, real, in_own_loop)
            self._yet_to_load.discard(real)  # what it reads there from now on is this attempt's
            if "torch" not in sys.modules and not self._expects_fit and own_checkpoints.is_named_as_checkpoint(real):
                self._tell_once()

    def _tell_once(self) -> None:
        if not self._has_told:
            self._has_told = True
            self._tell(_cannot_resume(self._rank, self._why or "it does not use torch"))

    def _tell(self, text: str) -> None:
        rank = self._rank
        if rank.number != 0 or os.getpid() != rank.pid:
            return
        is_alone = (
            rank.command and rank.place is Place.IN_OWN_LOOP and chosen_value(rank.state, Choice.FIRST_FIT) is None
        )
        if is_alone or not History.of(rank.run).has_fits:  # another command's fits say nothing of this one
            rank.say(text)
            rank.events.write(Notice, text=text, outside_fit=not is_alone)


def _cannot_resume(rank: Rank, why: str) -> str:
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
    return f"hpcjobs cannot resume this training or count its steps, as {why}. {then}"

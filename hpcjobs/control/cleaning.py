"""Free the space of ended runs, without harm to any run that may still need it."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcjobs import files
from hpcjobs.control.cancelling import cancel_unrecorded_jobs
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs import index
from hpcjobs.runs.checkpointing.checkpoints import checkpoints_to_continue, list_checkpoints
from hpcjobs.runs.checkpointing.pins import paths_mentioned_by, paths_named_by
from hpcjobs.runs.choices import Choice, chosen_value
from hpcjobs.runs.event_types import FitCalled, ScriptCheckpoint
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.outputs import only_copies
from hpcjobs.runs.script_files.moving import forget_claims
from hpcjobs.runs.script_files.record import Record
from hpcjobs.status.observe import observe
from hpcjobs.status.run_status import RunStatus


@dataclass(frozen=True)
class Removal:
    entry: IndexEntry
    generation: int
    paths: list[Path]
    size: int
    whole: bool

    @property
    def checkpoints(self) -> int:
        return sum(not path.is_symlink() for path in self.paths)

    @property
    def results(self) -> list[str]:
        """Return those that would go, and that are in no other place."""
        kept_only_here = only_copies(self.entry.folder)
        going = (path for path in kept_only_here if any(path.is_relative_to(each) for each in self.paths))
        return [str(path.relative_to(self.entry.folder.path)) for path in going]


def plan_cleaning(
    entries: Sequence[IndexEntry], whole_runs: bool, older_than: float | None, every_checkpoint: bool = False
) -> tuple[list[Removal], dict[str, str]]:
    """Return what would go, and why each of the other runs is spared.

    With `every_checkpoint`, a completed or paused run keeps none. Any other keeps what a resume needs.
    """
    spared, chosen = {}, []
    for status in observe(entries):
        last_active = max([status.entry.created, *(event["time"] for event in status.history.events[-1:])])
        if not status.state.ended or status.history.is_too_new:
            spared[status.entry.id] = f"it {status.state.phrase}"
        elif status.may_be_promoted:
            spared[status.entry.id] = "it may yet be promoted"
        elif not _is_a_run_folder(status):
            spared[status.entry.id] = f"{status.entry.dir} is not a run folder of its own"
        elif time.time() - last_active >= (older_than or 0):
            chosen.append(status)
    uses: dict[str, list[tuple[Path, str]]] = {}  # by each folder that holds the path, who uses which
    for entry in index.entries():
        for path in map(Path, _paths_used_by(entry)):
            for folder in (path, *path.parents):
                uses.setdefault(str(folder), []).append((path, entry.id))
    going = {status.entry.id for status in chosen} if whole_runs else set()
    removals = []
    # Newest first: a run that is spared spares those that it starts from.
    for status in sorted(chosen, key=lambda each: (each.entry.created, each.entry.position), reverse=True):
        run, own = status.run, os.path.realpath(status.run.path)
        users = {path: other for path, other in uses.get(own, []) if other != run.id and other not in going}
        if whole_runs and users:
            spared[run.id] = f"run {next(iter(users.values()))} starts from it"
            going.remove(run.id)
        elif whole_runs:
            removals.append(Removal(status.entry, status.generation, [run.path], _size(run.path), whole=True))
        else:
            # A run that only comes after this one may take any of its results.
            is_spent = every_checkpoint and status.state in (State.COMPLETED, State.PAUSED) and Path(own) not in users
            unneeded = _all_checkpoints(run) if is_spent else _old_checkpoints(status)
            if old := [path for path in unneeded if not any(_uses(used, path, own) for used in users)]:
                removals.append(Removal(status.entry, status.generation, old, sum(map(_size, old)), whole=False))
    return removals[::-1], spared


def _is_a_run_folder(status: RunStatus) -> bool:
    path = status.run.path
    is_ours = not path.exists() or status.run.events.is_dir() or not any(path.iterdir())
    return path.parent.name == "runs" and not path.is_symlink() and is_ours


def _uses(used: Path, checkpoint: Path, run_folder: str) -> bool:
    real = Path(os.path.realpath(checkpoint))
    # A script that is given the folder may take any checkpoint in it. Coming after a run names no checkpoint.
    return used.is_relative_to(real) or (real.is_relative_to(used) and str(used) != run_folder)


def _paths_used_by(entry: IndexEntry) -> set[str]:
    """Return the real paths that a run names, and those that it has read and may need again."""
    try:
        spec = entry.folder.read_spec()
    except HpcjobsError:
        return set()
    paths = paths_named_by(entry.folder, spec)
    if entry.folder.last_claimed_attempt():
        fits = {event["fit"] for event in of_kind(read_events(entry.folder), FitCalled)}
        given = filter(None, (chosen_value(entry.folder, Choice.FIT_START, fit) for fit in fits))
        paths |= {os.path.realpath(os.path.join(spec.workdir, path)) for path in given}
    if not History.of(entry.folder).completed:  # it may yet be resumed
        paths |= {*paths_mentioned_by(entry.folder, spec), *(row["read"] for row in Record(entry.folder).rows("read"))}
        if spec.from_run and entry.folder.origin.exists():
            paths.add(os.path.realpath(spec.from_run))  # for the checkpoints that its script wrote
    return paths


def _old_checkpoints(status: RunStatus) -> Iterator[Path]:
    """The newest stays, to resume or export from, and so do each finished fit's and the one for --continue."""
    run = status.run
    if not run.checkpoints.is_symlink():
        linked = {os.path.realpath(link) for link in (run.best, run.final)}
        kept = checkpoints_to_continue(run)
        older = (each.path(run) for each in list_checkpoints(run)[:-1] if not each.final and each not in kept)
        yield from (path for path in older if os.path.realpath(path) not in linked)
        yield from (*run.checkpoints.glob("fit*.damaged"), *run.checkpoints.glob(".fit*.tmp"))


def _all_checkpoints(run: RunFolder) -> list[Path]:
    """Ours, the script's that are in the run folder, and the links to them."""
    ours = [] if run.checkpoints.is_symlink() else map(Path, files.paths_in(run.checkpoints))
    scripts = (Path(event["path"]) for event in of_kind(read_events(run), ScriptCheckpoint))
    paths = (*ours, *(path for path in scripts if path.is_absolute()), run.best, run.final)
    folder = os.path.realpath(run.path)
    return [
        each
        for each in dict.fromkeys(paths)
        if each.exists() and all(p.resolve().is_relative_to(folder) for p in (each, each.parent))
    ]


def _size(path: Path) -> int:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    size = 0
    for each in (path, *(() if path.is_symlink() else below)):
        with ignoring(OSError):
            size += os.lstat(each).st_size
    return size


def carry_out(removals: Sequence[Removal]) -> list[Removal]:
    """Return those that were done: a run that was resumed while the user thought it over is left alone."""
    done = [removal for removal in removals if removal.entry.folder.current_generation() == removal.generation]
    cancel_unrecorded_jobs(observe([removal.entry for removal in done if removal.whole], ask_scheduler=False))
    for removal in done:
        if removal.whole:
            forget_claims(run := removal.entry.folder)
            for mark in run.leaving(removal.entry.group.id).glob(f"{run.id}-*") if removal.entry.group else ():
                mark.unlink(missing_ok=True)
        for path in removal.paths:
            files.remove(path)
        if removal.whole:
            index.remove(removal.entry.folder)
    for group, run in {
        each.entry.group.id: each.entry.folder for each in done if each.whole and each.entry.group
    }.items():
        if not run.members_of(group):
            files.remove(run.sweep(group))
    return done

"""Copy a completed run to lasting storage. The copy is a run folder, which commands take by its path."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.node.copying import Copier
from hpcjobs.runs.checkpointing.checkpoints import checkpoints_to_continue, list_checkpoints
from hpcjobs.runs.event_types import Notice, ResultsKept
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.outputs import output_paths
from hpcjobs.runs.script_files.record import is_below, place_in
from hpcjobs.spec.job import JobSpec

# The run's ending must be recorded before the job's time is up.
LAST_SECONDS = 15


def keep_results(
    run: RunFolder,
    spec: JobSpec,
    events: EventWriter,
    seconds_left: Callable[[], float],
    check_owner: Callable[[], None],
) -> RunFolder | None:
    def check_time() -> None:
        if seconds_left() < LAST_SECONDS:
            raise TimeoutError(0, "the job's time was up")

    folder, copier = Path(str(spec.keep_results)), Copier(check_time)
    draft = RunFolder(files.temporary_beside(folder / run.id))
    try:
        folder.mkdir(parents=True, exist_ok=True)  # under the user's umask, as a group may share it
        files.folder_for_copy(draft.path, run.path)
        places = dict(_places(run, spec, draft))
        for source, target in places.items():
            if source.is_symlink():
                named = _place_of(Path(os.path.realpath(source)), places)
                named = Path(os.path.relpath(named, target.parent)) if named.is_relative_to(draft.path) else named
                (files.make_folder(target.parent) / target.name).symlink_to(named)
            else:
                files.folder_for_copy(target.parent, source)
                copier.copy(source, target)
        check_owner()
        # The script may have written results of its own there, under the run's id.
        names = itertools.chain([run.id], (f"{run.id}.{number}" for number in itertools.count(2)))
        copy = RunFolder(draft.path.rename(next(folder / name for name in names if not os.path.lexists(folder / name))))
    except OSError as error:
        events.write(Notice, text=f"Its results could not be copied to {folder}: {error.strerror}. Copy them by hand.")
        return None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    events.write(ResultsKept, folder=str(copy.path))
    return copy


def _place_of(path: Path, places: Mapping[Path, Path]) -> Path:
    """Return the copy of a file or folder, or else itself, as for a data set that the snapshot links to."""
    if path in places:
        return places[path]
    with ignoring(OSError):
        if (first := next(_files_and_links(path), path)) in places:
            return places[first].parents[len(first.relative_to(path).parts) - 1]
    return path


def _files_and_links(path: Path) -> Iterator[Path]:
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir():
        yield from (each for child in path.iterdir() for each in _files_and_links(child))


def _places(run: RunFolder, spec: JobSpec, copy: RunFolder) -> Iterator[tuple[Path, Path]]:
    """Yield each file that is worth keeping, with its place in the copy."""
    own, kept = run.path.resolve(), checkpoints_to_continue(run)
    spent = {each.path(run).name for each in list_checkpoints(run) if not each.final and each not in kept}
    unneeded = {each.name for each in (run.step_records, run.undo_log, run.container_packages, run.kept_checkpoints)}
    unneeded |= {run.shell_tools.name, run.command_record.parent.name}
    if run.best.exists():
        unneeded.add(run.script_checkpoints.name)
    for path in _files_and_links(own):
        first, *rest = path.relative_to(own).parts
        if first not in unneeded and "__pycache__" not in rest and spent.isdisjoint(rest[:1]):
            yield path, copy.path / path.relative_to(own)
    outside = [each for each in output_paths(run, spec, History.of(run)) if not is_below(each, str(own))]
    for path in (path for each in outside for path in _files_and_links(Path(each))):
        if not is_below(str(path), os.path.realpath(copy.path.parent)):
            yield path, place_in(copy.path / "outputs-elsewhere", spec, str(path))

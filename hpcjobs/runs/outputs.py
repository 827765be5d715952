"""Where a run's results are."""

import itertools
import os
from pathlib import Path

from hpcjobs import files
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import CurvesOpened, ScriptCheckpoint
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.record import Record, is_below, place_in
from hpcjobs.runs.script_files.separation import redirected
from hpcjobs.spec.job import JobSpec


def output_paths(run: RunFolder, spec: JobSpec, history: History) -> list[str]:
    """Return the folders that hold the script's files, less any that lie in another.

    Files are named themselves where their folder is the project's, or also holds another run's results.
    """
    record = Record(run)
    written = {*record.written, *_written_before_the_record(run, history, record)}
    paths = {path for path in written if _is_its_own(run, path)} | set(record.moved.values())
    paths |= {str(run.code / name) for name in made_in_snapshot(run, record)}
    paths = {os.path.realpath(path) for path in paths}
    wide = [os.path.realpath(each) for each in (spec.workdir, spec.code, run.code)]
    folders = {os.path.dirname(path) for path in paths}
    folders = {
        each for each in folders if not any(is_below(one, each) for one in wide) and not claims.is_mixed(run, each)
    }
    found = {*folders, *paths, *(str(place_in(run.outputs, spec, each.path)) for each in redirected(record))}
    curves = [each for event in history.all(CurvesOpened) for each in event.get("folders", []) if not record.written]
    found.update(curves)
    found = {os.path.realpath(each) for each in found if os.path.isabs(each) and os.path.exists(each)}
    found |= {str(config.parent) for each in (*folders, *curves) for config in hydra_configs_above(Path(each))}
    own = os.path.realpath(run.outputs)
    if any(
        not any(is_below(os.path.realpath(each), path) for path in found) for each in _files_below(run.outputs, 100)
    ):
        found.add(own)
    return sorted(each for each in found if not found.intersection(map(str, Path(each).parents)))


def _written_before_the_record(run: RunFolder, history: History, record: Record) -> list[str]:
    """A run of an earlier release has only its checkpoints noted."""
    if record.written:
        return []
    saved = [event["path"] for event in history.all(ScriptCheckpoint) if os.path.isabs(event.get("path", ""))]
    return [*saved, *(save.path for save in own_checkpoints.noted(run, history))]


def _is_its_own(run: RunFolder, path: str) -> bool:
    claim = claims.claim_on(run, path)
    is_a_result = claim is None or claim.use is claims.Use.SHARED or (claim.run == run and claim.use != claims.Use.LOCK)
    return is_a_result and os.path.exists(path)


def _files_below(folder: Path, most: int) -> list[str]:
    below = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return list(itertools.islice(below, most))


def only_copies(run: RunFolder) -> list[Path]:
    """Return the results in a run's own folder."""
    made = {run.code / Path(name).parts[0] for name in made_in_snapshot(run)}
    folders = [each for each in (run.outputs, run.set_aside, run.kept_checkpoints) if _files_below(each, 1)]
    ours = {each.path(run) for each in list_checkpoints(run)}
    own = [Path(each) for each in files.paths_in(run.checkpoints) if not os.path.basename(each).startswith("fit")]
    return [*folders, *sorted(made), *sorted(ours)[-1:], *own]


def hydra_configs_above(folder: Path) -> list[Path]:
    """Return the `.hydra` of the output folder that holds this one, if there is one."""
    return [path for above in (folder, *folder.parents[:3]) if os.path.isdir(path := above / ".hydra")][:1]


def made_in_snapshot(run: RunFolder, record: Record | None = None) -> list[str]:
    """Return the files that the script has written beside `__file__`. They are there, and not in the project."""
    code, stored = os.path.realpath(run.code), files.read_json(run.code_record) or {}
    rewritten = {os.path.relpath(path, code) for path in (record or Record(run)).written if is_below(path, code)}
    copied, made = set(stored.get("files", [])) - rewritten, []
    for folder, subfolders, names in os.walk(run.code):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names):
            name = os.path.relpath(path, run.code)
            is_projects = os.path.islink(path) and os.readlink(path) == os.path.join(stored.get("root", ""), name)
            if name not in copied and not is_projects:
                made.append(name)
    return made if stored else []

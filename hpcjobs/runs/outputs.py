"""The folders to which a run's script has been seen to write."""

import os
from pathlib import Path

from hpcjobs import files
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.event_types import CurvesOpened, ScriptCheckpoint
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History


def output_folders(run: RunFolder, history: History) -> list[str]:
    """Return those of its loggers and checkpoints, and its own in the run folder, less any that lie in another."""
    saved = [event["path"] for event in history.all(ScriptCheckpoint) if "path" in event]
    saved += [save.path for save in own_checkpoints.noted(run, history)]
    named = {folder for event in history.all(CurvesOpened) for folder in event.get("folders", [])}
    named |= {*map(os.path.dirname, saved), str(run.outputs)}
    found = {Path(os.path.realpath(folder)) for folder in named if os.path.isabs(folder) and os.path.isdir(folder)}
    found |= {config.parent for folder in found for config in hydra_configs_above(folder)}
    found |= set(_made_in_snapshot(run))
    return sorted(str(folder) for folder in found if not found.intersection(folder.parents))


def hydra_configs_above(folder: Path) -> list[Path]:
    """Return the `.hydra` of the output folder that holds this one, if there is one."""
    return [path for above in (folder, *folder.parents[:3]) if os.path.isdir(path := above / ".hydra")][:1]


def _made_in_snapshot(run: RunFolder) -> list[Path]:
    """A folder that the script makes beside `__file__` is there, and not in the project."""
    copied = {name.partition("/")[0] for name in (files.read_json(run.code_record) or {}).get("files", [])}
    made = (Path(path) for path in files.paths_in(run.code) if os.path.basename(path) not in {*copied, "__pycache__"})
    return [path.resolve() for path in made if path.is_dir() and not path.is_symlink()]

"""Sites delete old files from scratch. A run must not go on as if it still had them."""

import os
from collections import defaultdict

from hpcjobs import files
from hpcjobs.runs.checkpointing.checkpoints import checkpoint_at
from hpcjobs.runs.checkpointing.origin import Origin
from hpcjobs.runs.event_types import CheckpointSaved
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.record import Record
from hpcjobs.spec.job import JobSpec


def what_is_lost(run: RunFolder, spec: JobSpec, history: History) -> str | None:
    """Return why the run cannot go on as it is, with the way out."""
    return None if spec.rehearsal else lost_checkpoints(run, history) or lost_code(run)


def lost_checkpoints(run: RunFolder, history: History, has_saved: bool = False) -> str | None:
    """`has_saved` is for a run whose events may be gone too. A damaged checkpoint has had its own notice."""
    saved = {event.get("fit", 0) for event in history.all(CheckpointSaved)}
    saved |= {origin.fit} if (origin := Origin.of(run)) else set()
    paths = (run.checkpoints / os.path.basename(path) for path in files.paths_in(run.checkpoints))
    kept = {each.fit for each in map(checkpoint_at, paths) if each}
    if saved <= kept and (kept or history.attempts or not has_saved):
        return None
    return (
        f"its checkpoints in {run.checkpoints} are gone; was scratch purged? Put them back, or start again from the "
        f"beginning with `hpcjobs submit --from {run.id}`"
    )


def lost_code(run: RunFolder) -> str | None:
    if not (gone := _first_gone(run)):
        return None
    return (
        f"{gone} is gone from its snapshot of the code; was scratch purged? "
        f"`hpcjobs resume {run.id} --current-code` takes a new one"
    )


def _first_gone(run: RunFolder) -> str | None:
    if not (record := files.read_json(run.code_record)):
        return run.code_record.name
    packed = set(record.get("packed", []))
    if packed and not run.packed_code.exists():
        return run.packed_code.name
    by_folder = defaultdict(set)
    for folder, name in map(os.path.split, record["files"]):
        by_folder[folder].add(name)
    for folder, names in by_folder.items():
        is_there = (run.code / folder).is_dir()
        gone = names.difference(os.listdir(run.code / folder) if is_there else ())
        for name in sorted(gone) if is_there or folder not in packed else ():
            if os.path.realpath(run.code / folder / name) not in Record(run).written:  # the script may have removed it
                return os.path.join(folder, name)
    return None

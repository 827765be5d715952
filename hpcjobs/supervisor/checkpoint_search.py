"""Look for checkpoints that no rank saw being written: by compiled code, or by a process that the script started."""

import itertools
import os
from collections import deque
from collections.abc import Iterator

from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.checkpointing.own_checkpoints import Noted
from hpcjobs.runs.event_types import OwnLoopBegan
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec

# A shared file system is slow to list, and these folders may hold a data set.
DEPTH, MOST_IN_A_FOLDER, MOST_ENTRIES = 3, 500, 5000


def written_so_far(run: RunFolder, spec: JobSpec, history: History) -> list[Noted]:
    """Return the script's own checkpoints, oldest first: those that ranks noted, or else those that a search finds."""
    if (saves := own_checkpoints.noted(run, history)) or history.has_fits:
        return saves
    began = next((attempt.started_at for attempt in history.attempts if attempt.ran), None)
    if began is None or own_checkpoints.expects_a_fit(CodeSnapshot(run, spec).script):
        return []
    named = (os.path.join(spec.workdir, text.rpartition("=")[2]) for text in spec.args)
    # Other runs write to the working directory too, and a loop on torch has most likely just not saved yet.
    shared = [] if history.all(OwnLoopBegan) else [spec.workdir]
    likely = [str(run.outputs), *named, str(run.code), *shared]
    roots = [os.path.realpath(path) for path in likely if os.path.isdir(path)]
    seen = {each.path for each in own_checkpoints.all_noted(run, history)}  # before it trained
    found: dict[str, float] = {}
    for entry in itertools.islice(_below(list(dict.fromkeys(roots)), os.path.realpath(run.path.parent)), MOST_ENTRIES):
        path = own_checkpoints.checkpoint_of(entry.path, projects=[os.path.realpath(spec.workdir)])
        if path and path not in seen and own_checkpoints.is_named_as_checkpoint(path):
            with ignoring(OSError):
                if entry.is_file(follow_symlinks=False) and (changed := entry.stat().st_mtime) >= began:
                    found[path] = changed
    return [Noted(history.attempts[-1].number, "", path, False) for path in sorted(found, key=found.__getitem__)]


def _below(roots: list[str], all_runs: str) -> Iterator[os.DirEntry[str]]:
    pending = deque((root, 1) for root in roots)
    while pending:
        folder, depth = pending.popleft()
        with ignoring(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MOST_IN_A_FOLDER):
                if entry.name.startswith(".") or entry.path in (all_runs, *roots):
                    continue
                yield entry
                if entry.is_dir(follow_symlinks=False) and (depth < DEPTH or own_checkpoints.is_numbered(entry.path)):
                    pending.append((entry.path, depth + 1))

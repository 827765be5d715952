"""Which paths a run's settings name, and pins that keep the checkpoints among them from being rotated away."""

import os
import re
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.runs.checkpointing.checkpoints import checkpoint_at, list_checkpoints
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History, State
from hpcjobs.runs.script_files.frozen import FrozenFiles
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec


def paths_named_by(run: RunFolder, spec: JobSpec) -> set[str]:
    """Return real paths, some of which may be no more than text with a slash."""
    texts = [*spec.args, *spec.params.values(), *spec.env.values(), *spec.after, *spec.stage_in]
    # A run that has yet to start may name its checkpoint in a config file.
    for config in (text.rpartition("=")[2] for text in spec.args if text.endswith((".yaml", ".yml", ".json", ".toml"))):
        path = CodeSnapshot(run, spec).copy_of(config) or os.path.join(spec.workdir, config)
        with ignoring(OSError), open(path, errors="replace") as file:
            texts += re.findall(r"""[^\s"',]*(?:/|\.ckpt)[^\s"',]*""", file.read(1 << 20))
    parts = (part for text in texts for part in (text, text.partition("=")[2].strip("'\"")))
    named = {part for part in parts if (os.sep in part or part.endswith(".ckpt")) and len(part) < 4096}
    return {os.path.realpath(os.path.join(spec.workdir, part)) for part in named}


def paths_mentioned_by(run: RunFolder, spec: JobSpec) -> set[str]:
    """Return the real paths in run folders that any of its frozen files or its set-up lines hold, used or not."""
    commands = " ".join([*spec.setup, *spec.restart_args, *spec.on_end])
    mentioned = [*FrozenFiles(run, spec).mentioned, *re.findall(r"""[^\s"'=]*/runs/[^\s"';]+""", commands)]
    return {os.path.realpath(os.path.join(spec.workdir, os.path.expandvars(os.path.expanduser(p)))) for p in mentioned}


def pin_checkpoints(run: RunFolder, spec: JobSpec) -> None:
    """Pin the other runs' checkpoints that a new run names."""
    for path in map(Path, {*paths_named_by(run, spec), *paths_mentioned_by(run, spec)}):
        owner, checkpoint = RunFolder(path.parent.parent), checkpoint_at(path)
        if not (checkpoint and checkpoint.path(owner) == path and owner != run and owner.spec_file.exists()):
            continue
        with ignoring(OSError):  # a colleague's run
            files.write_text(owner.pins(path.name) / run.id, str(run.path))
        newest = next(reversed(list_checkpoints(owner)), None)
        if not path.exists() and newest and newest > checkpoint and str(path) in paths_named_by(run, spec):
            raise InputError(f"Run {owner.id} does not have {path.name} any more. Its newest is {newest.path(owner)}.")


def is_pinned(owner: RunFolder, path: Path) -> bool:
    """A pin lasts while its run may yet start, or be resumed after a failure."""
    for pin in files.paths_in(owner.pins(path.name)):
        reader = RunFolder(Path(Path(pin).read_text(errors="surrogateescape")))
        ending = History.of(reader).ending
        if reader.path.exists() and not (ending and ending[0] in (State.COMPLETED, State.CANCELLED)):
            return True
    return False

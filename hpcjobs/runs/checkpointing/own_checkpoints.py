"""The checkpoints that a script writes by itself, outside any fit that hpcjobs can resume.

Ranks note their paths as they are written. Before a restart, the supervisor copies the newest.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import OwnLoopBegan
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History

_NUMBERED_FOLDER = re.compile(
    r"(?i)(checkpoint|ckpt|snapshot|save|model|(global_?)?step|iter(ation)?|epoch)s?[-_=.]?\d+([-_.].*)?"
)
_FOLDER_OF_CHECKPOINTS = re.compile(r"(?i)(.*[-_])?(checkpoint|ckpt|snapshot)s?")
_NAMED_AS_ONE = re.compile(r"(?i)checkpoint|ckpt|^(state|model|weights|snapshot|latest|last|best)([-_]?\d+)?(\.|$)")
# Files that differ only in this are the parts of one checkpoint.
_PART = re.compile(r"\d+[-_]of[-_]\d+")
_WEIGHTS = (
    *(".pt", ".pth", ".pth.tar", ".bin", ".safetensors", ".distcp"),
    *(".pkl", ".pickle", ".npz", ".h5", ".keras", ".msgpack"),
)
_NEVER = re.compile(
    r"/(\.triton|torchinductor_[^/]*|__pycache__|site-packages|wandb|script-checkpoints)/"
    r"|/(model|dataset)s--|^/(dev|proc|sys)/|\.(py|log|lock|png|jpg)$|tfevents|/\.?fit\d+-step\d+|_(submitted|result)\.pkl"
)
_MAY_FIT = re.compile(rb"[Ll]ightning|\.loop\(|Seq2SeqTrain|TrainingArguments|from trl\b")
# A script that writes more kinds of file than this is writing data too.
MOST_SERIES = 16
# Of a series, only the last few paths that were noted can hold its newest checkpoints.
RECENT = 10
NOT_LOADED = (
    "After a restart the script was not seen to load its checkpoint, so it has most likely begun again from the start. "
    "If an argument makes it load one, give that with --restart-args."
)


def expects_a_fit(script: Path) -> bool:
    """Guess from its text, which tells before the script has imported its Trainer."""
    with ignoring(OSError):
        return bool(_MAY_FIT.search(script.read_bytes()))
    return False


def checkpoint_of(path: str, is_weights: bool = False, projects: Sequence[str] = ()) -> str | None:
    """Return the checkpoint that an absolute path belongs to, going by names: a folder like checkpoint-50, or itself.

    `is_weights` says that a library for saving tensors wrote it, whatever it is called. A folder that holds one of
    the `projects` is no checkpoint, whatever that is called.
    """
    if _NEVER.search(path) or ("/.cache/" in path and not is_weights):
        return None
    parts = path.split(os.sep)
    for depth in range(max(len(parts) - 3, 1), len(parts)):
        folder = os.sep.join(parts[: depth + 1])
        if is_numbered(folder) and not any(Path(project).is_relative_to(folder) for project in projects):
            return folder
    if path.endswith(".distcp") and os.path.dirname(path) not in projects:
        return os.path.dirname(path)
    is_named = _NAMED_AS_ONE.search(parts[-1]) or _FOLDER_OF_CHECKPOINTS.fullmatch(parts[-2])
    return path if is_weights or is_named or path.endswith(_WEIGHTS) else None


def is_numbered(path: str) -> bool:
    """Return whether it is named like checkpoint-50, step_50 or checkpoints/50."""
    folder, name = os.path.split(path.rstrip(os.sep))
    is_a_step = name.isdecimal() and _FOLDER_OF_CHECKPOINTS.fullmatch(os.path.basename(folder))
    return bool(is_a_step or _NUMBERED_FOLDER.fullmatch(name))


def is_named_as_checkpoint(path: str) -> bool:
    """Tensors and pickles may be data. Return whether the name says otherwise."""
    folder, name = os.path.split(path)
    return bool(
        _NAMED_AS_ONE.search(name)
        or _NUMBERED_FOLDER.fullmatch(name)
        or _FOLDER_OF_CHECKPOINTS.fullmatch(os.path.basename(folder))
    )


def note(run: RunFolder, attempt: int, rank: int, path: str, in_own_loop: bool, is_other: bool = False) -> None:
    row = {"path": path, "in_own_loop": in_own_loop, "is_other": is_other}
    files.append_text(run.own_saves(attempt, rank), json.dumps(row) + "\n")


class Noted(NamedTuple):
    attempt: int
    rank: str
    path: str
    in_own_loop: bool  # after an optimizer step outside any fit
    is_other: bool = False  # nothing marks it as a checkpoint, so it is copied but is no sign of progress

    @property
    def is_surely_one(self) -> bool:
        return self.in_own_loop or is_named_as_checkpoint(self.path)


def all_noted(run: RunFolder, history: History) -> list[Noted]:
    return [
        Noted(attempt.number, os.path.basename(record), row["path"], row["in_own_loop"], row.get("is_other", False))
        for attempt in history.attempts
        if attempt.trained or attempt.cause is not Cause.COLLIDED  # what that wrote has been removed
        for record in files.paths_in(run.own_saves(attempt.number, 0).parent)
        for row in files.read_json_lines(record)
    ]


def noted(run: RunFolder, history: History) -> list[Noted]:
    """Return the checkpoints that the script began to write, oldest first. Many may be gone again."""
    saves = [save for save in all_noted(run, history) if not save.is_other]
    # What a script writes before it trains is its data, and what it writes after a fit is its result.
    in_own_loop = [save for save in saves if save.in_own_loop]
    return in_own_loop if in_own_loop or history.has_fits or history.all(OwnLoopBegan) else saves


def newest(saves: list[Noted], count: int) -> list[Path]:
    """Return the newest `count` of each series that still exist. Paths in a series differ only in their numbers."""
    series: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    parts: dict[str, set[str]] = defaultdict(set)
    for save in saves:
        whole = _PART.sub("#", save.path)
        parts[whole].add(save.path)
        series[save.rank][re.sub(r"\d+", "#", whole)].append(whole)
    chosen: set[str] = set()
    for of_rank in series.values():
        found = [_newest_first(list(dict.fromkeys(names[::-1]))[:RECENT], parts)[:count] for names in of_rank.values()]
        ranked = sorted(filter(None, found), key=lambda each: (is_named_as_checkpoint(each[0][1]), each[0][0]))
        chosen.update(path for each in ranked[-MOST_SERIES:] for _, whole in each for path in parts[whole])
    return sorted(Path(path) for path in chosen if os.path.exists(path))


def _newest_first(names: list[str], parts: dict[str, set[str]]) -> list[tuple[int, str]]:
    times = {name: [time for path in parts[name] for time in _times_of_change(path)] for name in names}
    return sorted(((max(each), name) for name, each in times.items() if each), reverse=True)


def _times_of_change(path: str) -> list[int]:
    with ignoring(FileNotFoundError, NotADirectoryError):
        # Overwriting the files in a folder does not change the folder's own time.
        return [os.lstat(each).st_mtime_ns for each in (files.paths_in(Path(path)) if os.path.isdir(path) else [path])]
    return []

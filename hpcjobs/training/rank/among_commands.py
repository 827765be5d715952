"""A rank of one of a shell's commands. The run has one series of checkpoints, in which their fits follow each other."""

import contextlib
import os
import time
from collections.abc import Iterable

from hpcjobs.debug import ignoring
from hpcjobs.runs.choices import Choice, choose_once, chosen_value
from hpcjobs.runs.commands import CommandRecord, has_ids, with_ids
from hpcjobs.training.rank.rank import Rank


def has_trained(rank: Rank) -> bool:
    record = CommandRecord(rank.run, rank.state, rank.config.attempt)
    return rank.command is not None and rank.command["number"] in record.trainings


def renamed_by_ids(rank: Rank, paths: Iterable[str]) -> dict[str, str]:
    """Return the files that were copied to a path with this job's id in it, by their last earlier paths."""
    record = CommandRecord(rank.run, rank.state, rank.config.attempt)
    starts = [row for row in record.rows("began") if rank.command and row["began"] == rank.command["number"]]
    if not starts or not has_ids(starts[-1]):
        return {}
    known, now = set(paths), starts[-1]["ids"]
    latest = {new: old for row in starts[:-1] for old in known if (new := with_ids(old, row["ids"], now)) != old}
    return {old: new for new, old in latest.items() if os.path.lexists(new)}


def note_training(rank: Rank) -> None:
    """From now on the command's files are kept, and once it has finished it is skipped."""
    if rank.command and rank.number == 0:
        record = CommandRecord(rank.run, rank.state, rank.config.attempt)
        with ignoring(OSError), record.locked():
            if rank.command["number"] not in record.trainings:
                record.write(trains=rank.command["number"])


def obstacle(rank: Rank) -> str | None:
    """Return why a fit must run without the engine. If it need not, its command has the turn from now on."""
    if rank.is_in_a_found_loop:
        return "it runs inside the script's own training loop"
    if not rank.command:
        return None
    if rank.has_other_group:
        return "its process group is not that of the processes which its command has started"
    turn, own = rank.run.training_turn(rank.config.attempt), str(rank.command["number"])
    while not chosen_value(rank.state, Choice.IS_BESIDE):
        with contextlib.suppress(FileExistsError):
            turn.symlink_to(own)
        with contextlib.suppress(FileNotFoundError):
            has_turn = os.readlink(turn) == own
            if not choose_once(rank.state, Choice.IS_BESIDE, value=not has_turn) and has_turn:
                return None
        time.sleep(0.1)
    return "it runs at the same time as another. An array or a sweep gives each a run of its own"

"""A checkpoint that all ranks write together, as sharded strategies do. It counts only if every part is on disk."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from hpcjobs import files
from hpcjobs.runs.checkpoints import Checkpoint
from hpcjobs.training.channel import Channel
from hpcjobs.training.rank import Rank
from hpcjobs.training.soundness import keep_checksums
from hpcjobs.training.store import Store, reason_of


def save_jointly(
    rank: Rank, store: Store, channel: Channel, checkpoint: Checkpoint, write: Callable[[str], None], began: float
) -> None:
    problems: list[str] = []
    torch_save = torch.save

    def save_and_flush(content: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(target, str | os.PathLike):
            return torch_save(content, target, *args, **kwargs)
        try:
            # Given a path, torch would hide the errno.
            with open(target, "wb") as file:
                torch_save(content, file, *args, **kwargs)
            # Only the node that wrote a file can flush it.
            return files.flush_to_disk(Path(target))
        except Exception as error:  # raising would leave the other ranks waiting for this one
            return problems.append(reason_of(error))

    rank.slot.saving = True
    temporary = channel.from_first_rank(store.temporary_for(checkpoint) if rank.number == 0 else Path())
    keep_checksums()
    with mock.patch.object(torch, "save", save_and_flush):
        write(str(temporary))
    problems = [problem for of_rank in channel.to_first_rank(problems) for problem in of_rank]
    if rank.number == 0:
        try:
            if not problems:
                store.publish(checkpoint, temporary, began)
        except OSError as error:
            problems.append(reason_of(error))
        if problems:
            store.give_up(checkpoint, temporary, problems[0])
    rank.slot.saving = False

"""What a Python process that a script has started does before its own code. It imports little until torch comes."""

import json
import os
from typing import TYPE_CHECKING

from hpcjobs.training.children import PARENT, PLACE, note_group, parent_rank
from hpcjobs.training.rank.import_hooks import when_imported

if TYPE_CHECKING:
    from hpcjobs.training.rank.rank import Rank


def watch_this_child() -> None:
    if PARENT not in os.environ:
        return
    if run_dir := os.environ.get("HPCJOBS_PACKED_CODE"):
        from pathlib import Path

        from hpcjobs.runs.folder import RunFolder
        from hpcjobs.runs.packed_code import PackedCode

        PackedCode(RunFolder(Path(run_dir))).install()
    ours, own = json.loads(os.environ[PARENT])["place"], {name: os.environ.get(name, "") for name in PLACE}
    if own != ours and own["RANK"].isdecimal() and own["WORLD_SIZE"].isdecimal():  # a launcher has set them
        note_group(int(own["RANK"]), int(own["WORLD_SIZE"]))
    when_imported("torch", _watch_torch)


def _watch_torch(_: object) -> None:
    from hpcjobs.debug import ignoring

    with ignoring(Exception):  # its torch may be one that we cannot work with
        from hpcjobs.training.copies import watch_training

        watch_training(None)
        if rank := parent_rank():
            _watch_files(rank)


def _watch_files(rank: "Rank") -> None:
    from pathlib import Path

    from torch.optim.optimizer import register_optimizer_step_post_hook

    from hpcjobs.training.rank.own_training import OwnTraining
    from hpcjobs.training.script_files.watcher import Watcher

    register_optimizer_step_post_hook(rank.timer.own_step)
    Watcher(rank, OwnTraining(rank, Path(rank.spec.script))).start(rank.spec.args)

"""The Python processes that a script starts: torchrun's workers, those of `mp.spawn`, and any others.

hpcjobs cannot resume what they train, and says so. If several ranks each start the same job, the run is stopped.
Every such process imports this module, so the rest of hpcjobs and torch are imported only when they are needed.
"""

import json
import os
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from hpcjobs.errors import ErrorCode
    from hpcjobs.training.rank.rank import Rank

PARENT = "HPCJOBS_PARENT_RANK"
PLACE = ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK", "GROUP_WORLD_SIZE")


def watch_children(rank: "Rank") -> None:
    """Call this in the rank, before the script runs."""
    place = {name: os.environ[name] for name in PLACE}
    os.environ[PARENT] = json.dumps({"pid": rank.pid, "config": rank.config.to_json(), "place": place})
    startup = os.path.join(os.path.dirname(__file__), "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))


def parent_rank() -> "Rank | None":
    """Return the rank that has started this process, in a form through which this process can report."""
    import dataclasses
    from pathlib import Path

    import psutil

    from hpcjobs.debug import ignoring
    from hpcjobs.node.rank_config import RankConfig
    from hpcjobs.runs.folder import RunFolder
    from hpcjobs.training.rank.rank import Rank

    own = {name: os.environ.get(name) for name in PLACE}
    with ignoring(OSError, KeyError, psutil.Error):
        parent = json.loads(os.environ[PARENT])
        # A run that the script has submitted inherits the variable too.
        if parent["pid"] not in [each.pid for each in psutil.Process().parents()]:
            return None
        config = RankConfig.from_json(parent["config"])
        shared_state = os.open(f"/proc/{parent['pid']}/fd/{config.shared_state}", os.O_RDWR)
        os.environ.update(parent["place"])
        try:
            return Rank(dataclasses.replace(config, shared_state=shared_state), RunFolder(Path(config.run_dir)))
        finally:
            for name, value in own.items():
                os.environ.pop(name)
                os.environ.update({} if value is None else {name: value})
    return None


def note_group(number: int, size: int) -> None:
    """This child is to be rank `number` of `size`. No other rank's child may be, too."""
    if size < 2 or (rank := parent_rank()) is None:
        return
    # A rank that trains may have helpers with a group of their own. A submitit task may have several GPUs.
    if rank.world_size == 1 or rank.record.trained or rank.spec.tasks_per_node or rank.spec.allow_copies:
        return
    from hpcjobs.errors import ErrorCode
    from hpcjobs.runs.choices import Choice, choose_once

    first = choose_once(rank.run, Choice.CHILD_RANK, number, size, rank.config.attempt, value=rank.number)
    if first != rank.number:
        problem = f"Each of the job's {rank.world_size} ranks starts {size} ranks of its own, so all would run"
        stop_run(rank, f"{problem} {rank.world_size} times. {what_to_submit()}", ErrorCode.NESTED_LAUNCH)


def stop_run(rank: "Rank", text: str, code: "ErrorCode") -> NoReturn:
    """An exception could be caught, or let the script's `finally` save a half-trained model."""
    from hpcjobs.node.shared_state import Ending

    print(f"hpcjobs: {text}", file=sys.stderr, flush=True)
    rank.record_ending(Ending.FAILED, text, code)
    os._exit(1)


def what_to_submit() -> str:
    """Return how to run what this child runs as the job's rank."""
    import multiprocessing

    fix = "hpcjobs starts one process for each GPU itself"
    if multiprocessing.parent_process() or "--multiprocessing-fork" in sys.orig_argv or sys.argv[0] == "-c":
        return f"{fix}: call the training function directly, with the rank and world size from hpcjobs.context()."
    target = sys.argv[0]
    if "-m" in sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]:
        target = sys.orig_argv[-len(sys.argv)]
    elif "-packages/" in target:
        target = target.rpartition("-packages/")[2].removesuffix(".py").replace("/", ".")
    elif "/code/" in target and target.startswith(os.environ.get("HPCJOBS_RUN_DIR", "")):
        target = target.partition("/code/")[2]
    return f"{fix}: leave out the launcher, as in `hpcjobs submit {target} -- ARGS`."

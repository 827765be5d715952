"""The Python processes that a script starts: a launcher's workers, those of `mp.spawn`, and any others.

A script that starts ranks must itself run only once, so the run then goes on with it as a command. What other
children train cannot be resumed, and a notice says so. Every such process imports this module, so the rest of hpcjobs
and torch are imported only when they are needed.
"""

import json
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from hpcjobs.errors import ErrorCode
    from hpcjobs.training.rank.rank import Rank

PARENT = "HPCJOBS_PARENT_RANK"
_ONE_A_NODE = "To run it once on each node, submit `srun -- --ntasks-per-node=1 python SCRIPT`."
PLACE = ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK", "GROUP_WORLD_SIZE")
HOOK = os.path.join(os.path.dirname(__file__), "startup")  # on the PYTHONPATH


def watch_children(rank: "Rank") -> None:
    """Call this in the rank, before the script runs."""
    place = {name: os.environ.get(name, "") for name in PLACE}
    os.environ[PARENT] = json.dumps({"pid": rank.pid, "config": rank.config.to_json(), "place": place})
    others = (each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", HOOK))
    os.environ["PYTHONPATH"] = os.pathsep.join([HOOK, *others])


def parent_rank() -> "Rank | None":
    """Return the rank that has started this process, in a form through which this process can report."""
    import dataclasses
    from pathlib import Path

    import psutil

    from hpcjobs.debug import ignoring
    from hpcjobs.node.rank_config import RankConfig
    from hpcjobs.runs.folder import RunFolder
    from hpcjobs.training.rank.rank import Rank

    with ignoring(OSError, KeyError, psutil.Error):
        parent = json.loads(os.environ[PARENT])
        # A run that the script has submitted inherits the variable too.
        if parent["pid"] not in [each.pid for each in psutil.Process().parents()]:
            return None
        config = RankConfig.from_json(parent["config"])
        shared_state = os.open(f"/proc/{parent['pid']}/fd/{config.shared_state}", os.O_RDWR)
        return Rank(dataclasses.replace(config, shared_state=shared_state), RunFolder(Path(config.run_dir)))
    return None


def note_launcher() -> None:
    """This process, which may be the rank itself, is about to start ranks in a way that a command's could take over."""
    from hpcjobs.training.rank.rank import Rank

    if rank := parent_rank() or Rank.current:
        _note_start(rank, "launcher", 0, can_be_taken_over=True)


def note_group(number: int, size: int) -> None:
    """This child is to be rank `number` of `size`."""
    if size > 1 and (rank := parent_rank()):
        _note_start(rank, number, size, can_be_taken_over=is_spawned() and rank.nodes == 1)


def is_spawned() -> bool:
    """Return whether `mp.spawn` has started this process."""
    import traceback

    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "--multiprocessing-fork" in sys.orig_argv and "torch.multiprocessing.spawn" in callers


def _note_start(rank: "Rank", what: object, size: int, can_be_taken_over: bool) -> None:
    """One of several ranks may start helpers. If another starts the same, they are the training."""
    from hpcjobs.errors import ErrorCode
    from hpcjobs.runs.choices import Choice, choose_once

    # A submitit task may have several GPUs.
    if rank.record.trained or rank.spec.is_submitits or rank.spec.allow_copies:
        return
    first = choose_once(rank.run, Choice.CHILD_RANK, what, size, rank.config.attempt, value=rank.number)
    if (
        not rank.command
        and (can_be_taken_over or rank.nodes == 1)
        and (first != rank.number or (can_be_taken_over and rank.world_size == 1))
    ):
        go_on_as_command(rank)
    if first != rank.number and (rank.world_size > rank.nodes or not rank.command):
        stop_run(
            rank,
            f"Each of the job's {rank.world_size} ranks starts ranks of its own. {_ONE_A_NODE}",
            ErrorCode.NESTED_LAUNCH,
        )


def go_on_as_command(rank: "Rank") -> NoReturn:
    from hpcjobs.errors import ErrorCode

    stop_run(rank, "The script starts its ranks itself, so it is started again as one process.", ErrorCode.OWN_RANKS)


def stop_run(rank: "Rank", text: str, code: "ErrorCode") -> NoReturn:
    """An exception could be caught, or let the script's `finally` save a half-trained model."""
    from hpcjobs.node.shared_state import Ending

    print(f"hpcjobs: {text}", file=sys.stderr, flush=True)
    rank.pid = os.getpid()  # a forked child may speak for it this once
    rank.record_ending(Ending.FAILED, text, code)
    if (parent := json.loads(os.environ[PARENT])["pid"]) != rank.pid:
        os.kill(parent, signal.SIGKILL)
    os._exit(1)

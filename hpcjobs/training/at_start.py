"""What each Python process of a job does before its own code. It imports little until it has to."""

import importlib.util
import json
import os
import sys
from typing import TYPE_CHECKING

from hpcjobs.training.children import PARENT, PLACE, note_group, parent_rank
from hpcjobs.training.frameworks.loop import marks
from hpcjobs.training.rank.import_hooks import when_imported

if TYPE_CHECKING:
    from hpcjobs.node.requests import Job
    from hpcjobs.training.rank.rank import Rank


def at_start() -> None:
    if run_dir := os.environ.get("HPCJOBS_PACKED_CODE"):
        from pathlib import Path

        from hpcjobs.runs.folder import RunFolder
        from hpcjobs.runs.packed_code import PackedCode

        PackedCode(RunFolder(Path(run_dir))).install()
    if "HPCJOBS_JOB" in os.environ and _is_a_rank_of_a_command():
        return
    if PARENT in os.environ:
        marks.install()  # it may be sent one of the script's functions
        ours, own = json.loads(os.environ[PARENT])["place"], {name: os.environ.get(name, "") for name in PLACE}
        if own != ours and own["RANK"].isdecimal() and own["WORLD_SIZE"].isdecimal():  # a launcher has set them
            note_group(int(own["RANK"]), int(own["WORLD_SIZE"]))
        when_imported("torch", _watch_torch)


def _is_a_rank_of_a_command() -> bool:
    """A process that hands its script over never returns from this."""
    from hpcjobs.node import requests

    if (job := requests.this_job()) is None or requests.LEFT_ALONE in os.environ:
        return False
    sys.path.append(job["packages"])
    if spawned := os.environ.pop(requests.SPAWNED, None):
        if "--multiprocessing-fork" not in sys.argv:  # the resource tracker
            return False
        from hpcjobs.training import run_script
        from hpcjobs.training.takeover import spawning

        run_script.prepare_spawned(spawning.attach(job, spawned))
        return True
    from hpcjobs.training.takeover import proxy

    python, words = proxy.split_command([sys.executable, *sys.orig_argv[1:]])
    if words and PARENT not in os.environ and words[:2] != ["-m", requests.STARTER]:
        try:
            _hand_over(job, python, words)
        except proxy.LeftAlone as why:
            proxy.leave_alone(job, words, why)
    from hpcjobs.training.takeover import launchers

    launchers.install()
    return False


def _hand_over(job: "Job", python: list[str], words: list[str]) -> None:
    from hpcjobs.node.requests import LEFT_ALONE
    from hpcjobs.spec.launchers import LAUNCHERS
    from hpcjobs.training.takeover import proxy

    is_module = words[0] == "-m"
    name = words[1] if is_module else os.path.basename(words[0])
    if name in LAUNCHERS:
        from hpcjobs.training.takeover import launchers

        launchers.begin(job, name, words[1 + is_module :])
        return
    if name == "hpcjobs":  # a run that it starts on this machine is none of this one's
        os.environ[LEFT_ALONE] = "1"
        return
    # A tool such as conda has a Python of its own, and nothing to train.
    is_a_tool = not (is_module or name.endswith(".py")) and importlib.util.find_spec("torch") is None
    if is_a_tool or (not is_module and os.path.exists(words[0]) and not _is_source(words[0])):
        return
    place = proxy.tasks_of_step()
    if place.step is None and os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ:
        raise proxy.LeftAlone("the shell starts its ranks itself. torchrun and `srun python` are taken over")
    proxy.exit_as(proxy.run(job, python, words, dict(os.environ), place))


def _is_source(path: str) -> bool:
    """Python also runs folders, archives and pipes."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return b"\0" not in file.read(1024)


def _watch_torch(_: object) -> None:
    from hpcjobs.debug import ignoring

    with ignoring(Exception):  # its torch may be one that we cannot work with
        from hpcjobs.training.copies import watch_training
        from hpcjobs.training.takeover import launchers

        watch_training(None)
        launchers.install()
        if rank := parent_rank():
            _watch_files(rank)


def _watch_files(rank: "Rank") -> None:
    from pathlib import Path

    from torch.optim.optimizer import register_optimizer_step_post_hook

    from hpcjobs.training.rank.own_training import OwnTraining
    from hpcjobs.training.script_files.watcher import Watcher

    register_optimizer_step_post_hook(rank.timer.own_step)
    Watcher(rank, OwnTraining(rank, Path(rank.spec.script))).start(rank.arguments)

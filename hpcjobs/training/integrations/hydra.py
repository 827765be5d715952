"""A Hydra script in a rank: one output folder for the whole run, and its result for a sweeper."""

import datetime
import json
import os
import time
from collections.abc import Callable
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.runs.choices import Choice, choose_once, chosen_value
from hpcjobs.runs.event_types import Returned
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.arguments import MULTIRUN_IN_ONE_RUN
from hpcjobs.training.rank.rank import Rank

MOST_RESULT_CHARACTERS = 100_000


def install(rank: Rank) -> None:
    if problem := mismatch("hydra"):
        rank.notice(f"{problem} Until then, each attempt may write to an output folder of its own.")
        return

    class SameTime(datetime.datetime):
        """`${now:...}` names output folders, so all ranks of all attempts must get the same time."""

        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return datetime.datetime.fromtimestamp(_start_time(rank.run), tz)

    main_class = resolve("hydra", "_internal.hydra.Hydra")

    # Not before: a script that composes several configs by itself may need each to have a time of its own.
    @around(main_class, "multirun")
    def multirun_at_same_time(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assign(resolve("hydra", "core.utils"), "datetime", SameTime)
        return run(*args, **kwargs)

    @around(main_class, "run")
    def run_and_record(run: Callable[..., Any], *args: Any, **given: Any) -> Any:
        assign(resolve("hydra", "core.utils"), "datetime", SameTime)
        if from_launcher := chosen_value(rank.run, Choice.HYDRA_OVERRIDES):
            given["overrides"] = [*given["overrides"], *from_launcher]
            given.pop("parsed_overrides", None)  # Hydra 1.4 would not parse them again
        result = run(*args, **given)
        if rank.number == 0 and (value := _as_json(result.return_value)) is not None:
            direction = getattr(result.hydra_cfg.hydra.sweeper, "direction", None)
            name = getattr(direction, "name", direction)
            rank.events.write(Returned, value=value, direction=name if name in ("minimize", "maximize") else None)
        return result

    @around(resolve("hydra", "core.plugins.Plugins"), "instantiate_launcher")
    def note_multirun(instantiate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        launcher = instantiate(*args, **kwargs)
        if type(launcher).__name__ == "BasicLauncher":
            rank.fits_are_trials = True
            rank.notice(MULTIRUN_IN_ONE_RUN)
        return launcher


def _start_time(run: RunFolder) -> float:
    stored = chosen_value(run, Choice.HYDRA_TIME)
    return float(stored or choose_once(run, Choice.HYDRA_TIME, value=_unused_second(run)))


def _unused_second(run: RunFolder) -> int:
    """The runs of a sweep start within the same second, and would otherwise share a folder."""
    folder, second = files.make_folder(run.start_times), int(time.time())
    for name in os.listdir(folder):
        if name.isdecimal() and int(name) < second - 3600:
            (folder / name).unlink(missing_ok=True)
    while True:
        with ignoring(FileExistsError):
            (folder / str(second)).symlink_to(run.id)
        if os.readlink(folder / str(second)) == run.id:
            return second
        second += 1


def _as_json(value: Any) -> Any:
    """Return numbers, text and containers of them as JSON holds them, and None for anything else."""

    def plain(item: Any) -> Any:
        # Counted first: a model's predictions could be gigabytes as a list.
        return item.tolist() if sum(item.shape) < 100 else float(item)

    with ignoring(Exception):
        if len(text := json.dumps(value, default=plain)) <= MOST_RESULT_CHARACTERS:
            return json.loads(text)
    return None

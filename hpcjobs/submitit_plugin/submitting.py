"""From submitit's parameters and pickled functions to runs."""

import dataclasses
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit.core.utils import DelayedSubmission

from hpcjobs import files
from hpcjobs.control.plan import Plan, plan
from hpcjobs.control.submission import submit
from hpcjobs.errors import InputError
from hpcjobs.package import INSTALLED
from hpcjobs.runs.index import Group
from hpcjobs.schedulers.render import render
from hpcjobs.spec.options import OPTIONS, canonical
from hpcjobs.spec.places import project_root
from hpcjobs.spec.settings import as_assignments
from hpcjobs.submitit_plugin.run_as_job import HpcjobsJob

TASK = INSTALLED / "submitit_plugin" / "task.py"
# submitit's ways of doing what the supervisor does.
_NOT_NEEDED = {"signal_delay_s", "stderr_to_stdout", "use_srun", "wckey", "signal", "open_mode"}
_NOT_POSSIBLE = {"srun_args", "teardown"}


def submit_all(
    folder: Path, parameters: Mapping[str, Any], submissions: Sequence[DelayedSubmission]
) -> list[HpcjobsJob]:
    settings, tasks = _settings(parameters)
    [one] = plan(
        str(TASK), {}, as_assignments(settings), [], local=False, tasks_per_node=tasks, is_array=bool(submissions[1:])
    )
    group = Group(one.run.id, one.spec.name, "sweep") if submissions[1:] else None
    plans, jobs = [], []
    for number, submission in enumerate(submissions):
        run = one.run.member(str(number) if group else "")
        own_folder = str(folder).replace("%A", one.run.id).replace("%a", str(number))
        spec = dataclasses.replace(
            one.spec,
            name=f"{one.spec.name}/{number}" if group else one.spec.name,
            args=[own_folder, *map(os.path.abspath, sys.path)],
            code=os.path.abspath(parameters.get("settings", {}).get("code") or _project()),
            group=group and group.id,
            position=number,
            at_once=one.spec.at_once if group else None,
        )
        plans.append(Plan(run, spec, render(spec, run), group, str(number) if group else ""))
        jobs.append(job := HpcjobsJob(own_folder, run.id, range(spec.world_size)))
        files.make_folder(job.paths.folder)
        submission.set_timeout(spec.time // 60, spec.max_attempts)
        submission.dump(job.paths.submitted_pickle)
        job.paths.submitted_pickle.chmod(job.paths.submitted_pickle.stat().st_mode & ~0o022)
    submit(plans)
    return jobs


def _project() -> Path:
    main = getattr(sys.modules["__main__"], "__file__", None)
    is_the_users = main and os.path.isfile(main) and not Path(main).is_relative_to(sys.prefix)
    return project_root(Path(main).absolute()) if main and is_the_users else TASK.parent


def _settings(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Return our settings, with submitit's defaults, and the tasks on each node."""
    extra = {name.replace("-", "_"): value for name, value in (parameters.get("additional_parameters") or {}).items()}
    given = {**parameters, **extra}
    own = {name: value for name, value in given.pop("settings", {}).items() if name != "code"}
    given.pop("additional_parameters", None)
    tasks = max(int(given.pop("ntasks_per_node", 0) or given.get("tasks_per_node", 1)), 1)
    given.pop("tasks_per_node", None)
    settings: dict[str, Any] = {"name": "submitit", "time": "5m", "gpus": 0, "cpus": 1, "mem": "none", "at_once": 256}
    settings |= {"start_method": "spawn", "code": TASK.parent}
    sbatch: dict[str, Any] = {}
    for name, value in given.items():
        if name in _NOT_POSSIBLE and value:
            warnings.warn(f"hpcjobs starts the tasks itself, and ignores slurm_{name}.", stacklevel=6)
        elif name == "timeout_min":
            settings["time"] = given.get("time", value)
        elif name == "mem_gb":
            settings["mem"] = f"{round(value * 1024)}M"
        elif name in ("gpus_per_task", "num_gpus"):
            settings["gpus"] = value * tasks if name == "gpus_per_task" else -(-value // given.get("nodes", 1))
        elif name == "gres" and (gpus := re.fullmatch(r"gpu:([\w.:-]+)", value)):
            settings["gpus"] = gpus[1]
        elif name == "dependency" and re.fullmatch(r"afterok(:[\w-]*-[\w-]+)+", value):
            settings["after"] = value.split(":")[1:]
        elif name == "array_parallelism":
            settings["at_once"] = value
        elif canonical(name) in OPTIONS and name != "cpus_per_gpu":
            settings[canonical(name)] = value
        elif name not in _NOT_NEEDED | _NOT_POSSIBLE | {"cpus_per_gpu"}:
            sbatch[name] = value
    if per_gpu := given.get("cpus_per_gpu"):
        settings["cpus"] = max(per_gpu * int(str(settings["gpus"]).rpartition(":")[2]) // tasks, 1)
    if own.get("halving") or own.get("rungs"):
        raise InputError("A task that halving pauses would have no result; use `hpcjobs submit SCRIPT --sweep …`.")
    if own.get("pack") and "array_parallelism" not in given:  # submitit's default would ask for many jobs
        del settings["at_once"]
    return {**settings, **own, "sbatch": sbatch | own.get("sbatch", {})}, tasks

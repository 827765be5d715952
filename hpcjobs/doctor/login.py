"""What can be checked without a job."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.control.plan import Plan
from hpcjobs.doctor import Check, judged
from hpcjobs.errors import SchedulerError
from hpcjobs.libraries import internals, versions
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.schedulers.slurm_commands import call
from hpcjobs.spec import places
from hpcjobs.spec.job import JobSpec

_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
_LOW_SPACE = 5 << 30


def check_slurm() -> Iterator[Check]:
    missing = [name for name in _COMMANDS if not shutil.which(name)]
    if missing:
        fix = "Run this on a login node, or load Slurm's module. `hpcjobs doctor --local` checks this machine alone."
        yield Check("slurm", "fail", f"{', '.join(missing)} not found", fix)
        return
    slurm = scheduler_named("slurm")
    try:
        slurm.node_kinds()
        yield Check("slurm", "ok", f"{call('sinfo', '--version').strip()}, cluster {slurm.cluster_name()}")
    except SchedulerError as error:
        yield Check(
            "slurm", "fail", f"the controller does not answer: {error}", "See `scontrol ping`; tell the help desk."
        )
        return
    try:
        call("sacct", "-nX", "-oJobID", "-Snow", timeout=20)
        yield Check("accounting", "ok", "sacct answers")
    except SchedulerError as error:
        yield Check("accounting", "warn", str(error), "Runs work without it, but `why` cannot tell who cancelled one.")


def _check_versions() -> Iterator[Check]:
    for name, version in versions.installed(versions.LIBRARIES).items():
        if text := versions.refusal(name, version) or versions.caution(name, version):
            library = versions.LIBRARIES[name]
            tested = f"{versions.dotted(library.oldest)} to {versions.dotted(library.newest)}"
            yield Check(name, "warn", text, f"If your scripts use it, prefer a version from {tested}.")


def _check_internals(spec: JobSpec) -> Iterator[Check]:
    """In a process of its own, as it imports torch. A rank checks those that need a compute node, or much time."""
    packages = [package for package in internals.TABLE if package not in ("deepspeed", "transformers", "accelerate")]
    command = in_job_environment(spec, [spec.python, "-m", "hpcjobs.libraries.internals", *packages])
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace").stdout
    checked = dict(re.findall(r"^checked (\S+): (.*)$", output, re.MULTILINE))
    for problem in dict.fromkeys(filter(None, checked.values())):
        what, _, fix = problem.partition(". Run ")
        yield Check("libraries", "fail", what, f"Run {fix}")
    if checked and not any(checked.values()):
        names = dict.fromkeys(package.partition(".")[0] for package in checked if package != "lightning_fabric")
        yield Check("libraries", "ok", f"{', '.join(names)} have all that hpcjobs relies on")


def check_login_node(planned: Plan) -> Iterator[Check]:
    spec, home = planned.spec, planned.run.home
    if spec.scheduler == "slurm":
        yield judged(
            "profile", spec.site, spec.site or "none for this cluster", "`hpcjobs init --site` writes one.", "warn"
        )
    if spec.python == sys.executable and not spec.container:
        try:
            found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning"))
            yield Check("packages", "ok", found)
            yield from _check_versions()
        except importlib.metadata.PackageNotFoundError as error:
            yield Check("packages", "fail", f"{error.name} is not installed", f"pip install {error.name}")
    if not spec.container:
        yield from _check_internals(spec)
    for name, folder in (("run folder", home), ("run index", places.index_folder())):
        try:
            files.write_text(trial := files.temporary_beside(folder / "trial"), "")
            trial.unlink()
        except OSError as error:
            yield Check(name, "fail", f"cannot write to {folder}: {error.strerror}", "Set `scratch` or HPCJOBS_HOME.")
            return
    if spec.scheduler == "slurm" and files.may_be_swapped(home):
        fix = "They could swap your runs' code for theirs while a job runs. Its owner can prevent that: `chmod +t`."
        yield Check("privacy", "warn", f"others may rename what is in a folder above {home}", fix)
    free = shutil.disk_usage(home).free
    in_home = spec.scheduler == "slurm" and home.is_relative_to(Path.home()) and "HPCJOBS_HOME" not in os.environ
    fix = "Checkpoints need a large disk: set `scratch` in your site profile."
    yield judged("run folder", free > _LOW_SPACE and not in_home, f"{home}, {words.size(free)} free", fix, "warn")

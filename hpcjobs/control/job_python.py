"""Make a project's own environment ready for a job, which needs hpcjobs in it."""

import os
import shutil
import subprocess
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.package import needed_packages
from hpcjobs.spec import interpreter
from hpcjobs.spec.job import JobSpec

FIND_MISSING = "import importlib.util as u, sys; print(); print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"


def ready_interpreter(spec: JobSpec) -> None:
    if spec.borrowed_packages is None:
        return
    if not os.path.exists(spec.python):
        _make_environment(spec)
    if os.access(spec.python, os.X_OK):
        _lend_packages(spec.python, Path(spec.borrowed_packages))


def _make_environment(spec: JobSpec) -> None:
    project = interpreter.uv_project(spec.script, spec.workdir)
    if project and spec.python == interpreter.uv_python(project):
        if not shutil.which("uv"):
            raise InputError(
                f"{project} is a uv project with no environment, and uv is not on the PATH. "
                "Run `uv sync` there, or name an interpreter with --set python=PATH."
            )
        # Here, since compute nodes often have no internet. stdout may have to hold nothing but JSON.
        if status := subprocess.run(["uv", "sync", "--frozen"], cwd=project, stdout=2).returncode:
            raise HpcjobsError(f"`uv sync --frozen` exited with status {status} in {project}, so nothing was queued.")
    # One outside the project may exist on compute nodes only, and set-up lines may make one.
    elif not spec.setup and any(map(Path(spec.python).is_relative_to, (spec.code, spec.workdir))):
        raise InputError(f"The interpreter {spec.python} does not exist; make its environment, or change `python`.")


def _lend_packages(python: str, folder: Path) -> None:
    """The folder is on the job's PYTHONPATH, so it must hold nothing that the environment has itself."""
    ours = needed_packages()
    command = [python, "-I", "-c", FIND_MISSING, *ours]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    missing = answer.stdout.splitlines()[-1].split() if answer.returncode == 0 and answer.stdout else []
    for name, place in ours.items():
        if name in missing:
            files.link(files.make_folder(folder) / name, place)
        elif answer.returncode == 0:
            (folder / name).unlink(missing_ok=True)

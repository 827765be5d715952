"""The command that starts a node's launcher, inside the job's container if it has one."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from hpcjobs import files, package
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec

# The image needs torch, but nothing of ours. It gets our copy of hpcjobs, and psutil if it has none.
# Runtimes let the image's variables win over the job's, so those are set again. The loader reads some only on exec.
_BOOTSTRAP = """\
import importlib.util as u, json, os, re, sys
ours, spare, run = sys.argv.pop(1), sys.argv.pop(1), sys.argv[1]
def prepend(name, entries):
    merged = [*entries, *os.environ.get(name, "").split(os.pathsep)]
    os.environ[name] = os.pathsep.join(dict.fromkeys(filter(None, merged)))
for name, text in json.load(open(run + "/spec.json"))["env"].items():
    is_search_path = name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
    if is_search_path or "${%s@job}" % name not in text:
        text = re.sub(r"\\$\\{(\\w+)@job\\}", lambda match: os.environ.get(match[1], ""), text)
        prepend(name, text.split(os.pathsep)) if is_search_path else os.environ.update({name: text})
prepend("PYTHONPATH", [ours] + [spare] * (not u.find_spec("psutil")))
os.execv(sys.executable, [sys.executable, "-m", "hpcjobs.launcher", *sys.argv[1:]])
"""


def launcher_command(run: RunFolder, spec: JobSpec, local_disk: str | None) -> tuple[list[str], list[str]]:
    """Return the command, and the options that srun needs for it."""
    if not spec.container:
        return [sys.executable, "-m", "hpcjobs.launcher"], []
    if not (ours := package.copy_in_use()):
        raise HpcjobsError(f"the container needs a copy of hpcjobs, and {run.package_copies} cannot be written")
    files.remove(run.container_packages)
    unneeded = shutil.ignore_patterns("__pycache__", "tests")
    shutil.copytree(Path(psutil.__file__).parent, run.container_packages / "psutil", ignore=unneeded)
    inside = [spec.container_python, "-c", _BOOTSTRAP, str(ours), str(run.container_packages)]
    mounts = _mounts(run, spec, local_disk)
    if (runtime := _runtime(spec)) == "pyxis":
        # Pyxis writes a registry as host#image.
        image = spec.container.removeprefix("docker://")
        image = (
            image.replace("/", "#", 1)
            if image != spec.container and "." in image.partition("/")[0] and "/" in image
            else image
        )
        options = {"image": image, "mounts": ",".join(mounts), "workdir": run.path}
        return inside, [f"--container-{name}={value}" for name, value in options.items()]
    # AMD's devices are visible as they are, and --rocm would put the host's libraries before the image's.
    is_amd = spec.device == "rocm" or os.path.exists("/dev/kfd")
    gpus = ["--nv"] if spec.gpus and spec.device != "cpu" and not is_amd else []
    binds = [word for mount in mounts for word in ("--bind", mount)]
    # Without --no-eval, the arguments pass through a shell. Singularity before 3.10 does not know it.
    verbatim = ["--no-eval"] if runtime == "apptainer" else []
    return [runtime, "exec", *verbatim, *gpus, *binds, "--pwd", str(run.path), spec.container, *inside], []


def _runtime(spec: JobSpec) -> str:
    if spec.container_runtime != "auto":
        wanted = [spec.container_runtime]
    else:
        wanted = ["pyxis"] if str(spec.container).endswith(".sqsh") else ["apptainer", "singularity", "pyxis"]
    for name in wanted:
        if shutil.which(name) or (
            name == "pyxis" and spec.scheduler == "slurm" and (len(wanted) == 1 or shutil.which("enroot"))
        ):
            return name
    raise HpcjobsError(
        f"the job has a container, but {' or '.join(wanted)} is not to be found; load its module in `setup`, "
        "or set container_runtime"
    )


def _mounts(run: RunFolder, spec: JobSpec, local_disk: str | None) -> list[str]:
    disks = [os.path.expandvars(spec.local_dir or ""), *map(os.environ.get, ("SLURM_TMPDIR", "L_SCRATCH")), local_disk]
    if spec.stage_in or spec.stage_out:  # Enroot's own /tmp is memory
        disks.append(tempfile.gettempdir())
    named = [text for text in spec.params.values() if os.path.isabs(text)]
    wanted = [run.home, spec.workdir, spec.code, spec.scratch, *spec.stage_in, *named, *disks]
    paths = sorted({Path(path) for path in wanted if path and os.path.exists(path)} - {Path("/")})
    outermost = [str(path) for path in paths if not set(path.parents).intersection(paths)]
    for path in outermost:
        if "," in path or ":" in path:
            raise HpcjobsError(f"a container cannot mount {path}, since it holds ',' or ':'; rename it")
    return [mount if ":" in mount else f"{mount}:{mount}" for mount in (*outermost, *spec.container_mounts)]

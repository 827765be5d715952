"""The programs that a job's shell finds in the place of a few of Slurm's and the system's. Most calls pass through."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from hpcjobs.node import requests
from hpcjobs.node.requests import Job
from hpcjobs.spec.directives import SBATCH, SRUN, Option, read_options
from hpcjobs.training.children import PARENT

MOST_ANSWERS = 100
_OF_THE_HOOK = (
    requests.JOB,
    "HPCJOBS_HOOK",
    "HPCJOBS_BIN",
    "HPCJOBS_LOCAL_DIR",
    "HPCJOBS_RUN_DIR",
    "PYTHONPATH",
    "BASH_ENV",
)
_OF_THE_SIZE = {"nodes", "ntasks", "ntasks-per-node", "gres", "gpus", "gpus-per-node", "cpus-per-task", "mem"}


def main() -> NoReturn:
    name, found_earlier, *args = sys.argv[1:]
    os.environ.pop("LD_LIBRARY_PATH")
    if libraries := os.environ.pop("HPCJOBS_LIBRARIES"):
        os.environ["LD_LIBRARY_PATH"] = libraries
    folders = os.environ.get("PATH", "").split(os.pathsep)
    others = os.pathsep.join(each for each in folders if not each.endswith("/shell/bin"))
    real = shutil.which(name, path=others) or found_earlier
    if job := requests.this_job():
        with contextlib.suppress(ValueError):  # the real one says what is wrong with its options
            args = {"sbatch": _sbatch, "scontrol": _scontrol, "srun": _srun, "date": _date, "mktemp": _mktemp}[name](
                job, real, args
            )
    if not real:
        print(f"{name}: command not found", file=sys.stderr)
        sys.exit(127)
    if name == "sbatch":
        _leave_the_job(others)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(real, [name, *args])


def _leave_the_job(path: str) -> None:
    """Another job that the shell submits is none of ours."""
    from hpcjobs import package

    entries = package.for_another_job(os.environ).get("PYTHONPATH", "").split(os.pathsep)
    ours = os.environ.get("HPCJOBS_HOOK")
    theirs = {"PYTHONPATH": os.pathsep.join(each for each in entries if each != ours), "PATH": path}
    theirs["BASH_ENV"] = os.environ.get("HPCJOBS_BASH_ENV", "")
    for name in _OF_THE_HOOK:
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in theirs.items() if value})


def _left_out(job: Job, what: str, answer: str = "") -> NoReturn:
    from hpcjobs.training.takeover.bookkeeping import tell

    tell(job, f"{what}. That was left out, as hpcjobs carries the run on by itself until the file has run to its end.")
    print(answer, end="")
    sys.exit(0)


def _sbatch(job: Job, real: str, args: list[str]) -> list[str]:
    from hpcjobs.runs.folder import RunFolder

    options, rest = read_options(args, SBATCH)
    run = RunFolder(Path(job["run"]))
    if rest and os.path.isfile(rest[0]) and (own := run.read_spec().shell_file):
        is_itself = os.path.realpath(rest[0]) == os.path.realpath(own)
        if is_itself or Path(rest[0]).read_bytes() in (run.shell_file.read_bytes(), run.batch_script.read_bytes()):
            lead = "" if any(each.name == "parsable" for each in options) else "Submitted batch job "
            _left_out(job, f"{os.path.basename(own)} submits itself again", f"{lead}{job['job_id']}\n")
    return args


def _scontrol(job: Job, real: str, args: list[str]) -> list[str]:
    ids = {job["job_id"], os.environ.get("SLURM_ARRAY_JOB_ID")}
    if any(word.startswith("requeue") for word in args) and not ids.isdisjoint(re.findall(r"\d+", " ".join(args))):
        _left_out(job, "The job requeues itself")
    if not real and re.fullmatch(r"show hostnames?( .*)?", " ".join(args)):
        print("localhost\n" * job["nodes"], end="")
        sys.exit(0)
    return args


def _as_at_first(job: Job, real: str, args: list[str], still_holds: Callable[[str], bool]) -> list[str]:
    """Names are made from its answer, so each call gets the one that it got in the first attempt."""
    from hpcjobs.training.takeover.bookkeeping import record_of

    if PARENT in os.environ:  # a script's calls would shift the count once it is skipped
        return args
    call = [os.path.basename(real), *args]
    with (record := record_of(job)).locked():
        rows = [row for row in record.rows("asked") if row["asked"] == call]
        if (number := sum(row["attempt"] == job["attempt"] for row in rows)) >= MOST_ANSWERS:
            return args
        text = next((row["text"] for row in rows if row["number"] == number), None)
        if not (text and still_holds(text.removesuffix("\n"))):
            if (answer := subprocess.run([real, *args], stdout=subprocess.PIPE)).returncode:
                sys.exit(answer.returncode)
            text = os.fsdecode(answer.stdout)
        record.write(asked=call, number=number, text=text)
    sys.stdout.buffer.write(os.fsencode(text))
    sys.exit(0)


def _date(job: Job, real: str, args: list[str]) -> list[str]:
    is_of_now = all(word.startswith(("+", "-I", "--iso", "--rfc", "-u", "--utc")) for word in args) and set(args) - {
        "-u"
    }
    return _as_at_first(job, real, args, lambda _: True) if is_of_now else args


def _mktemp(job: Job, real: str, args: list[str]) -> list[str]:
    letters = "".join(word for word in args if re.fullmatch(r"-[a-z]+|--d[a-z]*", word))

    def make_again(path: str) -> bool:
        with contextlib.suppress(OSError):
            if os.path.lexists(path) and os.lstat(path).st_uid == os.getuid():
                os.rename(path, f"{path}.before-attempt-{job['attempt']}")
            os.mkdir(path, 0o700) if "d" in letters else os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            return True
        return False

    return args if "u" in letters else _as_at_first(job, real, args, make_again)


def _srun(job: Job, real: str, args: list[str]) -> list[str]:
    from hpcjobs.runs.folder import RunFolder

    options, command = read_options(args, SRUN)
    spec, given = RunFolder(Path(job["run"])).read_spec(), {each.name: each.value or "" for each in options}
    counts = {name: int(match[0]) for name in _OF_THE_SIZE if (match := re.search(r"\d+$", given.get(name, "")))}
    nodes = counts.get("nodes") or job["nodes"]
    tasks = counts.get("ntasks-per-node") or -(-counts.get("ntasks", 0) // nodes)
    each, extra = job["processes"] or job["tasks"], []
    is_too_large = nodes > job["nodes"] or max(counts.get("gres", 0), counts.get("gpus-per-node", 0)) > job["gpus"]
    if spec.sized and (is_too_large or (tasks > 1 and job["processes"] and tasks != each)):
        from hpcjobs.training.takeover.bookkeeping import tell

        ours = 1 if tasks == 1 else each
        tell(job, f"srun asks for {nodes} x {tasks or each} tasks, and gets the job's {job['nodes']} x {ours}.")
        options, nodes, tasks = [each for each in options if each.name not in _OF_THE_SIZE], job["nodes"], ours
        extra = [f"--ntasks={nodes * tasks}", f"--ntasks-per-node={tasks}"]
    elif not tasks and not spec.is_batch_file:  # our own job has one task a node
        tasks = job["tasks"]
        extra = [f"--ntasks={nodes * tasks}", f"--ntasks-per-node={tasks}"]
    if spec.pack or (spec.scheduler == "local" and not spec.allocation):  # a real step would take its neighbours' GPU
        _emulate(job, command, min(nodes, counts.get("ntasks", nodes), job["nodes"]), tasks or job["tasks"])
    if not spec.is_batch_file and tasks > 1 and spec.cpus and not any(each.name == "cpus-per-task" for each in options):
        extra.append(f"--cpus-per-task={max(spec.cpus * spec.ranks_per_node // tasks, 1)}")
    if not (exported := given.get("export") or os.environ.get("SLURM_EXPORT_ENV", "ALL")).upper().startswith("ALL"):
        options.append(
            Option("export", ",".join([*([] if exported.upper() == "NONE" else [exported]), *_OF_THE_HOOK]), 0)
        )
    if not extra and exported.upper().startswith("ALL"):
        return args
    return [
        *extra,
        *(f"--{each.name}" + ("" if each.value is None else f"={each.value}") for each in options),
        *command,
    ]


def _emulate(job: Job, command: list[str], nodes: int, each: int) -> NoReturn:
    """For a run on this machine, or a packed one."""
    step = {"STEP_ID": os.getpid(), "STEP_NUM_NODES": nodes, "STEP_NUM_TASKS": nodes * each, "NTASKS": nodes * each}
    step |= {"NNODES": nodes, "NTASKS_PER_NODE": each}
    names = {"STEP_TASKS_PER_NODE": f"{each}(x{nodes})", "JOB_ID": job["job_id"], "NODELIST": "localhost"}
    tasks = []
    for node, local in (divmod(number, each) for number in range(nodes * each)):
        own = {"NODEID": node, "LOCALID": local, "PROCID": node * each + local}
        names["GTIDS"] = ",".join(str(node * each + number) for number in range(each))
        env = {f"SLURM_{name}": str(value) for name, value in {**step, **names, **own}.items()}
        try:
            tasks.append(subprocess.Popen(command, env={**os.environ, **env, requests.NODE: str(node)}))
        except OSError as error:
            sys.exit(f"srun: {command[0]}: {error.strerror}")
    sys.exit(max(status if (status := task.wait()) >= 0 else 128 - status for task in tasks))

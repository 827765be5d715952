"""The job's own command on the first node: a batch file, a wrapper or a launcher, and its environment."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from hpcjobs import package
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.launcher.commands import tools
from hpcjobs.node import requests
from hpcjobs.node.protocol import BATCH_VARIABLES
from hpcjobs.redaction import SECRETS
from hpcjobs.runs.commands import checksum
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import Appender, LogWriter
from hpcjobs.spec import places, programs, staging
from hpcjobs.spec.batch_file import TASK_COUNTS
from hpcjobs.spec.commands import SHELLS
from hpcjobs.spec.job import JobSpec, is_installed_program
from hpcjobs.training.children import HOOK, PARENT

SRUN_SECONDS = 5
_OF_A_STEP = ("SLURM", "SRUN_", "PMI_", "PMIX_")
_PRELUDE = package.INSTALLED / "launcher" / "commands" / "prelude.bash"
_ASSIGNMENT = re.compile(r"""\b(\w+)=["']?([^\s"'$`]+)""")


def environment(given: Mapping[str, str], spec: JobSpec, run: RunFolder, job: requests.Job) -> dict[str, str]:
    """Return the variables of the batch job, without those of the step in which the launcher runs."""
    env = {name: value for name, value in given.items() if not name.startswith(_OF_A_STEP)}
    env |= json.loads(env.pop(BATCH_VARIABLES, "{}")) | spec.shell_env
    env |= {name: text for name, text in given.items() if name in spec.env}
    # Scripts take these for a sign that srun has started them, and only our own job's request has brought them.
    unset = {"SLURM_STEP_ID", *(name for name, value in spec.shell_env.items() if not value)}
    unset |= set() if spec.is_batch_file else {*TASK_COUNTS, "SLURM_PROCID", "SLURM_LOCALID"}
    unset |= {PARENT, requests.LEFT_ALONE}  # of a run that has submitted this one
    env = {name: value for name, value in env.items() if name not in unset}
    if spec.is_batch_file and "SLURM_JOB_ID" not in env:
        tasks = spec.ranks_per_node
        counts = {"NNODES": job["nodes"], "JOB_NUM_NODES": job["nodes"], "NTASKS": tasks * job["nodes"]}
        counts |= {"NTASKS_PER_NODE": tasks, "CPUS_PER_TASK": spec.cpus or 1, "GPUS_ON_NODE": spec.gpus}
        names = {"JOB_ID": job["job_id"], "JOB_NAME": spec.name, "JOB_NODELIST": "localhost", "NODELIST": "localhost"}
        env |= {f"SLURM_{name}": str(value) for name, value in {**counts, **names}.items()}
    by_flags = {"SLURM_GPUS": spec.gpus * spec.nodes, "SLURM_GPUS_PER_TASK": max(spec.gpus // spec.ranks_per_node, 1)}
    env |= {name: str(count) for name, count in by_flags.items() if name in spec.shell_env}
    if spec.is_batch_file and spec.sized and spec.shell_env.get("SLURM_NTASKS"):
        env["SLURM_NTASKS"] = env["SLURM_NPROCS"] = str(spec.world_size)
    env |= {"HPCJOBS_RUN_DIR": str(run.path), "HPCJOBS_ATTEMPT": str(job["attempt"]), "HPCJOBS_SCRATCH": spec.scratch}
    env |= {"PWD": spec.workdir, "HPCJOBS_HOOK": HOOK, "HPCJOBS_BIN": str(run.shell_tools / "bin")}
    ours, found = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
    # A program that was named as the target is that of the job's environment. A shell file finds its own.
    env["PATH"] = os.pathsep.join([env["HPCJOBS_BIN"], *([found, ours] if spec.shell_file else [ours, found])])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [HOOK, env.get("PYTHONPATH")]))
    env["HPCJOBS_REAL"] = " ".join(filter(None, (shutil.which(name, path=found) for name in tools.OF_SLURM)))
    env |= {"HPCJOBS_BASH_ENV": env.get("BASH_ENV", ""), "BASH_ENV": re.sub(r"([$`\\])", r"\\\1", str(_PRELUDE))}
    job["inherited"] = [checksum(name, value) for name, value in env.items()]
    return env


class Shell:
    """`outputs` are the pipes to read, each with what takes its bytes."""

    def __init__(self, run: RunFolder, spec: JobSpec, attempt: int, appender: Appender) -> None:
        self._run, self._spec, self._appender = run, spec, appender
        self.name = os.path.basename(spec.shell_file or "".join(spec.command[-1:]) or spec.module or spec.script)
        self._pipes = [os.pipe() for _ in range(1 + ("error" in spec.streams))]
        self._logs = [LogWriter(run.shell_log(attempt), appender) for _ in self._pipes]
        self.inode = os.fstat(self._pipes[0][1]).st_ino
        self.outputs: dict[int, Callable[[bytes], None]] = {}
        self.pid: int | None = None  # while it runs
        self.status: int | None = None
        self._is_heard = True  # srun's complaints at its own end would only mislead

    def start(self, env: dict[str, str], with_restart_args: bool) -> None:
        spec, run = self._spec, self._run
        typed = [*spec.args, *(spec.restart_args if with_restart_args else [])]
        args = [staging.on_this_node(text, spec, run.id, env["HPCJOBS_LOCAL_DIR"]) for text in typed]
        paths = {name: Path(spec.workdir, _file_name(pattern, env, spec)) for name, pattern in spec.streams.items()}
        for (reader, _), log, name in zip(self._pipes, self._logs, ("output", "error"), strict=False):
            self.outputs[reader] = self._taker(log, paths.get(name))
        try:
            tools.install(run, env)
            with open(paths.get("input", os.devnull), "rb") as stdin:
                stdout, stderr = self._pipes[0][1], self._pipes[-1][1]
                self._process = subprocess.Popen(
                    [*self._command(env["PATH"]), *args],
                    cwd=spec.workdir,
                    env=env,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                )
        except OSError as error:
            raise HpcjobsError(f"{self.name} cannot be started: {error.strerror}: {error.filename}") from None
        finally:
            for _, writer in self._pipes:
                os.close(writer)
        self.pid, self._process.returncode = self._process.pid, 0  # the launcher reaps all its children at once

    def _taker(self, log: LogWriter, own_file: Path | None) -> Callable[[bytes], None]:
        def take(chunk: bytes) -> None:
            if self._is_heard:
                log.feed(chunk)
            if self._is_heard and own_file:
                self._appender(own_file, chunk.decode(errors="surrogateescape"))

        return take

    def _command(self, path: str) -> list[str]:
        spec = self._spec
        if not spec.shell_file:
            # A script that has turned out to start its own ranks has no command.
            is_a_command = is_installed_program(spec.script) and programs.console_script(str(spec.module))
            own = (
                [str(spec.module)]
                if is_a_command
                else ["python", *(["-m", spec.module] if spec.module else [spec.script])]
            )
            name, *rest = spec.command or own
            return [
                *([sys.executable] if name in ("python", "python3") else tools.command_for(self._run, name, path)),
                *rest,
            ]
        text = self._run.shell_file.read_bytes()
        for name, value in _ASSIGNMENT.findall(os.fsdecode(text)):
            SECRETS.add_variable(name, value)  # `set -x` would show it
        shell = os.path.basename(spec.command[0])
        if shell not in SHELLS:
            return [*spec.command, spec.shell_file if shell.startswith("python") else str(self._run.shell_file)]
        # The text is that of the submit, but $0 is the user's file, beside which a script looks for others.
        read, run = f"hpcjobs_text=$(cat {shlex.quote(str(self._run.shell_file))}) || exit", 'eval "$hpcjobs_text"'
        if shell == "bash" and b"BASH_SOURCE" in text:
            run = 'hpcjobs_source=$0; eval "${hpcjobs_text//BASH_SOURCE/hpcjobs_source}"'
            with ignoring(OSError):
                run = '. "$0"' if Path(spec.shell_file).read_bytes() == text else run
        # A login shell's profile may have changed BASH_ENV.
        first = [f"RANDOM={spec.seed}", f". {shlex.quote(str(_PRELUDE))}"] if shell == "bash" else []
        lines = [read, "export HPCJOBS_SHELL=$$", *first, run]
        options = [word for word in spec.command[1:] if word not in ("-", "--")]
        return [spec.command[0], *options, "-c", "; ".join(lines), spec.shell_file]

    def kill(self) -> None:
        """End the shell and those below it, so that none runs another line or a trap. `tee` and srun may finish."""
        if self.pid is None:
            return
        with ignoring(psutil.Error):
            top, shells = psutil.Process(self.pid), []
            top.suspend()
            for each in top.children(recursive=True):
                with ignoring(psutil.Error):
                    shells += [each] if os.path.basename(each.exe()) in SHELLS else []
            # Unless it has become the last command itself, which may be srun.
            shells += [top] if os.path.basename(top.exe()) != "srun" else []
            for each in shells:
                with ignoring(psutil.Error):
                    each.kill()
            top.send_signal(signal.SIGCONT)
        self.pid = None

    def end_steps(self) -> None:
        """The next attempt's would wait for their CPUs. srun takes its step with it if it is terminated, not killed."""
        self._is_heard, steps = False, []
        for each in psutil.Process().children(recursive=True):
            with ignoring(psutil.Error):
                if each.name() == "srun" and (each.parent() or each).name() != "srun":
                    steps.append(each)
        for each in (remaining := psutil.wait_procs(steps, SRUN_SECONDS / 10)[1]):  # most end with their callers
            with ignoring(psutil.Error):
                each.terminate()
        psutil.wait_procs(remaining, SRUN_SECONDS)

    def close(self) -> None:
        for log in self._logs:
            log.close()


def _file_name(pattern: str, env: Mapping[str, str], spec: JobSpec) -> str:
    """Fill in a pattern of sbatch's."""
    job, task = env.get("SLURM_JOB_ID", ""), env.get("SLURM_ARRAY_TASK_ID", "4294967294")
    known = {"j": job, "J": job, "A": env.get("SLURM_ARRAY_JOB_ID", job), "a": task, "n": "0", "t": "0", "s": "batch"}
    known |= {
        "%": "%",
        "x": spec.name.partition("/")[0],
        "u": places.user_name(),
        "N": os.uname().nodename.partition(".")[0],
    }

    def filled(match: re.Match[str]) -> str:
        text = known.get(match[2], match[0])
        return text.zfill(min(int(match[1] or 0), 10)) if match[2] in "jJAant" else text

    return pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%(\d*)(.)", filled, pattern)

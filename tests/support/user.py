"""Use hpcjobs as a person would: through its command, in a folder and a home of the test's own."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
DATA = ROOT.parent / "shared" / "data"


def real_data(name):
    if not (DATA / name).is_dir():
        pytest.skip(f"the data set {DATA / name} is not there; CONTRIBUTING.md says how to get it")
    return DATA / name


def needs_a_scaler_for_cpus():
    pytest.importorskip("torch", minversion="2.3", reason="older torch has a gradient scaler only for GPUs")


def until(condition, what, timeout=240):
    """Wait for something to become true, and return it."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        # A condition that runs a command would otherwise take a core from the job.
        time.sleep(min(max(0.1, 2 * (time.monotonic() - began)), 0.5))


def _event_lines(paths):
    lines = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a supervisor removes its reserve as it leaves
            lines += path.read_text().splitlines(True)
    return lines


class User:
    def __init__(self, folder, **env):
        self.folder = folder
        self.home = folder / "home"
        self.project = folder / "project"
        shutil.copytree(SCRIPTS, self.project, ignore=shutil.ignore_patterns("__pycache__"))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HPCJOBS_", "SLURM_", "SBATCH_"))}
        self.env = inherited | {
            "HPCJOBS_HOME": str(self.home),
            "HPCJOBS_DEVICE": "cpu",
            "XDG_CONFIG_HOME": str(folder / "config"),
            "HPCJOBS_SITES": str(folder / "sites"),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{name}_DIR": str(folder / "wandb-state") for name in ("CACHE", "CONFIG", "DATA")},
            **env,
        }
        self.on_slurm = "SLURM_CONF" in env
        # Local runs give way to the lab's, which have only seconds to save when they are preempted.
        self.command = [*([] if self.on_slurm else ["nice"]), sys.executable, "-m", "hpcjobs"]
        self._outs = 0
        self.only_on_disk = ["--set", "memory_checkpoints=off"]
        self.account = {}  # Popen's arguments for acting as someone else
        self.owner = None  # their user and group

    def without_torch(self):
        """Empty the project's scripts, or every launcher would import Lightning ahead of the ranks."""
        for script in self.project.rglob("*.py"):
            script.write_text("")
        return self

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def python(self, script, *args):
        return self.slurm(self.command[-3], script, *args)

    def slurm(self, *command):
        """Run one of Slurm's commands, or any other, as this user."""
        options = {"cwd": self.project, "env": self.env, "capture_output": True, "text": True, **self.account}
        result = subprocess.run(list(map(str, command)), **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run(self, *args, status=0, env=None, input=""):
        result = subprocess.run(
            [*self.command, *map(str, args)],
            cwd=self.project,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            input=input,
            **self.account,
        )
        assert "Traceback" not in result.stderr or args[0] == "rehearse", result.stderr
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def write(self, name, text):
        path = self.project / name
        self.make_folder(path.parent)
        path.write_text(text)
        return self.take(path)

    def make_folder(self, path):
        if not path.exists():
            self.make_folder(path.parent)
            path.mkdir()
            self.take(path)
        return path

    def take(self, path):
        """Make what the test has created this user's."""
        for each in (path, *path.rglob("*")) if self.owner else ():
            os.chown(each, *self.owner, follow_symlinks=False)
        return path

    def submit(self, target, *options, args=(), **env):
        [run] = self.submit_group(target, *options, args=args, **env)
        return run

    def submit_group(self, target, *options, args=(), **env):
        """Keyword arguments become environment variables, which scripts/probe.py reads."""
        self._outs += 1
        out = self.make_folder(self.folder / f"out-{self._outs}")
        # Tests that count the steps that are redone go by the disk, as copies to memory go by the clock.
        every = options[options.index("--checkpoint-every") + 1] if "--checkpoint-every" in options else None
        if (every.endswith("steps") if every else "faults" in env) and "memory_checkpoints" not in str(options):
            options = (*options, *self.only_on_disk)
        place = [] if self.on_slurm else ["--local"]
        env = {"OUT": str(out), **{name.upper(): str(value) for name, value in env.items()}}
        runs = json.loads(self.run("submit", target, *place, "--json", *options, "--", *args, env=env).stdout)
        return [Run(self, run["id"], Path(run["dir"]), out, env, run["label"]) for run in runs]

    def processes(self):
        """Return what is running on this user's behalf, on this machine and on the lab's nodes.

        Read each one's `info`, as it may have ended by the time that it is asked again.
        """
        found = []
        for process in psutil.process_iter():
            try:
                if (environ := process.environ()).get("HPCJOBS_HOME") == str(self.home):
                    process.info = {"environ": environ, "cmdline": process.cmdline()}
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def end_everything(self):
        folders = [*self.home.glob("runs/*/events"), *self.home.glob("sweeps/*/*/workers/*/events")]
        events = (
            "".join(_event_lines(path for each in folders for path in each.glob("*.jsonl"))) if self.on_slurm else ""
        )
        if jobs := set(re.findall(r'"job_id": "(\d+)"', events)):
            subprocess.run(["scancel", "--quiet", *jobs], env=self.env, capture_output=True)
        for process in [] if self.on_slurm else self.processes():
            try:
                process.kill()
            except psutil.Error:
                continue


class Run:
    def __init__(self, user, run_id, folder, out, env, label=""):
        self.user, self.id, self.folder, self.out, self.env, self.label = user, run_id, folder, out, env, label

    def status(self):
        return json.loads(self.user.run("status", self.id, "--json").stdout)[0]

    def why(self):
        return self.user.json("why", self.id)

    def logs(self, *options):
        return self.user.run("logs", self.id, *options).stdout

    def wait(self, state="completed", timeout=400):
        result = self.user.run("wait", self.id, "--timeout", timeout, status=None)
        status = self.status()
        job_logs = "".join(path.read_text() for path in self.folder.glob("logs/job-*.log"))
        assert status["state"] == state, f"{status}\n{self.logs()[-6000:]}\n{job_logs[-3000:]}"
        assert result.returncode == (0 if state == "completed" else 1)
        return status

    def resume(self, *options, **env):
        env = self.env | {name.upper(): str(value) for name, value in env.items()}
        return self.user.run("resume", self.id, *options, env=env)

    def events(self, kind):
        lines = _event_lines(self.folder.glob("events/*.jsonl"))
        events = [json.loads(line) for line in lines if line.endswith("}\n") and line.count('{"format"') == 1]
        return sorted((event for event in events if event["event"] == kind), key=lambda event: event["time"])

    def causes(self):
        return [event["cause"] for event in self.events("attempt_ended")]

    @property
    def step(self):
        """Cheaper to poll than `status`."""
        return max(
            (json.loads(path.read_text())["step"] for path in self.folder.glob("attempts/*/progress.json")), default=0
        )

    @property
    def job_id(self):
        return self.events("allocation_started")[-1]["job_id"]

    def records(self, kind=None, rank=0):
        """Return what scripts/probe.py recorded on a rank, over all attempts."""
        path = self.out / f"rank-{rank}.jsonl"
        lines = path.read_text().splitlines(True) if path.exists() else []
        records = [json.loads(line) for line in lines if line.endswith("\n")]
        return [record for record in records if kind in (None, record["kind"])]

    def until(self, condition, what):
        def holds():
            value = condition()
            assert value or len(self.events("ended")) <= len(self.events("resumed")), f"no {what}:\n{self.logs()}"
            return value

        return until(holds, what)

    def until_training(self, attempt=1, batches=3):
        def trained():
            return sum(record["attempt"] == attempt for record in self.records("batch")) >= batches

        self.until(trained, f"training in attempt {attempt}")

    def supervisor(self):
        commands = {process: process.info["cmdline"] for process in self.user.processes()}
        [process] = [each for each, its in commands.items() if "hpcjobs.supervisor" in its and "--watchdog" not in its]
        return process

    def rank_pid(self, rank):
        return self.records("process", rank)[-1]["pid"]

    def story(self, rank=0):
        """Return all that must be the same with and without interruptions."""
        kept = [record for record in self.records(rank=rank) if record["kind"] not in ("process", "result")]
        return [{key: value for key, value in record.items() if key not in ("attempt", "time")} for record in kept]

    def result(self, rank=0):
        """Return the state at the end of each fit, as the last attempt to get there saw it."""
        results = {record["name"]: record["state"] for record in self.records("result", rank)}
        assert results, "the script recorded no result"
        return results


def assert_identical(run, straight, ranks, every_batch=True):
    for rank in range(ranks):
        if every_batch:
            assert run.story(rank) == straight.story(rank), f"rank {rank}"
        assert run.result(rank) == straight.result(rank), f"rank {rank}"


def stand_ins(user, **scripts):
    """Return an environment in which these shell scripts come before the real commands, which they call as $REAL."""
    folder = user.folder / f"bin-{len(list(user.folder.glob('bin-*')))}"
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\nREAL={shutil.which(name)}\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{user.env['PATH']}"}


def with_transformers(major, env=os.environ):
    """Return the variables under which a script has that major version, which `make test` installs apart."""
    folder = ROOT / ".venv" / f"transformers-{major}"
    if not folder.is_dir() and (major == 4 or not importlib.util.find_spec("transformers")):
        pytest.skip(f"`make test` installs transformers {major}")
    path = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

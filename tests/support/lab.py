"""The lab cluster: a real Slurm with three nodes, on this machine."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from support.accounts import FIRST, python
from support.user import ROOT, until

SCRIPT = ROOT / "tests" / "lab" / "cluster"
KINDS = {
    "gang": {"LAB_GANG": "1"},
    "default-timeouts": {"LAB_TIMEOUTS": "default"},
    "site": {"LAB_SITE": "1"},
    "limits": {"LAB_LIMITS": "1"},
}


def why_unavailable():
    if os.geteuid() != 0:
        return "the Slurm tests need root, to start the lab cluster"
    if missing := [name for name in ("slurmctld", "slurmdbd", "munged", "mariadbd", "ip") if not shutil.which(name)]:
        return (
            f"the Slurm tests need {', '.join(missing)}: apt install slurm-wlm slurmdbd munge mariadb-server iproute2"
        )
    return None if python() else "the Slurm tests need a Python, and a checkout, that ordinary accounts can read"


class Lab:
    def __init__(self):
        self.tracking = None
        self.env = {}

    def control(self, *arguments):
        # The daemons would hold a pipe open for ever.
        env = os.environ | KINDS.get(self.tracking, {"LAB_PROCTRACK": self.tracking or ""})
        subprocess.run([SCRIPT, *arguments], env=env, check=True, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL)

    def ensure(self, tracking):
        """Have an idle cluster with this kind of process tracking, or one of the other `KINDS`."""
        if tracking != self.tracking:
            self.tracking = tracking
            self.control("up")
            exports = subprocess.check_output([SCRIPT, "env"], text=True).split()[1:]
            self.env = dict(export.split("=", 1) for export in exports)
        until(lambda: self.slurm("sinfo", "-h", "-pbatch", "-tidle", "-o%D").strip() == "3", "an idle cluster")

    def clear(self):
        """A test that has failed may have left jobs, whose ends may queue more."""

        def is_empty():
            if jobs := self.slurm("squeue", "-h", "-tPD,R,S", "-o%i", check=False).split():
                self.slurm("scancel", "--quiet", *jobs, check=False)
            return not jobs

        until(is_empty, "an empty queue", timeout=60)

    def slurm(self, *command, check=True):
        result = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def pid_of(self, node):
        return (self.folder / f"slurmd-{node}.pid").read_text().strip()

    def on_node(self, node, *command):
        return subprocess.check_output(
            ["nsenter", "--target", self.pid_of(node), "--mount", *map(str, command)], text=True
        )

    @contextlib.contextmanager
    def read_only(self, node, folder):
        """Break one node's view of a shared folder."""
        self.on_node(node, "mount", "--bind", "-o", "ro", folder, folder)
        try:
            yield
        finally:
            self.on_node(node, "umount", "--lazy", folder)

    @contextlib.contextmanager
    def dead(self, node, how="power-off"):
        self.control(how, node)
        try:
            yield
        finally:
            self.control("plug-node" if how == "unplug-node" else "start-node", node)

    def is_down(self, node):
        return "State=DOWN" in self.slurm("scontrol", "show", "node", node)

    @contextlib.contextmanager
    def controller_away(self):
        controller = psutil.Process(int(self.folder.joinpath("slurmctld.pid").read_text()))
        self.slurm("scontrol", "shutdown", "slurmctld")
        until(lambda: not controller.is_running() or controller.status() == "zombie", "the controller to leave")
        try:
            yield
        finally:
            self.control("start-controller")

    @contextlib.contextmanager
    def submit_limit(self, jobs):
        """Let the researcher have only so many jobs."""

        def set_to(value, shown):
            self.slurm("sacctmgr", "-i", "modify", "user", FIRST, "set", f"MaxSubmitJobs={value}")
            known = ["scontrol", "show", "assoc_mgr", f"users={FIRST}", "flags=assoc"]
            until(
                lambda: f" MaxSubmitJobs={shown}" in self.slurm(*known).partition(f"UserName={FIRST}")[2], "the limit"
            )

        set_to(jobs, jobs)
        try:
            yield
        finally:
            set_to(-1, " ")

    @property
    def folder(self):
        return Path(self.env["SLURM_CONF"]).parent

    def queue(self):
        return self.slurm("squeue", "-h", "-o%i %T").splitlines()

    def preempt(self, seconds=0):
        """Take every GPU with an urgent job."""
        urgent = "--qos=high" if self.tracking == "site" else "--partition=urgent"
        command = ["sbatch", "--parsable", urgent, "-N3", "--gpus-per-node=4", "-o/dev/null", "-D/"]
        return self.slurm(*command, "--wrap", f"sleep {seconds}").strip()

"""A laptop without Slurm, and a real sshd on loopback, behind which a `User` has the cluster."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.user import until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@contextlib.contextmanager
def laptop_of(user):
    if os.geteuid() != 0 or not (SSHD and shutil.which("ssh") and shutil.which("rsync")):
        reason = "these tests need root, and: apt install openssh-server openssh-client rsync"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    # pytest's own folders are too long for a socket.
    with tempfile.TemporaryDirectory(prefix="a laptop ") as home:
        laptop = Laptop(user, Path(home))
        try:
            yield laptop
        finally:
            laptop.drop_connection()
            laptop.server.terminate()
            laptop.server.wait()


class Laptop:
    def __init__(self, user, home):
        self.user, self.home, self.project = user, home, home / "my project"
        self.project.mkdir()
        self.keys, self.cluster_home = user.folder / "ssh", user.folder / "cluster-home"
        self.keys.mkdir()
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", self.keys / name], check=True)
        port = self._start_server()
        (self.keys / "known").write_text(f"[127.0.0.1]:{port} {(self.keys / 'host.pub').read_text()}")
        self.config = self.keys / "config"
        self.config.write_text(
            f"Host cluster\nHostName 127.0.0.1\nPort {port}\nIdentityFile {self.keys}/user\nIdentitiesOnly yes\n"
            f"IdentityAgent none\nUserKnownHostsFile {self.keys}/known\n"
        )
        # All that the laptop has. ssh looks for its config in the account's home, whatever $HOME says.
        self.programs = user.folder / "laptop-bin"
        program(self.programs / "ssh", f'exec {shutil.which("ssh")} -F {self.config} "$@"')
        for name in ("git", "rsync", "false"):
            (self.programs / name).symlink_to(shutil.which(name))
        self.env = {"PATH": str(self.programs), "HOME": str(home), "LANG": "C.UTF-8", "HPCJOBS_HOST": "cluster"}
        self.command = [sys.executable, "-m", "hpcjobs"]

        program(self.cluster_home / "bin/hpcjobs", f'exec {shlex.join(user.command)} "$@"')
        (self.cluster_home / ".bash_profile").write_text("echo Welcome to the cluster\n")
        self.setup = self.cluster_home / ".config/hpcjobs/remote.sh"
        self.setup.parent.mkdir(parents=True)
        exported = user.env | {"PATH": f"{self.cluster_home}/bin:{user.env['PATH']}"}
        names = [name for name in exported if name.startswith(("HPCJOBS_", "SLURM_", "WANDB_", "XDG_", "PATH"))]
        self.setup.write_text("".join(f"export {name}={shlex.quote(exported[name])}\n" for name in names))
        user.take(self.cluster_home)

    def _start_server(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        os.makedirs("/run/sshd", exist_ok=True)
        (self.keys / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {self.keys}/host\nAuthorizedKeysFile {self.keys}/user.pub\n"
            f"StrictModes no\nPidFile none\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM no\n"
            f"SetEnv HOME={self.cluster_home}\n{self._as_the_user()}"
        )
        self.log = self.keys / "log"
        self.log.touch()
        self.server = subprocess.Popen([SSHD, "-D", "-f", self.keys / "sshd_config", "-E", self.log])
        until(lambda: "Server listening" in self.log.read_text() or self.server.poll() is not None, "sshd")
        assert self.server.poll() is None, self.log.read_text()
        return port

    def _as_the_user(self):
        """The lab's accounts have no shell to log in to."""
        if not self.user.owner:
            return ""
        (uid, gid), name = self.user.owner, self.user.env["USER"]
        become = f"setpriv --reuid={uid} --regid={gid} --clear-groups env USER={name} LOGNAME={name}"
        return f'ForceCommand cd && exec {become} bash -c "$SSH_ORIGINAL_COMMAND"\n'

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    @property
    def copy(self):
        [folder] = self.user.home.glob("projects/*")
        return folder

    def drop_connection(self):
        """Kill the server's end, and wait until the laptop's has noticed."""
        for connection in psutil.Process(self.server.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (connection, *(child for child in connection.children() if "sshd" in child.name())):
                    each.kill()
        until(lambda: not any(path.is_socket() for path in self.home.glob(".ssh/*")), "the connection to end")

    def write(self, name, text=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def git(self, *args):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *args]
        return subprocess.check_output(command, cwd=self.project, env=self.env, text=True).strip()

    def start(self, *args, folder=".", env=None, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [*self.command, *map(str, args)]
        return subprocess.Popen(command, cwd=self.project / folder, env=self.env | (env or {}), text=True, **streams)

    def run(self, *args, status=0, **options):
        process = self.start(*args, **options)
        result = subprocess.CompletedProcess(args, 0, *process.communicate())
        assert "Traceback" not in result.stderr and process.returncode == status, result.stdout + result.stderr
        return result


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)

"""A folder as each host would see it on NFS or Lustre, by the model in lab/netfs.py. Tests see the server's disk."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.user import ROOT, until

HOSTS = ("login", "n1", "n2", "n3")


class NetworkFolder:
    def __init__(self, lab, person, folder):
        """The user's commands run on the host `login` from now on."""
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            pytest.skip("the model of a network file system needs /dev/fuse")
        self._lab, self._person, self._folder = lab, person, folder
        self._state = person.folder.with_name(f"{person.folder.name}-netfs")
        self._clients, self._command, self._account = {}, person.command, person.account
        self._state.mkdir()
        person.make_folder(folder)

    def __enter__(self):
        for host in HOSTS:
            self.attach(host)
        return self

    def __exit__(self, *_):
        for host in HOSTS:
            self.set(host)
        self._person.end_everything()
        for host in HOSTS:
            self._detach(host)
        self._person.command, self._person.account = self._command, self._account

    def attach(self, host):
        """Give a host a new client, with empty caches."""
        self._detach(host)
        (ready := self._state / f"{host}.pid").unlink(missing_ok=True)
        enter = ["unshare", "--mount"] if host == "login" else ["nsenter", "--mount", "-t", self._lab.pid_of(host)]
        client = [sys.executable, ROOT / "tests/lab/netfs.py", host, self._folder, self._state]
        self._clients[host] = process = subprocess.Popen([*enter, *client], cwd="/")
        until(lambda: ready.exists() or process.poll() is not None, "the mount")
        assert process.poll() is None
        if host == "login":
            ids = [f"--reuid={self._account['user']}", f"--regid={self._account['group']}", "--clear-groups"]
            there = ["nsenter", "--mount", "-t", str(process.pid), "setpriv", *ids, "env", "-C", self._person.project]
            self._person.command, self._person.account = [*there, *self._command], {}

    def _detach(self, host):
        if process := self._clients.pop(host, None):
            subprocess.run(["nsenter", "--mount", "-t", str(process.pid), "umount", "--lazy", self._folder])
            process.kill()
            process.wait()

    def set(self, host, **options):
        """Return once the host's client follows these options, which netfs.py lists."""
        (self._state / "next").write_text(text := json.dumps(options))
        (self._state / "next").replace(self._state / f"{host}.json")
        taken = self._state / f"{host}.taken"
        until(lambda: self._clients[host].poll() is not None or taken.read_text() == text, "the client")

    def kill_node(self, node):
        """Kill it, and bring it back with a new client once Slurm has missed it."""
        lab = self._lab

        def state():
            return lab.slurm("scontrol", "show", "node", node).partition("State=")[2].split()[0]

        lab.control("kill-node", node)
        # Not by sinfo, which shows a node that is both drained and down as `drained*`.
        until(lambda: "DOWN" in state(), "Slurm to miss the node")
        # The run may have excluded the spare node by now, and need this one back.
        lab.slurm("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=mounting")
        lab.control("start-node", node)
        until(lambda: psutil.pid_exists(int(lab.pid_of(node) or 0)) and "*" not in state(), "the node")
        self.attach(node)
        if "DRAIN" in state():
            lab.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")

    def crash(self, host):
        """Lose what a Lustre client has written lately without fsync."""
        self._clients[host].send_signal(signal.SIGUSR1)

    def calls(self, host):
        """Return the host's calls to the server since the last time that this was asked."""
        with (self._state / f"{host}.calls").open("r+") as file:
            lines = file.read().splitlines()
            file.truncate(0)
        return lines

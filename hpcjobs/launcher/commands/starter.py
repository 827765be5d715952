"""A command's ranks on one node start from one process of the command's own Python, which imports torch for all.

It then exits, which makes them children of the launcher.
"""

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.launcher import forking
from hpcjobs.node import processes, requests
from hpcjobs.node.rank_config import RankConfig

# What a launcher may add to the environment that torch reads as it loads.
_READ_ON_IMPORT = ("OMP_", "MKL_", "LD_", "PYTHON", "CUDA_VISIBLE")


class Starter:
    """The launcher's end."""

    def __init__(self, python: Sequence[str], env: Mapping[str, str], preload: list[str], folder: str) -> None:
        self._python, self._env = list(python), dict(env)
        self._connection, theirs = socket.socketpair()
        command = [*python, "-m", requests.STARTER, str(theirs.fileno()), *preload]
        # Held back until the rank has handlers of its own.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
        try:
            self._process = subprocess.Popen(command, env=env, cwd=folder, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()
        self._process.returncode = 0  # the launcher reaps all its children at once

    def fits(self, python: Sequence[str], env: Mapping[str, str]) -> bool:
        names = (name for name in {*env, *self._env} if name.startswith(_READ_ON_IMPORT))
        return list(python) == self._python and all(env.get(name) == self._env.get(name) for name in names)

    def start(self, ranks: Sequence[tuple[dict[str, Any], list[int]]]) -> list[int] | None:
        """Return the ranks' processes, or None if it has died. This waits for its imports."""
        with self._connection, ignoring(OSError):
            for rank, descriptors in ranks:
                requests.send(
                    self._connection, {**rank, "unset": list(self._env.keys() - rank["env"].keys())}, descriptors
                )
            self._connection.shutdown(socket.SHUT_WR)
            pids: list[int] | None = requests.receive(self._connection)[0]
            return pids
        return None

    def dismiss(self) -> None:
        self._connection.close()
        with ignoring(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL)


def _serve(connection: socket.socket) -> tuple[dict[str, Any], dict[int, int]]:
    """This returns only in a newly forked rank."""
    pids: list[int] = []
    while (message := requests.receive(connection))[0]:
        if (pid := os.fork()) == 0:
            connection.close()
            return message
        pids.append(pid)
        for descriptor in message[1].values():
            os.close(descriptor)
    with ignoring(OSError):
        requests.send(connection, pids)
    os._exit(0)


def _become_rank(rank: dict[str, Any], descriptors: dict[int, int], starter: int) -> RankConfig:
    """Take on all that the process which handed the script over had inherited."""
    files = {int(number): given for number, given in rank["files"].items()}
    moved = {given: fcntl.fcntl(own, fcntl.F_DUPFD, max(files) + 1) for given, own in descriptors.items()}
    for own in descriptors.values():
        os.close(own)
    for number, given in files.items():
        os.dup2(moved[given], number)
    for given in set(files.values()):
        os.close(moved[given])
    for name in rank["unset"]:
        os.environ.pop(name, None)
    os.environ.update(rank["env"])
    os.umask(rank["umask"])
    for name, (soft, hard) in rank["limits"].items():
        with ignoring(OSError, ValueError):
            resource.setrlimit(getattr(resource, name), (soft, hard))
    processes.raise_open_files_limit()
    with ignoring(OSError):
        os.sched_setaffinity(0, rank["cpus"] or os.sched_getaffinity(0))
    os.chdir(rank["cwd"])
    while os.getppid() == starter:
        time.sleep(0.001)
    processes.die_with_parent()
    return RankConfig.from_json(rank["config"]).renumbered(moved)


if __name__ == "__main__":
    from hpcjobs.training.run_script import run_rank

    if sys.argv[2:]:
        forking.preload(sys.argv[2:])
    this = os.getpid()
    sys.exit(run_rank(_become_rank(*_serve(socket.socket(fileno=int(sys.argv[1]))), this)))

"""A process that imports torch once, and forks a launcher for each packed run that would have imported the same."""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.launcher import forking, rank_variables
from hpcjobs.launcher.devices import Devices, choose_devices
from hpcjobs.node import processes
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec

# Each rank would import it for its first fit.
_ENGINE = "hpcjobs.training.resume.engine"


class _Needs(NamedTuple):
    """Beside the job's variables, what a run has a say in before its script starts."""

    threads: str
    frameworks: list[str]  # to import ahead
    device: str


def _prepare(run: RunFolder, spec: JobSpec) -> _Needs:
    """Do to this process what the run's launcher would, up to the imports."""
    code = CodeSnapshot(run, spec)
    rank_variables.prepare_environment(run, spec, run.path)
    rank_variables.prepare_for_torch(run, spec, rank_variables.Layout(0, 1, spec.ranks_per_node, True), code)
    frameworks = code.frameworks if forking.may_fork(spec.start_method, code.script) else []
    return _Needs(os.environ["OMP_NUM_THREADS"], frameworks, spec.device)


@contextlib.contextmanager
def _undone() -> Iterator[None]:
    environment, path = dict(os.environ), list(sys.path)
    yield
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path


def await_request(first: RunFolder, descriptor: int) -> Devices | None:
    """This returns only in a newly forked launcher, with the devices if they are known."""
    processes.die_with_parent()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # each launcher hears for itself
        signal.signal(number, lambda *_: None)
    spec, needs, devices, set_by_imports = first.read_spec(), None, None, {}
    with _undone(), ignoring(HpcjobsError, OSError):  # each launcher will meet the same error, and report it
        if not spec.command:
            wanted, before = _prepare(first, spec), dict(os.environ)
            if wanted.frameworks:
                forking.preload([*wanted.frameworks, _ENGINE])
            set_by_imports = dict(os.environ.items() - before.items())
            # A project may have its own copy of a framework, and each run has its own snapshot of that.
            paths = (
                str(vars(module).get("__file__"))
                for module in list(sys.modules.values())
                if hasattr(module, "__dict__")
            )
            needs = None if any(path.startswith(f"{first.code}/") for path in paths) else wanted
            found, may_fork = choose_devices(spec, spec.ranks_per_node, bool(wanted.frameworks))
            devices = found if may_fork or not wanted.frameworks else None
    requests = socket.socket(fileno=descriptor)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        processes.reap()
        if not message:
            with ignoring(ChildProcessError):  # they would die with us
                while True:
                    os.wait()
            os._exit(0)
        if os.fork() == 0:
            break
        for each in descriptors:
            os.close(each)
    requests.close()
    command = _take_over(message, descriptors)
    run = RunFolder(Path(command[-3]))
    os.chdir(run.path)
    is_ready = False
    with _undone(), ignoring(HpcjobsError, OSError):
        is_ready = needs is not None and _prepare(run, run.read_spec()) == needs
    if not is_ready:
        os.execv(command[0], command)
    os.environ.update(set_by_imports)
    sys.argv[1:], sys.path[0] = command[-3:], str(run.path)
    return devices


def _take_over(message: bytes, descriptors: list[int]) -> list[str]:
    """Become what the supervisor would have started. Return its command."""
    *streams, reply = descriptors
    for number, each in enumerate(streams):
        os.dup2(each, number)
    os.write(reply, str(os.getpid()).encode())
    for each in descriptors:
        os.close(each)
    request = json.loads(message)
    os.environ.update(request["env"])
    return list(request["command"])

"""A process that has handed its script over stands in for it: it waits, and then exits as the script did.

It gets no answer after an interruption, so nothing that follows it in the shell sees a half-trained model.
"""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from hpcjobs.errors import HpcjobsError
from hpcjobs.node import requests
from hpcjobs.node.requests import Job, Result, Run
from hpcjobs.training.children import PARENT

CONNECT_SECONDS = 20  # another node's launcher may be a little behind
_OF_MPIRUN = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_RANK", "PALS_RANKID")


class LeftAlone(Exception):
    """The command runs as it is. Its text says why."""


class Tasks(NamedTuple):
    """This process's place among those that srun has started for one command."""

    step: str | None = None
    node: int | None = 0
    nodes: int = 1
    task: int = 0
    tasks: int = 1


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the interpreter with its options, and its script or module with the arguments, if it has one."""
    python, rest = list(words[:1]), list(words[1:])
    while rest and rest[0].startswith("-"):
        match = re.fullmatch(r"-([bBdEIOPqRsSuv]*)(?:([mWX])(.*))?", rest.pop(0), re.DOTALL)
        if not match or match[0] == "-" or (match[2] and not (match[3] or rest)):
            return python, []
        python += [f"-{match[1]}"] if match[1] else []
        value = [f"-{match[2]}", match[3] or rest.pop(0)] if match[2] else []
        if match[2] == "m":
            return python, [*value, *rest]
        python += value
    return python, rest


def tasks_of_step() -> Tasks:
    env = os.environ
    if any(name in env for name in _OF_MPIRUN):
        raise LeftAlone("mpirun has started it. `srun python` is taken over")
    if "SLURM_STEP_ID" not in env:
        return Tasks()
    nodes, task = int(env["SLURM_STEP_NUM_NODES"]), int(env["SLURM_LOCALID"])
    each, node = int(env["SLURM_STEP_NUM_TASKS"]) // nodes, int(env["SLURM_NODEID"])
    is_even = re.fullmatch(rf"{each}(\(x{nodes}\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    if not is_even or env["SLURM_GTIDS"] != ",".join(str(node * each + number) for number in range(each)):
        raise LeftAlone("srun has not given each node an equal block of its tasks")
    return Tasks(env["SLURM_STEP_ID"], node, nodes, task, each)


def connect(job: Job) -> socket.socket:
    deadline = time.monotonic() + CONNECT_SECONDS
    while (connection := socket.socket(socket.AF_UNIX)).connect_ex(
        requests.address(job, os.environ.get(requests.NODE, ""))
    ):
        connection.close()
        if time.monotonic() > deadline:
            raise LeftAlone("it cannot reach hpcjobs on its node")
        time.sleep(0.05)
    with contextlib.suppress(OSError):
        if os.path.samefile(f"/proc/{requests.peer_of(connection)}/root", "/"):
            return connection
    connection.close()
    raise LeftAlone("it runs in a container of its own. With the setting `container`, the whole job runs in one")


def caller() -> str:
    return f"{os.uname().nodename}:{os.getpid()}"


def run(
    job: Job,
    python: list[str],
    words: list[str],
    env: dict[str, str],
    place: Tasks,
    each: int | None = None,
    adds: dict[str, str] | None = None,
    spreads: bool = False,
) -> int:
    """Have the launchers run a script, and return its exit status. `Run` explains the arguments."""
    descriptors = _open_descriptors()
    with connect(job) as connection, _reporting(connection):
        command = None
        if place.task == 0 and (_is_on_first_node(job) if place.node is None else place.node == 0):
            from hpcjobs.training.takeover.bookkeeping import Command

            command = Command(job, words, env, is_under_srun=place.step is not None)
        limits = {
            name: list(resource.getrlimit(getattr(resource, name))) for name in dir(resource) if "RLIMIT_" in name
        }
        os.umask(umask := os.umask(0o077))
        request = Run(
            kind="run",
            caller=caller(),
            python=python,
            words=words,
            env=env,
            cwd=os.getcwd(),
            umask=umask,
            limits=limits,
            cpus=sorted(os.sched_getaffinity(0)),
            step=place.step,
            node=place.node,
            nodes=place.nodes,
            task=place.task,
            tasks=place.tasks,
            each=each,
            adds=adds or {},
            spreads=spreads,
            decision=command.begin() if command else None,
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        requests.send(connection, request, descriptors)
        result = await_result(connection)
        if result.get("is_left_alone"):
            raise LeftAlone("only some of srun's tasks run it")
        if command:
            with contextlib.suppress(OSError):  # then it runs again
                command.end(result)
    return result["status"]


@contextlib.contextmanager
def _reporting(connection: socket.socket) -> Iterator[None]:
    """After an error of ours the script must not run, nor the shell go on. A rank must not record our files."""
    wrappers = sys.modules.get("hpcjobs.training.script_files.wrappers")
    try:
        with wrappers.unwatched() if wrappers else contextlib.nullcontext():
            yield
    except (HpcjobsError, OSError) as error:
        requests.send(connection, {"kind": "failed", "detail": str(error)})
        await_result(connection)


def _is_on_first_node(job: Job) -> bool:
    return (os.environ.get(requests.NODE, "0"), os.environ.get("SLURMD_NODENAME", "")) == ("0", job["first_host"])


def await_result(connection: socket.socket) -> Result:
    """A signal is passed on. The launcher knows whether it is Slurm's."""
    before, is_a_rank = {}, json.loads(os.environ.get(PARENT, "{}")).get("pid") == os.getpid()
    with contextlib.suppress(ValueError):  # in a thread
        for number in () if is_a_rank else (signal.SIGTERM, signal.SIGUSR1):
            before[number] = signal.signal(number, lambda *_: requests.send(connection, {"kind": "signal"}))
    result: Result | None = requests.receive(connection)[0]
    if result is None:  # the attempt is over
        os.kill(os.getpid(), signal.SIGKILL)
    for number, handler in before.items():
        signal.signal(number, handler)
    return result or {}


def _open_descriptors() -> list[int]:
    """Return those that a program would inherit, such as the pipe of `<(...)`."""
    found = []
    for number in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            found += (
                [number]
                if os.get_inheritable(number) and (number < 3 or "memfd:" not in os.readlink(f"/proc/self/fd/{number}"))
                else []
            )
    return found[:32]


def leave_alone(job: Job, words: Sequence[str], why: LeftAlone) -> None:
    if requests.LEFT_ALONE in os.environ:
        return
    os.environ[requests.LEFT_ALONE] = "1"
    if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", os.environ.get("SLURM_PROCID", "0"))) == "0":
        with contextlib.suppress(Exception):  # a container may lack the run's folder
            from hpcjobs.training.takeover.bookkeeping import note_left_alone

            note_left_alone(job, words, str(why))


def exit_as(status: int) -> NoReturn:
    if status < 0:
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)

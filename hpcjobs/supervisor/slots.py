"""The runs that a shared job has at one time: which GPU each gets, and their processes."""

import dataclasses
import functools
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue

from hpcjobs import files, package
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.lifecycle.backlog import variables_in
from hpcjobs.node import processes
from hpcjobs.node.rank_config import VISIBLE_DEVICES
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.packs import Pack, Ticket
from hpcjobs.schedulers.base import Allocation
from hpcjobs.schedulers.render import after_blocks
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.slot import Slot, SlotRecord, SlotSupervisor

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


@dataclass
class Candidate:
    """A run whose ticket the job has."""

    ticket: Ticket
    run: RunFolder
    spec: JobSpec
    attempts: int
    most_on_gpu: float  # runs, itself included, as its earlier attempts have shown
    most_in_job: float

    @classmethod
    def of(cls, ticket: Ticket, run: RunFolder, spec: JobSpec, history: History) -> "Candidate":
        crowds = [
            each.fewer_than for each in history.recent_attempts if each.fewer_than and not history.cancel_requested
        ]
        crowd = min(crowds, default=math.inf)
        # With a GPU to itself, it was the host that was full.
        return cls(ticket, run, spec, len(history.attempts), max(crowd - 1, 1), 1 if crowd == 1 else math.inf)


@dataclass
class Occupant:
    candidate: Candidate
    gpu: int
    process: BaseProcess = field(init=False)
    record: SlotRecord = field(default_factory=lambda: RawValue(SlotRecord))


def gpus_of_job(spec: JobSpec) -> list[dict[str, str]]:
    """Return, for each GPU, the variables that hide the others. A site may have given more than were asked for."""
    listed = {name: text.split(",") for name in VISIBLE_DEVICES if (text := os.environ.get(name))}
    count = min(map(len, listed.values()), default=spec.gpus) if spec.scheduler == "slurm" else 1
    if not spec.gpus or (count < 2 and spec.scheduler == "slurm"):
        return [{}]
    # ROCm applies its own list first, and the others then count within that.
    names = [name for name in VISIBLE_DEVICES[:2] if name in listed] or VISIBLE_DEVICES[:1]
    return [{name: listed[name][gpu] if name in listed else str(gpu) for name in names} for gpu in range(count)]


@functools.lru_cache(16)
def _variables_after(*command: str) -> dict[str, str]:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise HpcjobsError(os.fsdecode(done.stderr).strip())
    return variables_in(done.stdout)


class Slots:
    def __init__(self, pack: Pack, spec: JobSpec, allocation: Allocation) -> None:
        self._pack, self._spec, self._allocation = pack, spec, allocation
        self.gpus = gpus_of_job(spec)  # without any, the job's cores count as one
        self.occupants: list[Occupant] = []
        self._servers: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}  # the least recently used first
        self._charged_until = time.monotonic() - (time.time() - allocation.started_at)

    def gpu_for(self, candidate: Candidate | None) -> int | None:
        """Return the emptiest GPU that has room for it; for None, for a run of which nothing is known."""
        newcomer = [candidate] if candidate else []
        everyone = [*(each.candidate for each in self.occupants), *newcomer]
        if len(self.occupants) >= min([self._spec.at_once or math.inf, *(each.most_in_job for each in everyone)]):
            return None
        there = [[each.candidate for each in self.occupants if each.gpu == gpu] for gpu in range(len(self.gpus))]
        limits = [min([self._spec.pack or 1, *(each.most_on_gpu for each in (*runs, *newcomer))]) for runs in there]
        free = (gpu for gpu, runs in enumerate(there) if len(runs) < limits[gpu])
        return min(free, key=lambda gpu: len(there[gpu]), default=None)

    def start(self, candidate: Candidate, gpu: int) -> None:
        environment = self._environment(candidate, gpu)
        # A container has its own torch.
        server = None if candidate.spec.container else self._server(candidate.run, environment)
        self.account()
        occupant = Occupant(candidate, gpu)
        context = multiprocessing.get_context("fork")
        occupant.process = context.Process(target=self._supervise, args=(occupant, environment, server))
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until the child has handlers of its own
        try:
            self.occupants.append(occupant)
            self.account()
            occupant.process.start()
        except OSError:
            self.occupants.remove(occupant)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _environment(self, candidate: Candidate, gpu: int) -> dict[str, str]:
        """Return what the run would have had in a job of its own."""
        spec, environment = candidate.spec, dict(os.environ)
        own = {name: text for name, text in spec.env.items() if name not in self._spec.env}
        if own or spec.internet is False or spec.batch_script:
            command = after_blocks(dataclasses.replace(spec, env=own), candidate.run, ["environment"], ["env", "-0"])
            environment = {name: text for name, text in _variables_after(*command).items() if name != "_"}
        of_run = {"SLURM_GPUS_ON_NODE": spec.gpus, "SLURM_GPUS_PER_NODE": spec.gpus, "SLURM_MEM_PER_NODE": spec.mem}
        cpus = spec.cpus and spec.cpus * spec.ranks_per_node
        of_run |= dict.fromkeys(("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus)
        environment |= {name: str(value) for name, value in of_run.items() if value and name in environment}
        # Python reads this only as it starts.
        return {"PYTHONHASHSEED": str(spec.seed), **environment, **self.gpus[gpu]}

    def _server(self, run: RunFolder, environment: dict[str, str]) -> socket.socket:
        """Libraries read variables as they load, so only runs with the very same ones share a server."""
        key = repr(environment)
        if key not in self._servers or self._servers[key][0].poll() is not None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, "-m", "hpcjobs.launcher", "--serve", str(run.path), str(theirs.fileno())]
                env = environment | {"PYTHONPATH": package.python_path(environment)}
                process = subprocess.Popen(command, env=env, cwd=run.path, pass_fds=[theirs.fileno()])
                self._servers[key] = process, ours
        self._servers[key] = self._servers.pop(key)
        # Each holds a copy of torch in the job's memory.
        for old in list(self._servers)[: -((self._spec.pack or 1) + 1) * len(self.gpus)]:
            self._servers.pop(old)[1].close()  # it leaves with its last launcher
        return self._servers[key][1]

    def _supervise(self, occupant: Occupant, environment: dict[str, str], server: socket.socket | None) -> None:
        signals, candidate = Signals(), occupant.candidate
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        processes.die_with_parent()
        for _, other in self._servers.values():
            if other is not server:
                other.close()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(candidate.run.path)
        with ignoring(OSError):
            files.append_text(log := candidate.run.job_log(self._allocation.job_id), "")
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        slot = Slot(self._allocation, candidate.spec, server, occupant.record)
        SlotSupervisor(self._pack, candidate.ticket, candidate.spec, slot, signals).supervise()

    def account(self) -> None:
        """A GPU's time is divided among the runs on it, and that of an idle one among all."""
        if not self.occupants:
            return
        now, on_gpu = time.monotonic(), Counter(each.gpu for each in self.occupants)
        seconds, self._charged_until = (now - self._charged_until) * bool(self._spec.gpus), now
        for each in self.occupants:
            record = each.record
            record.gpu_seconds += seconds / on_gpu[each.gpu] + seconds * (len(self.gpus) - len(on_gpu)) / on_gpu.total()
            record.on_gpu, record.in_job = on_gpu[each.gpu], on_gpu.total()
            record.most_on_gpu = max(record.most_on_gpu, record.on_gpu)
            record.most_in_job = max(record.most_in_job, record.in_job)

    def ended(self) -> Iterator[Occupant]:
        self.account()
        for occupant in [each for each in self.occupants if each.process.exitcode is not None]:
            self.occupants.remove(occupant)
            yield occupant

    def send(self, number: int, to: Occupant | None = None) -> None:
        for process in (each.process for each in self.occupants if to in (None, each)):
            if process.pid and process.exitcode is None:
                os.kill(process.pid, number)

    def close(self) -> None:
        for process, ours in self._servers.values():
            ours.close()
            process.kill()
            process.wait()

"""A packed run's place in a shared job, and its supervisor there."""

import ctypes
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.lifecycle.workers import QUEUED_LATER
from hpcjobs.runs.event_types import JobShared
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.runs.packs import Pack, Ticket
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Allocation, JobState, Process, Sharing
from hpcjobs.schedulers.local import LocalAllocation
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor import run_folder, script_files
from hpcjobs.supervisor.attempts import say
from hpcjobs.supervisor.causes import with_usual_detail
from hpcjobs.supervisor.decisions import Decision
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.supervisor import EXIT_UNFINISHED, Supervisor


class SlotRecord(ctypes.Structure):
    """Memory that the job shares with one run's supervisor."""

    _fields_ = (
        ("gpu_seconds", ctypes.c_double),  # the job writes this and the next four
        ("on_gpu", ctypes.c_int),
        ("in_job", ctypes.c_int),
        ("most_on_gpu", ctypes.c_int),
        ("most_in_job", ctypes.c_int),
        ("is_a_duplicate", ctypes.c_bool),  # another job has a ticket for the run too, and trains it
        ("must_wait", ctypes.c_bool),  # for a run that writes the same files
        ("node_is_bad", ctypes.c_bool),
        ("job_is_ending", ctypes.c_bool),  # a run whose saves are slow stops for the time limit before the job would
    )


class _Forked:
    """A launcher that a fork server has started, or will once it is ready."""

    def __init__(self, server: socket.socket, command: Sequence[str], env: Mapping[str, str]) -> None:
        (commands, to_it), (from_it, reports), (self._reply, pid) = os.pipe(), os.pipe(), os.pipe()
        os.set_blocking(self._reply, False)
        self.stdin: IO[bytes] | None = open(to_it, "wb")  # noqa: SIM115
        self.stdout: IO[bytes] | None = open(from_it, "rb")  # noqa: SIM115
        self.stderr: IO[bytes] | None = None
        self._process: psutil.Process | None = None
        self._is_gone = False
        try:
            request = {"command": command, "env": dict(env.items() - os.environ.items())}
            socket.send_fds(server, [json.dumps(request).encode()], [commands, reports, sys.stderr.fileno(), pid])
        finally:
            for theirs in (commands, reports, pid):
                os.close(theirs)

    def poll(self) -> int | None:
        try:
            self._process = self._process or psutil.Process(int(os.read(self._reply, 20)))
            self._is_gone = self._process.status() == psutil.STATUS_ZOMBIE or not self._process.is_running()
        except BlockingIOError:
            pass  # it will find its input closed, and leave
        except (psutil.Error, ValueError):
            self._is_gone = True
        return 0 if self._is_gone else None

    def _send(self, number: int) -> None:
        with ignoring(psutil.Error):
            if self.poll() is None and self._process:
                self._process.send_signal(number)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def wait(self) -> int:
        os.close(self._reply)
        return 0


class Slot(LocalAllocation):
    """The `Allocation` of a packed run: its launcher starts right here, and the job's fate is not its to decide."""

    def __init__(self, job: Allocation, spec: JobSpec, server: socket.socket | None, record: SlotRecord) -> None:
        super().__init__(spec)
        self._job, self._server, self.record, self.hosts = job, server, record, job.hosts[:1]
        self.job_id, self.key, self.time_limit, self.has_queue = job.job_id, job.key, job.time_limit, job.has_queue
        self.warning_seconds, self.local_disk = job.warning_seconds, job.local_disk
        if QUEUED_LATER in os.environ:
            self.notices.append(f"Job {job.job_id} has the environment of a later command, and not that of the submit.")

    def _start(self, command: Sequence[str], env: Mapping[str, str]) -> Process:
        with ignoring(OSError):  # the server has died
            if self._server:
                return _Forked(self._server, command, env)
        return super()._start(command, env)

    def sharing(self) -> Sharing:
        record = self.record
        most = Sharing(record.most_on_gpu, record.most_in_job)
        record.most_on_gpu, record.most_in_job = record.on_gpu, record.in_job
        return most

    def seconds_left(self) -> float:
        return self._job.seconds_left()

    def job_state(self, terminated: bool) -> JobState:
        """A cancel of the job is none of the run, which another job may take."""
        state = self._job.job_state(terminated)
        self.suspended_seconds = self._job.suspended_seconds
        return JobState(Cause.REQUEUED, ended=True) if state.cause is Cause.CANCELLED else state


class _TicketChain(JobChain):
    """A packed run has no jobs of its own. It belongs to the job that has its ticket."""

    def __init__(self, run: RunFolder, spec: JobSpec, slot: Slot, events: EventWriter, pack: Pack) -> None:
        super().__init__(run, scheduler_named(spec.scheduler), slot.job_id, events, spec)
        self._pack, self._slot = pack, slot
        self._claim["allocation"] = slot.key

    def _has_ticket(self, allocation: str) -> bool:
        held = self._pack.held_by(allocation)
        return any((each.run_id, each.generation) == (self._run.id, self._generation) for each in held)

    def other_owner(self) -> str | None:
        if not self._has_ticket(self._slot.key):
            return "whichever takes it"
        owner = files.claimed_value(self._run.attempt(self._run.last_claimed_attempt())) or {}
        is_anothers = owner.get("allocation") not in (None, self._slot.key) and self._has_ticket(owner["allocation"])
        self._slot.record.is_a_duplicate = is_anothers
        return str(owner["job_id"]) if is_anothers else None

    def note_changes(self) -> bool:
        return False

    def keep_successor(self) -> None:
        pass

    def can_do_without(self, hosts: Sequence[str]) -> bool:
        """One run's faults do not make its neighbours move. A failed check of the node does."""
        return History.of(self._run).attempts[-1].cause is Cause.BAD_NODE and super().can_do_without(hosts)


class SlotSupervisor(Supervisor):
    """A child of the shared job. Where the run does not end here, the job puts its ticket back."""

    def __init__(self, pack: Pack, ticket: Ticket, spec: JobSpec, slot: Slot, signals: Signals) -> None:
        run, self._slot = pack.run(ticket.run_id), slot
        super().__init__(run, spec, slot, signals, lambda events: _TicketChain(run, spec, slot, events, pack))

    def _begin(self, history: History) -> int | None:
        if history.cancel_requested:
            return self._end(State.CANCELLED, with_usual_detail(Cause.CANCELLED).detail)
        return EXIT_UNFINISHED if self._signals.any else None

    def _gpus(self) -> float:
        return self._spec.gpus / (self._spec.pack or 1)

    def _make_way(self, is_first: bool) -> int | None:
        if other := script_files.before_attempt(self._run, self._spec, self._events, keeps_turn=not is_first):
            say(f"run {other.id} writes the same files; this one waits for it to end")
            self._slot.record.must_wait = True
            self._charge()
            return EXIT_UNFINISHED
        return None

    def _hand_over(self, number: int, decision: Decision, job_state: JobState) -> int:
        self._slot.record.node_is_bad = bool(decision.exclude)
        self._slot.record.job_is_ending = History.of(self._run).attempts[-1].cause is Cause.TIME_LIMIT
        self._charge()
        run_folder.restore_records(self._run, self._spec)
        say("the run waits for another place in its sweep's jobs")
        return EXIT_UNFINISHED

    def _end(self, state: State, reason: str, cause: Cause | None = None) -> int:
        self._charge()
        return super()._end(state, reason, cause)

    def _charge(self) -> None:
        self._attempts.stop_launchers()
        if self._chain.attempt:
            self._events.write(JobShared, gpu_seconds=self._slot.record.gpu_seconds)

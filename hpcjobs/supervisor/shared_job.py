"""A job that packed runs share: it takes their tickets, starts a supervisor for each, and alone deals with Slurm."""

import multiprocessing.connection
import os
import signal
import time
from collections import Counter, deque
from typing import IO, cast

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.lifecycle.backlog import submitted_environment
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.lifecycle.workers import Workers
from hpcjobs.runs.event_types import (
    AllocationStarted,
    CancelRequested,
    Ended,
    EndObserved,
    NodeExcluded,
    RunsEnded,
)
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.runs.packs import Pack, Ticket
from hpcjobs.runs.provenance import installed_packages
from hpcjobs.runs.script_files.separation import takes_turns
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import JobPhase, JobState, Process
from hpcjobs.supervisor import run_folder
from hpcjobs.supervisor.attempts import say
from hpcjobs.supervisor.decisions import stop_lead_seconds
from hpcjobs.supervisor.halving import Contest
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.slots import Candidate, Occupant, Slots
from hpcjobs.supervisor.supervisor import EXIT_UNFINISHED

TICK_SECONDS = 0.25
# Between looks for new tickets while there is room, and between looks at the other jobs.
LOOK_SECONDS, TEND_SECONDS = 2, 60
# A run is not begun so close to the stop for the time limit.
LAST_START_SECONDS = 5
# Before what could not start is tried again.
WAIT_SECONDS = 15
MOST_CRASHES = 3
CANCELLED = "the jobs of its sweep were cancelled"


class SharedJob:
    """The batch job's own process. It has no threads, as it forks."""

    def __init__(self, worker: RunFolder, signals: Signals) -> None:
        self._worker, self._pack, self._signals = worker, Pack.of_worker(worker), signals
        self._spec = spec = worker.read_spec()
        scheduler, self._environment = scheduler_named(spec.scheduler), submitted_environment()
        self._job = job = scheduler.allocation(worker, spec)
        self._events = EventWriter(worker, "supervisor", worker.current_generation(), job_id=job.job_id)
        self._chain = JobChain(worker, scheduler, job.job_id, self._events, spec, self._environment)
        self._slots = Slots(self._pack, spec, job)
        self._new: deque[Ticket] = deque()  # as last listed
        self._candidates: deque[Candidate] = deque()
        self._crashes: Counter[Ticket] = Counter()
        self._step: Process | None = None
        self._next_look = self._next_tending = self._next_step = self._waits_until = 0.0
        self._is_ending = self._node_is_bad = self._has_ended_a_run = False
        self._has_started_a_run = self._is_superfluous = False

    def work(self) -> int:
        """Return the job's exit status."""
        history, job = History.of(self._worker), self._job
        if history.ending or self._chain.is_left_over(history):
            say("this job is no longer needed")
            job.forbid_requeue()
            return 0
        if (before := self._chain.predecessor(history)) and before.phase is JobPhase.CANCELLED:
            return self._end(State.CANCELLED, CANCELLED)
        gpus = len(self._slots.gpus) * bool(self._spec.gpus)
        self._events.write(AllocationStarted, hosts=job.hosts, since=job.started_at, gpus=gpus, allocation=job.key)
        self._pack.open(job.key)
        self._signals.on_stop = self._slots.send
        installed_packages()  # once for all runs
        try:
            while self._tick():
                pass
        finally:
            self._slots.close()
            self._pack.close(job.key)
        return self._leave()

    def _tick(self) -> bool:
        """Return whether to stay."""
        self._hear()
        try:
            for occupant in self._slots.ended():
                self._after(occupant)
            if self._takes_runs() and not self._is_waiting():
                if time.monotonic() >= self._next_tending:
                    self._tend()
                self._fill()
                if not self._slots.occupants:
                    self._tend()
                    self._fill()
        except OSError as error:  # such as a full disk, which the runs that train may outlast
            say(f"no run can be started just now: {error}")
            self._waits_until = time.monotonic() + WAIT_SECONDS
        sentinels = [each.process.sentinel for each in self._slots.occupants]
        if stays := bool(sentinels) or (self._takes_runs() and self._is_waiting()):
            multiprocessing.connection.wait(sentinels, TICK_SECONDS)
        return stays

    def _is_waiting(self) -> bool:
        return time.monotonic() < self._waits_until

    def _hear(self) -> None:
        """Slurm warns a job's steps of a preemption, and not its script. So one step is there only to die of that."""
        signals, job = self._signals, self._job
        is_warned = self._step is not None and self._step.poll() is not None
        if signals.terminated or (is_warned and not self._is_ending):
            was_terminated, signals.terminated = signals.terminated, False
            if job.job_state(was_terminated or is_warned).cause:
                self._is_ending = True
                if not was_terminated:
                    self._slots.send(signal.SIGTERM)
            elif is_warned:
                self._step = None
        if self._step is None and job.has_queue and time.monotonic() >= self._next_step:
            self._next_step = time.monotonic() + WAIT_SECONDS
            [self._step] = job.launch(["cat"], os.environ, ["--overlap"])
        self._is_ending |= signals.warned
        if signals.cancelled:
            signals.cancelled, self._next_look = False, 0
            while self._candidates:  # which may be the one
                self._pack.put_back(self._candidates.pop().ticket, job.key)
            for occupant in self._slots.occupants:
                if asked := len(History.of(occupant.candidate.run).in_this_generation(CancelRequested)):
                    self._slots.send(signal.SIGKILL if asked > 1 else signal.SIGUSR2, occupant)

    def _takes_runs(self) -> bool:
        lead = stop_lead_seconds(self._job.time_limit, 0)
        # If the set-up leaves no time, a run must find that out, or the job would be requeued for ever.
        self._is_ending |= self._has_started_a_run and self._job.seconds_left() < lead + LAST_START_SECONDS
        return not (self._is_ending or self._node_is_bad or self._is_superfluous or self._signals.terminated)

    def _tend(self) -> None:
        self._next_tending, self._next_look = time.monotonic() + TEND_SECONDS, 0
        ours = {each.ticket for each in (*self._candidates, *(each.candidate for each in self._slots.occupants))}
        for ticket in set(self._pack.held_by(self._job.key)) - ours:
            self._pack.put_back(ticket, self._job.key)
        with ignoring(HpcjobsError):
            Workers(self._pack).tend(self._environment, is_ours=True)
        with ignoring(HpcjobsError):
            if self._job.needs_successor:
                self._chain.ensure_successor()

    def _fill(self) -> None:
        while self._takes_runs() and self._slots.gpu_for(None) is not None:
            if self._slots.occupants and takes_turns(self._worker, self._spec):
                return
            if not (self._candidates or self._take_next()):
                return
            # One that needs more room is waited for, or it would never get it.
            if self._candidates and (gpu := self._slots.gpu_for(self._candidates[0])) is None:
                return
            if self._candidates:
                candidate = self._candidates.popleft()
                try:
                    self._slots.start(candidate, cast(int, gpu))
                    self._has_started_a_run = True
                except HpcjobsError as error:
                    self._fail(candidate.ticket, str(error))

    def _take_next(self) -> bool:
        """Return whether there was a ticket."""
        pack, key = self._pack, self._job.key
        if time.monotonic() < self._next_look:
            return False
        here = {each.candidate.ticket for each in self._slots.occupants}
        ticket = next((each for each in pack.waiting(True) if each not in here and pack.take(each, True, key)), None)
        for is_fresh in (False, True):
            self._new = deque(pack.waiting(False)) if is_fresh and not ticket else self._new
            while self._new and not ticket:
                first = self._new.popleft()
                ticket = first if first not in here and pack.take(first, False, key) else None
        if not ticket:
            self._next_look = time.monotonic() + LOOK_SECONDS
            return False
        (run := pack.run(ticket.run_id)).look_again()
        history = History.of(run)
        try:
            spec = run_folder.usable_spec(run)
        except HpcjobsError as error:
            self._fail(ticket, str(error))
            return True
        if history.generation != ticket.generation or history.ending:
            with ignoring(HpcjobsError):  # the supervisor that ended it may have died right then
                Contest(run, spec).note_end()
            pack.drop(ticket, key)
            return True
        self._candidates.append(Candidate.of(ticket, run, spec, history))
        return True

    def _after(self, occupant: Occupant) -> None:
        """Only a run that is over loses its ticket."""
        ticket, record, key = occupant.candidate.ticket, occupant.record, self._job.key
        history = History.of(occupant.candidate.run)
        is_over = history.ending or history.generation != ticket.generation
        self._node_is_bad |= record.node_is_bad
        self._is_ending |= record.job_is_ending
        could_not_start = len(history.attempts) == occupant.candidate.attempts and not (
            is_over or record.is_a_duplicate
        )
        self._next_look, self._waits_until = 0, time.monotonic() + WAIT_SECONDS * (record.must_wait or could_not_start)
        self._crashes[ticket] += bool(occupant.process.exitcode)
        if record.is_a_duplicate or (is_over and not occupant.process.exitcode):
            self._pack.drop(ticket, key)
        elif self._crashes[ticket] > MOST_CRASHES:
            self._fail(ticket, f"its supervisor died {self._crashes[ticket]} times in job {self._job.job_id}")
        else:
            self._pack.put_back(ticket, key)
        occupant.process.close()
        if record.must_wait and not self._slots.occupants and takes_turns(self._worker, self._spec):
            with ignoring(HpcjobsError):  # for runs that take turns, one job is enough
                self._is_superfluous = len(Workers(self._pack).running) > 1
        if is_over and not self._has_ended_a_run:
            self._has_ended_a_run = True
            self._events.write(RunsEnded)

    def _fail(self, ticket: Ticket, reason: str) -> None:
        if (run := self._pack.run(ticket.run_id)).path.is_dir():
            events = EventWriter(run, "observer", ticket.generation, job_id=self._job.job_id)
            events.write(EndObserved, state=State.FAILED, reason=reason)
            with ignoring(HpcjobsError):
                Contest(run, run.read_spec()).note_end()
        self._pack.drop(ticket, self._job.key)

    def _leave(self) -> int:
        job = self._job
        if self._step:
            cast(IO[bytes], self._step.stdin).close()
        starts = History.of(self._worker).all(AllocationStarted)
        if starts and starts[-1].get("allocation") != job.key:
            say("another allocation has taken this one's place")
            return EXIT_UNFINISHED
        if not (self._is_ending or self._node_is_bad or self._signals.terminated):
            return self._end(State.COMPLETED, "nothing was left for it")
        state = job.job_state(self._signals.terminated or not job.has_queue)
        if state.cause is Cause.CANCELLED:
            return self._end(State.CANCELLED, CANCELLED)
        if not (state.requeued or self._pack.all_waiting()):
            return self._end(State.COMPLETED, "nothing was left for it")
        if self._node_is_bad:
            self._events.write(NodeExcluded, host=job.hosts[0], reason="it failed its check")
            self._chain.withdraw_successor()
        say("the job is back in the queue" if self._go_on(state) else "another job, or `hpcjobs status`, goes on")
        return EXIT_UNFINISHED

    def _go_on(self, state: JobState) -> bool:
        job = self._job
        may_requeue = job.can_requeue and not state.ended
        # A requeued job may get the same node, and keeps a time limit that Slurm has shortened.
        wants_new_job = self._node_is_bad or job.time_limit < self._spec.time
        if state.requeued or (may_requeue and not wants_new_job and job.requeue()):
            return True
        try:
            self._chain.ensure_successor()
        except HpcjobsError:
            return may_requeue and job.requeue()
        job.forbid_requeue()
        return True

    def _end(self, state: State, reason: str) -> int:
        self._events.write(Ended, state=state, reason=reason)
        say(f"the job ends: {reason}")
        self._chain.withdraw_successor()
        self._job.forbid_requeue()
        if state is State.COMPLETED:  # whoever has added a ticket just now has counted on this job
            with ignoring(HpcjobsError):
                Workers(self._pack).tend(self._environment, is_ours=True)
        return 0 if state is State.COMPLETED else EXIT_UNFINISHED

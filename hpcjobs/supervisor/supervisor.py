"""The loop of one run in one allocation: run an attempt, find why it ended, decide, act."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, Replaced
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.lifecycle.notify import notify
from hpcjobs.lifecycle.release import release_behind
from hpcjobs.runs import purging
from hpcjobs.runs.checkpointing.checkpoints import drop_script_checkpoints
from hpcjobs.runs.event_types import AllocationStarted, Decided, Ended, Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.provenance import record_packages
from hpcjobs.runs.script_files import keeping, moving
from hpcjobs.schedulers.base import Allocation, JobState
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.attempts import Attempts, say
from hpcjobs.supervisor.causes import RootCause
from hpcjobs.supervisor.checkpoint_copies import Interrupted, keep_newest
from hpcjobs.supervisor.decisions import Action, Decision, decide, spent_budget
from hpcjobs.supervisor.halving import Contest
from hpcjobs.supervisor.results import keep_results
from hpcjobs.supervisor.signals import Signals

# Never 0 for an unfinished run: that would release `afterok` dependants on half-trained weights.
EXIT_UNFINISHED = 1
# A copy is given up this long before the time limit, so that the job can still be requeued.
COPY_UNTIL_SECONDS = 15


class Supervisor(ABC):
    """It runs attempts until the run ends or needs another allocation. A subclass knows whose the job is."""

    def __init__(
        self,
        run: RunFolder,
        spec: JobSpec,
        allocation: Allocation,
        signals: Signals,
        chain: Callable[[EventWriter], JobChain],
    ) -> None:
        self._run, self._spec, self._allocation, self._signals = run, spec, allocation, signals
        self._generation = run.current_generation()
        self._events = EventWriter(run, "supervisor", generation=self._generation, job_id=allocation.job_id)
        self._chain, self._contest = chain(self._events), Contest(run, spec)
        self._attempts = Attempts(run, spec, allocation, signals, self._events, self._chain, self._contest)

    # Those that return an exit status do so where the supervisor is to leave.

    @abstractmethod
    def _begin(self, history: History) -> int | None: ...

    @abstractmethod
    def _make_way(self, is_first: bool) -> int | None: ...

    @abstractmethod
    def _hand_over(self, number: int, decision: Decision, job_state: JobState) -> int: ...

    def _may_requeue(self, job_state: JobState) -> bool:
        return True

    def _replace(self, number: int, decision: Decision) -> bool:
        return False

    def _gpus(self) -> float:
        return len(self._allocation.hosts) * self._spec.gpus

    def supervise(self) -> int:
        """Carry the run for as long as this allocation can; return the job's exit status."""
        with self._events.with_reserve():
            try:
                return self._supervise()
            except Replaced as error:
                say(f"{error}; leaving the run to that one")
                return EXIT_UNFINISHED

    def _supervise(self) -> int:
        history = History.of(self._run)
        if history.ending:
            say(f"the run is already {history.ending[0].value}")
            self._allocation.forbid_requeue()
            return 0 if history.ending[0] is State.COMPLETED else EXIT_UNFINISHED
        if (status := self._begin(history)) is not None:
            return status
        try:
            return self._run_attempts()
        finally:
            self._attempts.stop_launchers()

    def _run_attempts(self) -> int:
        first, rehearsal = True, self._attempts.rehearsal
        if rehearsal:
            moving.undo_rehearsal(self._run)
        while True:
            try:
                if not self._chain.other_owner() and (status := self._make_way(first)) is not None:
                    return status
                number = self._chain.claim_attempt()
            except OSError as error:
                return self._end(State.STOPPED, f"could not write to the run folder: {error.strerror}", Cause.NOT_SAVED)
            if number is None:
                say("another job is carrying this run; leaving it to that one")
                return EXIT_UNFINISHED
            if first and (spent := self._take_over()):
                return self._end(State.STOPPED, spent)
            if verdict := self._contest.why_pause():  # the attempt that lost did not get to its stop
                return self._end(State.PAUSED, verdict)
            if first and (lost := purging.what_is_lost(self._run, self._spec, History.of(self._run))):
                return self._end(State.STOPPED, lost, Cause.NOT_SAVED)
            if first:
                with ignoring(OSError):  # a rank tries again, and tells
                    PackedCode(self._run).unpack_imported()
            first = False
            if problem := self._keep_checkpoints():
                return self._end(State.STOPPED, problem, Cause.NOT_SAVED)
            root, job_state = self._attempts.run(number)
            if rehearsal and root.cause in (Cause.FINISHED, Cause.COLLIDED, Cause.OWN_RANKS, Cause.LOOP):
                moving.undo_rehearsal(self._run)
                if root.cause is not Cause.FINISHED:
                    rehearsal.begin()
                elif rehearsal.advance():
                    continue
            decision = self._decide(number, root, job_state)
            if decision.action is Action.REPLACE and not self._replace(number, decision):
                decision = self._decide(number, root, job_state)  # a spare has died meanwhile
            if decision.action in (Action.FINISH, Action.STOP):
                has_diverged = root.cause is Cause.NON_FINITE and decision.state is State.PAUSED
                return self._end(decision.state, decision.reason, root.cause if has_diverged else None)
            if decision.action not in (Action.RESTART, Action.REPLACE):
                return self._hand_over(number, decision, job_state)
            self._signals.terminated = self._signals.warned = False
            until = time.monotonic() + decision.delay
            while time.monotonic() < until and not self._signals.any and self._allocation.seconds_left() > 60:
                time.sleep(0.1)

    def _take_over(self) -> str | None:
        """Close what earlier allocations left open; return why the run must stop, if it must."""
        allocation = self._allocation
        gpus, spares = self._gpus(), self._attempts.nodes.spares
        self._events.write(
            AllocationStarted, hosts=allocation.hosts, since=allocation.started_at, gpus=gpus, spares=spares
        )
        for text in allocation.notices:
            self._events.write(Notice, text=text)
        self._attempts.close_open_ones()
        if self._chain.note_changes():
            self._chain.withdraw_successor()
        if spent := spent_budget(History.of(self._run).recent_attempts, self._spec):
            return spent
        if allocation.needs_successor:
            self._chain.keep_successor()
        if not self._run.packages.exists() and not self._spec.container:
            threading.Thread(target=self._record_packages).start()  # hundreds of small reads, while the nodes start
        return None

    def _keep_checkpoints(self) -> str | None:
        """Return why the script must not be started again, if its checkpoints would not be safe from it."""

        def is_ending() -> bool:
            return self._signals.any or self._allocation.seconds_left() < COPY_UNTIL_SECONDS

        if not self._spec.copy_checkpoints or self._spec.rehearsal:
            return None
        try:
            keeping.keep_before_restart(self._run, self._run.last_claimed_attempt())
            keep_newest(self._run, self._spec, self._events, is_ending)
        except Interrupted:
            # New launchers hear of the stop before they are ready, so the script does not start.
            self._signals.warned |= not self._signals.any
            self._attempts.stop_launchers()
        except OSError as error:
            return (
                "a restart might overwrite the script's own checkpoints, and they could not be copied "
                f"({error.strerror}: {error.filename or self._run.kept_checkpoints}). They are untouched. "
                "To go on without a copy, resume with --set copy_checkpoints=false"
            )
        return None

    def _record_packages(self) -> None:
        with ignoring(OSError):
            record_packages(self._run)

    def _decide(self, number: int, root: RootCause, job_state: JobState) -> Decision:
        self._events.flush()
        self._chain.check_owner()
        attempts = History.of(self._run).recent_attempts
        if not attempts or attempts[-1].cause is None:
            reason = f"{root.detail}, and that could not be written to the run folder: {self._events.error}"
            return Decision(Action.STOP, State.STOPPED, reason)
        decision = decide(
            root.cause,
            root.detail,
            attempts,
            self._spec,
            has_queue=self._allocation.has_queue,
            can_requeue=self._may_requeue(job_state),
            # A job that Slurm has requeued comes back with the nodes that it may have.
            can_exclude=lambda hosts: not job_state.requeued and self._chain.can_do_without(hosts),
            dead=self._attempts.dead,
            spares=0 if job_state.cause else len(self._attempts.nodes.spares),
        )
        self._events.write(Decided, attempt=number, **vars(decision))
        return decision

    def _end(self, state: State, reason: str, cause: Cause | None = None) -> int:
        """`cause` is given where it is not that of the last attempt."""
        # First, so that a run which is seen to have ended has no process left.
        self._attempts.stop_launchers()
        self._chain.check_owner()
        if self._spec.rehearsal:
            with ignoring(OSError):  # `rehearse` tries again, and tells
                moving.undo_rehearsal(self._run)
        copy = None
        if state is State.COMPLETED and self._spec.keep_results and not self._spec.rehearsal:
            copy = keep_results(
                self._run, self._spec, self._events, self._allocation.seconds_left, self._chain.check_owner
            )
        self._chain.check_owner()
        after = self._chain.attempt or max([0, *(each.number for each in History.of(self._run).attempts)])
        for events in (*([EventWriter(copy, "supervisor", self._generation)] if copy else []), self._events):
            events.write(Ended, state=state, reason=reason, cause=cause, after_attempt=after)
        if self._events.error:
            state, reason = State.STOPPED, f"{reason}, and that could not be recorded: {self._events.error}"
        say(f"the run {state.phrase}: {reason}")
        if state is State.COMPLETED:
            drop_script_checkpoints(self._run)
        self._chain.withdraw_successor()
        self._allocation.forbid_requeue()
        try:
            self._contest.note_end()
            release_behind(self._run, self._spec, self._allocation.job_id)
        except (HpcjobsError, OSError) as error:
            say(f"the runs that wait for this one start at the next `hpcjobs status`, since {error}")
        if state is not State.PAUSED:  # which may not be its end
            notify(self._run, self._generation, state, reason, wait=True)
        return 0 if state in (State.COMPLETED, State.PAUSED) else EXIT_UNFINISHED

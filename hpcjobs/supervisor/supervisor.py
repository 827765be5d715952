"""The loop of one allocation: run an attempt, find why it ended, decide, act."""

import math
import threading
import time

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, Replaced, SchedulerError
from hpcjobs.lifecycle.backlog import submitted_environment
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.lifecycle.notify import notify
from hpcjobs.lifecycle.release import release_behind, release_ready, unfinished_before
from hpcjobs.runs import purging
from hpcjobs.runs.checkpointing.checkpoints import drop_script_checkpoints
from hpcjobs.runs.event_types import AllocationStarted, Decided, Ended, HandOverFailed, NodeExcluded, Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.provenance import record_packages
from hpcjobs.runs.script_files import keeping, moving
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import JobPhase, JobState
from hpcjobs.supervisor import run_folder, script_files
from hpcjobs.supervisor.attempts import Attempts, say
from hpcjobs.supervisor.causes import RootCause, with_usual_detail
from hpcjobs.supervisor.checkpoint_copies import Interrupted, keep_newest
from hpcjobs.supervisor.decisions import Action, Decision, decide, spent_budget
from hpcjobs.supervisor.results import keep_results
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.watchdog import start_watchdog

# Never 0 for an unfinished run: that would release `afterok` dependants on half-trained weights.
EXIT_UNFINISHED = 1
RETRY_SECONDS = 3
# This job counts against a submit limit too, so waiting for room would keep its nodes idle, perhaps for nothing.
REFUSED_SECONDS = 15
# A copy is given up this long before the time limit, so that the job can still be requeued.
COPY_UNTIL_SECONDS = 15
# For a successor that is only the quicker way. After that the job is requeued.
SUCCESSOR_SECONDS = 5
# A job that Slurm has requeued for these makes way for a successor. One that a person has requeued stays.
_SLURMS_OWN_REQUEUES = {Cause.PREEMPTED: "PREEMPTED", Cause.NODE_LOST: "NODE_FAIL"}


class Supervisor:
    """The batch job's own process. It runs attempts until the run ends or needs another allocation."""

    def __init__(self, run: RunFolder, signals: Signals) -> None:
        self._run, self._signals, self._generation = run, signals, run.current_generation()
        self._spec = spec = run_folder.usable_spec(run)
        self._scheduler = scheduler = scheduler_named(spec.scheduler)
        self._allocation = allocation = scheduler.allocation(run, spec)
        self._events = EventWriter(run, "supervisor", generation=self._generation, job_id=allocation.job_id)
        self._chain = JobChain(run, scheduler, allocation.job_id, self._events, spec, submitted_environment())
        self._attempts = Attempts(run, spec, allocation, signals, self._events, self._chain)

    def before_setup(self) -> int:
        """Queue the successor that the job would otherwise lack while its set-up lines run."""
        history = History.of(self._run)
        is_over = history.ending or history.cancel_requested or self._chain.is_left_over(history)
        if is_over or history.held:
            return 0
        start_watchdog(self._run, self._allocation)
        job = self._chain.predecessor(history)
        # A set-up that fails, or outlasts the time limit, must not queue jobs for ever.
        got_past_setup = history.predecessors.get(self._allocation.job_id) in (None, history.last_started_job)
        if job and job.phase is JobPhase.CANCELLED:
            self._end(State.CANCELLED, with_usual_detail(Cause.CANCELLED).detail)
        elif self._allocation.needs_successor and (got_past_setup or (job and job.ended_by_site)):
            with ignoring(HpcjobsError):  # `supervise` tries again, and tells
                self._chain.ensure_successor()
        return 0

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
        if self._chain.is_left_over(history):
            say("another job has taken this one's place")
            return EXIT_UNFINISHED
        predecessor = self._chain.predecessor(history)
        if history.cancel_requested or (predecessor and predecessor.phase is JobPhase.CANCELLED):
            return self._end(State.CANCELLED, with_usual_detail(Cause.CANCELLED).detail)
        if history.held and unfinished_before(self._spec):
            return self._wait_again()
        start_watchdog(self._run, self._allocation)
        try:
            return self._run_attempts()
        finally:
            self._attempts.stop_launchers()

    def _wait_again(self) -> int:
        say("released by hand before the runs that it waits for have completed; a new job waits for them")
        self._chain.hold_behind(None)
        release_ready([self._run])
        return EXIT_UNFINISHED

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
                return self._end(decision.state, decision.reason)
            if decision.action not in (Action.RESTART, Action.REPLACE):
                return self._hand_over(number, decision, job_state)
            self._signals.terminated = self._signals.warned = False
            until = time.monotonic() + decision.delay
            while time.monotonic() < until and not self._signals.any and self._allocation.seconds_left() > 60:
                time.sleep(0.1)

    def _make_way(self, is_first: bool) -> int | None:
        """While another run writes where this one would, wait in the queue. Return the job's exit status if so."""
        while other := script_files.before_attempt(self._run, self._spec, self._events, keeps_turn=not is_first):
            self._attempts.stop_launchers()
            self._chain.withdraw_successor()
            with ignoring(HpcjobsError):  # with no room in the queue, it waits here
                self._chain.hold_behind(other)
                say(f"run {other.id} writes the same files; a new job waits for it to end")
                self._allocation.forbid_requeue()
                release_ready([self._run])  # it may have ended meanwhile
                return EXIT_UNFINISHED
            if self._signals.any or self._allocation.seconds_left() < REFUSED_SECONDS * 2:
                self._events.write(HandOverFailed, after_attempt=self._run.last_claimed_attempt(), reason="no room")
                return EXIT_UNFINISHED
            time.sleep(REFUSED_SECONDS)
        return None

    def _take_over(self) -> str | None:
        """Close what earlier allocations left open; return why the run must stop, if it must."""
        allocation = self._allocation
        gpus = len(allocation.hosts) * self._spec.gpus
        spares = self._attempts.nodes.spares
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
        # Slurm 22.05 may restart a job that was requeued on a dead node without usable GPUs, and never free those.
        can_requeue = self._allocation.can_requeue and not job_state.ended and not self._attempts.dead
        decision = decide(
            root.cause,
            root.detail,
            attempts,
            self._spec,
            has_queue=self._allocation.has_queue,
            can_requeue=(job_state.requeued or can_requeue) and not self._prefers_successor(job_state),
            # A job that Slurm has requeued comes back with the nodes that it may have.
            can_exclude=lambda hosts: not job_state.requeued and self._chain.can_do_without(hosts),
            dead=self._attempts.dead,
            spares=0 if job_state.cause else len(self._attempts.nodes.spares),
        )
        self._events.write(Decided, attempt=number, **vars(decision))
        return decision

    def _prefers_successor(self, job_state: JobState) -> bool:
        may_choose = not job_state.requeued or job_state.cause in _SLURMS_OWN_REQUEUES
        return self._allocation.prefers_successor and may_choose

    def _has_requeued_for_lack_of_successor(self, job_state: JobState) -> bool:
        if job_state.requeued:
            if job_state.cause and self._chain.try_successor(SUCCESSOR_SECONDS):
                with ignoring(SchedulerError):
                    self._chain.cancel_for_successor(_SLURMS_OWN_REQUEUES[job_state.cause])
                    return False
            return True
        may_requeue = job_state.answered and not job_state.ended and self._allocation.can_requeue
        return (
            may_requeue and not self._chain.try_successor(SUCCESSOR_SECONDS) and self._chain.requeue(self._allocation)
        )

    def _replace(self, number: int, decision: Decision) -> bool:
        if not self._attempts.replace(decision.replace, decision.reason, number):
            return False
        self._exclude(decision)
        if decision.exclude:
            self._chain.keep_successor()
        return True

    def _exclude(self, decision: Decision) -> None:
        for host in decision.exclude:
            self._events.write(NodeExcluded, host=host, reason=decision.reason)
            self._chain.withdraw_successor()  # it was queued without the exclusion

    def _avoid_dead_nodes(self) -> None:
        """The job cannot end until Slurm has noticed them, unless it lets go of them. But then they look idle."""
        dead = self._attempts.dead
        if dead and len(dead) < len(self._attempts.nodes.training) and self._chain.can_do_without(dead):
            self._chain.avoid = dead
            self._chain.withdraw_successor()

    def _hand_over(self, number: int, decision: Decision, job_state: JobState) -> int:
        """See that the run has a next job. While the controller is away, keep trying until the job is killed."""
        self._attempts.stop_launchers()
        self._chain.check_owner()
        run_folder.restore_records(self._run, self._spec)
        self._exclude(decision)
        if decision.action is Action.RESUBMIT and not job_state.cause:
            self._avoid_dead_nodes()
        is_a_choice = self._prefers_successor(job_state) and not (decision.exclude or self._chain.avoid)
        if is_a_choice and not History.of(self._run).cancel_requested:
            if self._has_requeued_for_lack_of_successor(job_state):
                say("the job is back in the queue")
                return EXIT_UNFINISHED
            if job_state.requeued:
                say("a new job takes the place of this one, which Slurm had requeued")
                return EXIT_UNFINISHED
        give_up_at, has_failed = math.inf, False
        while not job_state.requeued:
            if job_state.answered:
                if decision.action is Action.REQUEUE and self._chain.requeue(self._allocation):
                    break
                job_state = self._allocation.job_state(self._signals.terminated)
            if job_state.cause is Cause.CANCELLED or History.of(self._run).cancel_requested:
                return self._end(State.CANCELLED, with_usual_detail(Cause.CANCELLED).detail)
            try:
                if not job_state.answered:
                    raise SchedulerError("Slurm's controller does not answer")
                self._chain.ensure_successor()
            except HpcjobsError as error:
                if not has_failed:
                    has_failed = True
                    say(f"no job could be queued to go on: {error}")
                    self._events.write(HandOverFailed, after_attempt=number, reason=str(error))
                if isinstance(error, InputError):
                    give_up_at = min(give_up_at, time.monotonic() + REFUSED_SECONDS)
            else:
                self._allocation.forbid_requeue()
                if self._chain.avoid:
                    self._attempts.nodes.release(self._chain.avoid)
                say("a new job is in the queue")
                return EXIT_UNFINISHED
            if time.monotonic() > give_up_at:
                # The same job may get the bad node again, but it takes no room in the queue.
                if self._allocation.can_requeue and self._chain.requeue(self._allocation):
                    break
                say("the next `hpcjobs status` or `wait` queues the run again")
                return EXIT_UNFINISHED
            time.sleep(RETRY_SECONDS)
            job_state = self._allocation.job_state(self._signals.terminated)
        say("the job is back in the queue")
        return EXIT_UNFINISHED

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
            release_behind(self._run, self._spec, self._allocation.job_id)
        except (HpcjobsError, OSError) as error:
            say(f"the runs that wait for this one start at the next `hpcjobs status`, since {error}")
        notify(self._run, self._generation, state, reason, wait=True)
        return 0 if state is State.COMPLETED else EXIT_UNFINISHED

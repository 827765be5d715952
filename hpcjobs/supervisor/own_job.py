"""The supervisor of a run that has a job of its own: it also sees to spare nodes, and to the run's next job."""

import math
import time

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, SchedulerError
from hpcjobs.lifecycle.backlog import submitted_environment
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.lifecycle.release import release_ready, unfinished_before
from hpcjobs.runs.event_types import HandOverFailed, NodeExcluded
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause, History, State
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import JobPhase, JobState
from hpcjobs.supervisor import run_folder, script_files
from hpcjobs.supervisor.attempts import say
from hpcjobs.supervisor.causes import with_usual_detail
from hpcjobs.supervisor.decisions import Action, Decision
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.supervisor import EXIT_UNFINISHED, Supervisor
from hpcjobs.supervisor.watchdog import start_watchdog

RETRY_SECONDS = 3
# This job counts against a submit limit too, so waiting for room would keep its nodes idle, perhaps for nothing.
REFUSED_SECONDS = 15
# For a successor that is only the quicker way. After that the job is requeued.
SUCCESSOR_SECONDS = 5
# A job that Slurm has requeued for these makes way for a successor. One that a person has requeued stays.
_SLURMS_OWN_REQUEUES = {Cause.PREEMPTED: "PREEMPTED", Cause.NODE_LOST: "NODE_FAIL"}


class OwnJobSupervisor(Supervisor):
    """The batch job's own process."""

    def __init__(self, run: RunFolder, signals: Signals) -> None:
        spec = run_folder.usable_spec(run)
        scheduler = scheduler_named(spec.scheduler)
        allocation, environment = scheduler.allocation(run, spec), submitted_environment()

        def chain(events: EventWriter) -> JobChain:
            return JobChain(run, scheduler, allocation.job_id, events, spec, environment)

        super().__init__(run, spec, allocation, signals, chain)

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

    def _begin(self, history: History) -> int | None:
        if self._chain.is_left_over(history):
            say("another job has taken this one's place")
            return EXIT_UNFINISHED
        predecessor = self._chain.predecessor(history)
        if history.cancel_requested or (predecessor and predecessor.phase is JobPhase.CANCELLED):
            return self._end(State.CANCELLED, with_usual_detail(Cause.CANCELLED).detail)
        if history.held and unfinished_before(self._spec):
            return self._wait_again()
        start_watchdog(self._run, self._allocation)
        return None

    def _may_requeue(self, job_state: JobState) -> bool:
        # Slurm 22.05 may restart a job that was requeued on a dead node without usable GPUs, and never free those.
        can_requeue = self._allocation.can_requeue and not job_state.ended and not self._attempts.dead
        return (job_state.requeued or can_requeue) and not self._prefers_successor(job_state)

    def _wait_again(self) -> int:
        say("released by hand before the runs that it waits for have completed; a new job waits for them")
        self._chain.hold_behind(None)
        release_ready([self._run])
        return EXIT_UNFINISHED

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

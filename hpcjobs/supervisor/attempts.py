"""Run one attempt after another on an allocation's launchers, and record how each ended."""

import math
import time
from collections.abc import Sequence

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.lifecycle.job_chain import JobChain
from hpcjobs.node.error_kinds import is_missing_checkpoint
from hpcjobs.node.protocol import FaultKind
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.checkpointing.checkpoints import progress_mark
from hpcjobs.runs.event_types import AttemptEnded, AttemptStarted, Notice, Warned
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, Cause, History
from hpcjobs.schedulers.base import Allocation, JobState
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.values import duration
from hpcjobs.supervisor import script_files
from hpcjobs.supervisor.causes import RootCause, find_cause, from_start_check, unless_squeezed, with_usual_detail
from hpcjobs.supervisor.checkpoint_copies import written_so_far
from hpcjobs.supervisor.decisions import RULES, adds_restart_args, budget_seconds, hang_timeout_multiplier
from hpcjobs.supervisor.halving import Contest
from hpcjobs.supervisor.launchers import LauncherGroup
from hpcjobs.supervisor.monitor import MetricsWriter, Monitor
from hpcjobs.supervisor.rehearsal_passes import Rehearsal
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.spares import Nodes
from hpcjobs.supervisor.watch import SLOW_NODE_SECONDS, AttemptLimits, AttemptWatcher, Outcome

# Launchers get this long to write a memory checkpoint as they leave, but the job must have time left to requeue.
WRITE_SECONDS, REQUEUE_SECONDS = 600, 15
# For launchers to leave: when they are idle, and when they remove what they staged or are in the network check.
IDLE_EXIT_SECONDS, SLOW_EXIT_SECONDS = 2, 60


def say(text: str) -> None:
    with ignoring(OSError):
        print(f"{time.strftime('%F %T')} hpcjobs: {text}", flush=True)


class Attempts:
    """The attempts of one allocation, which share its launchers."""

    def __init__(
        self,
        run: RunFolder,
        spec: JobSpec,
        allocation: Allocation,
        signals: Signals,
        events: EventWriter,
        chain: JobChain,
        contest: Contest,
    ) -> None:
        self._chain, self._contest = chain, contest
        self._disk_errors: set[str | None] = set()
        self._run, self._spec, self._allocation, self._signals, self._events = run, spec, allocation, signals, events
        self.rehearsal = Rehearsal(run, events) if spec.rehearsal else None
        self._launchers: LauncherGroup | None = None
        self._has_launched = False
        self._named_slow: set[int] = set()
        self.nodes = Nodes(allocation, events, say)
        self.dead: list[str] = []  # the hosts that the last attempt has lost

    def close_open_ones(self) -> None:
        """Record the end of attempts whose job died under them."""
        for attempt in History.of(self._run).attempts:
            if attempt.cause is None:
                root = RootCause(Cause.NODE_LOST, "its job died without warning")
                if attempt.warned_of:
                    root = with_usual_detail(attempt.warned_of)
                    if attempt.first_step is not None:  # only a fit would have saved on the warning
                        root = root._replace(detail=f"{root.detail}, and killed before its next save")
                node_metrics = files.read_json(self._run.node_metrics(attempt.number)) or {}
                last_seen = max(attempt.started_at, attempt.reported_at, node_metrics.get("time", 0))
                self._record_end(
                    attempt,
                    root,
                    Outcome(started=True, suspended=node_metrics.get("suspended", 0)),
                    last_seen=last_seen,
                )

    def run(self, number: int) -> tuple[RootCause, JobState]:
        allocation, history, hosts = self._allocation, History.of(self._run), self.nodes.training
        self.dead = []
        attempt = Attempt(number, checkpoint_mark=self._progress_mark())
        attempt.with_restart_args = adds_restart_args(history, self._spec)
        as_command = bool(self._spec.command) or any(each.cause is Cause.OWN_RANKS for each in history.attempts)
        say(f"attempt {number} starts")
        self._events.write(
            AttemptStarted,
            attempt=number,
            hosts=hosts,
            world_size=len(hosts) * allocation.ranks_per_node,
            checkpoint_mark=attempt.checkpoint_mark,
            with_restart_args=attempt.with_restart_args,
            as_command=as_command,
        )
        try:
            self._launchers = launchers = self._launchers or self._start_launchers()
        except (HpcjobsError, OSError) as error:
            self._record_end(attempt, root := RootCause(Cause.CANNOT_LAUNCH, str(error)), Outcome())
            return root, JobState()
        outcome = self._watch(launchers, number, history).run(
            number,
            self.rehearsal.folder.id if self.rehearsal else None,
            attempt.with_restart_args,
            as_command,
            history.known_loops,
        )
        self._chain.check_owner()
        job_state = JobState() if outcome.finished else allocation.job_state(self._signals.terminated)
        cancelled = self._signals.cancelled or History.of(self._run).cancel_requested
        if outcome.silent_nodes:
            self.dead = self._find_dead(outcome, launchers, may_ask=job_state == JobState() and not cancelled)
            if self.dead and not job_state.cause:  # Slurm may have noticed too, since it was asked
                job_state = allocation.job_state(self._signals.terminated)
        root = unless_squeezed(find_cause(outcome, job_state, cancelled, hosts, self.dead), allocation.sharing())
        if root.cause in (Cause.SIGNALLED, Cause.PREEMPTED, Cause.TIME_LIMIT) and (
            verdict := self._contest.why_pause()
        ):
            root = RootCause(Cause.PAUSED, verdict)
        if not self._launchers_can_stay(outcome, root):
            self.stop_launchers()
        if root.cause is Cause.RANK_KILLED and not outcome.started:
            # It takes another try to tell a launcher that was killed from one that cannot start.
            root = from_start_check(self._start_launchers().which_nodes_start(SLOW_NODE_SECONDS), hosts) or root
        # Arguments that the user has just typed are never left out.
        if attempt.with_restart_args and history.recent_attempts and self._had_nothing_to_load(root, outcome):
            root = root._replace(code=ErrorCode.NO_CHECKPOINT)
        self._chain.check_owner()  # asking Slurm may have taken minutes
        script_files.after_attempt(self._run, number, root.cause in (Cause.OWN_RANKS, Cause.LOOP))
        self._record_end(attempt, root, outcome)
        return root, job_state

    def _start_launchers(self) -> LauncherGroup:
        if self._has_launched:
            self.nodes.check_spares()
        self._has_launched = True
        return LauncherGroup(self._run, self._allocation, self._spec, self.nodes.training, self.nodes.lose_spare)

    def _find_dead(self, outcome: Outcome, launchers: LauncherGroup, may_ask: bool) -> list[str]:
        """A launcher that has exited, or is silent after a fault, leaves open whether its node is dead."""
        hosts, frozen = launchers.training, set(outcome.silent_nodes) - launchers.lost
        dead = {*outcome.unreachable, *(frozen if outcome.hung_for is not None else ())}
        doubtful = [node for node in outcome.silent_nodes if node not in dead]
        if doubtful and not launchers.has_run:  # srun kills the others' launchers if it cannot reach one node
            doubtful = [node for node in range(len(hosts)) if node not in dead]
        if doubtful and may_ask:
            unanswered = set(self.nodes.not_answering([hosts[node] for node in doubtful]))
            dead.update(node for node in doubtful if hosts[node] in unanswered)
        for node in dead:
            launchers.count_as_dead(node)
        return [hosts[node] for node in sorted(dead)]

    def _launchers_can_stay(self, outcome: Outcome, root: RootCause) -> bool:
        """They hold the memory checkpoints, so they stay if spares can take the place of all that cannot."""
        hosts, failed = self.nodes.training, [fault for fault in outcome.faults if fault["fault"] == FaultKind.NODE]
        unfit = {hosts[node] for node in (*outcome.silent_nodes, *(fault["node"] for fault in failed))}
        replaced = {*self.dead, *(root.suspects if root.cause is Cause.BAD_NODE else ())}
        # Others may still be in a network check that has failed.
        return unfit <= replaced and len(unfit) <= len(self.nodes.spares) and not any("stage" in f for f in failed)

    def replace(self, hosts: Sequence[str], reason: str, attempt: int) -> bool:
        """Put spares in the place of these nodes; return whether there were still enough."""
        holds_all_copies = set(hosts) >= set(self.nodes.training)
        if not self.nodes.replace(hosts, reason, attempt):
            return False
        if self._launchers:
            self._launchers.dismiss(hosts, holds_all_copies, self._exit_seconds(), self._write_seconds())
            self._launchers.assign(self.nodes.training)
            if not self._launchers.intact:
                self.stop_launchers()
        self.nodes.release(hosts)
        return True

    def _had_nothing_to_load(self, root: RootCause, outcome: Outcome) -> bool:
        """Return whether the script failed to find its checkpoint because it was interrupted before the first."""
        if root.cause is not Cause.SCRIPT_ERROR or outcome.trained or not is_missing_checkpoint(root.detail):
            return False
        return not (self._progress_mark() or own_checkpoints.noted(self._run, History.of(self._run)))

    def _got_further_by_itself(self, attempt: Attempt, cause: Cause) -> bool:
        """Return whether the script saved a checkpoint of its own, and had not begun again from the start."""
        history = History.of(self._run)
        savers = {save.attempt for save in own_checkpoints.noted(self._run, history) if save.is_surely_one}
        has_loaded = any(each.loaded_own_checkpoint for each in history.attempts if each.number == attempt.number)
        if attempt.number not in savers and not (has_loaded and attempt.number in self._wrote_other_files(history)):
            return False
        if savers != {attempt.number} and not (has_loaded or attempt.with_restart_args):
            self._events.write(Notice, text=own_checkpoints.NOT_LOADED, outside_fit=True)
            return False
        return not RULES[cause].until_confirmed  # a script may well save, and then meet the same bug, every time

    def _watch(self, launchers: LauncherGroup, number: int, history: History) -> AttemptWatcher:
        allocation, spec, earlier = self._allocation, self._spec, history.recent_attempts

        def note_warning(so_far: Outcome) -> None:
            # If the save outlasts the warning we are killed with it, and the next job has only this to go by.
            job_state = (
                JobState(Cause.TIME_LIMIT) if so_far.out_of_time else allocation.job_state(self._signals.terminated)
            )
            if job_state.cause:
                self._events.write(Warned, attempt=number, cause=job_state.cause)
            if job_state.ended and job_state.cause is not Cause.CANCELLED:
                self._chain.keep_successor()

        named = {"auto": None, "off": math.inf}
        timeout = named[spec.hang_timeout] if spec.hang_timeout in named else duration(spec.hang_timeout)
        return AttemptWatcher(
            launchers,
            allocation,
            self._signals,
            Monitor(launchers.training, timeout, hang_timeout_multiplier(earlier)),
            MetricsWriter(
                self._run,
                number,
                history.generation,
                lambda: setattr(self._signals, "cancelled", True),
                self._note_disk,
                self._contest.promote,
            ),
            AttemptLimits(
                allocation.time_limit,
                budget_seconds(earlier, spec),
                note_warning,
                self._name_slow_rank,
                lambda node: self.nodes.give_up(launchers.training[node], "it stopped answering"),
            ),
        )

    def _note_disk(self, error: OSError) -> None:
        if error.strerror not in self._disk_errors:
            self._disk_errors.add(error.strerror)
            text = (
                f"The run folder could not be written at {time.strftime('%F %T')}: {error.strerror}. Training goes on, "
                "but for as long as that lasts, no checkpoint is saved and `status` is behind."
            )
            self._events.write(Notice, text=text)

    def _name_slow_rank(self, rank: int, percentage: int) -> None:
        if rank not in self._named_slow:
            self._named_slow.add(rank)
            host = self.nodes.training[rank // self._allocation.ranks_per_node]
            text = (
                f"Rank {rank} on {host} is persistently slow: the others spend about {percentage}% of their time "
                f"waiting for it. If its data or its work is no heavier, resume with --set sbatch.exclude={host}."
            )
            say(text)
            self._events.write(Notice, text=text, slow_rank=rank)

    def _progress_mark(self) -> int:
        return progress_mark(self.rehearsal.folder if self.rehearsal else self._run)

    def _record_end(self, attempt: Attempt, root: RootCause, outcome: Outcome, last_seen: float | None = None) -> None:
        say(f"attempt {attempt.number} ended: {root.detail}")
        got_further = self._got_further_by_itself(attempt, root.cause)
        # The next attempt loads it from launchers that are still there, or from the disk once they have left.
        got_further |= outcome.saved_in_memory and self._launchers is not None and root.cause is not Cause.TIME_LIMIT
        self._events.write(
            AttemptEnded,
            attempt=attempt.number,
            **root._asdict(),
            step=outcome.step,
            ran=outcome.started,
            trained=outcome.trained,
            suspended=outcome.suspended,
            made_progress=got_further or self._progress_mark() != attempt.checkpoint_mark,
            may_have_saved=root.cause is Cause.TIME_LIMIT and self._may_have_saved(attempt),
            last_seen=last_seen,
        )

    def _may_have_saved(self, attempt: Attempt) -> bool:
        """Return whether the script has written what may be a checkpoint, which it may load without our seeing it."""
        saves = written_so_far(self._run, self._spec, history := History.of(self._run))
        # Whether any other file is one shows in the next attempt, which would read it.
        return any(save.attempt == attempt.number for save in saves) or self._wrote_other_files(history) == {
            attempt.number
        }

    def _wrote_other_files(self, history: History) -> set[int]:
        """Return the attempts in which the script wrote files that nothing marks as checkpoints."""
        return {each.attempt for each in own_checkpoints.all_noted(self._run, history) if each.is_other}

    def _exit_seconds(self) -> float:
        may_be_in_check = self._launchers and self._launchers.has_run and not self._launchers.is_checked
        return SLOW_EXIT_SECONDS if self._spec.stage_in or may_be_in_check else IDLE_EXIT_SECONDS

    def _write_seconds(self) -> float:
        return min(WRITE_SECONDS, self._allocation.seconds_left() - REQUEUE_SECONDS)

    def stop_launchers(self) -> None:
        if self._launchers:
            self._launchers.stop(self._exit_seconds(), self._write_seconds())
            self._launchers = None

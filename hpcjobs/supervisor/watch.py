"""Watch one attempt from its start to its end."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from hpcjobs.node.protocol import TIMEOUTS_WHILE_TRAINING, Fault, FaultKind, Report, Stack, Start, heartbeat_seconds
from hpcjobs.runs.history import Cause, KnownLoops
from hpcjobs.schedulers.base import Allocation
from hpcjobs.supervisor.decisions import stop_lead_seconds
from hpcjobs.supervisor.launchers import LauncherGroup
from hpcjobs.supervisor.monitor import MetricsWriter, Monitor
from hpcjobs.supervisor.signals import Signals

TICK_SECONDS = 0.25
# For ranks that wait on a peer which has already left.
PEER_TIMEOUT = 10
# For a script's own SIGTERM handler, as under torchrun.
HANDLER_TIMEOUT = 30
# A save that is under way is always waited for, but a dead node never answers.
DEAD_NODE_SECONDS = 30
# Once a node is lost, a save may be waiting for that node.
LAST_SAVE_SECONDS = 10
LAST_SECONDS = 5
DUMP_SECONDS = 5
# For a node to get ready: once another has, and before that.
SLOW_NODE_SECONDS, START_SECONDS = 600, 3600
# Once one node has failed its checks, for the others to show whether they all do.
OTHER_CHECKS_SECONDS = 10
# A tick that takes this long may have been suspended.
LONG_TICK_SECONDS = 3
# Between questions to Slurm about a job that it has warned.
QUESTION_SECONDS = 5


@dataclass
class Outcome:
    """What the launchers saw. The supervisor sets it beside what the scheduler says."""

    started: bool = False
    finished: bool = False
    out_of_time: bool = False
    out_of_budget: bool = False
    stop_asked_at: float | None = None
    faults: list[Fault] = field(default_factory=list)
    silent_nodes: list[int] = field(default_factory=list)
    unreachable: list[int] = field(default_factory=list)  # of those, the nodes that are known not to answer
    step: int = 0
    trained: bool = False
    saved_in_memory: bool = False
    hung_for: float | None = None
    stacks: list[Stack] = field(default_factory=list)
    not_saved: str | None = None  # what the result needs and the shared disk lacks
    suspended: float = 0  # seconds


@dataclass(frozen=True)
class AttemptLimits:
    """What one attempt is held to, and whom it tells."""

    time_limit: int
    budget_seconds: float
    on_stop: Callable[[Outcome], None]
    on_slow_rank: Callable[[int, int], None]
    on_dead_node: Callable[[int], None]


class AttemptWatcher:
    """It starts one attempt's ranks, asks them to stop when that is due, and ends them after a fault or a hang."""

    def __init__(
        self,
        launchers: LauncherGroup,
        allocation: Allocation,
        signals: Signals,
        monitor: Monitor,
        metrics_writer: MetricsWriter,
        limits: AttemptLimits,
    ) -> None:
        self._launchers, self._allocation, self._signals, self._limits = launchers, allocation, signals, limits
        self._monitor, self._metrics_writer = monitor, metrics_writer
        self._outcome = Outcome()
        self._suspended_before = allocation.suspended_seconds
        self._began = self._ticked_at = time.monotonic()
        self._done: dict[int, bool] = {}
        self._checked: set[int] = set()
        self._dumped: set[int] = set()
        self._abort_at = self._force_at = math.inf
        self._aborted = self._forced = self._given_up = False
        self._next_look = self._next_question = self._stop_seconds = 0.0

    def run(
        self,
        attempt: int,
        rehearsal_pass: str | None,
        with_restart_args: bool = False,
        as_command: bool = False,
        known_loops: KnownLoops | None = None,
    ) -> Outcome:
        """Start the ranks once every launcher is ready, and return when all of them are gone."""
        launchers, outcome = self._launchers, self._outcome
        host = self._allocation.address_of(launchers.training[0])
        self._await_all(launchers.ready)
        if self._undisturbed() and not launchers.is_checked and launchers.size > 1:
            launchers.send({"kind": "check", "host": host, "port": launchers.ready[0]["port"], **launchers.places})
            self._await_all(self._checked)
            launchers.is_checked = self._undisturbed()
        if not self._undisturbed():
            outcome.silent_nodes = sorted(launchers.lost)
            return outcome
        launchers.start(
            Start(
                kind="start",
                attempt=attempt,
                warning_seconds=self._allocation.warning_seconds,
                rehearsal_pass=rehearsal_pass,
                with_restart_args=with_restart_args,
                as_command=as_command,
                known_loops=known_loops or {},
                host=host,
                port=launchers.ready[0]["port"],
            )
        )
        outcome.started = True
        self._monitor.heard_at = dict.fromkeys(range(launchers.size), time.monotonic())
        while len(self._done) + len(launchers.lost.difference(self._done)) < launchers.size and not self._given_up:
            self._tick()
        outcome.finished = len(self._done) == launchers.size and all(self._done.values())
        silent = (node for node in range(launchers.size) if node not in self._done or node in launchers.lost)
        outcome.silent_nodes = [] if outcome.finished else list(silent)
        return outcome

    def _now(self) -> float:
        """Return the time on a clock that stands still while the job is suspended."""
        return time.monotonic() - self._outcome.suspended

    def _notice_suspension(self) -> None:
        if time.monotonic() - self._ticked_at > LONG_TICK_SECONDS:
            self._allocation.job_state(terminated=False)
            self._outcome.suspended = self._allocation.suspended_seconds - self._suspended_before
        self._ticked_at = time.monotonic()

    def _notice_lost_nodes(self) -> None:
        launchers, timeout = self._launchers, self._allocation.keepalive_seconds or 0
        if unreachable := launchers.unreachable:
            may_wait = max(unreachable.values()) < TIMEOUTS_WHILE_TRAINING * timeout
            if not (may_wait and self._monitor.trains_without(unreachable, timeout / 2)):
                for node in unreachable:
                    launchers.count_as_dead(node)
                    self._outcome.unreachable.append(node)
                    self._limits.on_dead_node(node)
        # The others need nothing more of a node whose ranks have ended.
        if self._outcome.started and launchers.lost.difference(self._done):
            self._abort_within(0)
            self._force_at = min(self._force_at, self._now() + LAST_SAVE_SECONDS)

    def _undisturbed(self) -> bool:
        return self._launchers.intact and not self._outcome.faults and self._outcome.stop_asked_at is None

    def _await_all(self, passed: Collection[int]) -> None:
        outcome, began, first_passed_at = self._outcome, self._now(), math.inf
        while (
            len(passed) + len(outcome.faults) < self._launchers.size
            and self._launchers.intact
            and not outcome.stop_asked_at
        ):
            self._tick()
            now = self._now()
            first_passed_at = min(first_passed_at, now) if passed else first_passed_at
            if outcome.faults and time.time() - outcome.faults[0]["heard_at"] > OTHER_CHECKS_SECONDS:
                return
            if now - first_passed_at > SLOW_NODE_SECONDS or now - began > START_SECONDS:
                for node in (node for node in range(self._launchers.size) if node not in passed):
                    # One that stages keeps talking.
                    if time.monotonic() - self._monitor.heard_at.get(node, began) > SLOW_NODE_SECONDS:
                        detail = "it does not get ready"
                        self._take(
                            Fault(kind="fault", node=node, fault=FaultKind.NODE, detail=detail, time=time.time())
                        )

    def _tick(self) -> None:
        outcome = self._outcome
        until_abort = math.inf if self._aborted else max(self._abort_at - self._now(), 0)
        for message in self._launchers.receive(min(TICK_SECONDS, until_abort)):
            self._take(message)
        self._notice_suspension()
        self._notice_lost_nodes()
        now = self._now()
        if now >= self._next_look:
            self._next_look = now + heartbeat_seconds(self._launchers.size) / 2
            self._look()
        if outcome.stop_asked_at is None:
            outcome.out_of_time = self._signals.warned or self._time_is_short()
            outcome.out_of_budget = now - self._began >= self._limits.budget_seconds
            if outcome.out_of_time or outcome.out_of_budget or self._signals.any:
                self._ask_to_stop()
        if self._allocation.seconds_left() < LAST_SECONDS:
            outcome.out_of_time = True
            self._abort_within(0)
        if not self._aborted and self._now() >= self._abort_at:
            self._aborted = True
            self._launchers.send({"kind": "abort", "force": False})

    def _look(self) -> None:
        """Do what takes a pass over all nodes."""
        monitor, outcome, now = self._monitor, self._outcome, self._now()
        monitor.look()
        self._stop_seconds = max((heartbeat["stop_seconds"] for heartbeat in monitor.heartbeats.values()), default=0)
        left, each = self._allocation.seconds_left() - self._lead(), self._limits.time_limit - self._lead()
        self._metrics_writer.note(monitor, left, each, outcome.suspended)
        if slow := monitor.slow_rank():
            self._limits.on_slow_rank(*slow)
        if self._signals.cancelled or outcome.out_of_budget:
            self._abort_within(self._cancel_timeout())
        elif self._signals.terminated and self._are_deaf() and self._is_being_killed():
            self._abort_within(0)  # or Slurm would kill the launchers before they have copied out and cleaned up
        if monitor.is_hung and outcome.hung_for is None:
            outcome.hung_for, self._force_at = monitor.quiet, now + DUMP_SECONDS + DEAD_NODE_SECONDS
            self._launchers.send({"kind": "dump"})
            self._abort_within(DUMP_SECONDS)
        if now >= self._force_at and not self._forced:
            self._aborted = self._forced = True
            self._launchers.send({"kind": "abort", "force": True})
        if self._aborted:
            heard_at = max((at for node, at in monitor.heard_at.items() if node not in self._done), default=math.inf)
            # A process that is stuck in the kernel outlives any signal.
            is_unkillable = monitor.quiet > 1 and now > self._force_at + DEAD_NODE_SECONDS
            self._given_up = time.monotonic() - heard_at > DEAD_NODE_SECONDS or is_unkillable

    def _take(self, message: Report) -> None:
        self._monitor.hear(message)
        outcome, node = self._outcome, message["node"]
        if message["kind"] == "beat" or message["kind"] == "done":
            outcome.step, outcome.trained = max(outcome.step, message["step"]), outcome.trained or message["trained"]
        match message["kind"]:
            case "relay":
                self._launchers.send(message)
            case "checked":
                self._checked.add(node)
            case "signalled":
                self._ask_to_stop()
            case "rank_stopped":
                self._ask_to_stop()
                self._abort_within(PEER_TIMEOUT)
            case "fault":
                outcome.faults.append({**message, "heard_at": time.time()})
                # The first to report is often a peer of the rank that died. Give that one time to be seen.
                self._abort_within(0 if message["fault"] in (FaultKind.KILLED, FaultKind.MEMORY) else 0.2)
            case "not_saved":
                outcome.not_saved = message["detail"]
            case "stack":
                outcome.stacks.append(message)
            case "dumped":
                self._dumped.add(node)
                if len(self._dumped) + len(self._done) >= self._launchers.size:
                    self._abort_within(0)
            case "done":
                self._done[node] = message["finished"]
                outcome.saved_in_memory |= message.get("saved_in_memory", False)

    def _lead(self) -> float:
        return stop_lead_seconds(self._limits.time_limit, self._stop_seconds)

    def _time_is_short(self) -> bool:
        if self._allocation.seconds_left() > self._lead():
            return False
        self._allocation.job_state(terminated=False)  # asking updates the limit, which an administrator may have raised
        return self._allocation.seconds_left() <= self._lead() + 2

    def _cancel_timeout(self) -> float:
        """Return how long a cancel waits for the ranks."""
        heartbeats = self._monitor.heartbeats.values()
        if any(heartbeat["listening"] for heartbeat in heartbeats):
            return max(600, 3 * self._stop_seconds)
        return 0 if self._are_deaf() else HANDLER_TIMEOUT

    def _are_deaf(self) -> bool:
        heartbeats = self._monitor.heartbeats.values()
        return bool(heartbeats) and all(heartbeat["deaf"] for heartbeat in heartbeats)

    def _is_being_killed(self) -> bool:
        """Return whether a preemption's grace time, which the script may use, is over."""
        if self._aborted or self._now() < self._next_question:
            return False
        self._next_question = self._now() + QUESTION_SECONDS
        job_state = self._allocation.job_state(terminated=True)
        return job_state.ended or job_state.requeued or job_state.cause is Cause.CANCELLED

    def _ask_to_stop(self) -> None:
        if self._outcome.stop_asked_at is None:
            self._outcome.stop_asked_at = time.time()
            self._launchers.send({"kind": "stop"})
            self._limits.on_stop(self._outcome)

    def _abort_within(self, seconds: float) -> None:
        self._abort_at = min(self._abort_at, self._now() + seconds)

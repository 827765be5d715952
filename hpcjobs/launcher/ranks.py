"""The rank processes of one attempt on one node."""

import dataclasses
import math
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode
from hpcjobs.launcher import rank_variables, stack_dumps
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.node import processes, shared_state
from hpcjobs.node.cgroups import kills_for_memory
from hpcjobs.node.error_kinds import is_transient, judge_signal
from hpcjobs.node.protocol import Fault, FaultKind, RankSummary, Relay, Report, Status
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import Ending, RankRecord, SharedState, anonymous_file
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import Appender, LogWriter

# A rank that has raised may close its loggers, but not wait for ever on peers that are gone.
WIND_DOWN_SECONDS = 10
FLUSH_SECONDS = 1.5
# What a rank wrote before a signal killed it: its error, and then every thread's stack.
TAIL_BYTES, LAST_READS = 1 << 16, 2
MOST_STATUSES = 200
_WOULD_REPEAT = (
    ErrorCode.LIBRARY,
    ErrorCode.COPIES,
    ErrorCode.NESTED_LAUNCH,
    ErrorCode.LAYOUTS,
    ErrorCode.UNSET_VARIABLE,
)
_FAULTS = {
    Ending.FAILED: FaultKind.ERROR,
    Ending.LOST_PEER: FaultKind.LOST_PEER,
    Ending.NON_FINITE: FaultKind.NON_FINITE,
}


@dataclass(eq=False)
class Process:
    rank: int
    record: RankRecord
    log: LogWriter
    stack_file: int
    pid: int = 0
    status: int | None = None
    blameless: bool = False  # its fault is reported already, or we killed it
    last_output: bytes = b""
    kill_at: float = math.inf

    @property
    def running(self) -> bool:
        return self.status is None

    def take(self, chunk: bytes) -> None:
        self.log.feed(chunk)
        self.last_output = (self.last_output + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]

    def close(self) -> None:
        self.log.close()
        os.close(self.stack_file)


def config_of(
    config: RankConfig, layout: rank_variables.Layout, local_rank: int, state: SharedState, memory: NodeMemory
) -> RankConfig:
    return dataclasses.replace(
        config,
        shared_state=state.descriptor,
        memory_slots=memory.descriptors,
        memory_ran_out=memory.ran_out,
        stack_file=anonymous_file(),
        secrets_file=anonymous_file(),
        number=layout.rank(local_rank),
        local_rank=local_rank,
        world_size=layout.world_size,
        nodes=layout.nodes,
    )


class Ranks:
    """It starts them, logs their output, and reports how each ends."""

    def __init__(
        self,
        run: RunFolder,
        layout: rank_variables.Layout,
        report: Callable[[Report], None],
        is_signalled: Callable[[], bool],
    ) -> None:
        """`is_signalled` tells whether the launcher itself has had a stop signal."""
        self._run, self._layout, self._report, self._is_signalled = run, layout, report, is_signalled
        self.shared_state = SharedState.create(layout.ranks_per_node)
        self._states = [self.shared_state]
        self._processes: list[Process] = []
        self.outputs: dict[int, Callable[[bytes], None]] = {}  # the pipes, each with what takes its bytes
        self._statuses: dict[int, int] = {}  # of children that have ended, and are not known as ranks
        self._aborting = self._forced = False
        self._kills_for_memory = kills_for_memory()
        self._now = self.shared_state.records[0].now
        self.output_at = self._now()
        self.appender = Appender()

    def start(
        self,
        config: RankConfig,
        memory: NodeMemory,
        shared_env: Mapping[str, str],
        fork: bool,
        cores: Sequence[set[int]],
    ) -> RankConfig | None:
        """Start the ranks. Like fork, this returns in both: a forked rank gets its config."""
        self.attempt = config.attempt
        for local_rank in range(self._layout.ranks_per_node):
            reader, writer = os.pipe()
            config = config_of(config, self._layout, local_rank, self.shared_state, memory)
            sys.stdout.flush()
            sys.stderr.flush()
            # Held back until the rank has handlers of its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
            pid = os.fork()
            if pid == 0:
                os.close(reader)
                self._become_rank(writer, {**shared_env, **rank_variables.of_rank(self._layout, local_rank)})
                if cores:
                    os.sched_setaffinity(0, cores[local_rank])
                if fork:
                    return config
                os.execv(sys.executable, [sys.executable, "-m", "hpcjobs.training", config.to_json()])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGUSR1})
            os.close(writer)
            process = self.new_process(config, self.shared_state.records[local_rank])
            process.pid, self.outputs[reader] = pid, process.take
            self._processes.append(process)
        self.appender.start()
        return None

    def new_process(self, config: RankConfig, record: RankRecord) -> Process:
        record.progress_at = self._now()
        log = LogWriter(self._run.rank_log(config.attempt, config.number), self.appender, config.secrets_file)
        return Process(config.number, record, log, config.stack_file)

    def _become_rank(self, output: int, env: Mapping[str, str]) -> None:
        processes.die_with_parent()
        for of_a_sibling in self.outputs:
            os.close(of_a_sibling)
        # At the level of descriptors, so that C libraries and loader workers are captured too.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.environ.update(env)

    @property
    def records(self) -> list[RankRecord]:
        return [record for state in self._states for record in state.records]

    def summary(self) -> RankSummary:
        return shared_state.summary(self.records)

    @property
    def all_finished(self) -> bool:
        return self._are_finished(self.records)

    def _are_finished(self, records: Sequence[RankRecord]) -> bool:
        # Slurm's signal may have reached a script's handler before it reached us, or a command that the script ran.
        was_cut_short = self._is_signalled() and any(
            record.script_was_told or record.command_ended_in_stop for record in records
        )
        return not was_cut_short and all(record.ending == Ending.FINISHED for record in records)

    def ask_to_stop(self) -> None:
        if not self.shared_state.stop:
            for state in self._states:
                state.stop = True
            # For scripts with a handler of their own, which torchrun would call too. Many take a second call as "quit".
            for process in self._running():
                if not (process.record.script_was_told and process.record.signalled):
                    with ignoring(ProcessLookupError):
                        os.kill(process.pid, signal.SIGTERM)

    def on_signal(self) -> None:
        """For what cannot wait for the next `poll`. It is called from the launcher's handler."""

    def hear(self, relay: Relay) -> None:
        """From the other nodes' launchers."""

    def _has_a_signalled_rank(self) -> bool:
        return any(record.signalled for record in self.records)

    def _pass_on_signal(self) -> None:
        if (self._is_signalled() or self._has_a_signalled_rank()) and not self.shared_state.stop:
            self._report(Status(kind="signalled"))
            self.ask_to_stop()

    def abort(self, force: bool) -> None:
        """Without `force`, a save that is under way is waited for."""
        self._aborting, self._forced = True, force

    @property
    def running_records(self) -> dict[int, RankRecord]:
        return {process.pid: process.record for process in self._running()}

    def dump_stacks(self) -> None:
        dumps = stack_dumps.dump({process.pid: process.stack_file for process in self._running()})
        for process in self._running():
            condition, text = dumps[process.pid]
            process.log.feed(f"\nhpcjobs: training stands still. This rank's stack:\n{text}\n".encode())
            stack = stack_dumps.summarize(process.rank, condition, text, self._run.code)
            record = process.record
            if error := record.stuck_on.decode(errors="replace").partition(" raised ")[2]:
                process.log.feed(b"hpcjobs: it is handling this error:\n" + record.stuck_traceback)
                stack["condition"], stack["waits"] = f"raised {error[:200]}, and hangs", False
            if record.has_failed_in_training:
                code = ErrorCode.TRANSIENT if is_transient(error) else None
                self._blame(
                    process, FaultKind.ERROR, code, f"raised {error}, and then hung {stack['detail']}", time.time()
                )
            process.blameless = True  # a dump reads threads that are running, which can crash the rank
            self._report(stack)

    def _running(self) -> list[Process]:
        return [process for process in self._processes if process.running]

    def poll(self) -> bool:
        """Report on ranks that have ended, and carry out an abort; return whether any still runs."""
        self._tick()
        self._pass_on_signal()
        statuses = self._exit_statuses()
        for process in self._running():
            record = process.record
            if fault := _FAULTS.get(record.ending):
                code = record.error_code.decode() or None
                fault = FaultKind.LAUNCH if code in _WOULD_REPEAT else fault
                self._blame(process, fault, code, record.error.decode(errors="replace"), record.ended_at)
            if process.pid in statuses:
                process.status = statuses.pop(process.pid)
                self._judge_exit(process, process.status)
            elif self._forced or (self._aborting and not record.saving and not self._winding_down(process)):
                self._end(process, record)
        return bool(self._running())

    def _tick(self) -> None:
        shared_state.tick(self.records)

    def _exit_statuses(self) -> dict[int, int]:
        # A number is kept only briefly, as the kernel gives it to another process in time.
        self._statuses = dict([*self._statuses.items()][-MOST_STATUSES:]) | processes.reap()
        return self._statuses

    def _end(self, process: Process, record: RankRecord) -> None:
        """In a stop, a rank first gets a moment to flush the script's files."""
        process.blameless = True
        if self.shared_state.stop and record.ending == Ending.FINISHED and record.has_children:
            record.ending = Ending.YIELDED  # they may be the training
        with ignoring(ProcessLookupError):
            if self._forced or not self.shared_state.stop or self._now() > process.kill_at:
                os.kill(process.pid, signal.SIGKILL)
            elif not record.must_leave:
                record.must_leave, process.kill_at = True, self._now() + FLUSH_SECONDS
                os.kill(process.pid, signal.SIGTERM)

    def _winding_down(self, process: Process) -> bool:
        record = process.record
        return record.ending != Ending.NONE and time.time() - record.ended_at < WIND_DOWN_SECONDS

    def _judge_exit(self, process: Process, status: int) -> None:
        record = process.record
        if record.ending == Ending.STOPPED:
            self._report(Status(kind="rank_stopped"))
        elif record.ending != Ending.NONE:
            return  # how the interpreter then shut down is no verdict on the script
        elif status < 0:
            for _ in range(LAST_READS):
                self.copy_output(timeout=0)
            self._blame(process, *judge_signal(-status, process.last_output.decode(errors="replace")), time.time())
        elif status > 0:
            self._blame(process, FaultKind.ERROR, None, f"exited with status {status}", time.time())
        else:  # the script called os._exit(0)
            record.ending = Ending.YIELDED if record.may_be_cut_short else Ending.FINISHED

    def _blame(self, process: Process, fault: FaultKind, code: str | None, detail: str, when: float) -> None:
        if not process.blameless:
            self._pass_on_signal()  # first, as an error that the script's handler raised is no fault
            process.blameless = True
            if fault in (FaultKind.KILLED, FaultKind.LOST_PEER) and kills_for_memory() > self._kills_for_memory:
                fault, code = FaultKind.MEMORY, None
                detail = "ran out of host memory, and the kernel killed it or one of its workers"
            self._report(Fault(kind="fault", fault=fault, code=code, rank=process.rank, detail=detail, time=when))

    def _wakers(self) -> list[int]:
        return []

    def _is_behind(self) -> bool:
        return self.appender.is_full

    def copy_output(self, timeout: float, also_wake_on: int | None = None) -> bool:
        """Move what the ranks have written to their logs; return whether there was anything."""
        # While the disk is behind, it is the ranks that wait, on their pipes, and never the launcher.
        is_held_back = self._is_behind() and timeout
        self.output_at = self._now() if is_held_back else self.output_at
        with selectors.PollSelector() as selector:
            for each in (*([] if is_held_back else self.outputs), *self._wakers(), *filter(None, [also_wake_on])):
                selector.register(each, selectors.EVENT_READ)
            readable = [key.fd for key, _ in selector.select(timeout) if key.fd in self.outputs]
        for pipe in readable:
            if chunk := os.read(pipe, 65536):
                self.outputs[pipe](chunk)
                self.output_at = self._now()
            else:
                os.close(pipe)
                del self.outputs[pipe]
        return bool(readable)

    def _close_logs(self) -> None:
        for process in self._processes:
            process.close()

    def clean_up(self, still_busy: Callable[[], None]) -> None:
        """Leave nothing behind: no loader worker, no helper that a script started, no unlogged line."""
        processes.kill_descendants()
        while self.copy_output(timeout=0):
            pass
        self._close_logs()
        for pipe in self.outputs:
            os.close(pipe)
        self.appender.close(still_busy)
        for state in self._states:
            state.close()

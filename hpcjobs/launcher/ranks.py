"""The rank processes of one attempt on one node."""

import dataclasses
import math
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode
from hpcjobs.launcher import rank_variables, stack_dumps
from hpcjobs.node import processes
from hpcjobs.node.cgroups import kills_for_memory
from hpcjobs.node.error_kinds import is_transient, judge_signal
from hpcjobs.node.protocol import Fault, FaultKind, Report, Status
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import Ending, RankRecord, SharedState, anonymous_file
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import Appender, LogWriter

# A rank that has raised may close its loggers, but not wait for ever on peers that are gone.
WIND_DOWN_SECONDS = 10
FLUSH_SECONDS = 1.5
# What a rank wrote before a signal killed it: its error, and then every thread's stack.
TAIL_BYTES, LAST_READS = 1 << 16, 2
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


@dataclass
class _Process:
    local_rank: int
    pid: int
    output: int | None
    log: LogWriter
    stack_file: int
    running: bool = True
    blameless: bool = False  # its fault is reported already, or we killed it
    last_output: bytes = b""
    kill_at: float = math.inf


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
        self._processes: list[_Process] = []
        self._aborting = self._forced = False
        self._kills_for_memory = kills_for_memory()
        self._now = self.shared_state.records[0].now
        self.output_at = self._now()
        self._appender = Appender()

    def start(
        self, config: RankConfig, shared_env: Mapping[str, str], fork: bool, cores: Sequence[set[int]]
    ) -> RankConfig | None:
        """Start the ranks. Like fork, this returns in both: a forked rank gets its config."""
        self.attempt = config.attempt
        for local_rank in range(self._layout.ranks_per_node):
            reader, writer = os.pipe()
            config = dataclasses.replace(config, stack_file=anonymous_file(), secrets_file=anonymous_file())
            self.shared_state.records[local_rank].progress_at = self._now()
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
            path = self._run.rank_log(config.attempt, self._layout.rank(local_rank))
            log = LogWriter(path, self._appender, config.secrets_file)
            self._processes.append(_Process(local_rank, pid, reader, log, config.stack_file))
        self._appender.start()
        return None

    def _become_rank(self, output: int, env: Mapping[str, str]) -> None:
        processes.die_with_parent()
        for sibling in self._processes:
            if sibling.output is not None:
                os.close(sibling.output)
        # At the level of descriptors, so that C libraries and loader workers are captured too.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.environ.update(env)

    @property
    def all_finished(self) -> bool:
        records = self.shared_state.records
        # Slurm's signal may have reached a script's handler before it reached us, or a command that the script ran.
        was_cut_short = self._is_signalled() and any(
            record.script_was_told or record.command_ended_in_stop for record in records
        )
        return not was_cut_short and all(record.ending == Ending.FINISHED for record in records)

    def ask_to_stop(self) -> None:
        if not self.shared_state.stop:
            self.shared_state.stop = True
            # For scripts with a handler of their own, which torchrun would call too. Many take a second call as "quit".
            for pid, record in self.running_records.items():
                if not (record.script_was_told and record.signalled):
                    with ignoring(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)

    def _pass_on_signal(self) -> None:
        if (self._is_signalled() or self.shared_state.signalled) and not self.shared_state.stop:
            self._report(Status(kind="signalled"))
            self.ask_to_stop()

    def abort(self, force: bool) -> None:
        """Without `force`, a save that is under way is waited for."""
        self._aborting, self._forced = True, force

    @property
    def running_records(self) -> dict[int, RankRecord]:
        return {process.pid: self.shared_state.records[process.local_rank] for process in self._running()}

    def dump_stacks(self) -> None:
        dumps = stack_dumps.dump({process.pid: process.stack_file for process in self._running()})
        for process in self._running():
            condition, text = dumps[process.pid]
            process.log.feed(f"\nhpcjobs: training stands still. This rank's stack:\n{text}\n".encode())
            stack = stack_dumps.summarize(self._layout.rank(process.local_rank), condition, text, self._run.code)
            record = self.shared_state.records[process.local_rank]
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

    def _running(self) -> list[_Process]:
        return [process for process in self._processes if process.running]

    def poll(self) -> bool:
        """Report on ranks that have ended, and carry out an abort; return whether any still runs."""
        self.shared_state.tick()
        self._pass_on_signal()
        statuses = processes.reap()
        for process in self._running():
            record = self.shared_state.records[process.local_rank]
            if fault := _FAULTS.get(record.ending):
                code = record.error_code.decode() or None
                fault = FaultKind.LAUNCH if code in _WOULD_REPEAT else fault
                self._blame(process, fault, code, record.error.decode(errors="replace"), record.ended_at)
            if process.pid in statuses:
                process.running = False
                self._judge_exit(process, statuses[process.pid])
            elif self._forced or (self._aborting and not record.saving and not self._winding_down(process)):
                self._end(process, record)
        return bool(self._running())

    def _end(self, process: _Process, record: RankRecord) -> None:
        """In a stop, a rank first gets a moment to flush the script's files."""
        process.blameless = True
        if self.shared_state.stop and record.ending == Ending.FINISHED and record.has_children:
            record.ending = Ending.YIELDED  # they may be the training
        if self._forced or not self.shared_state.stop or self._now() > process.kill_at:
            os.kill(process.pid, signal.SIGKILL)
        elif not record.must_leave:
            record.must_leave, process.kill_at = True, self._now() + FLUSH_SECONDS
            os.kill(process.pid, signal.SIGTERM)

    def _winding_down(self, process: _Process) -> bool:
        record = self.shared_state.records[process.local_rank]
        return record.ending != Ending.NONE and time.time() - record.ended_at < WIND_DOWN_SECONDS

    def _judge_exit(self, process: _Process, status: int) -> None:
        record = self.shared_state.records[process.local_rank]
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

    def _blame(self, process: _Process, fault: FaultKind, code: str | None, detail: str, when: float) -> None:
        if not process.blameless:
            self._pass_on_signal()  # first, as an error that the script's handler raised is no fault
            process.blameless = True
            if fault in (FaultKind.KILLED, FaultKind.LOST_PEER) and kills_for_memory() > self._kills_for_memory:
                fault, code = FaultKind.MEMORY, None
                detail = "ran out of host memory, and the kernel killed it or one of its workers"
            rank = self._layout.rank(process.local_rank)
            self._report(Fault(kind="fault", fault=fault, code=code, rank=rank, detail=detail, time=when))

    def copy_output(self, timeout: float, also_wake_on: int | None = None) -> bool:
        """Move what the ranks have written to their logs; return whether there was anything."""
        outputs = {process.output: process for process in self._processes if process.output is not None}
        # While the disk is behind, it is the ranks that wait, on their pipes, and never the launcher.
        is_held_back = self._appender.is_full and timeout
        self.output_at = self._now() if is_held_back else self.output_at
        watched = [*([] if is_held_back else outputs), *([] if also_wake_on is None else [also_wake_on])]
        readable = [outputs[fd] for fd in select.select(watched, [], [], timeout)[0] if fd in outputs]
        for process in readable:
            assert process.output is not None
            if chunk := os.read(process.output, 65536):
                process.log.feed(chunk)
                process.last_output = (process.last_output + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
                self.output_at = self._now()
            else:
                os.close(process.output)
                process.output = None
        return bool(readable)

    def clean_up(self, still_busy: Callable[[], None]) -> None:
        """Leave nothing behind: no loader worker, no helper that a script started, no unlogged line."""
        processes.kill_descendants()
        while self.copy_output(timeout=0):
            pass
        for process in self._processes:
            process.log.close()
            os.close(process.stack_file)
            if process.output is not None:
                with ignoring(OSError):
                    os.close(process.output)
        self._appender.close(still_busy)
        self.shared_state.close()

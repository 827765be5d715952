"""One attempt of a job with a command, on one node.

The first node runs the shell. Each Python that it starts, here or through srun, hands its script over, and the launcher
of its node runs that as ranks of its own. So stops, faults, logs and memory checkpoints are as in any other run.
"""

import dataclasses
import functools
import json
import os
import signal
import time
from collections.abc import Callable, Mapping, ValuesView
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.launcher.commands import shell
from hpcjobs.launcher.commands.callers import Caller, Inbox, Listener, Peers, in_thread
from hpcjobs.launcher.commands.command import Command
from hpcjobs.launcher.commands.gathering import Gathering
from hpcjobs.launcher.commands.starting import RankMaker
from hpcjobs.launcher.commands.verdict import Verdict
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.launcher.rank_variables import Layout, gpu_kind
from hpcjobs.launcher.ranks import FLUSH_SECONDS, Process, Ranks
from hpcjobs.node import processes, requests
from hpcjobs.node.protocol import Fault, FaultKind, RankSummary, Relay, Report, Start, Status
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.requests import Result
from hpcjobs.node.shared_state import Ending, RankRecord, SharedState
from hpcjobs.redaction import SECRETS
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.logs.writing import MOST_WAITING
from hpcjobs.spec.job import JobSpec

FIRST_PYTHON_SECONDS = 300
# For what the ranks said last to pass through srun and the shell's pipes.
LAST_OUTPUT_SECONDS = 0.3


class Commands(Ranks):
    """Its own record stands for the shell."""

    def __init__(
        self,
        run: RunFolder,
        spec: JobSpec,
        layout: Layout,
        report: Callable[[Report], None],
        is_signalled: Callable[[], bool],
        memory: Callable[[int], NodeMemory],
    ) -> None:
        """`memory` gives the node's memory checkpoints for so many ranks."""
        super().__init__(run, dataclasses.replace(layout, ranks_per_node=1), report, is_signalled)
        self._spec, self._memory, self._own = spec, memory, self.shared_state.records[0]
        self._inbox, self._peers = Inbox(), Peers(layout.node, layout.nodes, report, self._take_word)
        self._shell: shell.Shell | None = None
        self._over_at: float | None = None  # from then on nothing starts
        self._say_if_unheard_at: float | None = self._now() + FIRST_PYTHON_SECONDS

    def begin(self, config: RankConfig, start: Start, given: Mapping[str, str]) -> None:
        """`given` is the launcher's environment."""
        self.attempt, spec, layout, run = config.attempt, self._spec, self._layout, self._run
        if layout.node == 0:
            self._shell = shell.Shell(run, spec, config.attempt, self.appender)
        job = requests.Job(
            run=str(run.path),
            attempt=config.attempt,
            rehearsal_pass=config.rehearsal_pass,
            address=f"hpcjobs-{run.id[-60:]}-{config.attempt}-{start['port']}",
            job_id=given.get("SLURM_JOB_ID") or str(os.getppid()),
            first_host=given.get("SLURMD_NODENAME", ""),
            nodes=layout.nodes,
            processes=spec.processes_set,
            uses_all_nodes="nodes" in spec.sized,
            tasks=spec.ranks_per_node,
            gpus=spec.gpus,
            log=self._shell.inode if self._shell else 0,
            inherited=[],
            packages=str(run.shell_tools / "packages"),
        )
        emulated = {requests.NODE: str(layout.node)} if layout.emulated else {}
        env = shell.environment(given, spec, run, job) | emulated
        host = start["host"] if layout.emulated or not layout.node else job["first_host"] + spec.host_suffix
        self._maker = RankMaker(run, spec, self, self._memory, config, start, given, job["log"])
        self._gathering = Gathering(self._peers, env, host, self._maker.warm_up)
        self._verdict = Verdict(run, spec, job, self._shell.name if self._shell else "")
        address = requests.address(job, emulated.get(requests.NODE, ""))
        self._listener = Listener(address, self._inbox, self._take, self._on_callers_signal)
        self.appender.start()
        if self._shell:
            try:
                self._shell.start({**env, requests.JOB: json.dumps(job)}, config.with_restart_args)
            except HpcjobsError as error:
                self._fail(FaultKind.LAUNCH, str(error))
            self.outputs |= self._shell.outputs

    @property
    def _commands(self) -> ValuesView[Command]:
        return self._gathering.commands.values()

    def _command_of(self, pid: int) -> tuple[Command, Process]:
        return next((command, rank) for command in self._commands for rank in command.ranks if rank.pid == pid)

    # What callers and other launchers say.

    def hear(self, relay: Relay) -> None:
        self._peers.hear(relay)

    def _take_word(self, word: dict[str, Any]) -> None:
        if word["what"] == "over":
            self._own.ending, self._over_at = Ending.FINISHED, self._over_at or self._now()
        self._gathering.take_word(word)

    def _take(self, caller: Caller) -> None:
        request, self._say_if_unheard_at = caller.request, None
        for name, value in request.get("env", {}).items():
            SECRETS.add_variable(name, value)
        if self._over_at is not None:
            caller.answer(None)
        elif request["kind"] == "failed":
            caller.answer(None)
            self._fail(FaultKind.LAUNCH, request["detail"], ErrorCode.COMMANDS)
        elif request["kind"] == "spawn":
            (outer, parent), command = self._command_of(request["parent"]), self._gathering.command(request["key"])
            assert outer.layout
            command.callers[0], command.parent = caller, parent
            command.decision, command.request = outer.decision, outer.request
            self._lay_out(command, dataclasses.replace(outer.layout, ranks_per_node=request["count"]))
        elif request["kind"] == "attach":
            command = self._gathering.command(request["key"])
            assert command.parent
            self._add(
                command, self._maker.attach(command, caller, self._command_of(command.parent.pid)[0].callers.get(0))
            )
        else:
            (self._gathering.take_warm if request["kind"] == "warm" else self._gathering.take_run)(caller)

    def _on_callers_signal(self, caller: Caller) -> None:
        """It has been told to end, as by `kill` or `timeout`, or is gone."""
        self._pass_on_signal()
        command = next((each for each in self._commands if caller in each.callers.values()), None)
        if command is None or caller.is_answered or self._over_at is not None or command.dismissed_at is not None:
            return
        if command.trains or (command.may_train and caller.request.get("step")):
            self._report(Status(kind="signalled"))
            self.ask_to_stop()
            return
        command.dismissed_at = self._now()
        if command.layout is None:
            command.answer(Result(status=-signal.SIGTERM))
        for rank in (rank for rank in command.ranks if rank.running):
            rank.blameless = True
            with ignoring(ProcessLookupError):
                os.kill(rank.pid, signal.SIGTERM)

    def _has_a_signalled_rank(self) -> bool:
        return any(rank.record.signalled for each in self._commands if each.dismissed_at is None for rank in each.ranks)

    # Starting a command's ranks.

    def _lay_out(self, command: Command, layout: Layout) -> None:
        command.layout, command.state = layout, SharedState.create(layout.ranks_per_node)
        self._states.append(command.state)
        self._tick()

    def _start(self, command: Command) -> None:
        assert command.request
        request = command.request
        spec, count = self._spec, request["each"] or request["tasks"]
        if command.decision.get("is_skipped") or command.decision.get("is_left_alone"):
            self._maker.forget(request["caller"])
            self._verdict.note_end(command, is_a_training=command.decision.get("is_skipped", False))
        elif spec.device != "cpu" and 0 < spec.gpus < (request["each"] or 0) and gpu_kind():
            self._fail(
                FaultKind.LAUNCH, f"its launcher asks for {count} processes on {spec.gpus} GPU(s); give --gpus {count}"
            )
        else:
            node = self._layout.node if request["node"] is None else request["node"]
            self._lay_out(command, Layout(node, request["nodes"], count, self._layout.emulated))
            if request["nodes"] > 1:
                self._peers.tell_all(what="began", key=command.key, node=self._layout.node)
            self._maker.start_ranks(command, functools.partial(self._inbox.put, self._on_started, command))

    def _on_started(self, command: Command, ranks: list[Process], pids: list[int] | None) -> None:
        assert command.request
        if pids is None or len(pids) != len(ranks):
            self._fail(
                FaultKind.KILLED, f"{command.request['python'][0]} could not start its ranks (see the job's log)"
            )
            return
        for rank, pid in zip(ranks, pids, strict=True):
            rank.pid, rank.blameless = pid, command.dismissed_at is not None or self._over_at is not None
            self._add(command, rank)
            if rank.blameless:
                processes.kill_tree(pid)

    def _add(self, command: Command, rank: Process) -> None:
        command.ranks.append(rank)
        self._processes.append(rank)

    # Watching them.

    def poll(self) -> bool:
        self._inbox.run_all()
        super().poll()
        for command in self._gathering.ready():
            if self._over_at is None:
                self._start(command)
        for command in list(self._commands):
            if command.is_over_here:
                self._end_command(command)
            elif command.dismissed_at is not None:
                self._kill_if_deaf(command, self._now() - command.dismissed_at)
        if self._shell and self._over_at is None:
            self._watch_shell(self._shell)
        if self._over_at is not None and not any(map(self._may_be_saving, self._running())):
            for rank in self._running():
                self._end(rank, rank.record)
        return self._over_at is None or bool(self._running())

    def _kill_if_deaf(self, command: Command, seconds: float) -> None:
        """Under plain Python the signal would have ended a script that has no handler."""
        for rank in command.ranks:
            if rank.running and not rank.record.script_was_told and (rank.record.signalled or seconds > FLUSH_SECONDS):
                processes.kill_tree(rank.pid)

    def _exit_statuses(self) -> dict[int, int]:
        statuses = super()._exit_statuses()
        for rank in (rank for command in self._commands if command.parent for rank in command.ranks if rank.running):
            if rank.pid not in statuses and (status := processes.status_of_grandchild(rank.pid)) is not None:
                statuses[rank.pid] = status
        return statuses

    def _may_be_saving(self, rank: Process) -> bool:
        """Nothing else is worth waiting for, as the shell will not go on."""
        is_a_caller = any(caller.pid == rank.pid for command in self._commands for caller in command.callers.values())
        has_yet_to_hear = self._now() < (self._over_at or 0) + FLUSH_SECONDS and not rank.record.signalled
        may_save = self._command_of(rank.pid)[0].may_train or rank.record.script_was_told or has_yet_to_hear
        return may_save and not is_a_caller and self._own.ending != Ending.FINISHED

    def _blame(self, process: Process, fault: FaultKind, code: str | None, detail: str, when: float) -> None:
        if process.blameless:
            return
        command = self._command_of(process.pid)[0]
        if fault is FaultKind.ERROR and code in (None, ErrorCode.TRANSIENT) and not command.may_train:
            process.blameless, command.error = True, detail
        else:
            self._kill_shell()
            super()._blame(process, fault, code, detail, when)

    def _end_command(self, command: Command) -> None:
        """One that was stopped, or has failed in training, never ends: its callers must not go on."""
        assert command.state and command.layout
        records, own = command.state.records, self._own
        is_finished, is_dismissed = self._are_finished(records), command.dismissed_at is not None
        if self._layout.node in command.nodes_at_work and (is_finished or is_dismissed):
            self._peers.tell_all(what="ended", key=command.key, node=self._layout.node)
        if not (is_dismissed or command.error or (is_finished and not command.nodes_at_work)):
            return
        result = Result(status=0, is_not_saved=any(record.not_saved for record in records))
        if is_dismissed and not is_finished:
            status = command.ranks[0].status if records[0].script_was_told else -signal.SIGTERM
            result = Result(status=status or 0, error="was ended" * command.may_train, is_not_saved=True)
        elif command.error:
            result = Result(status=command.ranks[0].status or 1, error=command.error)
        for _ in range(100):  # a process that it has left behind may go on writing
            if not self.copy_output(timeout=0):
                break
        for record in records:
            own.step, own.trained = max(own.step, record.step), own.trained or record.trained
            own.not_saved = own.not_saved or record.not_saved
        self._verdict.note_end(command, command.trains)
        del self._gathering.commands[command.key]
        if command.trains and not any(each.trains and each.ranks for each in self._commands):
            self._memory(command.layout.ranks_per_node).release()
        for rank in command.ranks:
            rank.close()
            self._processes.remove(rank)
        self._states.remove(command.state)
        command.state.close()
        command.answer(result)

    def _watch_shell(self, its: shell.Shell) -> None:
        if its.pid in self._statuses:
            its.status, its.pid = self._statuses.pop(its.pid), None
            self._pass_on_signal()
        if self._say_if_unheard_at and self._now() > self._say_if_unheard_at:
            self._say_if_unheard_at = None
            in_thread(self._verdict.say_if_unheard)
        if its.status is None or self._over_at is not None:
            return
        if its.status < 0:
            self._fail(FaultKind.KILLED, f"{its.name} was killed by {signal.Signals(-its.status).name}")
        elif its.status or not self._verdict.has_background_work(list(self._commands), len(self._listener.connections)):
            if problem := self._verdict.failure(its.status):
                self._fail(FaultKind.ERROR, problem)
            elif problem := self._verdict.what_was_left_out():
                self._fail(FaultKind.LAUNCH, problem, ErrorCode.COMMANDS)
            else:
                self._peers.tell_all(what="over")

    # Ending the attempt.

    def _kill_shell(self) -> None:
        self._over_at = self._over_at or self._now()
        self.on_signal()

    def _fail(self, fault: FaultKind, detail: str, code: ErrorCode | None = None) -> None:
        self._pass_on_signal()
        self._kill_shell()
        self._report(Fault(kind="fault", fault=fault, code=code, detail=detail, time=time.time()))

    def on_signal(self) -> None:
        if self._shell:
            self._shell.kill()

    def ask_to_stop(self) -> None:
        self._kill_shell()
        super().ask_to_stop()
        self._own.signalled = True

    def abort(self, force: bool) -> None:
        self._kill_shell()
        super().abort(force)

    @property
    def all_finished(self) -> bool:
        return bool(self._own.ending == Ending.FINISHED)

    @property
    def running_records(self) -> dict[int, RankRecord]:
        """Only a training can be said to hang. The shell may wait for anything, on any node."""
        parents = [command.parent for command in self._commands]
        watched = (rank for command in self._commands if command.may_train for rank in command.ranks)
        return {rank.pid: rank.record for rank in watched if rank.running and rank not in parents}

    def summary(self) -> RankSummary:
        return {**super().summary(), "waiting": [record.waiting - 1 for record in self.running_records.values()][:64]}

    def _wakers(self) -> list[int]:
        return [self._inbox.readable.fileno()]

    def _is_behind(self) -> bool:
        callers = (caller for command in self._commands for caller in command.callers.values())
        return super()._is_behind() or any(caller.waiting_bytes > MOST_WAITING for caller in callers)

    def clean_up(self, still_busy: Callable[[], None]) -> None:
        until = time.monotonic() + LAST_OUTPUT_SECONDS * any(command.callers for command in self._commands)
        while time.monotonic() < until:
            self.copy_output(timeout=0.02)
            self._inbox.run_all()
        self._listener.close()
        for command in self._commands:
            command.answer(None)  # a step lasts for as long as we hold its tasks' output
        if self._shell:
            self._shell.end_steps()
            if self._say_if_unheard_at and not self._shell.status:
                self._verdict.say_if_unheard()
        super().clean_up(still_busy)
        self._inbox.close()

    def _close_logs(self) -> None:
        super()._close_logs()
        if self._shell:
            self._shell.close()

"""A node's launcher: get ready once, then run attempts as the supervisor asks."""

import dataclasses
import math
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError, NodeFault, Replaced
from hpcjobs.launcher import forking, node_checks, rank_variables
from hpcjobs.launcher.devices import Devices, choose_devices, what_has_failed
from hpcjobs.launcher.local_disk import LocalDisk
from hpcjobs.launcher.node_memory import NodeMemory
from hpcjobs.launcher.node_metrics import ActivityMeter, UsageMeter
from hpcjobs.launcher.pipe import Keepalive, SupervisorPipe
from hpcjobs.launcher.ranks import Ranks
from hpcjobs.node import processes
from hpcjobs.node.binding import cores_near
from hpcjobs.node.protocol import (
    Check,
    Command,
    Done,
    Fault,
    FaultKind,
    Heartbeat,
    NotSaved,
    Places,
    Ready,
    Report,
    Start,
    Status,
    heartbeat_seconds,
)
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.runs import ownership
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.snapshot import CodeSnapshot

TICK_SECONDS = 0.1
USAGE_SECONDS = 30
# Ranks that still run this long after a signal may do so until Slurm kills them, and us with them.
COPY_OUT_SECONDS = 1
IDLE_NODE_SECONDS = 1e6


class Launcher:
    """It checks its node, imports torch, forks the ranks of each attempt, and reports on them."""

    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int) -> None:
        self._signalled = False
        self._copy_out_at = math.inf
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGUSR2, lambda *_: None)
        self._run, self._layout = run, rank_variables.Layout.of_this_node(nodes, ranks_per_node)
        self._number, self._host = self._layout.node, os.environ.get("SLURMD_NODENAME")
        self._pipe, self._keepalive = SupervisorPipe(self._number), Keepalive(self._number)
        self._has_lost_supervisor = False
        self._disk: LocalDisk | None = None
        self._next_heartbeat = 0.0
        self._memories: dict[int, NodeMemory] = {}  # by the number of ranks, which a job's commands choose
        self._ranks: Ranks | None = None
        processes.adopt_orphans()
        processes.raise_open_files_limit()
        if self._layout.emulated:
            processes.die_with_parent()

    def _on_signal(self, *_: object) -> None:
        self._signalled, self._copy_out_at = True, time.monotonic() + COPY_OUT_SECONDS
        if self._ranks:
            self._ranks.on_signal()

    def _memory(self, ranks: int) -> NodeMemory:
        if ranks not in self._memories:
            self._memories[ranks] = NodeMemory(self._run, ranks, self._still_busy)
        return self._memories[ranks]

    def serve(self, devices: Devices | None = None) -> RankConfig:
        """Run attempts until the supervisor leaves. This returns only in a newly forked rank.

        A fork server gives the `devices` that it has found.
        """
        try:
            self._prepare(devices)
        except HpcjobsError as error:
            kind = FaultKind.NODE if isinstance(error, NodeFault) else FaultKind.LAUNCH
            self._pipe.report(Fault(kind="fault", fault=kind, code=error.code, detail=str(error), time=time.time()))
            while True:
                self._await_start()
        while True:
            with rank_variables.reserve_port() as port:
                self._pipe.report(Ready(kind="ready", port=port))
                start = self._await_start()
                if own := self._start(start):
                    self._ranks = None
                    self._pipe.close()
                    self._keepalive.close()
                    return own
                assert self._ranks
                with ownership.watching(self._run, start["attempt"]) as replaced:
                    self._watch(self._ranks, start["attempt"], replaced)

    def _start(self, start: Start) -> RankConfig | None:
        """Like fork, this returns in both: a forked rank gets its config."""
        run, spec, layout, report = self._run, self._spec, self._layout, self._report_on_ranks
        config = RankConfig(
            run_dir=str(run.path),
            attempt=start["attempt"],
            device=self._devices.kind,
            has_bf16=self._devices.has_bf16,
            notices=self._devices.notices,
            warning_seconds=start["warning_seconds"],
            rehearsal_pass=start["rehearsal_pass"],
            with_restart_args=start.get("with_restart_args", False),
            known_loops=start.get("known_loops", {}),
            shared_state=-1,
        )
        if start.get("as_command"):
            from hpcjobs.launcher.commands.commands import Commands

            self._ranks = commands = Commands(run, spec, layout, report, lambda: self._signalled, self._memory)
            commands.begin(config, start, self._environment)
            return None
        self._ranks = ranks = Ranks(run, layout, report, lambda: self._signalled)
        variables = rank_variables.torchrun_variables(run, spec, layout, start)
        cores = cores_near(self._devices.pci_addresses) if layout.ranks_per_node >= spec.gpus else []
        return ranks.start(config, self._memory(layout.ranks_per_node), variables, self._fork, cores)

    def _report_on_ranks(self, report: Report) -> None:
        for memory in self._memories.values():
            report = memory.judge(report)
        self._pipe.report(report)

    def _prepare(self, devices: Devices | None) -> None:
        node_checks.check_folder(self._run)
        self._spec = spec = self._run.read_spec()
        self._disk = LocalDisk(self._run, spec, self._layout, self._still_busy)
        self._disk.stage_in()
        rank_variables.prepare_environment(self._run, spec, self._disk.path)
        self._environment = dict(os.environ)
        if spec.command:  # its torch may be another environment's
            kind = rank_variables.gpu_kind() if spec.gpus and spec.device != "cpu" else None
            self._frameworks, self._devices, self._fork = [], Devices(kind or "cpu"), False
        else:
            code = CodeSnapshot(self._run, spec)
            rank_variables.prepare_for_torch(self._run, spec, self._layout, code)
            self._frameworks, fork = code.frameworks, forking.may_fork(spec.start_method, code.script)
            if fork:
                forking.preload(self._frameworks)
            self._devices, self._fork = choose_devices(spec, self._layout.ranks_per_node, fork, devices)
        self._usage = UsageMeter(self._devices, spec.mem and spec.mem << 20)

    def _heartbeat_is_due(self) -> bool:
        if is_time := time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + heartbeat_seconds(self._layout.nodes)
        return is_time

    def _still_busy(self) -> None:
        if self._heartbeat_is_due():
            if self._has_lost_supervisor:
                self._mark_supervisor_lost()
            else:
                self._pipe.report(Status(kind="busy"))

    def _mark_supervisor_lost(self) -> None:
        """The watchdog ends the job once this has stopped changing."""
        with ignoring(OSError):
            path = self._run.supervisor_lost(self._keepalive.allocation)
            files.write_json(path, {"host": self._host, "time": time.time()})

    def _take_place(self, places: Places) -> bool:
        """Return whether this node takes part, rather than stands by."""
        launchers = places.get("launchers", range(self._layout.nodes))
        if takes_part := self._number in launchers:
            self._layout = dataclasses.replace(self._layout, node=launchers.index(self._number))
        return takes_part

    def _await_start(self) -> Start:
        was_signalled = False
        while True:
            if self._keepalive.is_lost(math.inf, was_signalled):
                self._exit()
            if self._signalled:
                was_signalled = True
                self._signalled = False
                self._pipe.report(Status(kind="signalled"))
            # One at a time: a stop may follow the start in the same read.
            if (command := self._pipe.receive(TICK_SECONDS)) is None:
                continue
            if command["kind"] == "start" and self._take_place(command):
                return command
            if command["kind"] == "exit":
                self._exit()
            if command["kind"] == "dismiss" and self._number in command["launchers"]:
                self._exit(command["save"])
            if command["kind"] == "check" and self._take_place(command):
                self._check(command)

    def _check(self, command: Check) -> None:
        is_needed = self._frameworks and not self._layout.emulated
        if is_needed and (failure := node_checks.check_collective(self._layout, command["host"], command["port"])):
            fault = Fault(kind="fault", fault=FaultKind.NODE, detail=failure["detail"], time=time.time())
            fault["stage"], fault["code"] = failure["stage"], ErrorCode.NETWORK
            self._pipe.report(fault)
        else:
            self._pipe.report(Status(kind="checked"))

    def _watch(self, ranks: Ranks, attempt: int, replaced: threading.Event) -> None:
        activity, began = ActivityMeter(ranks.shared_state.records[0].now), time.monotonic()
        reported_as_stop_aware, self._next_heartbeat, next_usage = False, 0.0, began + 1
        quiet, is_leaving = 0.0, False
        while ranks.poll():
            if replaced.is_set():
                processes.kill_descendants()
                self._exit(save=False)
            ranks.copy_output(TICK_SECONDS, also_wake_on=None if is_leaving else self._pipe.commands)
            while not is_leaving and (command := self._pipe.receive(timeout=0)):
                is_leaving = self._obey(command, ranks)
            if is_leaving and all(record.is_deaf for record in ranks.records):
                ranks.abort(force=False)
            if self._disk and time.monotonic() >= self._copy_out_at and self._disk.begin_stage_out():
                self._copy_out_at = math.inf
            if self._keepalive.is_lost(quiet, bool(ranks.shared_state.stop)):
                self._kill(ranks)
                self._exit()
            stop_aware = any(record.stop_aware for record in ranks.records)
            if self._heartbeat_is_due() or stop_aware != reported_as_stop_aware:
                reported_as_stop_aware = stop_aware
                progress = activity.summary(ranks.running_records, ranks.output_at)
                if not progress["phases"] and type(ranks) is not Ranks:  # a node with no part in a training has no say
                    progress |= {"quiet": IDLE_NODE_SECONDS, "idle": IDLE_NODE_SECONDS}
                heartbeat: Heartbeat = {**ranks.summary(), **progress, "kind": "beat"}
                self._pipe.report(heartbeat)
                quiet = progress["quiet"]
            if (now := time.monotonic()) >= next_usage:
                next_usage = now + min(1 + now - began, USAGE_SECONDS)
                self._pipe.report(self._usage.measure())
        summary, finished = ranks.summary(), ranks.all_finished
        had_a_fault = not (finished or ranks.shared_state.stop)  # here, or on a node that may have waited for this one
        finished = self._wind_up(ranks) and finished
        if is_leaving:
            self._exit()
        self._signalled, self._copy_out_at = False, math.inf
        each = self._spec.gpus if self._spec.command else self._layout.ranks_per_node
        if had_a_fault and (failure := what_has_failed(self._devices, each, self._fork, self._still_busy)):
            self._pipe.report(Fault(kind="fault", fault=FaultKind.NODE, detail=failure, time=time.time()))
        done = Done(kind="done", finished=finished, step=summary["step"], trained=summary["trained"])
        done["saved_in_memory"] = any(memory.has_checkpoint_of(attempt) for memory in self._memories.values())
        for memory in (memory for memory in self._memories.values() if memory.ran_out):
            memory.release()
        self._pipe.report(done)

    def _obey(self, command: Command, ranks: Ranks) -> bool:
        """Return whether to exit once the ranks have."""
        match command["kind"]:
            case "relay":
                ranks.hear(command)
            case "stop":
                ranks.ask_to_stop()
            case "dump":
                ranks.dump_stacks()
                self._pipe.report(Status(kind="dumped"))
            case "abort":
                ranks.abort(command["force"])
            case "dismiss" if self._number in command["launchers"]:
                self._kill(ranks)
                self._exit(command["save"])
            case "exit":
                # With the supervisor gone the job is ending, but there may still be time to save.
                ranks.ask_to_stop()
        return command["kind"] == "exit"

    def _kill(self, ranks: Ranks) -> None:
        ranks.abort(force=True)
        ranks.poll()
        self._wind_up(ranks)

    def _wind_up(self, ranks: Ranks) -> bool:
        """Return whether the results are safe."""
        ranks.clean_up(self._still_busy)
        problems = [record.not_saved.decode(errors="replace") for record in ranks.records if record.not_saved]
        if not ranks.all_finished:
            problems = []  # the next attempt saves again
        try:
            assert self._disk is not None
            if self._spec.stage_out:
                ownership.check_owner(self._run, ownership.newest_attempt_of(self._run, ranks.attempt))
            self._disk.stage_out()
        except Replaced:
            self._exit(save=False)
        except HpcjobsError as error:
            problems.append(str(error))
        if problems:
            self._pipe.report(NotSaved(kind="not_saved", detail=problems[-1]))
        return not problems

    def _exit(self, save: bool = True) -> NoReturn:
        self._next_heartbeat = 0.0
        if save and self._keepalive.is_broken():
            # If it is this node that was cut off, the run has gone on without it.
            save = self._host not in History.of(self._run).given_up_in(self._keepalive.allocation)
            self._has_lost_supervisor = save
        if self._has_lost_supervisor:
            self._still_busy()
        for memory in self._memories.values() if save else ():
            memory.release()
        if self._disk:
            self._disk.remove()
        with ignoring(OSError):
            sys.stderr.flush()
        os._exit(0)

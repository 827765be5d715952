"""The launcher's life: get ready once, then run attempts as the supervisor asks."""

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from hpcjobs.errors import HpcjobsError, NodeFault
from hpcjobs.launcher import checks, environment, forking, processes
from hpcjobs.launcher.binding import cores_near
from hpcjobs.launcher.devices import choose_devices
from hpcjobs.launcher.line import Line
from hpcjobs.launcher.local_disk import LocalDisk
from hpcjobs.launcher.protocol import Message, beat_seconds
from hpcjobs.launcher.ranks import Ranks
from hpcjobs.launcher.vitals import Activity, Usage
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import FrozenCode
from hpcjobs.training.assignment import Assignment

TICK_SECONDS = 0.1
USAGE_SECONDS = 30


class Launcher:
    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int) -> None:
        self._signalled = False
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        signal.signal(signal.SIGUSR2, lambda *_: None)
        self._run, self._layout = run, environment.Layout.of_this_node(nodes, ranks_per_node)
        self._line = Line(self._layout.node)
        self._disk: LocalDisk | None = None
        self._next_beat = 0.0
        processes.adopt_orphans()
        processes.raise_open_files_limit()
        if self._layout.emulated:
            processes.die_with_parent()

    def serve(self) -> Assignment:
        """Run attempts until the supervisor leaves. This returns only in a newly forked rank."""
        try:
            self._prepare()
        except HpcjobsError as error:
            self._report_fault(error)
            self._await("nothing")
        while True:
            with environment.reserve_port() as port:
                self._line.report("ready", port=port)
                start = self._await("start")
                ranks = Ranks(self._run, self._layout, self._line.report)
                ranks_env = environment.torchrun_variables(self._run, self._spec, self._layout, start)
                assignment = Assignment(
                    run_dir=str(self._run.path),
                    attempt=start["attempt"],
                    device=self._devices.kind,
                    has_bf16=self._devices.has_bf16,
                    notices=self._devices.notices,
                    warning_seconds=start["warning_seconds"],
                    rehearsal_pass=start["rehearsal_pass"],
                    board=ranks.board.descriptor,
                )
                if own := ranks.start(assignment, ranks_env, self._fork, cores_near(self._devices.pci_addresses)):
                    self._line.close()
                    return own
                self._watch(ranks)

    def _prepare(self) -> None:
        checks.check_folder(self._run)
        self._spec = spec = self._run.read_spec()
        self._disk = LocalDisk(self._run, spec, self._layout, self._still_busy)
        self._disk.stage_in()
        code = FrozenCode(self._run, spec)
        environment.prepare_for_torch(self._run, spec, self._layout, code, self._disk.path)
        self._frameworks = forking.frameworks_used(code)
        fork = forking.may_fork(spec.start_method, code.script)
        if fork:
            forking.preload(self._frameworks)
        self._devices, self._fork = choose_devices(spec, self._layout.ranks_per_node, fork)
        self._usage = Usage(self._devices, spec.mem and spec.mem << 20)

    def _report_fault(self, error: HpcjobsError) -> None:
        kind = "node" if isinstance(error, NodeFault) else "launch"
        self._line.report("fault", fault=kind, detail=str(error), time=time.time())

    def _is_time_to_beat(self) -> bool:
        if is_time := time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + beat_seconds(self._layout.nodes)
        return is_time

    def _still_busy(self) -> None:
        if self._is_time_to_beat():
            self._line.report("busy")

    def _await(self, kind: str) -> Message:
        while True:
            if self._signalled:
                self._signalled = False
                self._line.report("signalled")
            # One at a time: a stop may follow the start in the same read.
            command = self._line.receive(TICK_SECONDS)
            if command["kind"] == kind:
                return command
            if command["kind"] == "leave":
                self._leave()
            if command["kind"] == "check":
                self._check(command)

    def _check(self, command: Message) -> None:
        is_needed = self._frameworks and not self._layout.emulated
        failure = checks.check_collective(self._layout, command["host"], command["port"]) if is_needed else {}
        if failure:
            self._line.report("fault", fault="node", **failure, time=time.time())
        else:
            self._line.report("checked")

    def _watch(self, ranks: Ranks) -> None:
        activity, began = Activity(ranks.board.slots[0].now), time.monotonic()
        beaten_as_listening, self._next_beat, next_usage = False, 0.0, began + 1
        while ranks.poll():
            ranks.copy_output(TICK_SECONDS, also_wake_on=self._line.commands)
            self._obey(self._line.receive(timeout=0), ranks)
            listening = any(slot.listening for slot in ranks.board.slots)
            if self._is_time_to_beat() or listening != beaten_as_listening:
                beaten_as_listening = listening
                self._line.report(
                    "beat", **ranks.board.summary(), **activity.summary(ranks.running_slots, ranks.output_at)
                )
            if (now := time.monotonic()) >= next_usage:
                next_usage = now + min(1 + now - began, USAGE_SECONDS)
                self._line.report("usage", **self._usage.measure())
        summary, finished = ranks.board.summary(), ranks.all_finished
        finished = self._wind_up(ranks) and finished
        self._signalled = False
        self._line.report("done", finished=finished, step=summary["step"], trained=summary["trained"])

    def _obey(self, command: Message, ranks: Ranks) -> None:
        if (self._signalled or ranks.board.signalled) and not ranks.board.stop:
            self._line.report("signalled")
            ranks.ask_to_stop()
        match command["kind"]:
            case "stop":
                ranks.ask_to_stop()
            case "dump":
                ranks.dump_stacks()
                self._line.report("dumped")
            case "abort":
                ranks.abort(command["force"])
            case "leave":
                # With the supervisor gone the job is ending, but there may still be time to save.
                ranks.ask_to_stop()
                while ranks.poll():
                    ranks.copy_output(TICK_SECONDS)
                self._wind_up(ranks)
                self._leave()

    def _wind_up(self, ranks: Ranks) -> bool:
        """Return whether the results are safe."""
        ranks.clean_up()
        problems = [slot.not_saved.decode(errors="replace") for slot in ranks.board.slots if slot.not_saved]
        if not ranks.all_finished:
            problems = []  # the next attempt saves again
        try:
            assert self._disk is not None
            self._disk.stage_out()
        except HpcjobsError as error:
            problems.append(str(error))
        if problems:
            self._line.report("not_saved", detail=problems[-1])
        return not problems

    def _leave(self) -> NoReturn:
        if self._disk:
            self._disk.remove()
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(0)

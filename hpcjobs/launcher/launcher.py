"""The launcher's life: get ready once, then run attempts as the supervisor asks."""

import gc
import os
import select
import signal
import sys
import time
from typing import Any, NoReturn

from hpcjobs.errors import HpcjobsError
from hpcjobs.launcher import environment, forking, processes
from hpcjobs.launcher.devices import Devices, choose_devices
from hpcjobs.launcher.protocol import Message, decode, encode
from hpcjobs.launcher.ranks import Ranks
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import FrozenCode
from hpcjobs.training.assignment import Assignment

TICK_SECONDS = 0.1
BEAT_SECONDS = 1


class Launcher:
    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int) -> None:
        self._signalled = False
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        signal.signal(signal.SIGUSR2, lambda *_: None)
        # Whatever else is printed, by us or by an import, must stay out of the supervisor's channel.
        self._commands, self._reports = os.dup(0), os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self._unread = b""
        self._run, self._spec = run, run.read_spec()
        self._layout = environment.Layout.of_this_node(nodes, ranks_per_node)
        processes.adopt_orphans()
        if self._layout.emulated:
            processes.die_with_parent()

    def serve(self) -> Assignment:
        """Run attempts until the supervisor leaves. This returns only in a newly forked rank."""
        try:
            devices, fork = self._prepare()
        except HpcjobsError as error:
            self._report("fault", fault="launch", detail=str(error), time=time.time())
            while True:
                self._receive()
        while True:
            with environment.reserve_port() as port:
                self._report("ready", port=port)
                start = self._await_start()
                ranks = Ranks(self._run, self._layout, self._report)
                ranks_env = environment.torchrun_variables(self._run, self._spec, self._layout, start)
                assignment = Assignment(
                    run_dir=str(self._run.path),
                    attempt=start["attempt"],
                    device=devices.kind,
                    has_bf16=devices.has_bf16,
                    notices=devices.notices,
                    warning_seconds=start["warning_seconds"],
                    rehearsal_pass=start["rehearsal_pass"],
                    board=ranks.board.descriptor,
                )
                if ranks.start(assignment, ranks_env, fork):
                    os.close(self._commands)
                    os.close(self._reports)
                    return assignment
                self._watch(ranks)

    def _prepare(self) -> tuple[Devices, bool]:
        code = FrozenCode(self._run, self._spec)
        environment.prepare_for_torch(self._run, self._spec, self._layout, code)
        fork = forking.may_fork(self._spec.start_method, code.script)
        if fork:
            forking.preload(code)
        devices, fork = choose_devices(self._spec, self._layout.ranks_per_node, fork)
        # Spares each rank a walk over, and so a private copy of, every imported object.
        gc.freeze()
        return devices, fork

    def _await_start(self) -> Message:
        while True:
            if self._signalled:
                self._signalled = False
                self._report("signalled")
            # One at a time: a stop may follow the start in the same read.
            if (command := self._receive()) and command["kind"] == "start":
                return command

    def _watch(self, ranks: Ranks) -> None:
        next_beat, beaten_as_listening = 0.0, False
        while ranks.poll():
            ranks.copy_output(TICK_SECONDS, also_wake_on=self._commands)
            command = self._receive(timeout=0, ranks=ranks) or {}
            if (self._signalled or ranks.board.signalled) and not ranks.board.stop:
                self._report("signalled")
                ranks.ask_to_stop()
            if command.get("kind") == "stop":
                ranks.ask_to_stop()
            elif command.get("kind") == "abort":
                ranks.abort()
            beat = ranks.board.summary()
            if time.monotonic() >= next_beat or beat["listening"] != beaten_as_listening:
                next_beat, beaten_as_listening = time.monotonic() + BEAT_SECONDS, beat["listening"]
                self._report("beat", **beat)
        result = {"finished": ranks.all_finished, "step": ranks.board.summary()["step"]}
        ranks.clean_up()
        self._signalled = False
        self._report("done", **result)

    def _receive(self, timeout: float = TICK_SECONDS, ranks: Ranks | None = None) -> Message | None:
        if b"\n" not in self._unread and select.select([self._commands], [], [], timeout)[0]:
            chunk = os.read(self._commands, 4096)
            if not chunk:
                self._leave(ranks)
            self._unread += chunk
        line, newline, rest = self._unread.partition(b"\n")
        if not newline:
            return None
        self._unread = rest
        return decode(line)

    def _leave(self, ranks: Ranks | None) -> NoReturn:
        """With the supervisor gone the job is ending, but there may still be time to save."""
        if ranks:
            ranks.ask_to_stop()
            while ranks.poll():
                ranks.copy_output(TICK_SECONDS)
            ranks.clean_up()
        sys.stderr.flush()
        os._exit(0)

    def _report(self, kind: str, **fields: Any) -> None:
        try:
            os.write(self._reports, encode(kind, node=self._layout.node, **fields))
        except BrokenPipeError:
            return

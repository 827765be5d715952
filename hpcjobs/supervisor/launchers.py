"""The node launchers of an allocation, as the supervisor sees them."""

import json
import os
import selectors
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import IO, cast

import psutil

from hpcjobs import package
from hpcjobs.debug import ignoring
from hpcjobs.node.protocol import (
    BATCH_VARIABLES,
    Command,
    Places,
    Ready,
    Report,
    Start,
    decode,
    encode,
    heartbeat_seconds,
)
from hpcjobs.runs.folder import RunFolder
from hpcjobs.schedulers.base import Allocation
from hpcjobs.schedulers.container import launcher_command
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.keepalive import KeepaliveServer

# For srun to pass on the last output, and to exit, once its tasks have.
SRUN_EXIT_SECONDS = 2


class LauncherGroup:
    """Launchers outlive an attempt, so a restart forks fresh ranks without importing torch again.

    Each has a number, by its host. Callers see only those that train, and by the number of their node in the attempt.
    """

    def __init__(
        self,
        run: RunFolder,
        allocation: Allocation,
        spec: JobSpec,
        training: Sequence[str],
        on_spare_lost: Callable[[str, str | None], None],
    ) -> None:
        """`on_spare_lost` gets the host, and what is wrong with it, or None if its launcher has merely exited."""
        self._allocation, self._hosts, self._on_spare_lost = allocation, list(allocation.hosts), on_spare_lost
        self.size = len(training)
        # Python reads this only as it starts. Without it, a set's order would differ between attempts.
        env = {"PYTHONHASHSEED": str(spec.seed), **os.environ, "HPCJOBS_SITE_TMP": allocation.local_disk or ""}
        env["PYTHONPATH"] = package.python_path()
        # The allocation may have changed our own since. A packed run's were made for it.
        at_start = os.environ if spec.pack else psutil.Process().environ()
        of_the_job = {name: text for name, text in at_start.items() if name.startswith(("SLURM", "SRUN_"))}
        env[BATCH_VARIABLES] = json.dumps(of_the_job if spec.scheduler == "slurm" or spec.allocation else {})
        self._keepalive: KeepaliveServer | None = None
        if allocation.keepalive_seconds:
            self._keepalive = KeepaliveServer(len(self._hosts), allocation.keepalive_seconds, allocation.key)
            env |= self._keepalive.env
        arguments = [str(run.path), str(self.size), str(allocation.ranks_per_node)]
        command, options = launcher_command(run, spec, allocation.local_disk)
        self._processes = allocation.launch([*command, *arguments], env, options)
        self.is_checked = self.has_run = self._is_stopping = False
        self._selector = selectors.DefaultSelector()
        for number, process in enumerate(self._processes):
            carried = [number] if self._processes[1:] else range(len(self._hosts))
            self._selector.register(cast(IO[bytes], process.stdout), selectors.EVENT_READ, (bytearray(), carried))
            if process.stderr:
                self._selector.register(process.stderr, selectors.EVENT_READ, (bytearray(), None))
        self._gone: set[int] = set()
        self._dead: set[int] = set()  # of those, the ones whose end srun will not hear of
        self._ready: dict[int, Ready] = {}
        self._spares = set(range(len(self._hosts)))
        self.assign(training)

    def assign(self, training: Sequence[str]) -> None:
        """Say which hosts train."""
        self.training, self.is_checked = list(training), False
        is_in_order = self.training == self._hosts[: self.size]  # emulated nodes all have one name
        numbers = list(range(self.size)) if is_in_order else [self._hosts.index(host) for host in training]
        self._node_of = {number: node for node, number in enumerate(numbers)}
        self._spares -= self._node_of.keys()
        self.places = Places(launchers=numbers, hosts=self.training) if self._allocation.spare_nodes else Places()
        # The nodes that can start an attempt.
        self.ready = {node: self._ready[number] for number, node in self._node_of.items() if number in self._ready}

    @property
    def lost(self) -> set[int]:
        """Return the nodes whose launcher has exited, or counts as dead."""
        return {self._node_of[number] for number in self._gone if number in self._node_of}

    @property
    def intact(self) -> bool:
        return not self.lost

    @property
    def unreachable(self) -> dict[int, float]:
        """Return the nodes that do not answer but do not count as dead yet, and the seconds since that showed."""
        since = self._keepalive.unreachable if self._keepalive else {}
        ours = (number for number in since if number in self._node_of and number not in self._gone)
        return {self._node_of[number]: time.monotonic() - since[number] for number in ours}

    def count_as_dead(self, node: int) -> None:
        self._count_as_dead([number for number, its in self._node_of.items() if its == node])

    def _count_as_dead(self, numbers: list[int]) -> None:
        if numbers := [number for number in numbers if number not in self._dead]:
            self._gone.update(numbers)
            self._dead.update(numbers)
            self.send({"kind": "dismiss", "launchers": numbers, "save": False})  # in case it comes back

    def send(self, command: Command) -> None:
        for process in self._processes:
            with ignoring(BrokenPipeError, ValueError):
                os.write(cast(IO[bytes], process.stdin).fileno(), encode(command))

    def start(self, command: Start) -> None:
        self.send(cast(Start, {**command, **self.places}))
        self._ready = {number: each for number, each in self._ready.items() if number not in self._node_of}
        self.ready.clear()
        self.has_run = True

    def receive(self, timeout: float) -> list[Report]:
        messages: list[Report] = []
        for message in self._read(timeout):
            number = message["node"]
            if message["kind"] == "ready":
                self._ready[number] = message
            if number in self._node_of and number not in self._dead:
                message["node"] = self._node_of[number]
                messages.append(message)
            elif message["kind"] == "fault" and number in self._spares:
                self._lose_spare(number, f"it failed its check: {message['detail']}")
        self.ready.update({message["node"]: message for message in messages if message["kind"] == "ready"})
        for number in list(self._spares):
            if self._keepalive and number in self._keepalive.unreachable:
                self._lose_spare(number, "it stopped answering")
            elif number in self._gone:
                self._lose_spare(number, None)
        return messages

    def _lose_spare(self, number: int, reason: str | None) -> None:
        self._spares.remove(number)
        self._count_as_dead([number])
        if not self._is_stopping:
            self._on_spare_lost(self._hosts[number], reason)

    def _read(self, timeout: float) -> list[Report]:
        messages: list[Report] = []
        if self.size > 64:
            time.sleep(min(timeout, 0.1))  # waking for each message would cost more than reading it
        for key, _ in self._selector.select(timeout):
            unread, carried = key.data
            if not (chunk := os.read(key.fd, 1 << 20)):
                self._selector.unregister(key.fileobj)
                self._gone.update(carried or ())
            *lines, unread[:] = bytes(unread + chunk).split(b"\n")
            if carried is None:
                with ignoring(OSError):
                    sys.stderr.buffer.write(chunk)
                    sys.stderr.buffer.flush()
                self._gone.update(task for line in lines for task in self._allocation.ended_tasks(line))
                continue
            for line in lines:
                if message := decode(line):
                    messages.append(message)
                else:  # a site's task prolog, say
                    print(line.decode(errors="replace"), flush=True)
        if self._keepalive:
            self._keepalive.poll()
            self._gone |= self._keepalive.closed
        return messages

    def which_nodes_start(self, timeout: float) -> set[int]:
        """Let each launcher get ready and leave; return the nodes whose launcher got as far as to say anything."""
        self._close_input()
        heard, deadline = set(), time.monotonic() + timeout
        while self._selector.get_map() and time.monotonic() < deadline:
            heard |= {message["node"] for message in self.receive(1) if message["kind"] != "busy"}
        self.stop(0)
        return heard

    def dismiss(self, hosts: Sequence[str], save: bool, timeout: float, while_busy: float) -> None:
        """End some launchers. With `save`, they write their memory checkpoint first."""
        numbers = [self._hosts.index(host) for host in hosts]
        if not self._gone.issuperset(numbers):
            self.send({"kind": "dismiss", "launchers": numbers, "save": save})
            self._await_exit(numbers, timeout, while_busy)

    def _await_exit(self, numbers: Collection[int], timeout: float, while_busy: float) -> None:
        deadline, latest = time.monotonic() + timeout, time.monotonic() + while_busy
        while not self._gone.issuperset(numbers) and time.monotonic() < deadline:
            if any(message["kind"] == "busy" for message in self.receive(0.05)):
                deadline = max(deadline, min(time.monotonic() + 5 + 3 * heartbeat_seconds(self.size), latest))

    def _close_input(self) -> None:
        self._is_stopping = True
        for process in self._processes:
            cast(IO[bytes], process.stdin).close()

    def stop(self, timeout: float, while_busy: float = 0) -> None:
        """End the launchers. They leave when their input ends, once their memory checkpoint is on the disk."""
        self._close_input()
        self._await_exit(range(len(self._hosts)), timeout, while_busy)
        if len(self._gone) == len(self._hosts) and not self._dead:
            self._await_end_of_output()
        # srun takes its tasks with it when it is terminated, but not when it is killed.
        for process in self._processes:
            process.terminate()
        self._await_end_of_output()
        for process in self._processes:
            process.kill()
            process.wait()
            for output in filter(None, (process.stdout, process.stderr)):
                output.close()
        self._selector.close()
        if self._keepalive:
            self._keepalive.close()

    def _await_end_of_output(self) -> None:
        deadline = time.monotonic() + SRUN_EXIT_SECONDS
        while any(process.poll() is None for process in self._processes) and time.monotonic() < deadline:
            self._read(0.01)
        self._read(0)

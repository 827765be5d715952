"""The node launchers of an allocation, as the supervisor sees them."""

import os
import selectors
import subprocess
import time
from typing import IO, cast

from hpcjobs.debug import ignoring
from hpcjobs.node.protocol import Command, Ready, Report, decode, encode, heartbeat_seconds
from hpcjobs.runs.folder import RunFolder
from hpcjobs.schedulers.base import Allocation
from hpcjobs.schedulers.container import launcher_command
from hpcjobs.spec.job import JobSpec


class LauncherGroup:
    """Launchers outlive an attempt, so a restart forks fresh ranks without importing torch again."""

    def __init__(self, run: RunFolder, allocation: Allocation, spec: JobSpec, *srun_options: str) -> None:
        self.size = len(allocation.hosts)
        # Python reads this only as it starts. Without it, a set's order would differ between attempts.
        env = {"PYTHONHASHSEED": str(spec.seed), **os.environ, "HPCJOBS_SITE_TMP": allocation.local_disk or ""}
        arguments = [str(run.path), str(self.size), str(allocation.ranks_per_node)]
        command, options = launcher_command(run, spec, allocation.local_disk)
        self._processes = allocation.launch([*command, *arguments], env, [*options, *srun_options])
        self.is_checked = False
        self._selector = selectors.DefaultSelector()
        for process in self._processes:
            self._selector.register(cast(IO[bytes], process.stdout), selectors.EVENT_READ, bytearray())
        self.ready: dict[int, Ready] = {}  # the nodes that can start an attempt

    @property
    def intact(self) -> bool:
        return len(self._selector.get_map()) == len(self._processes)

    def send(self, command: Command) -> None:
        for process in self._processes:
            with ignoring(BrokenPipeError):
                os.write(cast(IO[bytes], process.stdin).fileno(), encode(command))

    def receive(self, timeout: float) -> list[Report]:
        messages: list[Report] = []
        if self.size > 64:
            time.sleep(min(timeout, 0.1))  # waking for each message would cost more than reading it
        for key, _ in self._selector.select(timeout):
            chunk = os.read(key.fd, 1 << 20)
            if not chunk:
                self._selector.unregister(key.fileobj)
            *lines, rest = bytes(key.data + chunk).split(b"\n")
            key.data[:] = rest
            for line in lines:
                if message := decode(line):
                    messages.append(message)
                else:  # a site's task prolog, say
                    print(line.decode(errors="replace"), flush=True)
        self.ready.update({message["node"]: message for message in messages if message["kind"] == "ready"})
        return messages

    def which_nodes_start(self, timeout: float) -> set[int]:
        """Let each launcher get ready and leave; return the nodes whose launcher got as far as to say anything."""
        for process in self._processes:
            cast(IO[bytes], process.stdin).close()
        heard, deadline = set(), time.monotonic() + timeout
        while self._selector.get_map() and time.monotonic() < deadline:
            heard |= {message["node"] for message in self.receive(1) if message["kind"] != "busy"}
        self.stop(0)
        return heard

    def stop(self, timeout: float, while_busy: float = 0) -> None:
        """End the launchers. They leave when their input ends, once their memory checkpoint is on the disk."""
        for process in self._processes:
            cast(IO[bytes], process.stdin).close()
        deadline, latest = time.monotonic() + timeout, time.monotonic() + while_busy
        while self._selector.get_map() and time.monotonic() < deadline:
            if any(message["kind"] == "busy" for message in self.receive(0.1)):
                deadline = max(deadline, min(time.monotonic() + 5 + 3 * heartbeat_seconds(self.size), latest))
        timeout = max(deadline - time.monotonic(), 0)
        for process in self._processes:
            # srun takes its tasks with it when it is terminated, but not when it is killed.
            for end in (process.terminate, process.kill):
                try:
                    process.wait(timeout)
                except subprocess.TimeoutExpired:
                    end()
                    timeout = 2
            process.wait()
            cast(IO[bytes], process.stdout).close()
        self._selector.close()

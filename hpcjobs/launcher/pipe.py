"""A launcher's end of the pipe, and of the keepalive connection, to its supervisor."""

import json
import os
import select
import socket
import time

from hpcjobs.debug import ignoring
from hpcjobs.node.protocol import (
    KEEPALIVE_VARIABLE,
    TIMEOUTS_WHILE_TRAINING,
    Command,
    KeepaliveSettings,
    Report,
    decode,
    encode,
    keep_alive,
)

CONNECT_SECONDS, RECONNECT_SECONDS = 5, 2


class SupervisorPipe:
    """It takes over the process's stdin and stdout."""

    def __init__(self, node: int) -> None:
        self._node = node
        # Whatever else is printed, by us or by an import, must stay out of it.
        self.commands, self._reports = os.dup(0), os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self._unread = b""

    def receive(self, timeout: float) -> Command | None:
        if b"\n" not in self._unread and select.select([self.commands], [], [], timeout)[0]:
            chunk = os.read(self.commands, 4096)
            if not chunk:
                return {"kind": "exit"}
            self._unread += chunk
        line, newline, rest = self._unread.partition(b"\n")
        if newline:
            self._unread = rest
        return decode(line) if newline else None

    def report(self, message: Report) -> None:
        message["node"] = self._node
        with ignoring(BrokenPipeError):
            os.write(self._reports, encode(message))

    def close(self) -> None:
        os.close(self.commands)
        os.close(self._reports)


class Keepalive:
    """It tells when the supervisor is gone. Where no connection can be made, it never does."""

    def __init__(self, launcher: int) -> None:
        self._launcher, self._address = launcher, os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
        self._settings: KeepaliveSettings = json.loads(os.environ.pop(KEEPALIVE_VARIABLE, "{}"))
        self.allocation = self._settings.get("allocation", "")
        self._connection = self._connect(CONNECT_SECONDS) if self._settings and self._address else None
        self._broken_at: float | None = None
        self._timed_out, self._next_try = False, 0.0

    def _connect(self, timeout: float) -> socket.socket | None:
        with ignoring(OSError):
            connection = socket.create_connection((self._address, self._settings["port"]), timeout)
            connection.sendall(f"{self._settings['token']} {self._launcher}".encode())
            keep_alive(connection, self._settings["seconds"])
            connection.setblocking(False)
            return connection
        return None

    def is_broken(self) -> bool:
        if self._connection:
            try:
                self._connection.recv(1)
                self._timed_out = False
            except BlockingIOError:
                return False
            except OSError:
                self._timed_out = True
            self.close()
            self._broken_at = time.monotonic()
        if self._broken_at is not None and time.monotonic() >= self._next_try:
            self._connection = self._connect(0.5)
            self._next_try = time.monotonic() + RECONNECT_SECONDS
            self._broken_at = None if self._connection else self._broken_at
        return self._broken_at is not None

    def is_lost(self, quiet: float, job_is_ending: bool) -> bool:
        """`quiet` is for how long the ranks have stood still.

        This waits longer than the supervisor does, so that a node which is itself cut off has been given up by then.
        """
        if not self.is_broken() or self._broken_at is None:
            return False
        timeouts = (time.monotonic() - self._broken_at) / self._settings["seconds"]
        if timeouts > 2 * TIMEOUTS_WHILE_TRAINING:
            return True
        # Ranks that wait for a dead node cannot save by themselves.
        cannot_wait = job_is_ending and (self._timed_out or quiet == float("inf"))
        return (cannot_wait and quiet > 1) or (timeouts > 1 and quiet > self._settings["seconds"])

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

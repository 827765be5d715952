"""The processes that hand their scripts over to this node's launcher, and its word with the other nodes' launchers.

Threads do all that may block. What they hear is put in `Inbox`, which the launcher's own loop empties.
"""

import base64
import contextlib
import functools
import json
import os
import queue
import socket
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.node import requests
from hpcjobs.node.protocol import Relay, Report

_RELAY_CHARACTERS = 800  # a launcher's line to its supervisor is short


class Inbox:
    """`readable` wakes the launcher."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.readable, self._writable = socket.socketpair()
        self.readable.setblocking(False)

    def put(self, call: Callable[..., None], *args: Any) -> None:
        self._calls.put(functools.partial(call, *args))
        with ignoring(OSError):
            self._writable.send(b".")

    def run_all(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.readable.recv(1 << 16)
        while not self._calls.empty():
            self._calls.get()()

    def close(self) -> None:
        self.readable.close()
        self._writable.close()


def in_thread(work: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()


class Caller:
    """One connection. `files` are the caller's open files, by its own numbers."""

    def __init__(self, connection: socket.socket, pid: int, request: Any, files: dict[int, int]) -> None:
        self.pid, self.request, self.files = pid, request, files
        self._connection = connection
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.waiting_bytes = 0
        self.is_answered = False
        in_thread(self._do_in_order)

    def _do_in_order(self) -> None:
        while work := self._work.get():
            with ignoring(OSError):
                work()

    def write(self, number: int, chunk: bytes) -> None:
        """Pass a rank's output on to where the caller's own would have gone."""
        if number in self.files and not self.is_answered:
            self.waiting_bytes += len(chunk)
            self._work.put(functools.partial(self._write, number, chunk))

    def _write(self, number: int, chunk: bytes) -> None:
        self.waiting_bytes -= len(chunk)
        with open(self.files[number], "wb", closefd=False) as file:
            file.write(chunk)

    def answer(self, message: object | None, descriptors: Sequence[int] = (), to_close: Sequence[int] = ()) -> None:
        """It is sent after all the output. With None, the caller gets nothing."""
        if not self.is_answered:
            self.is_answered = True
            for descriptor in self.files.values():
                self._work.put(functools.partial(os.close, descriptor))
            if message is not None:
                self._work.put(functools.partial(requests.send, self._connection, message, descriptors))
            for descriptor in to_close:
                self._work.put(functools.partial(os.close, descriptor))
            self._work.put(None)


class Listener:
    """It calls `on_request` for each new caller, and `on_signal` if that is told to end, or is gone."""

    def __init__(
        self, address: str, inbox: Inbox, on_request: Callable[[Caller], None], on_signal: Callable[[Caller], None]
    ) -> None:
        self._inbox, self._on_request, self._on_signal = inbox, on_request, on_signal
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(address)
        self._socket.listen(1024)
        self.connections: set[socket.socket] = set()  # that are open
        in_thread(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_thread(self._hear, self._socket.accept()[0])

    def _hear(self, connection: socket.socket) -> None:
        with connection:
            if (pid := requests.peer_of(connection)) is None:
                return
            self._inbox.put(self.connections.add, connection)
            request, files = requests.receive(connection)
            if request:
                self._inbox.put(self._on_request, caller := Caller(connection, pid, request, files))
                while requests.receive(connection)[0]:
                    self._inbox.put(self._on_signal, caller)
                self._inbox.put(self._on_signal, caller)
            self._inbox.put(self.connections.discard, connection)

    def close(self) -> None:
        """Callers that are still waiting then kill themselves."""
        for each in (self._socket, *self.connections):
            with ignoring(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Peers:
    """The supervisor passes each message on to all launchers. It may hold secrets, and so never touches the disk."""

    def __init__(self, node: int, nodes: int, report: Callable[[Report], None], take: Callable[[Any], None]) -> None:
        self._node, self._nodes, self._report, self._take = node, nodes, report, take
        self._parts: dict[int, str] = {}

    def tell_all(self, **message: Any) -> None:
        """This launcher takes it too."""
        text = base64.b64encode(zlib.compress(json.dumps(message).encode())).decode() if self._nodes > 1 else ""
        for start in range(0, len(text), _RELAY_CHARACTERS):
            end = start + _RELAY_CHARACTERS
            self._report(Relay(kind="relay", part=text[start:end], is_last=end >= len(text)))
        self._take(message)

    def hear(self, relay: Relay) -> None:
        if (sender := relay["node"]) != self._node:
            self._parts[sender] = self._parts.get(sender, "") + relay["part"]
            if relay["is_last"]:
                self._take(json.loads(zlib.decompress(base64.b64decode(self._parts.pop(sender)))))

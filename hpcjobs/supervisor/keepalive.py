"""The supervisor's end of the launchers' keepalive connections. `node/protocol.py` says what they are for."""

import hmac
import json
import secrets
import selectors
import socket
import time
from collections.abc import Iterable
from typing import Any, cast

from hpcjobs.debug import ignoring
from hpcjobs.node import processes
from hpcjobs.node.protocol import KEEPALIVE_VARIABLE, KeepaliveSettings, keep_alive

# Anyone may connect, but must not use up our descriptors.
MOST_STRANGERS = 64


class KeepaliveServer:
    def __init__(self, launchers: int, seconds: int, allocation: str) -> None:
        processes.raise_open_files_limit()
        self._launchers, self._seconds, self._token = launchers, seconds, secrets.token_hex(16)
        self._selector = selectors.DefaultSelector()
        self._listeners: list[socket.socket] = []
        # Slurm tells the launchers the address, so it is known only once they have connected.
        self._listen(("", 0))
        port = self._listeners[0].getsockname()[1]
        self._addresses: dict[int, tuple[Any, ...]] = {}  # ours, by the launcher that uses it
        settings = KeepaliveSettings(port=port, token=self._token, seconds=seconds, allocation=allocation)
        self.env = {KEEPALIVE_VARIABLE: json.dumps(settings)}
        self._unnamed: list[socket.socket] = []
        self._named: dict[int, socket.socket] = {}
        self.closed: set[int] = set()  # the launchers that have exited
        self.unreachable: dict[int, float] = {}  # those whose node does not answer, and since when

    def _listen(self, address: tuple[Any, ...]) -> None:
        has_both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=self._launchers + 128, dualstack_ipv6=has_both)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._listeners.append(listener)

    def _listen_only_on(self, addresses: Iterable[tuple[Any, ...]]) -> None:
        """The port stays open, as a launcher connects again after a fault of the network."""
        while self._listeners:
            self._close(self._listeners.pop())
        for address in addresses:
            with ignoring(OSError):
                self._listen(address)

    def poll(self) -> None:
        for key, _ in self._selector.select(0):
            connection = cast(socket.socket, key.fileobj)
            if connection in self._listeners:
                self._accept(connection)
            elif connection.fileno() < 0:
                continue
            elif key.data is None:
                self._learn_name(connection)
            else:
                self._note_end(connection, key.data)

    def _accept(self, listener: socket.socket) -> None:
        with ignoring(OSError):
            while True:
                self._unnamed.append(connection := listener.accept()[0])
                connection.setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ)
                if len(self._unnamed) > self._launchers + MOST_STRANGERS:
                    self._close(self._unnamed.pop(0))

    def _learn_name(self, connection: socket.socket) -> None:
        self._unnamed.remove(connection)
        with ignoring(OSError, ValueError):
            token, number = connection.recv(100).split()
            if hmac.compare_digest(token, self._token.encode()):
                keep_alive(connection, self._seconds)
                if earlier := self._named.get(launcher := int(number)):
                    self._close(earlier)
                self._named[launcher] = connection
                self.unreachable.pop(launcher, None)
                self._selector.modify(connection, selectors.EVENT_READ, launcher)
                if launcher not in self._addresses:
                    self._addresses[launcher] = connection.getsockname()
                    if len(self._addresses) == self._launchers:
                        self._listen_only_on(set(self._addresses.values()))
                return
        self._close(connection)

    def _note_end(self, connection: socket.socket, launcher: int) -> None:
        try:
            connection.recv(100)
            self.closed.add(launcher)
        except OSError:
            self.unreachable[launcher] = time.monotonic()
        self._close(self._named.pop(launcher))

    def _close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()

    def close(self) -> None:
        for connection in (*self._listeners, *self._unnamed, *self._named.values()):
            connection.close()
        self._selector.close()

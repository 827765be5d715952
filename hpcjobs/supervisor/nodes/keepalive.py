"""The supervisor's end of the launchers' keepalive connections. `node/protocol.py` says what they are for."""

import hmac
import json
import secrets
import selectors
import socket
import time
from typing import cast

from hpcjobs.debug import ignoring
from hpcjobs.node import processes
from hpcjobs.node.protocol import KEEPALIVE_VARIABLE, KeepaliveSettings, keep_alive

# Anyone may connect, but must not use up our descriptors.
MOST_STRANGERS = 64


class KeepaliveServer:
    def __init__(self, launchers: int, seconds: int, allocation: str) -> None:
        processes.raise_open_files_limit()
        self._launchers, self._seconds, self._token = launchers, seconds, secrets.token_hex(16)
        has_both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both else socket.AF_INET
        self._listener = socket.create_server(("", 0), family=family, backlog=launchers + 128, dualstack_ipv6=has_both)
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        settings = KeepaliveSettings(port=port, token=self._token, seconds=seconds, allocation=allocation)
        self.env = {KEEPALIVE_VARIABLE: json.dumps(settings)}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._unnamed: list[socket.socket] = []
        self._named: dict[int, socket.socket] = {}
        self.closed: set[int] = set()  # the launchers that have exited
        self.unreachable: dict[int, float] = {}  # those whose node does not answer, and since when

    def poll(self) -> None:
        for key, _ in self._selector.select(0):
            connection = cast(socket.socket, key.fileobj)
            if connection is self._listener:
                self._accept()
            elif connection.fileno() < 0:
                continue
            elif key.data is None:
                self._learn_name(connection)
            else:
                self._note_end(connection, key.data)

    def _accept(self) -> None:
        with ignoring(OSError):
            while True:
                self._unnamed.append(connection := self._listener.accept()[0])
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
        for connection in (self._listener, *self._unnamed, *self._named.values()):
            connection.close()
        self._selector.close()

"""A launcher's end of the pipe to its supervisor."""

import os
import select

from hpcjobs.debug import ignoring
from hpcjobs.node.protocol import Command, Report, decode, encode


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

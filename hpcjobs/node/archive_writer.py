"""Write ranges of shared memory to a file as torch's archives, in a process of its own that needs no torch.

That process runs this file's text as it was imported, so an upgrade in mid-run cannot change it. So the file imports
only the standard library.
"""

import json
import os
import signal
import struct
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

Record = tuple[str, int, int, int]  # its name, and the descriptor, offset and length of its bytes
_ALIGNMENT = 64  # as in torch's own, for `torch.load(mmap=True)`
_BLOCK = 1 << 22
# A local header less its name, zip64's field in it, and the head of our padding field.
_HEADER_BYTES = 30 + 20 + 4
_SOURCE = "" if __name__ == "__main__" else Path(__file__).read_text()


def write_archives(path: Path, archives: Sequence[Sequence[Record]]) -> list[int]:
    """Write one after another to a new file, and return their lengths. Call this in a thread of its own."""
    # The process inherits this, and so outlasts a warning that Slurm sends to all of a job's processes.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    done = subprocess.run(
        [sys.executable, "-IS", "-c", _SOURCE],
        input=json.dumps([str(path), archives]).encode(),
        capture_output=True,
        pass_fds={descriptor for archive in archives for _, descriptor, _, _ in archive},
    )
    if not done.stdout:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise RuntimeError(f"the process that wrote it failed ({why})")
    if isinstance(answer := json.loads(done.stdout), int):
        raise OSError(answer, os.strerror(answer))
    return list(answer)


class _Stream:
    """It cannot seek, so zipfile counts offsets from the archive's start, wherever that is in the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.length = file, 0

    def write(self, data: Any) -> int:
        self.length += len(data)
        return self._file.write(data)

    def flush(self) -> None:
        pass


def _write_archive(file: BinaryIO, records: Sequence[Record]) -> int:
    stream = _Stream(file)
    with zipfile.ZipFile(cast(BinaryIO, stream), "w") as archive:
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/byteorder", sys.byteorder)
        for name, descriptor, offset, length in records:
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(stream.length + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                for start in range(0, length, _BLOCK):
                    wanted = min(_BLOCK, length - start)
                    if record.write(os.pread(descriptor, wanted, offset + start)) != wanted:
                        raise EOFError("the copy in memory was cut short")
    return stream.length


def _main() -> list[int] | int | None:
    path, archives = json.load(sys.stdin)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            return [_write_archive(file, records) for records in archives]
    except OSError as error:
        return error.errno


if __name__ == "__main__":
    print(json.dumps(_main()))

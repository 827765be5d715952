"""Write ranges of shared memory to a file as torch's archives, without torch.

`memory_slots.write_archives` runs this file's text as a process of its own, so it imports only the standard library.
"""

import io
import json
import os
import struct
import sys
import zipfile
from collections.abc import Sequence

Record = tuple[str, int, int, int]  # its name, and the descriptor, offset and length of its bytes
_ALIGNMENT = 64  # as in torch's own, for `torch.load(mmap=True)`
_BLOCK = 1 << 22
# A local header less its name, zip64's field in it, and the head of our padding field.
_HEADER_BYTES = 30 + 20 + 4


class _Stream:
    """It cannot seek, so zipfile counts offsets from the archive's start, wherever that is in the file."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self.length = file, 0

    def write(self, data: bytes) -> int:
        self.length += len(data)
        return self._file.write(data)

    def flush(self) -> None:
        pass


def _write_archive(file: io.BufferedWriter, records: Sequence[Record]) -> int:
    stream = _Stream(file)
    with zipfile.ZipFile(stream, "w") as archive:  # type: ignore[call-overload]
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


def _write_all(path: str, archives: Sequence[Sequence[Record]]) -> list[int] | int | None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            return [_write_archive(file, records) for records in archives]
    except OSError as error:
        return error.errno


if __name__ == "__main__":
    os.nice(10)  # where cores are short, training comes first
    print(json.dumps(_write_all(*json.load(sys.stdin))))

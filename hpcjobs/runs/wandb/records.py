"""wandb's `.wandb` files: protobuf records in LevelDB's log format. wandb itself has no stable reader for them."""

import functools
import importlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_HEADER = b":W&B\xe1\xbe\x00"
_BLOCK = 32768
_HEAD = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def _checksum(kind: int, piece: bytes) -> int:
    return zlib.crc32(piece, zlib.crc32(bytes([kind])))


@functools.cache
def record_class() -> Any:
    return importlib.import_module("wandb.proto.wandb_internal_pb2").Record


def read(path: Path, start: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield each record with the offset after it, up to where the file is torn or still being written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        offset, data = file.seek(max(start, len(_HEADER))), b""
        while True:
            if (left := -offset % _BLOCK) < _HEAD.size:
                offset += len(file.read(left))
            if len(head := file.read(_HEAD.size)) < _HEAD.size:
                return
            checksum, length, kind = _HEAD.unpack(head)
            if checksum != _checksum(kind, piece := file.read(length)):
                return
            offset, data = offset + _HEAD.size + length, data + piece
            if kind in (_WHOLE, _LAST):
                yield record_class().FromString(data), offset
                data = b""


def write(path: Path, records: Iterable[Any]) -> None:
    with path.open("wb") as file:
        file.write(_HEADER)
        for record in records:
            data, first = record.SerializeToString(), True
            while first or data:
                if (left := -file.tell() % _BLOCK) < _HEAD.size:
                    file.write(bytes(left))
                    left = _BLOCK
                piece, data = data[: left - _HEAD.size], data[left - _HEAD.size :]
                kind = (_FIRST if first else _MIDDLE) if data else (_WHOLE if first else _LAST)
                file.write(_HEAD.pack(_checksum(kind, piece), len(piece), kind) + piece)
                first = False


def step_of(record: Any) -> int | None:
    """Return the step of a record that is a row of the run's history."""
    if not record.HasField("history"):
        return None
    return int(record.history.step.num if record.history.HasField("step") else row_of(record).get("_step", 0))


def row_of(record: Any) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for item in record.history.item:
        *parents, name = item.nested_key or [item.key]
        inner = row
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[name] = json.loads(item.value_json or "null")
    return row

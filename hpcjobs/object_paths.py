"""The paths by which checkpoints name a script's objects, such as `model.meter.values`."""

import re
import zlib

_LONGEST, _SHOWN = 300, 100
_SHORTENED = re.compile(r"…(\d+):([0-9a-f]{8})")


def extended(path: str, step: str) -> str:
    """The end of a long path is given by its length and checksum, or a chain's names would grow with its square."""
    if len(path) > _SHOWN and (found := _SHORTENED.fullmatch(path, _SHOWN)):
        length, checksum = int(found[1]) + len(step), zlib.crc32(step.encode(errors="replace"), int(found[2], 16))
    elif (length := len(path := path + step)) > _LONGEST:
        checksum = zlib.crc32(path.encode(errors="replace"))
    else:
        return path
    return f"{path[:_SHOWN]}…{length}:{checksum:08x}"

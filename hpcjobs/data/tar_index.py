"""Where each sample lies in a WebDataset shard, so that any of them can be read without the others."""

import hashlib
import io
import os
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from webdataset.tariterators import base_plus_ext

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError

_METADATA = re.compile(r"__[^/]*__($|/)")


@dataclass(frozen=True)
class TarIndex:
    keys: np.ndarray  # one for each sample
    firsts: np.ndarray  # each sample's first member, and then the number of members
    extensions: np.ndarray  # these three have one entry for each member
    offsets: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, descriptor: int, sample: int) -> dict[str, Any]:
        members = slice(self.firsts[sample], self.firsts[sample + 1])
        offsets, sizes = self.offsets[members].tolist(), self.sizes[members].tolist()
        start, length = offsets[0], offsets[-1] + sizes[-1] - offsets[0]
        raw = os.pread(descriptor, length, start)
        if len(raw) != length:
            raise InputError(f"A shard ends within sample {self.keys[sample]}; was it changed while in use?")
        fields = zip(self.extensions[members].tolist(), offsets, sizes, strict=True)
        return {"__key__": str(self.keys[sample])} | {
            extension: raw[offset - start : offset - start + size] for extension, offset, size in fields
        }


def index_of(path: str, cache: Path) -> TarIndex:
    """Return a shard's index. Scanning its headers is slow, so the result is kept in `cache`."""
    try:
        stat = os.stat(path)
    except OSError as error:
        raise InputError(f"Cannot read the shard {path}: {error.strerror}. Shards must be local files.") from None
    identity = os.fsencode(f"{os.path.realpath(path)}:{stat.st_size}:{stat.st_mtime_ns}")
    cached = cache / f"{hashlib.sha256(identity).hexdigest()[:32]}.npz"
    with (
        ignoring(Exception),  # however the cache is damaged, a scan replaces it
        np.load(cached) as stored,
    ):
        return TarIndex(**stored)
    index = _scan(path)
    np.savez(saved := io.BytesIO(), **vars(index))
    with ignoring(OSError), files.replacing(files.make_folder(cache) / cached.name) as temporary:
        files.write_new(temporary, saved.getvalue(), 0o644)
    return index


def _scan(path: str) -> TarIndex:
    keys: list[str] = []
    offsets: list[int] = []
    firsts, extensions, sizes = [], [], []
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                key, extension = base_plus_ext(member.name)
                if not member.isreg() or key is None or _METADATA.match(member.name):
                    continue
                if not keys or keys[-1] != key:
                    keys.append(key)
                    firsts.append(len(offsets))
                extensions.append(extension.lower())
                offsets.append(member.offset_data)
                sizes.append(member.size)
            files.check_tar_ends(archive)
    except (tarfile.TarError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole, uncompressed tar file ({error}). Unpack compressed shards first: "
            "they cannot be read from the middle."
        ) from None
    firsts.append(len(offsets))
    return TarIndex(
        np.array(keys, str), np.array(firsts), np.array(extensions, str), np.array(offsets), np.array(sizes)
    )

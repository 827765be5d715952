"""Whether a checkpoint is whole. torch.load takes flipped bits without a word, so we go by checksums."""

import errno
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from hpcjobs import files

MANIFEST = "hpcjobs-manifest.json"


def keep_checksums() -> None:
    """Have torch.save write them, whatever the script prefers."""
    getattr(torch.serialization, "set_crc32_options", lambda _: None)(True)


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, int | None]:
    """torch's archives carry their own, so they need not be read back."""
    return {
        str(path.relative_to(folder)): None if path.suffix == ".pt" and zipfile.is_zipfile(path) else _crc(path)
        for path in sorted(paths)
        if path.is_file()
    }


def write_manifest(folder: Path, known: Mapping[str, int | None] | None = None) -> None:
    """List a folder's files. `known` has the checksums that other ranks took of what they wrote."""
    others = (path for path in folder.rglob("*") if str(path.relative_to(folder)) not in (known or {}))
    files.write_json(folder / MANIFEST, {**(known or {}), **checksums(folder, others)})


def is_intact(path: Path, rank: int = 0, ranks: int = 1) -> bool:
    """Each of several ranks checks only its share of a folder's files."""
    if not path.is_dir():
        return rank != 0 or _is_intact_archive(path)
    listed = files.read_json(path / MANIFEST)
    return isinstance(listed, dict) and all(
        (path / name).is_file() and (_is_intact_archive(path / name) if crc is None else _crc(path / name) == crc)
        for name, crc in sorted(listed.items())[rank::ranks]
    )


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _is_intact_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except OSError as error:
        if error.errno == errno.EINVAL:  # a seek to a damaged offset
            return False
        raise  # the disk is at fault, which says nothing about the file
    except Exception:
        return False

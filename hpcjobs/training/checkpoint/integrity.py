"""Whether a checkpoint is whole. torch.load takes flipped bits without a word, so we go by checksums."""

import errno
import zipfile
import zlib
from pathlib import Path

import torch

from hpcjobs import files

MANIFEST = "hpcjobs-manifest.json"


def keep_checksums() -> None:
    """Have torch.save write them, whatever the script prefers."""
    getattr(torch.serialization, "set_crc32_options", lambda _: None)(True)


def write_manifest(folder: Path) -> None:
    """List a folder's files. torch's archives carry their own checksums, so they need not be read back."""
    listed = {
        str(path.relative_to(folder)): None if path.suffix == ".pt" and zipfile.is_zipfile(path) else _crc(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    files.write_json(folder / MANIFEST, listed)


def is_intact(path: Path) -> bool:
    if not path.is_dir():
        return _is_intact_archive(path)
    listed = files.read_json(path / MANIFEST)
    return isinstance(listed, dict) and all(
        (path / name).is_file() and (_is_intact_archive(path / name) if crc is None else _crc(path / name) == crc)
        for name, crc in listed.items()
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

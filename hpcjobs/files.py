"""Writing to a shared disk without locks: a reader sees all of a file or none of it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any


def temporary_beside(path: Path) -> Path:
    """Return an unused hidden name on the same file system, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


def make_folder(path: Path) -> Path:
    """Create a folder and its parents, none of them writable by others whatever the umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o755, exist_ok=True)
    return path


def _open_to_append(path: Path) -> int:
    make_folder(path.parent)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def append_text(path: Path, text: str) -> None:
    # Closing after each write is what makes it visible to other NFS clients.
    with open(_open_to_append(path), "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def write_text(path: Path, text: str) -> None:
    temporary = temporary_beside(path)
    try:
        append_text(temporary, text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Return the file's value, or None where it is absent or was torn by a crash."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return a file's records, less any that a crash or a full disk cut short."""
    records = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            records.append(record)
    return records


def claim(folder: Path, value: Any) -> bool:
    """Create `folder` holding `value`, unless someone else did first; return whether we won.

    Renaming a folder onto one that has contents fails atomically on every shared file system.
    """
    temporary = temporary_beside(folder)
    write_json(temporary / "claim.json", value)
    try:
        temporary.rename(folder)
    except OSError:
        (temporary / "claim.json").unlink()
        temporary.rmdir()
        if not folder.exists():
            raise
        return False
    return True


def claimed_value(folder: Path) -> Any:
    return read_json(folder / "claim.json")


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a folder which is half removed is never taken for a whole one.
        shutil.rmtree(path.rename(temporary_beside(path.with_name(path.name.lstrip(".")))), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

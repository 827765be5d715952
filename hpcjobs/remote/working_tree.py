"""Which of the laptop's files a submit copies: all that git does not ignore, committed or not."""

import functools
import hashlib
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcjobs import words
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.runs.snapshot import SOURCE

# These bound only what git does not track, which may well be a data set or old results.
LARGEST_FILE, MOST_BYTES, MOST_FILES = 100 << 20, 1 << 30, 20_000
_NEVER_COPIED = ("__pycache__", ".DS_Store", ".*_cache", "node_modules")


@dataclass(frozen=True)
class WorkingTree:
    root: Path
    files: list[str]
    named: list[str]  # ignored files that the command names, which are copied too
    left_out: dict[str, str]  # what the user may count on, with the reason

    def code_digest(self) -> str:
        digest = hashlib.sha256()
        for name in (*self.files, *self.named):
            if name.endswith((*SOURCE, ".yaml", ".yml", ".toml")) and (self.root / name).is_file():
                digest.update(os.fsencode(name) + b"\0" + (self.root / name).read_bytes())
        return digest.hexdigest()


def named_paths(root: Path, args: Sequence[str]) -> list[str]:
    """Return the project's files and folders that the arguments name, alone or after `=`."""
    parts = (part for word in args for part in (word, word.partition("=")[2]) if part and os.path.exists(part))
    paths = {Path(os.path.abspath(part)) for part in parts}
    return sorted(str(path.relative_to(root)) for path in paths if root in path.parents)


def read_tree(root: Path, args: Sequence[str]) -> WorkingTree:
    listed = dict(_listed(root))
    folders = {str(folder) for name in listed for folder in Path(name).parents}
    ignored = [name for name in named_paths(root, args) if name not in listed and name not in folders]
    left_out = {name: "git ignores it" for name in ignored if (root / name).is_dir()}
    named = [name for name in ignored if (root / name).is_file()]
    sizes = {}
    for name in (*(name for name, is_tracked in listed.items() if not is_tracked), *named):
        path = root / name
        if not Path(os.path.realpath(path)).is_relative_to(root):
            left_out[name] = "it is a link to a place outside the project"
        elif (size := path.lstat().st_size) > LARGEST_FILE:
            left_out[name] = f"it has {words.size(size)} and is not in git"
        else:
            sizes[name] = size
    _check_size(root, sizes)
    kept = [[name for name in sorted(names) if name not in left_out] for names in (listed, named)]
    return WorkingTree(root, kept[0], kept[1], left_out)


def _check_size(root: Path, sizes: dict[str, int]) -> None:
    if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
        shares = Counter[str]()
        for name, size in sizes.items():
            shares[name.partition("/")[0]] += size + MOST_BYTES // MOST_FILES
        raise InputError(
            f"{root} has {words.count(len(sizes), 'file')} that git does not track, {words.size(sum(sizes.values()))} "
            f"in all, which is too much to copy. List data and results in .gitignore, "
            f"first {shares.most_common(1)[0][0]}."
        )


def _listed(root: Path) -> Iterator[tuple[str, bool]]:
    """Yield each file, and whether git tracks it."""

    @functools.cache
    def is_in_environment(folder: Path) -> bool:
        is_one = any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))
        return folder != root and (is_one or is_in_environment(folder.parent))

    for line in filter(None, _git_files(root).split("\0")):
        is_tracked, name = line[0] != "?", line[2:].rstrip("/")
        path = root / name
        if not is_tracked and is_in_environment(path.parent):
            continue
        if path.is_symlink() or path.is_file():
            yield name, is_tracked
        elif (path / ".git").exists():  # a submodule
            yield from ((f"{name}/{inner}", is_tracked) for inner, is_tracked in _listed(path))


def _git_files(root: Path) -> str:
    with tempfile.TemporaryDirectory() as empty:
        git = ["git", "-C", str(root)]
        if not (root / ".git").exists():  # with an empty repository, a .gitignore counts all the same
            subprocess.run(["git", "init", "--bare", "--template=", empty], capture_output=True)
            git += [f"--git-dir={empty}", "--work-tree=."]
        options = ["-z", "-t", "--cached", "--others", "--exclude-standard", *(f"-x{each}" for each in _NEVER_COPIED)]
        result = subprocess.run([*git, "ls-files", *options], capture_output=True)
    if result.returncode:
        raise HpcjobsError(f"git cannot list the files of {root}: {os.fsdecode(result.stderr).strip()}")
    return os.fsdecode(result.stdout)

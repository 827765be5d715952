"""The list of a user's runs, and finding them by what the user types."""

import dataclasses
import functools
import glob
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.events import read_events
from hpcjobs.runs.folder import FORMAT, RunFolder
from hpcjobs.runs.history import History
from hpcjobs.spec import places

SETTLED_SECONDS = 60


class Group(NamedTuple):
    id: str
    name: str
    kind: str  # sweep or pipeline


@dataclass(frozen=True)
class IndexEntry:
    dir: str
    name: str
    scheduler: str
    created: float
    cluster: str | None = None  # for a local run, its host
    group: Group | None = None
    label: str = ""  # within the group
    position: int = 0
    project: str | None = None  # the folder that it was submitted from; older entries lack it
    purge_after: float | None = None  # seconds
    # How the run ended, once someone has seen that. It spares listing a read of the run's events.
    summary: dict[str, Any] | None = field(default=None, compare=False)
    # It was named by its path, and is not one of this user's runs. Nothing may be written, queued or run for it.
    read_only: bool = False

    @property
    def id(self) -> str:
        return self.dir.rpartition("/")[2]

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.dir))


_FIELDS = frozenset(IndexEntry.__annotations__) - {"read_only"}


def _entry_file(run_id: str) -> Path:
    return places.index_folder() / f"{run_id}.json"


def add(entry: IndexEntry) -> None:
    before = by_id(entry.id)
    files.write_json(_entry_file(entry.id), {"format": FORMAT, **{name: getattr(entry, name) for name in _FIELDS}})
    if before and (before != entry or (before.summary and not entry.summary)):
        files.append_text(_entry_file(entry.id).with_suffix(f".{os.urandom(4).hex()}.changed"), "")  # see `_catalog`


def update(entry: IndexEntry) -> None:
    with ignoring(OSError):
        if not entry.read_only and _entry_file(entry.id).exists():
            add(entry)


def remove(run: RunFolder) -> None:
    for path in (_entry_file(run.id), run.spec_copy, *places.index_folder().glob(f"{glob.escape(run.id)}.*.changed")):
        path.unlink(missing_ok=True)


def _entry_from(stored: Any) -> IndexEntry | None:
    try:
        known = {name: value for name, value in stored.items() if name in _FIELDS}
        return IndexEntry(**{**known, "group": stored.get("group") and Group(*stored["group"][:3])})
    except (AttributeError, TypeError):
        return None


def _catalog_file() -> Path:
    return places.index_folder().with_name("catalog.json")


@functools.cache
def _known_catalog(path: Path) -> dict[str, Any]:
    stored = files.read_json(path)
    return stored if isinstance(stored, dict) and isinstance(stored.get("entries"), dict) else {"entries": {}}


def _catalog() -> dict[str, Any]:
    """Return all entries, reading only those whose file has been replaced since one file had them all.

    A listing shows that by the inode. Those are reused, so a change that must not be missed also leaves a mark.
    """
    folder, catalog = places.index_folder(), _known_catalog(_catalog_file())
    try:
        with os.scandir(folder) as listing:
            stat = folder.stat()
            # Time stamps may be coarse, and the server's clock is not ours.
            stamp = [stat.st_ino, stat.st_mtime_ns] if time.time() - stat.st_mtime > SETTLED_SECONDS else None
            if stamp and stamp == catalog.get("folder"):
                return catalog
            inodes = {each.name: each.inode() for each in listing if each.name[0] != "."}
    except (FileNotFoundError, NotADirectoryError):
        return {"entries": {}}
    marks = Counter(name.rsplit(".", 2)[0] for name in inodes if name.endswith(".changed"))
    keys = {
        name: [inode, marks[name.removesuffix(".json")]] for name, inode in inodes.items() if name.endswith(".json")
    }
    found = {name: catalog["entries"].get(name) for name in keys}
    found = {
        name: each if each and each[1] and each[0] == keys[name] else [keys[name], files.read_json(folder / name)]
        for name, each in found.items()
    }
    if (stamp, found) != (catalog.get("folder"), catalog["entries"]):
        catalog.update(folder=stamp, entries=found, is_stored=False)
    return catalog


def store_catalog() -> None:
    if not (catalog := _catalog()).get("is_stored", True):
        catalog["is_stored"] = True
        with ignoring(OSError):
            files.write_text(_catalog_file(), json.dumps(catalog))


def by_id(run_id: str) -> IndexEntry | None:
    could_be_one = len(run_id) < 200 and run_id.isascii() and run_id.isprintable() and os.sep not in run_id
    return _entry_from(files.read_json(_entry_file(run_id))) if could_be_one else None


def entries() -> list[IndexEntry]:
    """Return every run, oldest first."""
    found = filter(None, (_entry_from(stored) for _, stored in _catalog()["entries"].values()))
    return sorted(found, key=lambda entry: (entry.created, entry.position))


def find(reference: str, to_read: bool = False) -> IndexEntry:
    """Return the one run that a reference names."""
    found = find_all(reference, to_read)
    if len(found) > 1:
        kind = found[0].group.kind if found[0].group else "folder"
        some = ", ".join(entry.dir if entry.read_only else entry.id for entry in found[:4])
        some += ", …" if len(found) > 4 else ""
        raise InputError(f"{reference!r} is a {kind} of {len(found)} runs; name one of them: {some}.")
    return found[0]


def find_each(references: Iterable[str], to_read: bool = False) -> list[IndexEntry]:
    return list(dict.fromkeys(entry for reference in references for entry in find_all(reference, to_read)))


def find_all(reference: str, to_read: bool = False) -> list[IndexEntry]:
    """Return the run, or the runs of a group, for an id, `last`, a name (its newest), a job id, a prefix or a path.

    A caller that only reads says `to_read`, and may then get runs that are not this user's.
    """
    try:
        found = _matching(reference)
    except InputError:
        if not (found := _at_path(reference)):
            raise
    if not to_read and any(entry.read_only for entry in found):
        raise InputError(
            f"{reference} is not one of your runs, so it can only be read: by status, logs, why, report, wait, "
            "export and collect. `resume` and `submit --from` take over a folder that you own."
        )
    found[0].folder.check_format()
    return found


def is_ours(run: RunFolder) -> bool:
    entry = by_id(run.id)
    return entry is not None and os.path.realpath(entry.dir) == os.path.realpath(run.path)


def _at_path(reference: str) -> list[IndexEntry]:
    """Return the run in a folder, or the runs in the folders that it holds, as after unpacking a sweep's archive."""
    path = Path(os.path.realpath(os.path.expanduser(reference))) if reference and "\0" not in reference else None
    if path and os.path.isfile(path) and path.name.endswith((".tar.gz", ".tgz", ".tar")):
        raise InputError(f"{reference} is an archive; unpack it with `tar -xf`, and name the folder that comes out.")
    if path is None or not os.path.isdir(path):
        return []
    inside = [RunFolder(Path(each)) for each in files.paths_in(path)]
    runs = [RunFolder(path)] if _is_a_run(RunFolder(path)) else list(filter(_is_a_run, inside))
    if not runs and os.sep in reference:
        raise InputError(f"{reference} holds no run; name a run folder, which has a spec.json and an events folder.")
    found = [(is_ours(run) and by_id(run.id)) or _from_folder(run) for run in runs]
    return sorted(found, key=lambda entry: (entry.created, entry.position))


def _is_a_run(run: RunFolder) -> bool:
    """A purge may have left nothing but its checkpoints."""
    return (os.path.isfile(run.spec_file) and os.path.isdir(run.events)) or bool(list_checkpoints(run))


def _from_folder(run: RunFolder) -> IndexEntry:
    events = read_events(run)
    created = events[0]["time"] if events else run.path.stat().st_mtime
    if not run.check_format():
        return IndexEntry(str(run.path), run.id, "local", created, read_only=True)
    spec = run.read_spec()
    entry = IndexEntry(
        str(run.path), spec.name, spec.scheduler, created, position=spec.position, project=spec.workdir, read_only=True
    )
    if not spec.group:
        return entry
    name, _, label = spec.name.partition("/")
    kind = "pipeline" if _has_stages(run.path.parent, spec.group) else "sweep"
    return dataclasses.replace(entry, group=Group(spec.group, name, kind), label=label)


@functools.cache
def _has_stages(folder: Path, group: str) -> bool:
    specs = (files.read_json(member.spec_file) or {} for member in RunFolder(folder / group).members_of(group))
    return any(os.path.basename(earlier).startswith(f"{group}-") for spec in specs for earlier in spec.get("after", []))


def _matching(reference: str) -> list[IndexEntry]:
    if reference != "last" and (exact := by_id(reference)):
        return [exact]
    everything = entries()
    if not everything:
        raise InputError(f"There is no run {reference!r}, nor any other; start one with `hpcjobs submit`.")

    def whole(entry: IndexEntry) -> list[IndexEntry]:
        return [other for other in everything if other.group == entry.group] if entry.group else [entry]

    def newest(matches: Callable[[IndexEntry], object]) -> IndexEntry | None:
        return next(filter(matches, reversed(everything)), None)

    if reference == "last":
        return whole(everything[-1])
    if found := newest(lambda e: reference in (e.name, *(e.group[:2] if e.group else ()))):
        return [found] if found.name == reference else whole(found)
    if found := newest(lambda entry: reference.isdecimal() and _has_job(entry.folder, reference)):
        return [found]
    prefixed = [entry for entry in everything if reference and entry.id.startswith(reference)]
    if not prefixed:
        hint = did_you_mean(reference, names(everything))
        raise InputError(f"There is no run {reference!r}.{hint} `hpcjobs status --all` lists them.")
    if len(prefixed) > 1 and prefixed != whole(prefixed[0]):
        some = ", ".join(entry.id for entry in prefixed[:5])
        raise InputError(f"{reference!r} begins {len(prefixed)} run ids ({some}); type more of it.")
    return prefixed


def names(among: Iterable[IndexEntry]) -> list[str]:
    """Return all that these runs and their groups are called."""
    return list(dict.fromkeys(text for e in among for text in (*(e.group[:2] if e.group else ()), e.name, e.id)))


def _has_job(run: RunFolder, job_id: str) -> bool:
    return any(event.get("job_id") == job_id for event in History.of(run).events)

"""The list of a user's runs, and finding one by what they type."""

from dataclasses import dataclass
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.runs.folder import FORMAT, RunFolder
from hpcjobs.runs.history import History
from hpcjobs.spec import places


@dataclass(frozen=True)
class IndexEntry:
    folder: RunFolder
    name: str
    scheduler: str
    created: float


def _entry_file(run: RunFolder) -> Path:
    return places.index_folder() / f"{run.id}.json"


def add(entry: IndexEntry) -> None:
    stored = {"dir": str(entry.folder.path), "name": entry.name, "scheduler": entry.scheduler}
    files.write_json(_entry_file(entry.folder), {"format": FORMAT, "created": entry.created, **stored})


def remove(run: RunFolder) -> None:
    _entry_file(run).unlink(missing_ok=True)


def entries() -> list[IndexEntry]:
    """Return every run, oldest first."""
    found = [
        IndexEntry(RunFolder(Path(stored["dir"])), stored["name"], stored["scheduler"], stored["created"])
        for path in places.index_folder().glob("*.json")
        if (stored := files.read_json(path))
    ]
    return sorted(found, key=lambda entry: entry.created)


def find(reference: str) -> IndexEntry:
    """Return the run for an id, `last`, a name (its newest run), a job id or a unique prefix of an id."""
    newest_first = entries()[::-1]
    if not newest_first:
        raise InputError(f"There is no run {reference!r}, nor any other; start one with `hpcjobs submit`.")
    if reference == "last":
        return newest_first[0]
    for matches in (
        lambda entry: entry.folder.id == reference,
        lambda entry: entry.name == reference,
        lambda entry: reference.isdecimal() and _has_job(entry.folder, reference),
    ):
        if found := next(filter(matches, newest_first), None):
            return found
    prefixed = [entry for entry in newest_first if reference and entry.folder.id.startswith(reference)]
    if len(prefixed) > 1:
        some = ", ".join(entry.folder.id for entry in prefixed[:5])
        raise InputError(f"{reference!r} begins {len(prefixed)} run ids ({some}); type more of it.")
    if not prefixed:
        hint = did_you_mean(reference, (text for e in newest_first for text in (e.name, e.folder.id)))
        raise InputError(f"There is no run {reference!r}.{hint} `hpcjobs status --all` lists them.")
    return prefixed[0]


def _has_job(run: RunFolder, job_id: str) -> bool:
    return any(event.get("job_id") == job_id for event in History.of(run).events)

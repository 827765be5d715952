"""What keeps runs apart that would write the same files: arguments that point into each run's folder, or taking turns.

The first run of a sweep to find out tells the others.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.claims import Owner
from hpcjobs.runs.script_files.record import Argument, Record, is_below, note, place_in
from hpcjobs.spec.job import JobSpec

# `--model resnet` may name a folder too, but the script must still get that word. A bare word that nothing here
# marks as a path is never changed, and its runs are kept apart like those whose path is fixed in the code.
_SAYS_PATH = re.compile(r"(?i)[/.]|out|dir|path|folder|file|root|save|dest|log|result|checkpoint|ckpt|runs|^-o ")
MOST_FILES_LOOKED_AT = 1000


def may_be_path(name: str, value: object) -> bool:
    if isinstance(value, os.PathLike):
        return True
    is_text = isinstance(value, str) and 0 < len(value) < 4096 and "\0" not in value and "://" not in value
    return is_text and bool(_SAYS_PATH.search(f"{name.replace('.', '_')} {value}"))


def earlier_stages(spec: JobSpec) -> list[Owner]:
    """Return the runs that this one comes after, the nearest first. Their files are its inputs."""
    found = {folder: Owner(RunFolder(Path(folder))) for folder in spec.after}
    pending = list(found.values())
    while pending:
        with ignoring(HpcjobsError):
            for folder in pending.pop(0).spec.after:
                if folder not in found:
                    pending.append(found.setdefault(folder, Owner(RunFolder(Path(folder)))))
    return list(found.values())


def redirected(record: Record) -> set[Argument]:
    """Return the arguments that point into the run's own folder."""
    return {Argument(row["name"], row["redirected"]) for row in record.rows("redirected")}


def redirect(run: RunFolder, writer: str, arguments: Iterable[Argument]) -> None:
    for argument in arguments:
        note(run, writer, redirected=argument.path, name=argument.name)


def notice_for(run: RunFolder, spec: JobSpec, argument: Argument) -> str:
    target = place_in(run.outputs, spec, argument.path)
    return f"Another run writes to {argument.path}, so this one gets {target} for {argument.name or 'that argument'}."


def giving(path: str, arguments: Iterable[Argument], spec: JobSpec, records: Sequence[Record]) -> list[Argument]:
    """Return the arguments that can be changed so that the script writes elsewhere than to `path`.

    Not so for a folder that also holds the script's inputs, as far as these records show.
    """
    above = [each for each in arguments if is_below(path, each.path)]
    deepest = max((each.path for each in above if each.path != path), key=len, default=path)
    if not above or any(is_below(os.path.realpath(each), deepest) for each in (spec.workdir, spec.code)):
        return [each for each in above if each.path == path]

    def is_input(run: RunFolder, file: str) -> bool:
        if (claim := claims.claim_on(run, file)) is None:
            return os.path.exists(file)
        is_of_sweep = spec.group and claim.run.id.startswith(f"{spec.group}-")
        return not is_of_sweep and claim.run not in (record.run for record in records)

    for record in records:
        if any(is_below(each, deepest) for each in record.set_aside):
            return []
        read = (row["read"] for row in record.rows("read") if is_below(row["read"], deepest))
        if any(is_input(record.run, each) for each in read):
            return [each for each in above if each.path == path]
    return [each for each in above if each.path in (path, deepest)]


def holds_unknown_files(run: RunFolder, folder: str) -> bool:
    below = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names if name[0] != ".")
    return any(not claims.claim_on(run, path) for path in itertools.islice(below, MOST_FILES_LOOKED_AT))


def for_a_repeat(earlier: RunFolder) -> set[Argument]:
    """Return the arguments by which a run has written its results. A run that repeats it must not."""
    owner = Owner(earlier)
    found = redirected(owner.record)
    for path, arguments in owner.record.written.items():
        claim = claims.claim_on(earlier, path)
        is_result = path in owner.record.moved or (claim and owner.is_result(claim.use))
        if is_result and not found.intersection(arguments):
            found.update(giving(path, arguments, owner.spec, [owner.record]))
    return found


def tell_sweep(run: RunFolder, spec: JobSpec, arguments: Iterable[Argument]) -> None:
    with ignoring(OSError):
        for argument in set(arguments) - of_sweep(run, spec) if spec.group else ():
            files.write_json(run.collisions(str(spec.group)) / f"{os.urandom(4).hex()}.json", argument)


def of_sweep(run: RunFolder, spec: JobSpec) -> set[Argument]:
    paths = files.paths_in(run.collisions(spec.group), ".json") if spec.group else []
    return {Argument(*stored) for stored in map(files.read_json, paths) if stored}


def take_turns(run: RunFolder, group: str) -> None:
    with ignoring(OSError):
        files.write_text(run.collisions(group) / "one-at-a-time", "")


def takes_turns(run: RunFolder, spec: JobSpec) -> bool:
    return bool(spec.group and (run.collisions(spec.group) / "one-at-a-time").exists())


def spec_for_queue(run: RunFolder, spec: JobSpec) -> JobSpec:
    """A sweep whose runs write to one path that is fixed in the code runs one at a time. A pack's jobs see to that."""
    if spec.pack:
        return dataclasses.replace(spec, at_once=None)
    return dataclasses.replace(spec, at_once=1) if takes_turns(run, spec) else spec

"""All that someone else needs in order to understand a run, in one file, without its secrets."""

import io
import itertools
import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.explain.comparison import ReportRow
from hpcjobs.explain.diagnosis import diagnose
from hpcjobs.explain.html_report import html_report
from hpcjobs.explain.text_report import text_report
from hpcjobs.redaction import SECRETS, Redactor, is_credentials_file
from hpcjobs.runs.event_types import CurvesOpened
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.outputs import hydra_configs_above
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.snapshot import CONFIG, SOURCE
from hpcjobs.status.run_status import RunStatus

_PROFILER_OUTPUT = re.compile(r"(?i)profil|\.trace\.json(\.gz)?$|^(fit|validate|test|predict)-.*\.txt$")
_WEIGHTS = (".ckpt", ".pt", ".pth", ".safetensors", ".bin")
_OF_A_LOGGER = re.compile(r"metrics\.csv|hparams\.yaml|events\.out\.tfevents\..*")
LARGEST_CURVE_BYTES = 50 << 20  # a larger file holds images or sound


def write_archive(lines: Sequence[ReportRow], out: Path, with_checkpoints: bool) -> int:
    """Return the number of files in it."""
    redactor = Redactor()
    with files.replacing(out) as temporary:
        files.make_folder(temporary.parent)
        temporary.touch(0o600, exist_ok=False)
        with tarfile.open(temporary, "w:gz", compresslevel=3) as archive:
            for line in lines:
                run = line.status.run
                _note_secrets_of(run)
                for name, text in _made_now(line).items():
                    _add(archive, f"{run.id}/{name}", io.BytesIO(text.encode(errors="replace")), redactor)
                packed = PackedCode(run)
                with ignoring(PermissionError):
                    for name in packed.still_packed():
                        _add(archive, f"{run.id}/{run.code.name}/{name}", io.BytesIO(packed.content(name)), redactor)
                own = ((path, path.relative_to(run.path)) for path in _files_of(run, with_checkpoints))
                for path, place in itertools.chain(own, _of_loggers(line.status)):
                    is_binary = path.suffix == ".gz" or any(part.endswith(_WEIGHTS) for part in place.parts)
                    try:
                        with path.open("rb") as file:
                            _add(archive, f"{run.id}/{place}", file, None if is_binary else redactor)
                    except (FileNotFoundError, PermissionError):
                        continue  # a live run has replaced it, or it is someone else's and private
            return len(archive.getnames())


def _note_secrets_of(run: RunFolder) -> None:
    with ignoring(HpcjobsError):  # a submit that was killed has left no spec
        spec = run.read_spec()
        SECRETS.add_env_files_in(spec.workdir, spec.code, os.path.dirname(spec.script))
        for name, value in spec.env.items():
            SECRETS.add_variable(name, value)


def _made_now(line: ReportRow) -> dict[str, str]:
    made = {
        "status.json": json.dumps(line.to_json(), indent=1),
        "why.json": json.dumps(vars(diagnose(line.status)), indent=1),
        "report.txt": text_report([line]),
        "report.html": html_report([line]),
    }
    if line.status.entry.scheduler == "slurm":
        rows = [list(line.accounted[0]), *(list(row.values()) for row in line.accounted)] if line.accounted else []
        made["sacct.txt"] = words.columns(rows) if rows else "Slurm's accounting has no record of this run."
    return made


def _files_of(run: RunFolder, with_checkpoints: bool) -> Iterator[Path]:
    records = {run.events, run.logs, run.metrics(1).parent, run.attempt(1).parent, run.generation(1).parent}
    for folder, subfolders, names in os.walk(run.path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        if Path(folder).parent == run.generation(1).parent:  # frozen files may be private
            subfolders[:] = [name for name in subfolders if name != run.inputs.name]
        if folder == str(run.path):
            subfolders[:] = [name for name in subfolders if run.path / name != run.container_packages]
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            parts = path.relative_to(run.path).parts
            if path.is_symlink() or not path.is_file() or is_credentials_file(path.name):
                continue
            if path.name == run.packed_code.name:
                continue
            if {run.checkpoints, run.kept_checkpoints}.intersection(path.parents) or any(
                part.endswith(_WEIGHTS) for part in parts
            ):
                wanted = with_checkpoints
            else:
                is_code = run.code in path.parents and path.name.endswith(SOURCE + CONFIG)
                is_record = len(parts) == 1 or run.path / parts[0] in records
                wanted = is_code or is_record or any(map(_PROFILER_OUTPUT.search, parts))
            if wanted:
                yield path


def _of_loggers(status: RunStatus) -> Iterator[tuple[Path, Path]]:
    """Yield the script's curves and Hydra's config, wherever they are, each with its place in the archive."""
    named = (folder for event in status.history.all(CurvesOpened) for folder in event.get("folders", []))
    folders = {Path(os.path.realpath(folder)) for folder in named if os.path.isabs(folder)}
    found = [path for folder in folders for path in folder.glob("*") if _OF_A_LOGGER.fullmatch(path.name)]
    found += [path for folder in folders for configs in hydra_configs_above(folder) for path in configs.glob("*.yaml")]
    if found and not status.entry.read_only:
        top = os.path.commonpath([path.parent.parent for path in found])
        for path in sorted(set(found)):
            if path.is_file() and not path.is_symlink() and path.stat().st_size <= LARGEST_CURVE_BYTES:
                yield path, "loggers" / path.relative_to(top)


def _add(archive: tarfile.TarFile, name: str, content: IO[bytes], redactor: Redactor | None) -> None:
    with tempfile.SpooledTemporaryFile(1 << 24) as redacted:
        while redactor and (block := content.read(1 << 20) + content.readline(1 << 20)):
            redacted.write(redactor.thoroughly(block.decode(errors="surrogateescape")).encode(errors="surrogateescape"))
        source = redacted if redactor else content
        member = tarfile.TarInfo(name)
        member.size, member.mtime, member.mode = source.seek(0, os.SEEK_END), int(time.time()), 0o644
        source.seek(0)
        archive.addfile(member, source if redactor else _Blanked(source))


class _Blanked:
    """Reads a binary file with stars in place of its secrets. A script's own checkpoint may hold some."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._place, self._margin = file, 0, SECRETS.longest

    def read(self, size: int = 1 << 20, /) -> bytes:
        before = min(self._margin, self._place)
        self._file.seek(self._place - before)
        block = SECRETS.blanked(self._file.read(before + size + self._margin))[before : before + size]
        self._place += len(block)
        return block

"""Upload the new end of a `.wandb` file. `wandb sync` sends a whole file, so we write one that holds only that."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries import versions
from hpcjobs.runs.wandb import reachability
from hpcjobs.runs.wandb import records as wandb_records
from hpcjobs.runs.wandb.segments import Segment

DEFAULT_URL = "https://api.wandb.ai"
_NOT_PASSED_ON = ("WANDB_MODE", "WANDB_SERVICE", "WANDB_SILENT")
# Each upload rewrites the run's configuration, which these records make up.
_ALWAYS = {"header", "run", "config", "metric", "telemetry"}
# An online attempt has sent some of these, and there is no telling which.
_STREAMED = {"stats", "output", "output_raw", "alert"}


class Increment:
    """The part of one segment that the server does not have yet."""

    def __init__(self, segment: Segment, offset: int, next_step: int) -> None:
        self.segment, self.offset, self.next_step = segment, offset, next_step
        self.rows, self.has_news = 0, False
        self._start, self._first_step = offset, next_step
        self._left_out = {"preempting", "summary", *(() if segment.offline else _STREAMED)}
        self._from_journal: list[dict[str, Any]] = []
        for record, self.offset in wandb_records.read(segment.path, offset):
            self.has_news = True
            if (step := self._new_step(record)) is not None:
                self.rows, self.next_step = self.rows + 1, max(self.next_step, step + 1)

    def _new_step(self, record: Any) -> int | None:
        step = wandb_records.step_of(record)
        # Offline, rows that wandb numbers itself start from 0 in each attempt.
        restarts = self.segment.offline and not self.segment.journalled
        return step if step is not None and (step >= self._first_step or restarts) else None

    def top_up(self, journal: list[dict[str, Any]], live: bool) -> None:
        """wandb writes its file 32 KB at a time, so the newest rows are only in our journal."""
        for entry in journal:
            if entry["step"] < self.next_step:
                continue
            if live and not entry["whole"]:
                return  # its media will be in the file
            self._from_journal.append(entry)
            self.rows, self.next_step, self.has_news = self.rows + 1, entry["step"] + 1, True

    def records(self, summary: Any, is_the_end: bool) -> Iterator[Any]:
        new_record = wandb_records.record_class()
        upload_id, has_run, exit_code = str(uuid.uuid4()), False, 1
        for record, end in wandb_records.read(self.segment.path):
            if end > self.offset:
                break
            kind = record.WhichOneof("record_type")
            if kind == "exit":
                exit_code = record.exit.exit_code
            elif kind == "run":
                has_run = True
                yield _resuming(record, upload_id)
            elif kind == "history":
                if end > self._start and self._new_step(record) is not None:
                    yield record
            elif kind in _ALWAYS or (end > self._start and kind not in self._left_out) or _names_growing_files(record):
                yield record
        if not has_run:
            record, segment = new_record(), self.segment
            record.run.run_id, record.run.display_name = segment.id, segment.name
            record.run.project, record.run.entity = segment.project, segment.entity
            record.run.start_time.GetCurrentTime()
            yield _resuming(record, upload_id)
        for entry in self._from_journal:
            record = new_record()
            record.history.step.num = entry["step"]
            for key, value in {**entry["row"], "_step": entry["step"]}.items():
                record.history.item.add(key=key, value_json=json.dumps(value))
            yield record
        yield summary
        record = new_record()
        # An interruption that the run got over must not mark it as failed.
        record.exit.exit_code = exit_code if is_the_end else 0
        yield record


def summary_of(segments: list[Segment], journal: list[dict[str, Any]]) -> Any:
    """Return a record of the summary over all attempts, as each upload replaces the server's."""
    values: dict[tuple[str, ...], str] = {}
    last_step = -1
    for segment in segments:
        for record, _ in wandb_records.read(segment.path):
            last_step = max(last_step, wandb_records.step_of(record) or -1)
            for item in [*record.summary.update, *record.summary.remove]:
                values.pop(tuple(item.nested_key or [item.key]), None)
            values.update({tuple(item.nested_key or [item.key]): item.value_json for item in record.summary.update})
    nested = {key[0] for key in values if len(key) > 1}  # such as those with a minimum or a maximum
    for entry in journal:
        if entry["step"] > last_step:
            row = {**entry["row"], "_step": entry["step"]}
            values.update({(key,): json.dumps(value) for key, value in row.items() if key not in nested})
    summary = wandb_records.record_class()()
    summary.summary.SetInParent()
    for key, value in values.items():
        summary.summary.update.add(nested_key=key, value_json=value)
    return summary


def _names_growing_files(record: Any) -> bool:
    return any(file.policy != file.NOW for file in record.files.files)


def _resuming(record: Any, upload_id: str) -> Any:
    record.run.resume, record.run.segment_id = True, upload_id
    return record


class Server:
    """The wandb server that a segment belongs to."""

    def __init__(self, segment: Segment) -> None:
        import wandb

        # Without segments, each upload erases the rows of the one before.
        if not hasattr(wandb_records.record_class()().run, "segment_id"):
            wanted = versions.dotted(versions.LIBRARIES["wandb"].oldest)
            raise HpcjobsError(
                f"wandb {wandb.__version__} would erase the rows that the server has, so nothing was uploaded. "
                f"Run `pip install 'wandb>={wanted}'` here, and sync again."
            )
        self._part = segment
        # A job that named its own server must not be uploaded to the public one.
        named = os.environ.get("WANDB_BASE_URL") or (segment.base_url if segment.base_url != DEFAULT_URL else None)
        self._url = named or wandb.setup().settings.base_url
        if not reachability.answers(self._url, seconds=10):
            raise HpcjobsError(f"{self._url} does not answer; try again later, on a node with internet.")

    def next_step(self) -> int:
        import wandb

        segment = self._part
        try:
            api = wandb.Api({"base_url": self._url}, timeout=30)
            run = api.run(f"{segment.entity or api.default_entity}/{segment.project or 'uncategorized'}/{segment.id}")
            return int(run.lastHistoryStep) + 1
        except Exception as error:
            if "Could not find run" in str(error):
                return 0
            if isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError):
                raise HpcjobsError(f"wandb has no valid API key for {self._url}; run `wandb login`.") from None
            raise HpcjobsError(f"wandb could not look up run {segment.id}: {_last_line(str(error))}") from None

    def upload(self, increment: Increment, summary: Any, is_the_end: bool) -> None:
        segment = increment.segment
        with tempfile.TemporaryDirectory(prefix="hpcjobs-sync-") as temporary:
            folder = Path(temporary, f"offline-run-{segment.id}")
            folder.mkdir()
            if (segment.path.parent / "files").is_dir():
                (folder / "files").symlink_to(segment.path.parent / "files")
            wandb_records.write(path := folder / segment.path.name, increment.records(summary, is_the_end))
            environment = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
            result = subprocess.run(
                [sys.executable, "-m", "wandb", "sync", str(path)],
                cwd=temporary,
                env={**environment, "WANDB_BASE_URL": self._url, "WANDB_DIR": temporary},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            # Its exit status is 0 even when it fails.
            if not Path(f"{path}.synced").exists():
                raise HpcjobsError(f"`wandb sync` failed for {segment.path.parent}: {_last_line(result.stdout)}")


def _last_line(text: str) -> str:
    return next(reversed(text.strip().splitlines()), "it gave no reason")

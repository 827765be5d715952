"""Decide what of a run's wandb runs the server still lacks, and keep track of what was sent."""

import contextlib
import fcntl
import importlib.util
from collections.abc import Iterator
from typing import Any

from hpcjobs import files
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.event_types import WandbFinished
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.wandb.segments import Segment, read_journal, segments
from hpcjobs.status.observe import observe
from hpcjobs.wandb_sync import upload


def sync(entry: IndexEntry) -> Iterator[str]:
    """Upload, and yield a line for each wandb run that there is something to say about."""
    run = entry.folder
    events = read_events(run)
    uploaded = {event["file"] for event in of_kind(events, WandbFinished) if event["uploaded"]}
    by_id: dict[str, list[Segment]] = {}
    for segment in segments(events):
        by_id.setdefault(segment.id, []).append(segment)
    if not any(_unsent(each, uploaded) for each in by_id.values()):
        return
    if not importlib.util.find_spec("wandb"):
        raise HpcjobsError("uploading needs wandb, which this Python lacks. Run `pip install wandb`, and sync again.")
    with _alone(run):
        sent = files.read_json(run.wandb_synced) or {}
        live = None
        for wandb_id, its_segments in by_id.items():
            state = sent.setdefault(wandb_id, {"step": 0, "offsets": {}, "sizes": None})
            todo, last = _unsent(its_segments, uploaded), its_segments[-1]
            sizes = [
                path.stat().st_size if path.exists() else 0 for path in (last.journal(run), *(p.path for p in todo))
            ]
            if not todo or sizes == state["sizes"]:
                continue
            live = not observe([entry])[0].state.ended if live is None else live
            if live and not last.offline and last.file not in uploaded:
                yield f"wandb run {wandb_id} is online, and uploads by itself"
                continue
            rows, complete = _upload(run, its_segments, todo, live, sent)
            state["sizes"] = sizes if complete else None
            files.write_json(run.wandb_synced, sent)
            yield f"wandb run {wandb_id}: uploaded {rows} new row{'s' * (rows != 1)}"


def _unsent(its_segments: list[Segment], uploaded: set[str]) -> list[Segment]:
    """An attempt that is online sends the rows that earlier ones could not, but not their files."""
    last_online = max((number for number, segment in enumerate(its_segments) if not segment.offline), default=0)
    return [
        segment
        for number, segment in enumerate(its_segments)
        if segment.offline or (number == last_online and segment.file not in uploaded)
    ]


def _upload(
    run: RunFolder, its_segments: list[Segment], todo: list[Segment], live: bool, sent: dict[str, Any]
) -> tuple[int, bool]:
    """Return the number of rows sent, and whether none had to wait."""
    last = its_segments[-1]
    state = sent[last.id]
    server = upload.Server(last)
    # The server knows of uploads that were cut short, and we know of those that it has yet to count.
    step = max(state["step"], server.next_step())
    journal = [entry for entry in read_journal(last.journal(run)) if entry["step"] >= step]
    rows, summary = 0, upload.summary_of(its_segments, journal)
    for segment in todo:
        increment = upload.Increment(segment, state["offsets"].get(segment.file, 0), step)
        if segment == last:
            increment.top_up(journal, live)
        if increment.has_news:
            server.upload(increment, summary, is_the_end=segment == last and not live)
        rows, step = rows + increment.rows, increment.next_step
        state["step"], state["offsets"][segment.file] = step, increment.offset
        files.write_json(run.wandb_synced, sent)
    return rows, not journal or journal[-1]["step"] < step


@contextlib.contextmanager
def _alone(run: RunFolder) -> Iterator[None]:
    with (files.make_folder(run.wandb_synced.parent) / "sync.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HpcjobsError("another `hpcjobs sync` is uploading this run.") from None
        except OSError:
            pass  # some shared file systems have no locks
        yield

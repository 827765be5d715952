"""A run's append-only record. Each writer has its own file, as appends from two hosts can mix."""

import json
import os
import sys
import time
from typing import Any

from hpcjobs import files
from hpcjobs.runs.folder import FORMAT, RunFolder

Event = dict[str, Any]


class EventWriter:
    def __init__(self, run: RunFolder, role: str, **in_every_event: Any) -> None:
        self._path = run.events / f"{role}-{time.time():.0f}-{os.urandom(3).hex()}.jsonl"
        self._common = in_every_event
        self._torn = False

    def write(self, kind: str, **fields: Any) -> None:
        """Record an event. A full disk loses the event, but must not end the job as well."""
        event = {"format": FORMAT, "time": time.time(), "event": kind, **self._common, **fields}
        try:
            files.append_text(self._path, "\n" * self._torn + json.dumps(event) + "\n")
            self._torn = False
        except OSError as error:
            self._torn = True
            print(f"hpcjobs: could not record {json.dumps(event)}: {error.strerror}", file=sys.stderr)


def read_events(run: RunFolder) -> list[Event]:
    events = [
        event
        for path in run.events.glob("*.jsonl")
        for event in files.read_json_lines(path)
        if "event" in event and "time" in event
    ]
    return sorted(events, key=lambda event: event["time"])

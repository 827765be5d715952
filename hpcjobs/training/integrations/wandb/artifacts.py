"""An offline wandb run's artifacts, each once. Online, the server knows those that it has."""

import base64
import json
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.wandb import records as wandb_records
from hpcjobs.runs.wandb.segments import Segment


class Artifacts:
    """A kill loses the end of wandb's own file, so a journal holds each artifact's record too."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._earlier: dict[tuple[str, str], set[str]] = {}  # the aliases, by name and digest

    def lost_from(self, earlier: list[Segment]) -> list[Any]:
        """Return the records that earlier attempts logged, and wandb did not store."""
        records = (record for segment in earlier for record, _ in wandb_records.read(segment.path))
        stored = {record.artifact.client_id: record for record in records if record.HasField("artifact")}
        lines = files.read_json_lines(self._journal)
        journalled = (wandb_records.record_class().FromString(base64.b64decode(line["record"])) for line in lines)
        lost = [record for record in journalled if record.artifact.client_id not in stored]
        for artifact in (record.artifact for record in (*stored.values(), *lost)):
            self._earlier.setdefault((artifact.name, artifact.digest), set()).update(artifact.aliases)
        return lost

    def admit(self, record: Any) -> bool:
        """Journal an artifact, or return False if an earlier attempt has logged it."""
        aliases = self._earlier.get((record.artifact.name, record.artifact.digest))
        if is_new := aliases is None or not aliases.issuperset(record.artifact.aliases):
            line = json.dumps({"record": base64.b64encode(record.SerializeToString()).decode()})
            with ignoring(OSError):
                files.append_text(self._journal, f"\n{line}\n")  # after a line that a kill has torn
        return is_new

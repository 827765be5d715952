"""What a run that was submitted with `--continue` knows of the run whose checkpoint it starts from."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder


@dataclass(frozen=True)
class Origin:
    """The names of the fields are a stored format."""

    run_id: str
    fit: int
    step: int
    code_version: int  # the new run's first; the other run's last, if the code is the same
    is_changed: bool  # in its arguments, variables or code
    inputs: dict[str, Any]  # what `training/resume/numbers_read.py` recorded in that fit, by part

    def write(self, run: RunFolder) -> None:
        files.write_json(run.origin, dataclasses.asdict(self))

    @classmethod
    def of(cls, run: RunFolder) -> "Origin | None":
        stored = files.read_json(run.origin)
        return cls(**{name: stored[name] for name in cls.__annotations__}) if stored else None

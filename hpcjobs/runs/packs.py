"""The folder of runs that share jobs. Each run that is not over has a ticket there, which a job takes by a rename.

A ticket only says who should train a run. One too many does no harm, as the newest attempt still owns the run.
"""

import dataclasses
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.packing import job_spec

# Unless `at_once` says how many runs there may be.
MOST_JOBS = 4


class Ticket(NamedTuple):
    position: int
    generation: int
    run_id: str

    @property
    def name(self) -> str:
        return f"{self.position:04}.{self.generation}.{self.run_id}"


def _tickets_in(folder: Path) -> list[Ticket]:
    names = (os.path.basename(path).split(".", 2) for path in files.paths_in(folder))
    whole = (parts for parts in names if parts[2:] and parts[0].isdecimal() and parts[1].isdecimal())
    return sorted(Ticket(int(position), int(generation), run_id) for position, generation, run_id in whole)


@dataclass(frozen=True)
class Pack:
    """The runs of a sweep that ask for the same job. A resume with another request begins another pack."""

    path: Path

    @classmethod
    def for_spec(cls, run: RunFolder, spec: JobSpec) -> "Pack":
        # Without what is left at its default, so that a later release's new settings keep the name.
        plain = vars(JobSpec("", "", "", "", "", "", 0, ""))
        request = ascii(sorted(pair for pair in vars(job_spec(spec)).items() if pair[1] != plain[pair[0]]))
        return cls.named(run, str(spec.group), f"pack-{zlib.crc32(request.encode()):08x}")

    @classmethod
    def named(cls, run: RunFolder, group: str, name: str) -> "Pack":
        return cls(run.sweep(group) / name)

    @classmethod
    def of_worker(cls, worker: RunFolder) -> "Pack":
        return cls(worker.path.parents[1])

    def worker(self, number: int) -> RunFolder:
        """A worker is one job after another, and has the records that a run with a job of its own would have."""
        return RunFolder(self.path / "workers" / f"{self.path.parent.name}.{self.path.name}.{number}")

    def workers(self) -> list[RunFolder]:
        numbers = (path.rpartition(".")[2] for path in files.paths_in(self.path / "workers"))
        return [self.worker(number) for number in sorted(int(each) for each in numbers if each.isdecimal())]

    @property
    def spec_file(self) -> Path:
        return self.path / "job" / "claim.json"

    def create(self, run: RunFolder, spec: JobSpec) -> None:
        if not self.spec_file.exists():
            run.make_sweep(str(spec.group))
            files.claim(self.spec_file.parent, dataclasses.asdict(job_spec(spec)))

    def read_spec(self) -> JobSpec:
        if not (stored := files.read_json(self.spec_file)):
            raise InputError(f"{self.spec_file} is gone or unreadable; was scratch purged?")
        return JobSpec(**{name: value for name, value in stored.items() if name in JobSpec.__annotations__})

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.path.parents[2] / "runs" / run_id)

    # Runs that have begun wait apart and go first. So a job need not list the others again for each run.

    def _waiting_in(self, has_begun: bool) -> Path:
        return self.path / ("begun" if has_begun else "new")

    def _held_in(self, allocation: str) -> Path:
        return self.path / "held" / allocation

    def add(self, ticket: Ticket) -> None:
        files.append_text(self._waiting_in(ticket.generation > 0) / ticket.name, "")

    def remove(self, ticket: Ticket) -> None:
        for has_begun in (False, True):
            (self._waiting_in(has_begun) / ticket.name).unlink(missing_ok=True)

    def waiting(self, has_begun: bool) -> list[Ticket]:
        return _tickets_in(self._waiting_in(has_begun))

    def all_waiting(self) -> list[Ticket]:
        return [*self.waiting(True), *self.waiting(False)]

    def holders(self) -> list[str]:
        """Return the keys of the allocations that may hold tickets."""
        return list(map(os.path.basename, files.paths_in(self.path / "held")))

    def held_by(self, allocation: str) -> list[Ticket]:
        return _tickets_in(self._held_in(allocation))

    def open(self, allocation: str) -> None:
        files.make_folder(self._held_in(allocation))
        files.make_folder(self._waiting_in(True))

    def take(self, ticket: Ticket, has_begun: bool, allocation: str) -> bool:
        try:
            os.rename(self._waiting_in(has_begun) / ticket.name, self._held_in(allocation) / ticket.name)
        except FileNotFoundError:
            return False  # if NFS has sent the request twice, the job finds the ticket among its own later
        return True

    def put_back(self, ticket: Ticket, allocation: str) -> None:
        with ignoring(FileNotFoundError):
            os.rename(self._held_in(allocation) / ticket.name, self._waiting_in(True) / ticket.name)

    def drop(self, ticket: Ticket, allocation: str) -> None:
        (self._held_in(allocation) / ticket.name).unlink(missing_ok=True)

    def close(self, allocation: str) -> None:
        """Put back all that an allocation holds. Without its folder it can take no more, even if it is only cut off."""
        files.make_folder(self._waiting_in(True))
        for ticket in self.held_by(allocation):
            self.put_back(ticket, allocation)
        with ignoring(OSError):
            self._held_in(allocation).rmdir()


def places_of_workers(job: JobSpec, runs: int) -> list[int | None]:
    """Return, for each worker that so many runs need, the most that it may train at once."""
    each = int(job.pack or 1) * max(job.gpus, 1)
    if job.scheduler == "local":
        return [job.at_once][:runs]
    count = math.ceil(min(runs, job.at_once or MOST_JOBS * each) / each)
    return [job.at_once and min(each, job.at_once - number * each) for number in range(count)]

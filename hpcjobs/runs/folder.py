"""The one owner of a run folder's paths."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.spec import places
from hpcjobs.spec.job import JobSpec

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    """The paths in one run's folder. Their names are a stored format."""

    path: Path
    # For a rank of one of a shell's commands, which keeps some things apart from the others'.
    scope: str = dataclasses.field(default="", compare=False)

    @classmethod
    def new(cls, home: Path, name: str) -> "RunFolder":
        """Return the folder for a new run, without creating it."""
        slug = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40] or "run"
        return cls(home / "runs" / f"{slug}-{os.urandom(3).hex()}")

    def member(self, key: str) -> "RunFolder":
        """Return a run of the sweep or pipeline that has this id. A group has no folder of its own."""
        return RunFolder(self.path.with_name(f"{self.id}-{key}")) if key else self

    def members_of(self, group: str) -> list["RunFolder"]:
        return [RunFolder(path) for path in self.path.parent.glob(f"{group}-*")]

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def home(self) -> Path:
        """A run that its user has moved elsewhere keeps for itself what runs otherwise share."""
        if self.is_a_worker:
            return self.path.parents[4]
        return self.path.parent.parent if self.path.parent.name in ("runs", "rehearsal") else self.path

    @property
    def is_a_worker(self) -> bool:
        """Return whether it holds no run, but the records of a job that runs share. `packs.py` has the rest."""
        return self.path.match("sweeps/*/pack-*/workers/*")

    @property
    def spec_file(self) -> Path:
        return self.path / "spec.json"

    @property
    def spec_copy(self) -> Path:
        """The spec is a run's oldest file, and the first that a purge takes. This copy is beside the index."""
        return places.index_folder().with_name("specs") / f"{self.id}.json"

    @property
    def batch_script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def code_record(self) -> Path:
        return self.path / "code.json"

    @property
    def packed_code(self) -> Path:
        """The modules of a large project that are unpacked only when they are needed."""
        return self.path / "code.zip"

    @property
    def code_diff(self) -> Path:
        return self.path / "code.diff"

    @property
    def inputs(self) -> Path:
        """The small files that the script may read, as they were at submit."""
        return self.path / "inputs"

    @property
    def shell_file(self) -> Path:
        """The batch file or wrapper, as it was at submit."""
        return self.inputs / "project.sh"

    @property
    def shell_tools(self) -> Path:
        return self.path / "shell"

    @property
    def command_record(self) -> Path:
        """The Python commands that the shell has started."""
        return self.path / "commands" / "record.jsonl"

    def command_finished(self, number: int) -> Path:
        return self.path / "commands" / f"{number}.finished"

    def command_output(self, number: int) -> Path:
        """What a training has printed into a pipe or a file, which the shell begins again."""
        return self.kept_by_commands / f"{number}.out"

    @property
    def kept_by_commands(self) -> Path:
        return self.path / "commands" / "kept"

    def command_files(self, number: int) -> Path:
        return self.kept_by_commands / str(number)

    def training_turn(self, attempt: int) -> Path:
        """A link to the number of the command that has the run's checkpoints just now."""
        return self.attempt(attempt) / "training"

    @property
    def file_records(self) -> Path:
        """What the script has read and written, and where its files have been moved."""
        return self.path / "files"

    @property
    def set_aside(self) -> Path:
        """The user's files that the script has replaced or removed."""
        return self.path / "set-aside"

    @property
    def origin(self) -> Path:
        return self.path / "origin.json"

    def pins(self, checkpoint_name: str) -> Path:
        """Return where runs sign in that will read one of this run's checkpoints."""
        return self.path / "pins" / checkpoint_name

    @property
    def packages(self) -> Path:
        return self.path / "packages.txt"

    @property
    def events(self) -> Path:
        return self.path / "events"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def step_records(self) -> Path:
        """The losses since the last checkpoints, for an attempt that has to redo those steps."""
        return self.path / "step-records"

    @property
    def script_checkpoints(self) -> Path:
        """Links to, or copies of, the script's own checkpoint files, until the run has completed."""
        return self.path / "script-checkpoints"

    @property
    def undo_log(self) -> Path:
        """What it takes to put the script's files back as they were at a checkpoint."""
        return self.path / "undo-log" / self.scope

    @property
    def taken_back(self) -> Path:
        """What steps that were lost had written to those files."""
        return self.path / "taken-back"

    @property
    def kept_best(self) -> Path:
        return self.script_checkpoints / "best"

    @property
    def kept_checkpoints(self) -> Path:
        """Copies of the checkpoints of a script that hpcjobs cannot resume, from before its restarts."""
        return self.path / "kept-checkpoints"

    def kept_after(self, attempt: int) -> Path:
        return self.kept_checkpoints / f"attempt-{attempt:03}"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs"

    @property
    def best(self) -> Path:
        """A link to the checkpoint that the script's ModelCheckpoint ranks first, or else to the final one."""
        return self.path / "best.ckpt"

    @property
    def final(self) -> Path:
        """A link to the checkpoint at the end of the last fit."""
        return self.path / "final.ckpt"

    @property
    def waiters(self) -> Path:
        """Where runs sign in that start after this one."""
        return self.path / "waiters"

    @property
    def package_copies(self) -> Path:
        return self.home / "packages"

    @property
    def cache(self) -> Path:
        return self.home / "cache"

    def wandb_rows(self, wandb_id: str) -> Path:
        return self.path / "wandb-state" / f"{_digest(wandb_id)}.jsonl"

    @property
    def wandb_synced(self) -> Path:
        return self.path / "wandb-state" / "synced.json"

    def job_log(self, job_id: str) -> Path:
        return self.logs / f"job-{job_id}.log"

    def attempt_logs(self, attempt: int) -> Path:
        return self.logs / f"attempt-{attempt:03}"

    def look_again(self) -> None:
        """On a host that has seen the run before: it may remember that the run had no generations or checkpoints."""
        files.paths_in(self.path)

    def look_for_logs(self, attempt: int) -> None:
        """An NFS client remembers that a file was absent, until its folder is listed."""
        for folder in (self.logs, self.attempt_logs(attempt)):
            files.paths_in(folder)

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.attempt_logs(attempt) / f"rank-{rank}.log"

    def shell_log(self, attempt: int) -> Path:
        return self.attempt_logs(attempt) / "shell.log"

    def metrics(self, attempt: int) -> Path:
        return self.path / "metrics" / f"attempt-{attempt:03}.jsonl"

    def attempt(self, attempt: int) -> Path:
        return self.path / "attempts" / f"{attempt:03}"

    def last_claimed_attempt(self) -> int:
        return _highest_number_in(self.path / "attempts")

    def progress(self, attempt: int) -> Path:
        return self.attempt(attempt) / "progress.json"

    def node_metrics(self, attempt: int) -> Path:
        """What the supervisor last heard from the nodes."""
        return self.attempt(attempt) / "vitals.json"

    def own_saves(self, attempt: int, rank: int) -> Path:
        return self.attempt(attempt) / "own-saves" / f"rank-{rank}.jsonl"

    def data_prepared(self, attempt: int, call: int) -> Path:
        return self.attempt(attempt) / f"prepared-{call}{self.scope}"

    def generation(self, generation: int) -> Path:
        """Return the folder that `resume` claims, which keeps the files that it replaced."""
        return self.path / "resumes" / f"{generation:03}"

    def current_generation(self) -> int:
        return _highest_number_in(self.path / "resumes")

    def cancel_mark(self, generation: int) -> Path:
        """Exists once a cancel is asked for. A supervisor that no signal can reach looks for it."""
        return self.path / "events" / f"cancel-{generation:03}"

    def supervisor_lost(self, allocation: str) -> Path:
        """Written by launchers that can no longer reach their supervisor."""
        return self.path / "supervisor-lost" / f"{allocation}.json"

    def picked_up(self, key: str) -> Path:
        """Claimed by the command that queues a run which was left without a job."""
        return self.path / "picked-up" / key

    def submitting(self, group: str) -> Path:
        """Exists until every run of the sweep or pipeline is in the queue. None of them may start before."""
        return self.home / "submitting" / group

    def backlog(self, group: str) -> Path:
        """Exists if Slurm has had no room for all the jobs of the sweep or pipeline."""
        return self.home / "backlog" / group

    def leaving(self, group: str) -> Path:
        """Return where the jobs of a sweep sign in whose run has ended, so that their place counts as free."""
        return self.home / "leaving" / group

    def sweep(self, group: str) -> Path:
        """Return where a sweep keeps what packing and halving need."""
        return self.home / "sweeps" / group

    def make_sweep(self, group: str) -> None:
        """It holds settings and results of this run's, so it is open to the same people."""
        files.make_folder(self.sweep(group).parent)
        self.sweep(group).mkdir(self.path.stat().st_mode & 0o755, exist_ok=True)

    def notified(self, generation: int) -> Path:
        return self.path / "notified" / f"{generation:03}"

    @property
    def container_packages(self) -> Path:
        return self.path / "container-packages"

    def rehearsal_pass(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "rehearsal" / name, self.scope)

    def trace(self, rank: int) -> Path:
        return self.path / "trace" / f"rank-{rank}.jsonl"

    def claims_in(self, folder: str) -> Path:
        """Return where runs claim the files that their scripts write to `folder`, which is a real path."""
        return self.home / "claims" / _digest(folder)

    def claim_lock(self, path: str) -> Path:
        return self.home / "claims" / f"{_digest(path)}.lock"

    def collisions(self, group: str) -> Path:
        """Return where the runs of a sweep tell the others what keeps them apart."""
        return self.home / "collisions" / group

    @property
    def start_times(self) -> Path:
        """Where Hydra runs sign in with the second that names their output folder."""
        return self.home / "start-times"

    def choice(self, key: str) -> Path:
        return self.path / "settled" / _digest(key)

    def write_spec(self, spec: JobSpec) -> None:
        files.write_json(
            self.spec_file, stored := {"format": FORMAT, "folder": str(self.path), **dataclasses.asdict(spec)}
        )
        with ignoring(OSError):  # a node may be unable to write to the home
            files.write_json(self.spec_copy, stored)

    def check_format(self) -> Any:
        """Refuse a folder that we may misread. Return its stored spec, if it has one."""
        stored = files.read_json(self.spec_file) or (files.read_json(self.spec_copy) if self.path.is_dir() else None)
        if isinstance(stored, dict) and stored.get("format") not in range(FORMAT + 1):
            raise InputError(f"Run {self.id} was made by a newer hpcjobs; upgrade to open it.")
        return stored

    def read_spec(self) -> JobSpec:
        stored = self.check_format()
        try:
            fields = {name: value for name, value in stored.items() if name in JobSpec.__annotations__}
            # As earlier releases called it. Their runs go on as they began, with fits numbered without found loops.
            return JobSpec(**{"batch_script": stored.get("template"), "find_loops": False, **fields})
        except (AttributeError, TypeError):
            raise InputError(f"{self.spec_file} is gone or unreadable; was scratch purged?") from None


def _highest_number_in(folder: Path) -> int:
    names = (path.rpartition("/")[2] for path in files.paths_in(folder))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def _digest(text: str) -> str:
    import hashlib  # slow to load, and seldom needed on the login node

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

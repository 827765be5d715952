"""The run's folder on this node's own disk: data is staged into it, and results out of it."""

import errno
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, NodeFault
from hpcjobs.launcher.rank_variables import Layout
from hpcjobs.node.copying import Copier, size_unpacked
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.staging import staged_name


def _disk(spec: JobSpec) -> str:
    named = os.path.expandvars(spec.local_dir or "")
    if named and "$" not in named:
        return named
    conventional = (os.environ.get(name) for name in ("SLURM_TMPDIR", "L_SCRATCH", "HPCJOBS_SITE_TMP"))
    return next((path for path in conventional if path and os.access(path, os.W_OK)), None) or tempfile.gettempdir()


class LocalDisk:
    """A node's own disk: what is staged in before the ranks start, and copied out after they end."""

    def __init__(self, run: RunFolder, spec: JobSpec, layout: Layout, still_busy: Callable[[], None]) -> None:
        self._run, self._spec, self._copier = run, spec, Copier(still_busy)
        self.path = Path(_disk(spec), f"hpcjobs-{run.id}-{layout.node}" if layout.emulated else f"hpcjobs-{run.id}")
        self._holds_the_only_copy = False
        self._staged_at = 0.0
        self._early_copy: threading.Thread | None = None

    def stage_in(self) -> None:
        try:
            files.make_folder(self.path.parent)
            self.path.mkdir(0o700, exist_ok=True)
            if self.path.is_symlink() or self.path.stat().st_uid != os.getuid():
                raise NodeFault(f"{self.path} belongs to someone else")
            # A launcher that was killed may have left whole copies.
            missing = [Path(each) for each in self._spec.stage_in if not (self.path / staged_name(each)).exists()]
            self._check_space(missing)
            for source in missing:
                began, target = time.monotonic(), self.path / staged_name(str(source))
                self._copier.bring_in(source, draft := files.temporary_beside(target))
                (draft if draft.exists() else files.make_folder(draft)).rename(target)
                took = words.duration(time.monotonic() - began)
                print(f"hpcjobs: {os.uname().nodename} staged {source} in {took}", file=sys.stderr)
            if self._spec.stage_in:
                (self.path / ".staged").touch()
                self._staged_at = (self.path / ".staged").stat().st_ctime
                time.sleep(0.02)  # the disk's clock must tick before the script can write
        except OSError as error:
            fix = "; stage less, or set local_dir to a larger disk" if error.errno == errno.ENOSPC else ""
            raise NodeFault(f"it cannot stage to {self.path}: {error.strerror}: {error.filename}{fix}") from None

    def _check_space(self, sources: list[Path]) -> None:
        if absent := next((source for source in sources if not source.exists()), None):
            raise NodeFault(f"it cannot see {absent}, which stage_in names")
        needed, free = sum(map(size_unpacked, sources)), shutil.disk_usage(self.path).free
        if needed > free:
            raise NodeFault(
                f"stage_in needs {words.size(needed)}, but {self.path.parent} has {words.size(free)} free; "
                "stage less, or set local_dir to a larger disk"
            )

    def begin_stage_out(self) -> bool:
        """Copy what is there so far, while the ranks run on. Return False if an earlier copy is still under way."""

        def copy() -> None:
            with ignoring(HpcjobsError):  # the script may be removing files; the copy after its end counts
                self._copy_out()

        if self._early_copy and self._early_copy.is_alive():
            return False
        self._early_copy = threading.Thread(target=copy, daemon=True)
        self._early_copy.start()
        return True

    def stage_out(self) -> None:
        if self._early_copy:
            self._early_copy.join()
        self._copy_out()
        with ignoring(OSError, ValueError):  # the link would lead nowhere once this folder is removed
            best = Path(os.path.realpath(self._run.best)).relative_to(self.path.resolve())
            if (self._run.outputs / best).exists():
                files.link(self._run.best, self._run.outputs / best)

    def _copy_out(self) -> None:
        self._holds_the_only_copy = True
        try:
            for name in self._spec.stage_out:
                self._copier.bring_out(self.path / name, self._run.outputs / name)
            for name in map(staged_name, self._spec.stage_in):
                if self._copier.bring_out(self.path / name, self._run.outputs / name, self._staged_at):
                    text = f"The script wrote into the staged copy of {name}. What it wrote is in outputs/{name}."
                    EventWriter(self._run, "launcher").write(Notice, text=text)
        except OSError as error:
            raise HpcjobsError(f"stage_out failed ({error.strerror}); the results are still in {self.path}") from None
        self._holds_the_only_copy = False

    def remove(self) -> None:
        if not self._holds_the_only_copy:
            shutil.rmtree(self.path, ignore_errors=True)

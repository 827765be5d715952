"""The cluster's folders for a laptop: a copy of each project, and files that wait to be fetched."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.remote.messages import outside_of
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.provenance import COPY_RECORD
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.moving import Mover
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec import places, sites
from hpcjobs.spec.resolve import scratch_of
from hpcjobs.spec.settings import Settings
from hpcjobs.spec.yaml_file import read_entries

DAY = 86400


def _private_folder(name: str) -> Path:
    """It lies beside the runs, on the scratch that the site's profile names."""
    cluster = scheduler_named("slurm").cluster_name() if shutil.which("sbatch") else None
    settings = Settings()
    for profile in reversed(sites.profiles(os.environ.get("HPCJOBS_SITE") or None, cluster)[1]):
        if "scratch" not in settings.values:
            settings.add((entry for entry in read_entries(profile) if entry.key == "scratch"), profile.parent)
    folder = files.make_folder(places.home(scratch_of(settings))) / name
    folder.mkdir(0o700, exist_ok=True)
    return folder


def ready_copy(name: str, record: dict[str, Any], named: list[str], left_out: list[str]) -> dict[str, Any]:
    """Make the folder for rsync to fill, and return the reply. Only files that an earlier copy brought are removed."""
    project = files.make_folder(_private_folder("projects") / name)
    earlier = set((files.read_json(project / COPY_RECORD) or {}).get("files", []))
    # A link that the user has made here, say to a data set, stays. Nothing is written or removed through it.
    folders = {str(folder) for each in (*earlier, *record["files"], *named) for folder in Path(each).parents}
    links = sorted(folder for folder in folders - earlier if (project / folder).is_symlink())
    _keep_results(project, {*earlier, *record["files"], *named})
    for gone in outside_of(links, earlier - {*record["files"], *left_out}):
        with ignoring(OSError):
            (project / gone).unlink()
            os.removedirs((project / gone).parent)
    files.write_json(project / COPY_RECORD, record | {"files": outside_of(links, record["files"])})
    missing = [each for each in left_out if not os.path.exists(project / each)]
    return {"project": str(project), "links": links, "missing": missing}


def _keep_results(project: Path, names: set[str]) -> None:
    """A file that a run has written goes to that run's `outputs` before the laptop's takes its place."""
    any_run, paths = RunFolder.new(project.parent.parent, "any"), {str(project.resolve() / name) for name in names}
    claimed = {folder: claims.names_claimed_in(any_run, folder) for folder in set(map(os.path.dirname, paths))}
    for path in (path for path in paths if os.path.basename(path) in claimed[os.path.dirname(path)]):
        if (claim := claims.claim_on(any_run, path)) and os.path.isfile(path):
            owner = claims.Owner(claim.run)
            if owner.has_written(path, claim.use):
                Mover(owner.run, owner.spec, "laptop").to_owner(path, owner)


@contextlib.contextmanager
def outgoing() -> Iterator[Path]:
    """Yield an empty folder. The laptop removes it once it has the file, unless the connection drops."""
    files.remove_older(parent := _private_folder("outgoing"), DAY)
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    except BaseException:
        files.remove(folder)
        raise

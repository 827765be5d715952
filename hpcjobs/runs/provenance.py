"""Record what a run was made from: its commit, its uncommitted changes and its packages."""

import functools
import os
import re
import subprocess
from pathlib import Path

from hpcjobs import files
from hpcjobs.redaction import Redactor, is_credentials_file
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.snapshot import CONFIG, SOURCE, Snapshot

# The copy of a laptop's project has no repository. This says which files came, and what git said of them there.
COPY_RECORD = ".git/hpcjobs-copy.json"


def record_code(run: RunFolder, root: str, taken: Snapshot) -> None:
    commit, diff = commit_and_diff(root)
    of_snapshot = {
        "files": taken.copied,
        "packed": taken.packed,
        "imported": taken.imported,
        "frameworks": taken.frameworks,
    }
    files.write_json(run.code_record, {"root": root, "commit": commit, **of_snapshot})
    if commit:
        with files.replacing(run.code_diff) as temporary:
            files.write_new(temporary, diff.encode(errors="surrogateescape"), taken.mode)


def commit_and_diff(root: str) -> tuple[str | None, str]:
    checkout = next((each for each in (Path(root), *Path(root).parents) if os.path.exists(each / ".git")), None)
    if checkout and (record := files.read_json(checkout / COPY_RECORD)):
        return record["commit"], record["diff"]
    # git trusts no other user's checkout, as a diff may run its commands. Reading the commit runs none.
    if not (commit := _git(root, "-c", "safe.directory=*", "rev-parse", "HEAD")):
        return None, ""
    frozen_kinds = (f"*{suffix}" for suffix in SOURCE + CONFIG)
    diff = _git(root, "diff", "--no-ext-diff", "--no-color", "HEAD", "--", *frozen_kinds) or ""
    by_file = re.split(r"(?m)^(?=diff --git )", diff)
    kept = (part for part in by_file if not is_credentials_file(os.path.basename(part.partition("\n")[0])))
    return commit.strip(), Redactor().known("".join(kept))


def record_packages(run: RunFolder) -> None:
    """Call this inside the job, whose environment may not be the one that submitted."""
    files.write_text(run.packages, installed_packages())


@functools.cache
def installed_packages() -> str:
    import importlib.metadata
    import platform

    versions = {f"{package.name}=={package.version}" for package in importlib.metadata.distributions()}
    lines = [f"# Python {platform.python_version()}", *sorted(versions, key=str.lower)]
    return "\n".join(lines) + "\n"


def _git(root: str, *arguments: str) -> str | None:
    try:
        result = subprocess.run(
            ["git", "-C", root, *arguments], capture_output=True, errors="surrogateescape", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout if result.returncode == 0 else None

"""Where things are, by convention."""

import getpass
import os
from pathlib import Path

from hpcjobs.errors import InputError, did_you_mean


def templates_folder() -> Path:
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "job_templates"
    return in_wheel if in_wheel.is_dir() else package.parent / "job_templates"


def templates() -> dict[str, Path]:
    return {path.stem: path for path in sorted(templates_folder().glob("*.yaml"))}


def site_profile(site: str | None) -> Path | None:
    """Return the profile that `site` names or, given no name, the user's default one if it exists."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hpcjobs" / "sites"
    if site is None:
        default = folder / "default.yaml"
        return default if default.is_file() else None
    path = Path(site).expanduser() if site.endswith((".yaml", ".yml")) else folder / f"{site}.yaml"
    if not path.is_file():
        hint = did_you_mean(site, (profile.stem for profile in folder.glob("*.yaml")))
        raise InputError(f"There is no site profile {site!r}; write it as {path}.{hint}")
    return path.absolute()


def find_scratch() -> Path:
    for candidate in (os.environ.get("SCRATCH"), f"/scratch/{getpass.getuser()}"):
        if candidate and os.path.isdir(candidate) and os.access(candidate, os.W_OK):
            return Path(candidate).absolute()
    return Path.home()


def _chosen_home() -> Path | None:
    chosen = os.environ.get("HPCJOBS_HOME")
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else None


def home(scratch: Path) -> Path:
    """Return the folder that holds runs and caches."""
    return _chosen_home() or scratch / "hpcjobs"


def index_folder() -> Path:
    """Return the folder of the run index, which is off scratch so that it outlasts a purge."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return (_chosen_home() or state / "hpcjobs") / "index"

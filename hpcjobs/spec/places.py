"""Where things are, by convention."""

import functools
import os
import pwd
from pathlib import Path
from typing import NamedTuple

from hpcjobs.package import INSTALLED

BUILT_IN = "built in"


class Template(NamedTuple):
    path: Path
    origin: str


def our_folder() -> Path:
    """Return where the templates, site profiles and batch script are that we ship."""
    package = INSTALLED.resolve()
    in_wheel = package / "job_templates"
    return in_wheel if in_wheel.is_dir() else package.parent / "job_templates"


def template_folders() -> dict[Path, str]:
    """Return where templates are looked for, the strongest first, each with whose it is."""
    here = Path.cwd()
    checkout = next((each for each in here.parents if os.path.exists(each / ".git")), here)
    project = here if os.path.exists(here / ".git") or os.path.isdir(here / "job_templates") else checkout
    named = filter(None, os.environ.get("HPCJOBS_TEMPLATES", "").split(os.pathsep))
    return {
        project / "job_templates": "the project",
        _config_folder() / "templates": "yours",
        **{Path(os.path.abspath(os.path.expanduser(each))): "$HPCJOBS_TEMPLATES" for each in named},
        Path("/etc/hpcjobs/templates"): "the site",
        our_folder(): BUILT_IN,
    }


def templates() -> dict[str, Template]:
    found: dict[str, Template] = {}
    for folder, origin in template_folders().items():
        for path in sorted(folder.glob("[!.]*")) if os.access(folder, os.R_OK | os.X_OK) else ():
            if path.suffix in (".yaml", ".yml"):
                found.setdefault(path.stem, Template(path, origin))
    return found


def is_built_in(name: str | None) -> bool:
    return name in (found := templates()) and found[str(name)].origin == BUILT_IN


def user_name() -> str:
    try:
        return os.environ.get("LOGNAME") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hpcjobs"


def user_sites_folder() -> Path:
    return _config_folder() / "sites"


def shared_sites_folders() -> list[Path]:
    """Return where the profiles that we ship are, and then those of the site's administrators."""
    return [our_folder() / "sites", Path(os.environ.get("HPCJOBS_SITES") or "/etc/hpcjobs/sites")]


def find_scratch() -> Path:
    for candidate in (os.environ.get("SCRATCH"), f"/scratch/{user_name()}"):
        if candidate and os.path.isdir(candidate) and os.access(candidate, os.W_OK):
            return Path(candidate).absolute()
    return Path.home()


def _is_anothers(home: Path) -> bool:
    folder = next(filter(os.path.isdir, (home / "runs", home)), None)
    return folder is not None and folder.stat().st_uid != os.getuid() and not os.access(folder, os.W_OK)


@functools.cache
def _own(home: Path, instead: Path) -> Path:
    """Members of a group may name the same folder. None of them can write to another's runs, so each gets their own."""
    return instead if os.path.isdir(instead / "runs") or _is_anothers(home) else home


def _chosen_home() -> Path | None:
    if not (chosen := os.environ.get("HPCJOBS_HOME")):
        return None
    path = Path(os.path.abspath(os.path.expanduser(chosen)))
    return _own(path, (path if os.access(path, os.W_OK) else path.parent) / f"{path.name}-{user_name()}")


def home(scratch: Path) -> Path:
    """Return the folder that holds runs and caches."""
    return _chosen_home() or _own(scratch / "hpcjobs", scratch / f"hpcjobs-{user_name()}")


def linked_folder() -> list[str]:
    """Return a folder's real path and its path as typed, if the user's shell came here through a link to it."""
    real, typed = Path.cwd(), Path(os.environ.get("PWD", ""))
    if real == typed or os.path.realpath(typed) != str(real) or not typed.is_absolute():
        return []
    while real.name == typed.name and Path(os.path.realpath(typed.parent)) == real.parent:
        real, typed = real.parent, typed.parent
    return [str(real), str(typed)]


def index_folder() -> Path:
    """Return the folder of the run index, which is off scratch so that it outlasts a purge."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return (_chosen_home() or state / "hpcjobs") / "index"


def project_around(folder: Path) -> Path | None:
    """Return its git checkout, or else the current folder if it is in that. A home folder is no project."""
    too_wide = {each for home in (Path.home(), Path.home().resolve()) for each in (home, *home.parents)}
    checkouts = [each for each in (folder, *folder.parents) if (each / ".git").exists()]
    fitting = (each for each in (*checkouts[:1], Path.cwd()) if each not in too_wide and folder.is_relative_to(each))
    return next(fitting, None)


def project_root(script: Path) -> Path:
    return project_around(script.parent) or script.parent

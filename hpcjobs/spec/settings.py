"""Merge the site profile, the job file and the flags. Later wins."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec import places
from hpcjobs.spec.options import OPTIONS, Written, canonical
from hpcjobs.spec.yaml_file import Entry, read_entries

_SHAPES: dict[type, str] = {str: "a single value", list: "a list", dict: "a set of `key: value` lines"}
# Sites tell their users to export these. They would override our #SBATCH lines, so they are
# taken as the weakest settings here and hidden from sbatch.
_SBATCH_VARIABLES = {"SBATCH_ACCOUNT": "account", "SBATCH_PARTITION": "partition", "SBATCH_QOS": "qos"}


@dataclass
class Settings:
    values: dict[str, Any] = field(default_factory=dict)
    where: dict[str, str] = field(default_factory=dict)
    # From the command line. Unlike a file's values, these are plain text with no placeholders.
    literal_params: dict[str, str] = field(default_factory=dict)
    literal_env: set[str] = field(default_factory=set)

    def add(self, entries: Iterable[Entry], base: Path) -> None:
        for key, written, where in entries:
            name = canonical(key)
            if name not in OPTIONS:
                hint = did_you_mean(name, OPTIONS) or " The script's own values go under `params`."
                raise InputError(f"{where}: {key!r} is not a setting.{hint}")
            value = _parse(name, written, where, base)
            if isinstance(value, dict):
                value = {**self.values.get(name, {}), **value}
            elif name == "setup":
                value = [*self.values.get(name, []), *value]
            self.values[name], self.where[name] = value, where


def _parse(name: str, written: Written, where: str, base: Path) -> Any:
    option = OPTIONS[name]
    if name == "setup" and isinstance(written, str):
        written = [written.rstrip("\n")]
    if not isinstance(written, option.shape):
        raise InputError(f"{where}: {name} must be {_SHAPES[option.shape]}.")
    try:
        value = option.parse(written)
    except ValueError as error:
        raise InputError(f"{where}: {name} {error}.") from None
    return os.path.abspath(base / value) if option.is_path else value


def gather(target: str, flags: Mapping[str, str], assignments: Sequence[str]) -> Settings:
    """Return the settings for `hpcjobs submit TARGET`; `assignments` are the values of `--set`."""
    job_file, script = _find_target(target)
    from_job = read_entries(job_file) if job_file else []
    from_flags, params = command_line_entries(flags, assignments)

    named = [entry.value for entry in (*from_job, *from_flags) if entry.key == "site"]
    profile = places.site_profile(str(named[-1]) if named else os.environ.get("HPCJOBS_SITE") or None)

    settings = Settings(values={"name": (job_file or Path(target)).stem})
    if script:
        settings.values["script"] = script
    settings.add(_from_environment(_SBATCH_VARIABLES), Path.cwd())
    if profile:
        settings.add(read_entries(profile), profile.parent)
    if job_file:
        settings.add(from_job, job_file.absolute().parent)
    settings.add([*_from_environment({"HPCJOBS_DEVICE": "device"}), *from_flags], Path.cwd())

    known = settings.values.get("params", {})
    for name in params:
        if name not in known:
            hint = did_you_mean(name, [*known, *OPTIONS]) or (
                f" Its parameters are {', '.join(known)}."
                if known
                else f" Pass the script's own arguments after `--`, like `-- --{name} VALUE`."
            )
            raise InputError(f"--set: {target} has no parameter or setting {name!r}.{hint}")
    settings.literal_params = params
    settings.literal_env = {name for entry in from_flags if entry.key == "env" for name in entry.value}
    if "script" not in settings.values:
        raise InputError(f"{job_file} names no script; add a line like `script: train.py`.")
    return settings


def command_line_entries(flags: Mapping[str, str], assignments: Sequence[str]) -> tuple[list[Entry], dict[str, str]]:
    """Return the settings given as flags or by `--set`, and the parameters given by `--set`."""
    entries, params = [], {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        group, dot, member = key.partition(".")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        if dot and group in ("env", "sbatch"):
            entries.append(Entry(group, {member: text}, "--set"))
        elif canonical(key) in OPTIONS:
            entries.append(Entry(canonical(key), text, "--set"))
        else:
            params[key] = text
    entries += [Entry(name, text, f"--{name.replace('_', '-')}") for name, text in flags.items()]
    return entries, params


def _from_environment(variables: Mapping[str, str]) -> list[Entry]:
    return [Entry(key, os.environ[name], f"${name}") for name, key in variables.items() if os.environ.get(name)]


def _find_target(target: str) -> tuple[Path | None, str | None]:
    """Return the job file or the script that a target names."""
    if target.endswith((".yaml", ".yml")):
        return Path(target), None
    if target.endswith(".py"):
        return None, os.path.abspath(target)
    templates = places.templates()
    if target not in templates:
        raise InputError(
            f"{target!r} is not a template, a .yaml job file or a .py script."
            f"{did_you_mean(target, templates)} `hpcjobs templates` lists the templates."
        )
    return templates[target], None

"""Merge the site profile, the job file and the flags. Later wins."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec import places, programs, sites, values
from hpcjobs.spec.filling import fill
from hpcjobs.spec.interpreter import parse_python
from hpcjobs.spec.layout import launcher_refusal
from hpcjobs.spec.options import OPTIONS, Written, canonical, fix_for_unknown
from hpcjobs.spec.yaml_file import Entry, JobFile, Located, read_entries, read_job_file

_SHAPES: dict[Any, str] = {str: "a single value", list: "a list", dict: "a set of `key: value` lines"}
# Sites tell their users to export these. They would override our #SBATCH lines, so they are
# taken as the weakest settings here and hidden from sbatch.
_SBATCH_VARIABLES = {"SBATCH_ACCOUNT": "account", "SBATCH_PARTITION": "partition", "SBATCH_QOS": "qos"}


@dataclass
class Settings:
    """The settings from all sources, merged in order, with where each came from."""

    values: dict[str, Any] = field(default_factory=dict)
    where: dict[str, str] = field(default_factory=dict)
    # From the command line. Unlike a file's values, these are plain text with no placeholders.
    literal_params: dict[str, str] = field(default_factory=dict)
    literal_env: set[str] = field(default_factory=set)
    parts_params: frozenset[str] = frozenset()  # the parameters of the job file's stages and variants

    def add(self, entries: Iterable[Entry], base: Path) -> None:
        spelled: dict[str, str] = {}
        for key, written, where in entries:
            name = canonical(key)
            if name not in OPTIONS:
                raise InputError(f"{where}: {key!r} is not a setting.{fix_for_unknown(key)}")
            if spelled.setdefault(name, key) != key:
                raise InputError(f"{where}: {key!r} and {spelled[name]!r} are the same setting; remove one.")
            value = _parse(name, written, where, base)
            if isinstance(value, dict):
                value = {**self.values.get(name, {}), **value}
            elif name == "setup" or (OPTIONS[name].one_for_list and where == self.where.get(name) == "--set"):
                value = [*self.values.get(name, []), *value]
            elif name == "module":
                value, self.values["script"] = value
            elif name == "script":
                self.values.pop("module", None)
            self.values[name], self.where[name] = value, where

    def add_typed(self, flags: Mapping[str, str], assignments: Sequence[str]) -> None:
        entries, params = command_line_entries(flags, assignments, {*self.values.get("params", {}), *self.parts_params})
        self.add(entries, Path.cwd())
        self.literal_params |= params
        self.literal_env |= {name for entry in entries if entry.key == "env" for name in entry.value}

    def copy(self) -> "Settings":
        copies = dict(self.values), dict(self.where), dict(self.literal_params), set(self.literal_env)
        return Settings(*copies, self.parts_params)


def _parse(name: str, written: Written, where: str, base: Path) -> Any:
    option = OPTIONS[name]
    if option.one_for_list and isinstance(written, str):
        written = [written.rstrip("\n")]
    if not isinstance(written, option.shape):
        raise InputError(f"{where}: {name} must be {_SHAPES.get(option.shape, 'a command')}.")
    if isinstance(written, Located) and option.shape is str and name != "description":
        written = fill(written, {"user": places.user_name()}, where)
    try:
        value = option.parse(written)
        if name == "python":
            return parse_python(value, base)
        if name == "container":
            value = values.path(value)
    except ValueError as error:
        raise InputError(f"{where}: {name} {error}.") from None
    if name in ("prepare", "on_end"):
        return [str(base / word) if _is_script(base, word) else word for word in value]
    if name == "container" and os.path.exists(path := base / value):
        return os.path.abspath(path)
    if name == "module":
        return value, _file_of_module(value, base)
    return os.path.abspath(base / value) if option.is_path else value


def _file_of_module(module: str, base: Path) -> str:
    relative = module.replace(".", "/")
    for root in (base, base / "src", Path.cwd(), Path.cwd() / "src"):
        for path in (root / f"{relative}.py", root / relative / "__main__.py"):
            if path.is_file():
                return os.path.abspath(path)
    return str(programs.SCRIPT)


def _check_program(settings: Settings) -> None:
    """Where the job has an environment of its own, `prepare` asks there."""
    name = settings.values["module"]
    is_elsewhere = any(settings.values.get(key) for key in ("setup", "batch_script", "python", "container"))
    hint = did_you_mean(name, places.templates())
    if (is_elsewhere and not hint) or programs.is_installed(name):
        return
    if refusal := launcher_refusal(name):
        raise refusal
    if where := settings.where.get("module"):
        raise InputError(
            f"{where}: there is no {name.replace('.', '/')}.py in the project or its src/, and no such module is "
            "installed; name a module of your project, or install its package."
        )
    raise _no_such_target(name)


def _no_such_target(target: str) -> InputError:
    is_shell_command = re.fullmatch(r"(.*/)?(python[\d.]*|bash|sh|srun|sbatch)( .*)?|.*\.(sh|sbatch|slurm)", target)
    if is_shell_command or os.path.isfile(target):
        return InputError(
            f"hpcjobs starts the Python script itself, so it does not take {target!r}. Write `hpcjobs submit train.py "
            "-- ARGS`. #SBATCH and set-up lines go into a job file, which `hpcjobs init train.py` writes; "
            "docs/guides/moving.md says where each line goes."
        )
    return InputError(
        f"{target!r} is not a template, a .yaml job file, a .py script or an installed command or module."
        f"{did_you_mean(target, places.templates())} `hpcjobs templates` lists the templates."
    )


def _is_script(base: Path, word: str) -> bool:
    return word.endswith((".py", ".sh")) and os.path.isfile(base / word)


@dataclass(frozen=True)
class Gathered:
    settings: Settings  # what all the runs of one submit share
    job_file: JobFile
    base: Path  # what the job file's paths are relative to


def gather(target: str, flags: Mapping[str, str], assignments: Sequence[str], cluster: str | None) -> Gathered:
    """Return the settings for `hpcjobs submit TARGET`; `assignments` are the values of `--set`."""
    path, script = find_target(target)
    job_file = read_job_file(path) if path else JobFile([], [], [])
    base = path.absolute().parent if path else Path.cwd()

    typed = command_line_entries(flags, assignments)[0]
    named = [e.value for e in (*job_file.entries, *typed) if e.key == "site"]
    site, profiles = sites.profiles(str(named[-1]) if named else os.environ.get("HPCJOBS_SITE") or None, cluster)

    settings = Settings(values={"name": (path or Path(target)).stem})
    of_parts = (entry for part in (*job_file.stages, *job_file.variants) for entry in part.entries)
    settings.parts_params = frozenset(name for entry in of_parts if entry.key == "params" for name in entry.value)
    if script:
        settings.values["script"] = script
    elif not path:
        is_command = "." not in target or programs.console_script(target)
        script = str(programs.SCRIPT) if is_command else _file_of_module(target, base)
        settings.values |= {"name": target, "module": target, "script": script}
    settings.add(_from_environment(_SBATCH_VARIABLES), Path.cwd())
    if reservation := os.environ.get("SBATCH_RESERVATION"):
        settings.add([Entry("sbatch", {"reservation": reservation}, "$SBATCH_RESERVATION")], Path.cwd())
    layers = [*((read_entries(profile), profile.parent) for profile in profiles), (job_file.entries, base)]
    for number, (entries, folder) in enumerate(layers):
        # A profile's `scratch: $SCRATCH` need not be usable if something later says where scratch is.
        later = [*(entry for each, _ in layers[number + 1 :] for entry in each), *typed]
        is_replaced = any(entry.key == "scratch" for entry in later)
        settings.add((entry for entry in entries if not (is_replaced and entry.key == "scratch")), folder)
    settings.add(_from_environment({"HPCJOBS_DEVICE": "device"}), Path.cwd())
    settings.add_typed(flags, assignments)
    settings.values["site"] = site
    if settings.values.get("script") == str(programs.SCRIPT):
        _check_program(settings)
    return Gathered(settings, job_file, base)


def command_line_entries(
    flags: Mapping[str, str], assignments: Sequence[str], own_params: Collection[str] = ()
) -> tuple[list[Entry], dict[str, str]]:
    """Return the settings given as flags or by `--set`, and the parameters given by `--set`."""
    entries, params = [], {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        group, dot, member = key.partition(".")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        if dot and group in ("env", "sbatch"):
            entries.append(Entry(group, {member: text}, "--set"))
        elif canonical(key) in OPTIONS and not (key in own_params and OPTIONS[canonical(key)].added_later):
            entries.append(Entry(canonical(key), text, "--set"))
        else:
            params[key] = text
    entries += [Entry(name, text, f"--{name.replace('_', '-')}") for name, text in flags.items()]
    return entries, params


def as_assignments(given: Mapping[str, object]) -> list[str]:
    """Return Python's values as `--set` takes them."""
    assignments = []
    for key, value in given.items():
        if isinstance(value, Mapping):
            assignments += [f"{key}.{name}={each}" for name, each in value.items()]
        elif isinstance(value, list | tuple) and key in ("prepare", "on_end", "restart_args"):
            assignments.append(f"{key}={shlex.join(map(str, value))}")
        elif isinstance(value, list | tuple) and canonical(key) in OPTIONS:
            assignments += [f"{key}={each}" for each in value]
        elif value is not None:
            assignments.append(f"{key}={value}")
    return assignments


def unused_sbatch_variables(settings: Settings) -> list[str]:
    """Return a sentence for each of the user's SBATCH_ variables that the job does not follow."""
    notes = []
    for name in sorted(name for name in os.environ if name.startswith("SBATCH_") and name != "SBATCH_RESERVATION"):
        if name not in _SBATCH_VARIABLES:
            notes.append(f"${name} is ignored; give it as a setting, or under `sbatch`.")
        elif os.environ[name] not in ("", value := settings.values.get(key := _SBATCH_VARIABLES[name])):
            notes.append(f"${name} is {os.environ[name]}, but {settings.where[key]} makes the {key} {value}.")
    return notes


def _from_environment(variables: Mapping[str, str]) -> list[Entry]:
    return [Entry(key, os.environ[name], f"${name}") for name, key in variables.items() if os.environ.get(name)]


def find_target(target: str) -> tuple[Path | None, str | None]:
    """Return the job file or the script that a target names, or neither for a module or a command."""
    if target.lower().endswith((".yaml", ".yml")):
        return Path(target), None
    if target.endswith(".py"):
        return None, os.path.abspath(target)
    templates = places.templates()
    if target not in templates and not re.fullmatch(r"[A-Za-z_][\w.-]*", target):
        raise _no_such_target(target)
    return templates[target].path if target in templates else None, None

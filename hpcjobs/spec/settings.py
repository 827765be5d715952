"""Merge the site profile, the job file and the flags. Later wins."""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec import commands, places, programs, sites, values
from hpcjobs.spec.batch_file import BatchFile, read_batch_file
from hpcjobs.spec.directives import Option, directive_lines
from hpcjobs.spec.filling import fill
from hpcjobs.spec.interpreter import parse_python
from hpcjobs.spec.launchers import LAUNCHERS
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
    weak: frozenset[str] = frozenset()  # the values of `where` that are neither the job file nor the command line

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
            elif name == "ranks_per_node":
                self.values["tasks_per_node"] = value
            self.values[name], self.where[name] = value, where
            if name in ("module", "script"):
                self.set_target(*(value[::-1] if name == "module" else (value, None)))

    def set_target(self, script: str, module: str | None, is_shell_file: bool = False) -> None:
        target: dict[str, Any] = {"script": script, "module": module, "command": [], "shell_file": None}
        if is_shell_file or commands.is_shell_file(script):
            shell = commands.shell_of(commands.text_of(script))
            target |= {"script": str(programs.SCRIPT), "command": shell, "shell_file": script}
        elif module and script == str(programs.SCRIPT) and commands.is_command(module, programs.is_installed(module)):
            is_a_module = "." in module and not module.startswith("python") and os.sep not in module
            target |= {"module": None, "command": ["python", "-m", module] if is_a_module else [module]}
        self.values |= target

    @property
    def sized(self) -> list[str]:
        return [
            name for name in ("nodes", "gpus", "ranks_per_node") if self.where.get(name, "") not in {"", *self.weak}
        ]

    def add_typed(self, flags: Mapping[str, str], assignments: Sequence[str]) -> None:
        entries, params = command_line_entries(flags, assignments, {*self.values.get("params", {}), *self.parts_params})
        self.add(entries, Path.cwd())
        self.literal_params |= params
        self.literal_env |= {name for entry in entries if entry.key == "env" for name in entry.value}

    def copy(self) -> "Settings":
        copies = dict(self.values), dict(self.where), dict(self.literal_params), set(self.literal_env)
        return Settings(*copies, self.parts_params, self.weak)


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
    if where := settings.where.get("module"):
        raise InputError(
            f"{where}: there is no {name.replace('.', '/')}.py in the project or its src/, and no such module is "
            "installed; name a module of your project, or install its package."
        )
    raise _no_such_target(name)


def _no_such_target(target: str) -> InputError:
    if os.path.isfile(target):
        return InputError(
            f"{target} has no #! line, so nothing says what runs it; write `hpcjobs submit bash {target}`."
        )
    if os.sep in target or target.endswith((".sh", ".sbatch", ".slurm")):
        nearby = files.paths_in(Path(target).parent)
        return InputError(
            f"There is no file {target}.{did_you_mean(os.path.normpath(target), map(os.path.normpath, nearby))}"
        )
    return InputError(
        f"{target!r} is not a template, a job file, a script or an installed command or module."
        f"{did_you_mean(target, places.templates())} `hpcjobs templates` lists the templates."
    )


def _is_script(base: Path, word: str) -> bool:
    return word.endswith((".py", ".sh")) and os.path.isfile(base / word)


@dataclass(frozen=True)
class Gathered:
    settings: Settings  # what all the runs of one submit share
    job_file: JobFile
    base: Path  # what the job file's paths are relative to
    batch: BatchFile
    args: list[str]  # the target's own, from the command line


def gather(
    target: str, args: Sequence[str], flags: Mapping[str, str], assignments: Sequence[str], cluster: str | None
) -> Gathered:
    """Return the settings for `hpcjobs submit TARGET -- ARGS`; `assignments` are the values of `--set`."""
    target, args, of_sbatch, shell = commands.unwrapped(target, args)
    is_shell_file = bool(shell) or of_sbatch is not None
    path, script = (None, os.path.abspath(target)) if is_shell_file else find_target(target)
    flags = dict(flags)
    if "array" in flags:
        of_sbatch = [*(of_sbatch or []), Option("array", flags.pop("array"), 0)]
    job_file = read_job_file(path) if path else JobFile([], [], [])
    base = path.absolute().parent if path else Path.cwd()

    typed = command_line_entries(flags, assignments)[0]
    named = [e.value for e in (*job_file.entries, *typed) if e.key == "site"]
    site, profiles = sites.profiles(str(named[-1]) if named else os.environ.get("HPCJOBS_SITE") or None, cluster)

    settings = Settings(values={"name": (path or Path(target)).stem})
    of_parts = (entry for part in (*job_file.stages, *job_file.variants) for entry in part.entries)
    settings.parts_params = frozenset(name for entry in of_parts if entry.key == "params" for name in entry.value)
    if script:
        settings.set_target(script, None, is_shell_file)
        settings.values |= {"command": [shell]} if shell else {}
    elif not path:
        is_command = "." not in target or os.sep in target or programs.console_script(target)
        settings.values["name"] = os.path.basename(target)
        settings.set_target(str(programs.SCRIPT) if is_command else _file_of_module(target, base), target)
    named_in_file = Settings()
    named_in_file.add((entry for entry in job_file.entries if entry.key in ("script", "module", "args")), base)
    batch = _read_command(settings.values | named_in_file.values, args, of_sbatch)
    settings.add(_from_environment(_SBATCH_VARIABLES), Path.cwd())
    if reservation := os.environ.get("SBATCH_RESERVATION"):
        settings.add([Entry("sbatch", {"reservation": reservation}, "$SBATCH_RESERVATION")], Path.cwd())
    layers = [*((read_entries(profile), profile.parent) for profile in profiles), (batch.entries, Path.cwd())]
    settings.weak = frozenset(entry.where for entries, _ in layers for entry in entries)
    settings.values |= batch.values
    layers.append((job_file.entries, base))
    for number, (entries, folder) in enumerate(layers):
        # A profile's `scratch: $SCRATCH` need not be usable if something later says where scratch is.
        later = [*(entry for each, _ in layers[number + 1 :] for entry in each), *typed]
        is_replaced = any(entry.key == "scratch" for entry in later)
        settings.add((entry for entry in entries if not (is_replaced and entry.key == "scratch")), folder)
        if entries is batch.entries and batch.values:
            _as_sbatch_would(settings)
    settings.add(_from_environment({"HPCJOBS_DEVICE": "device"}), Path.cwd())
    settings.add_typed(flags, assignments)
    settings.values["site"] = site
    if settings.values.get("script") == str(programs.SCRIPT) and settings.values["module"]:
        _check_program(settings)
    if "mem" in settings.where and settings.where["mem"] not in settings.weak:  # Slurm takes one way of asking
        settings.values["sbatch"] = {
            name: text
            for name, text in settings.values.get("sbatch", {}).items()
            if not (batch.values and name.startswith("mem-per-"))
        }
    return Gathered(settings, job_file, base, batch, args)


def _read_command(target: Mapping[str, Any], typed: Sequence[str], of_sbatch: list[Option] | None) -> BatchFile:
    """Return what a batch file, a wrapper or a launcher's command line says of the job."""
    args, file, command = [*target.get("args", []), *typed], target.get("shell_file"), target.get("command")
    if of_sbatch and not file:
        raise InputError("--array is for a batch file or a shell script; for anything else, use --sweep.")
    if command == ["srun"]:
        batch = read_batch_file("srun", "", commands.of_srun(args))
        batch.values = {key: each for key, each in batch.values.items() if key == "tasks_per_node" and batch.entries}
        return batch
    text = commands.text_of(file) if file else ""
    if file and (of_sbatch is not None or any(is_read for _, _, is_read in directive_lines(text))):
        return read_batch_file(os.path.basename(file), text, of_sbatch or [])
    return BatchFile(commands.size_asked_for(command[-1], file, args) if command else [])


def _as_sbatch_would(settings: Settings) -> None:
    """A file that asks for memory by the CPU or the GPU replaces the site's default for a node."""
    if any(name.startswith("mem-per-") for name in settings.values.get("sbatch", {})):
        settings.values["mem"] = None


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
        elif isinstance(value, list | tuple) and key == "rungs":
            assignments.append(f"{key}={','.join(map(str, value))}")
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
    program, _, rest = target.partition(" ")
    if rest and not os.path.exists(target) and (program in LAUNCHERS or shutil.which(program)):
        raise InputError(f"There is no file {target!r}. For a command, write `hpcjobs submit {program} -- {rest}`.")
    if target.endswith(".py"):
        return None, os.path.abspath(target)
    templates = places.templates()
    if target not in templates and commands.is_shell_file(target):
        return None, os.path.abspath(target)
    is_a_program = os.sep in target and os.path.isfile(target) and os.access(target, os.X_OK)
    if target not in templates and not is_a_program and not re.fullmatch(r"[A-Za-z_][\w.-]*", target):
        raise _no_such_target(target)
    return templates[target].path if target in templates else None, None

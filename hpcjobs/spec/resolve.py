"""From merged settings to a `JobSpec`: check paths, fill placeholders, choose defaults."""

import dataclasses
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.redaction import Redactor
from hpcjobs.spec import arguments, commands, expansion, interpreter, places, staging
from hpcjobs.spec.filling import PLAIN, TAG, fill, names_in
from hpcjobs.spec.job import JobSpec, import_root, is_installed_program
from hpcjobs.spec.resources import RESOURCES
from hpcjobs.spec.settings import Settings
from hpcjobs.spec.yaml_file import Located

_FIELDS = {field.name for field in dataclasses.fields(JobSpec)}


def scratch_of(settings: Settings) -> Path:
    return Path(settings.values.get("scratch") or places.find_scratch())


def random_seed() -> int:
    return int.from_bytes(os.urandom(4), "little") >> 1


def resolve(
    settings: Settings,
    script_args: Sequence[str],
    paths: Mapping[str, str],
    fit: Callable[[JobSpec], JobSpec],
    **decided: Any,
) -> JobSpec:
    """Return the spec of a new run. `fit` gives it the resources that nobody set, which its `defaulted` lists.

    `paths` are the placeholders that follow from where the run's folder is, and `decided` the fields that do.
    """
    given = {
        **spec_fields(settings.values),
        "scratch": str(scratch_of(settings)),
        **decided,
    }
    script = Path(given["script"])
    if not script.is_file():
        nearby = (path.name for path in script.parent.glob("*.py"))
        hint = did_you_mean(script.name, nearby) or " Check its path."
        raise InputError(f"The script {script} does not exist.{hint}")
    if is_installed_program(script):
        # Its config files are frozen, and the project's modules that they may name.
        here = Path(given.get("workdir") or Path.cwd())
        if given.get("command") and "code" not in given:
            named = commands.scripts_named(given["shell_file"], [*given.get("args", []), *script_args], str(here))
            own = [path for path in named if "-packages" not in str(path)]
            here = _project_of(next((path for path in own if path.is_relative_to(here)), own[0])) if own else here
        given.setdefault("code", str(script.parent if here in (Path.home(), *Path.home().parents) else here))
    elif "code" in given and not script.is_relative_to(given["code"]):
        raise InputError(f"{settings.where['code']}: code must be a folder that holds the script {script}.")

    given["python"] = _python(given)
    given["borrowed_packages"] = interpreter.borrowed_packages(given["python"], paths["cache"])

    given["code"] = given.get("code") or str(
        places.project_root(import_root(script, given.get("module")) / script.name)
    )
    given["defaulted"] = [name for name in RESOURCES if name not in given]
    given = {"workdir": os.getcwd(), "linked": places.linked_folder(), **given, "umask": files.umask()}
    given["sized"] = settings.sized
    if given.get("is_batch_file"):
        given["shell_env"] = {**given["shell_env"], "SLURM_SUBMIT_DIR": os.getcwd()}
        given.setdefault("prefer_successor", False)  # such files name their folders by the job's id
    elif "ranks_per_node" in settings.sized and given["tasks_per_node"] * given.get("nodes", 1) == 1:
        given.setdefault("torchrun_variables", False)
    spec = fit(JobSpec(**given, user=places.user_name()))
    _check_required(settings, spec)

    filler = _Filler(settings, spec, paths)
    params = filler.params()
    filled: dict[str, Any] = {name: filler.each(name) for name in ("args", "prepare", "on_end", "restart_args")}
    filled |= {name: filler.paths(name) for name in ("stage_in", "stage_out", "container_mounts")}
    filled["args"] += with_own_folder(script_args, paths["run_dir"])
    filled["env"] = {**(_cache_variables(paths["cache"]) if spec.prepare else {}), **filler.env()}
    filled["sbatch"] = {name: filler.for_sbatch(text) for name, text in spec.sbatch.items()}
    filled["setup"] = list(map(filler.in_a_shell_line, spec.setup))
    filled |= {"params": params, "filled_from": sorted(filler.used & {"nodes", "gpus"}), "expanded": filler.expanded}
    spec = dataclasses.replace(spec, **filled)
    _check_lasting_storage(spec)
    _check_text(spec)
    staging.check(spec)
    return spec


def _project_of(script: Path) -> Path:
    """A shell may go to the top of a package, to start one of its modules."""
    folder = next(each for each in script.parents if not (each / "__init__.py").exists())
    return places.project_root(folder / script.name)


def with_own_folder(typed: Sequence[str], run_dir: str) -> list[str]:
    """Fill in the placeholders for a run's own folders. Any other in what the user typed, as in a prompt, is text."""
    run_id = os.path.basename(run_dir)
    known = {"run_dir": run_dir, "run_id": run_id, "local_dir": staging.local_dir_marker(run_id)}
    return [PLAIN.sub(lambda match: known.get(match[1], match[0]), text) for text in typed]


def with_script_values(spec: JobSpec, swept: Mapping[str, str], sources: Sequence[str]) -> JobSpec:
    spec = dataclasses.replace(spec, args=arguments.with_values(spec.args, swept, sources))
    _check_text(spec)
    return spec


def amended(old: JobSpec, settings: Settings, paths: Mapping[str, str], script_args: Sequence[str] = ()) -> JobSpec:
    """Return a run's spec with what a resume changes, filled in and checked as on submit."""
    given = spec_fields(settings.values)
    filler = _Filler(settings, old, paths)
    filler.known |= old.params
    given |= {name: filler.each(name) for name in given.keys() & {"on_end", "restart_args"}}
    earlier, script_args = given.get("restart_args", old.restart_args), with_own_folder(script_args, paths["run_dir"])
    # The same `resume` typed twice does not give the script its arguments twice.
    if script_args and earlier[-len(script_args) :] != list(script_args):
        given["restart_args"] = [*earlier, *script_args]
    if "container_mounts" in given:
        given["container_mounts"] = filler.paths("container_mounts")
    if "setup" in given:
        # Lines add up, as on submit. An empty one drops those before it.
        given["setup"] = list(itertools.takewhile(bool, reversed([*old.setup, *given["setup"]])))[::-1]
        if old.python == _python(vars(old) | {"python": None}):
            given.setdefault("python", None)
    if "python" in given:
        given["python"] = _python(vars(old) | given)
        given["borrowed_packages"] = interpreter.borrowed_packages(given["python"], paths["cache"])
    if given.get("gpus") and not given["gpu_model"] and "partition" not in given:
        given["gpu_model"] = old.gpu_model  # bit-identical results need the same model
    # A default that was worked out for the old request is worked out again, but GPUs stay as they were.
    defaulted = [name for name in old.defaulted if name not in given and name != "gpus"]
    if "ranks_per_node" in settings.sized and not old.is_batch_file:
        given.setdefault("torchrun_variables", given["tasks_per_node"] * given.get("nodes", old.nodes) > 1)
    spec = dataclasses.replace(old, **given, defaulted=defaulted, sized=sorted({*old.sized, *settings.sized}))
    for name in (name for name in old.filled_from if getattr(spec, name) != getattr(old, name)):
        raise InputError(f"The run's job file used {{{{ {name} }}}}, so that cannot change; submit the file anew.")
    _check_text(spec)
    return spec


def _check_lasting_storage(spec: JobSpec) -> None:
    folder = Path(spec.keep_results or "")
    if spec.keep_results and not os.access(there := next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK):
        raise InputError(f"keep_results is {folder}, but you cannot write to {there}; name another folder.")


def _check_required(settings: Settings, spec: JobSpec) -> None:
    for name in settings.values.get("required", []) if spec.scheduler == "slurm" else ():
        if name == "gpu_model" and spec.gpus and not spec.gpu_model:
            raise InputError(f"Site {spec.site} needs the GPUs' model; ask like --gpus h100:{spec.gpus}.")
        if name != "gpu_model" and name not in settings.values:
            profile = places.user_sites_folder() / f"{spec.site or 'default'}.yaml"
            raise InputError(f"Site {spec.site} needs {name}; add --set {name}=…, or write `{name}: …` in {profile}.")


def _check_text(spec: JobSpec) -> None:
    """Arguments and variables are stored in the run folder, and arguments show in other users' `ps`."""
    redactor = Redactor()
    commands = (*spec.args, *spec.restart_args, *spec.prepare, *spec.on_end, *spec.setup)
    for text in (*commands, *spec.params.values(), *spec.env.values()):
        if "\0" in text:
            raise InputError(f"{text!r} holds a NUL character, which no argument or variable can; remove it.")
        if (hidden := redactor.known(text)) != text:
            raise InputError(
                f"{hidden!r} holds one of your secret variables, and would be stored in the run folder. "
                "Have the script read it from the environment, which the job inherits."
            )


def _cache_variables(cache: str) -> dict[str, str]:
    """Send downloads to scratch, unless the user has chosen a place for them."""
    variables = {"HF_HUB_CACHE": f"{cache}/huggingface", "TORCH_HOME": f"{cache}/torch"}
    if "HF_HOME" in os.environ:
        del variables["HF_HUB_CACHE"]
    return {name: folder for name, folder in variables.items() if name not in os.environ}


def spec_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in settings.items() if name in _FIELDS}
    if "gpus" in fields:
        fields["gpus"], fields["gpu_model"] = fields["gpus"]
    return fields


def _python(given: Mapping[str, Any]) -> str:
    named = given.get("python")
    if named and named != interpreter.UV_RUN:
        return str(named)
    if not named and interpreter.activates(given.get("setup", [])):
        return "python"
    project = interpreter.uv_project(given["script"], given.get("workdir") or os.getcwd())
    if named and not project:
        raise InputError(f"python is `{named}`, but the script's project has no uv.lock; run `uv sync` there.")
    return interpreter.uv_python(project) if project and (named or not given.get("container")) else sys.executable


class _Filler:
    """Fills in one run's values: placeholders and variables. What either puts in is text to the other."""

    def __init__(self, settings: Settings, spec: JobSpec, paths: Mapping[str, str]) -> None:
        self._settings, self._spec = settings, spec
        self.known = {name: str(getattr(spec, name)) for name in ("name", "seed", "scratch", "nodes", "gpus")}
        self.known |= {**paths, "local_dir": staging.local_dir_marker(paths["run_id"]), "user": places.user_name()}
        self.used: set[str] = set()
        self.expanded: dict[str, str] = {}

    def _fill(self, text: str, setting: str) -> str:
        self.used |= names_in(text)
        where = text.where if isinstance(text, Located) else self._settings.where[setting]
        tags = " ".join(TAG.findall(PLAIN.sub("", text)))
        if not where.startswith("--"):
            if expansion.DEFERRED.search(expansion.marked(tags)):
                raise InputError(f"{where}: Jinja cannot see variables; make it a parameter, and use that.")
            text = expansion.marked(text)
        for name in (name for name in names_in(tags) if expansion.DEFERRED.search(self.known.get(name, ""))):
            raise InputError(f"{where}: {name} holds a variable that only the job knows, so no expression can use it.")
        filled, setup = fill(text, self.known, where), self._spec.setup
        if setting == "env" and self._spec.has_setup:
            return filled
        done = expansion.at_submit(filled, lambda name: name in self._spec.env or expansion.may_set(setup, name))
        expanded = {*expansion.DEFERRED.findall(filled)} - {*expansion.DEFERRED.findall(done)}
        self.expanded |= {name: os.environ[name] for name in sorted(expanded) if self._spec.has_setup}
        return done

    def each(self, setting: str) -> list[str]:
        """A word that an `if` leaves empty is left out."""
        filled = ((self._fill(text, setting), text) for text in self._settings.values.get(setting, []))
        return [word for word, text in filled if word or not re.match(r"\{%-?\s*if\b", text)]

    def for_sbatch(self, text: str) -> str:
        if not isinstance(text, Located):
            return text
        if later := expansion.DEFERRED.findall(filled := self._fill(text, "sbatch")):
            raise InputError(f"{text.where}: sbatch needs ${later[0]} when you submit; export it, or write it out.")
        return filled

    def in_a_shell_line(self, line: str) -> str:
        """Only plain placeholders count, as shell lines have braces of their own."""

        def word_for(match: re.Match[str]) -> str:
            if match[1] is not None or match[2] not in self.known:
                return match[0] if match[1] is None else match[1]
            self.used.add(match[2])
            word = _shell_word(self.known[match[2]])
            if word != self.known[match[2]] and any(line.count(quote, 0, match.start()) % 2 for quote in "'\""):
                raise InputError(f"setup has {match[0]} between quotes; leave them out, as it is quoted for you.")
            return word

        return re.sub(rf"(?s)\{{%\s*raw\s*%\}}(.*?)\{{%\s*endraw\s*%\}}|{PLAIN.pattern}", word_for, line)

    def env(self) -> dict[str, str]:
        def value_of(name: str, text: str) -> str:
            is_typed = name in self._settings.literal_env
            return with_own_folder([text], self.known["run_dir"])[0] if is_typed else self._fill(text, "env")

        return {name: value_of(name, text) for name, text in self._spec.env.items()}

    def paths(self, setting: str) -> list[str]:
        try:
            written = [expansion.in_a_path(text) for text in self._settings.values.get(setting, [])]
        except ValueError as error:
            raise InputError(f"{self._settings.where[setting]}: {setting} {error}.") from None
        filled = [fill(text, self.known, self._settings.where[setting]) for text in written]
        for name in (name for text in filled for name in expansion.DEFERRED.findall(text) if name not in os.environ):
            raise InputError(f"{self._settings.where[setting]}: {setting} needs ${name}, which is not set; export it.")
        filled = list(map(expansion.in_the_job, filled))
        # A parameter that is left empty stages nothing.
        paths = [text.removeprefix(f"{self.known['local_dir']}/") for text in filled if text]
        return paths if setting == "stage_out" else [os.path.abspath(path) for path in paths]

    def params(self) -> dict[str, str]:
        """Each becomes known to those below it, and to all other values."""
        settings = self._settings
        written, inputs = settings.values.get("params", {}), settings.values.get("inputs", [])
        for name in (name for name in inputs if name not in written):
            raise InputError(f"{settings.where['inputs']}: {name!r} is not one of the `params`.")
        for name, text in written.items():
            if name in settings.literal_params:
                [value] = with_own_folder([settings.literal_params[name]], self.known["run_dir"])
            else:
                value = self._fill(text, "params")
            self.known[name] = _existing_path(name, value) if name in inputs and value else value
        return {name: self.known[name] for name in written}


def _shell_word(text: str) -> str:
    """The odd parts are the names of variables."""
    parts = enumerate(expansion.DEFERRED.split(text))
    return "".join(f'"${{{part}?}}"' if place % 2 else shlex.quote(part) for place, part in parts if part) or "''"


def _existing_path(name: str, text: str) -> str:
    """Return the path, or brace pattern of paths, with `~` and variables expanded."""
    if os.path.exists(text):
        return text
    import braceexpand

    expanded = os.path.expanduser(os.path.expandvars(expansion.DEFERRED.sub(r"${\1}", text)))
    try:
        missing = next((path for path in braceexpand.braceexpand(expanded) if not os.path.exists(path)), None)
    except ValueError:
        missing = expanded
    if missing is not None:
        raise InputError(f"The {name} path {missing!r} does not exist; give another with --set {name}=PATH.")
    return expanded

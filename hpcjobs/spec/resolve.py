"""From merged settings to a `JobSpec`: check paths, fill placeholders, choose defaults."""

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.redaction import Redactor, is_secret_name
from hpcjobs.spec import places, staging, values
from hpcjobs.spec.job import JobSpec, import_root, is_installed_program
from hpcjobs.spec.resources import RESOURCES
from hpcjobs.spec.settings import Settings
from hpcjobs.spec.target import arguments, interpreter

_PLACEHOLDER = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
MAX_VALUE_LENGTH = 100_000  # Linux takes no argument or variable much longer
_FIELDS = {field.name for field in dataclasses.fields(JobSpec)}


def scratch_of(settings: Settings) -> Path:
    return Path(settings.values.get("scratch") or places.find_scratch())


def random_seed() -> int:
    return int.from_bytes(os.urandom(4), "little") >> 1


def resolve(settings: Settings, script_args: Sequence[str], paths: Mapping[str, str], **decided: Any) -> JobSpec:
    """Return the spec of a new run. Resources that nobody set are listed in its `defaulted`.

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
        here = Path.cwd()
        given.setdefault("code", str(script.parent if here in (Path.home(), *Path.home().parents) else here))
    elif "code" in given and not script.is_relative_to(given["code"]):
        raise InputError(f"{settings.where['code']}: code must be a folder that holds the script {script}.")

    given["python"] = _python(given)
    given["borrowed_packages"] = interpreter.borrowed_packages(given["python"], paths["cache"])

    known = {key: str(given[key]) for key in ("name", "seed", "scratch")}
    known |= {**paths, "local_dir": staging.local_dir_marker(paths["run_id"])}
    params = _fill_params(settings, known)
    known |= params
    given |= {
        "params": params,
        "args": [_fill(arg, known, settings.where["args"]) for arg in given.get("args", [])]
        + with_own_folder(script_args, paths["run_dir"]),
        **{
            name: [_fill(word, known, settings.where[name]) for word in given.get(name, [])]
            for name in ("prepare", "on_end", "restart_args")
        },
        **{name: _paths(settings, name, known) for name in ("stage_in", "stage_out", "container_mounts")},
        "env": {
            **(_cache_variables(paths["cache"]) if given.get("prepare") else {}),
            **{
                name: with_own_folder([text], paths["run_dir"])[0]
                if name in settings.literal_env
                else _fill(text, known, settings.where["env"])
                for name, text in given.get("env", {}).items()
            },
        },
        "code": given.get("code") or str(project_root(import_root(script, given.get("module")) / script.name)),
        "defaulted": [name for name in RESOURCES if name not in given],
    }
    spec = JobSpec(**given, workdir=os.getcwd())
    _check_required(settings, spec)
    _check_text(spec)
    staging.check(spec)
    return spec


def with_own_folder(typed: Sequence[str], run_dir: str) -> list[str]:
    """Fill in the placeholders for a run's own folders. Any other in what the user typed, as in a prompt, is text."""
    run_id = os.path.basename(run_dir)
    known = {"run_dir": run_dir, "run_id": run_id, "local_dir": staging.local_dir_marker(run_id)}
    return [_PLACEHOLDER.sub(lambda match: known.get(match[1], match[0]), text) for text in typed]


def with_script_values(spec: JobSpec, swept: Mapping[str, str], sources: Sequence[str]) -> JobSpec:
    spec = dataclasses.replace(spec, args=arguments.with_values(spec.args, swept, sources))
    _check_text(spec)
    return spec


def amended(old: JobSpec, settings: Settings, paths: Mapping[str, str], script_args: Sequence[str] = ()) -> JobSpec:
    """Return a run's spec with what a resume changes, filled in and checked as on submit."""
    given = spec_fields(settings.values)
    known = {"name": old.name, "seed": str(old.seed), "scratch": old.scratch, **paths, **old.params}
    known["local_dir"] = staging.local_dir_marker(paths["run_id"])
    for name in given.keys() & {"on_end", "restart_args"}:
        given[name] = [_fill(word, known, settings.where[name]) for word in given[name]]
    earlier, script_args = given.get("restart_args", old.restart_args), with_own_folder(script_args, paths["run_dir"])
    # The same `resume` typed twice does not give the script its arguments twice.
    if script_args and earlier[-len(script_args) :] != list(script_args):
        given["restart_args"] = [*earlier, *script_args]
    if "container_mounts" in given:
        given["container_mounts"] = _paths(settings, "container_mounts", known)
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
    spec = dataclasses.replace(old, **given, defaulted=defaulted)
    _check_text(spec)
    return spec


def _paths(settings: Settings, name: str, known: Mapping[str, str]) -> list[str]:
    try:
        filled = (_fill(values.path(text), known, settings.where[name]) for text in settings.values.get(name, []))
        # A parameter that is left empty stages nothing.
        paths = [text.removeprefix(f"{known['local_dir']}/") for text in filled if text]
    except ValueError as error:
        raise InputError(f"{settings.where[name]}: {name} {error}.") from None
    return paths if name == "stage_out" else [os.path.abspath(path) for path in paths]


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


def project_root(script: Path) -> Path:
    """Return the script's git checkout, else the current folder if the script is in it, else its own."""
    too_wide = (Path.home(), *Path.home().parents)
    checkouts = [folder for folder in script.parents if (folder / ".git").exists()]
    for folder in (*checkouts[:1], Path.cwd()):
        if folder not in too_wide and script.is_relative_to(folder):
            return folder
    return script.parent


def _with_path_expanded(text: str) -> str:
    """A value that begins as `~/`, `$SCRATCH/` or `--data=$SCRATCH/` does is a path. Any other `$` is text."""
    match = re.match(r"((?:--?)?[\w.+-]+=)?(~(?=/)|\$\w+|\$\{\w+\})(?=/)", text)
    if match is None or is_secret_name(match[2].strip("${}")):
        return text
    return (match[1] or "") + os.path.expanduser(os.path.expandvars(match[2])) + text[match.end() :]


def _fill(text: str, known: Mapping[str, str], where: str) -> str:
    text = _with_path_expanded(text)

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in known:
            hint = did_you_mean(match[1], known) or " Define it under `params`, above its use."
            if match[1].startswith("stages."):
                hint = " A stage can use the best, final, outputs and run_dir of the stages that it comes after."
            raise InputError(f"{where}: {match[0]} is not defined.{hint}")
        return known[match[1]]

    if len(text) + sum(len(value_of(match)) for match in _PLACEHOLDER.finditer(text)) > MAX_VALUE_LENGTH:
        raise InputError(f"{where}: a value grows to over {MAX_VALUE_LENGTH} characters; keep it in a file instead.")
    return _PLACEHOLDER.sub(value_of, text)


def _fill_params(settings: Settings, built_in: Mapping[str, str]) -> dict[str, str]:
    written = settings.values.get("params", {})
    inputs = settings.values.get("inputs", [])
    for name in inputs:
        if name not in written:
            raise InputError(f"{settings.where['inputs']}: {name!r} is not one of the `params`.")
    params: dict[str, str] = {}
    for name, text in written.items():
        if name in settings.literal_params:
            [params[name]] = with_own_folder([settings.literal_params[name]], built_in["run_dir"])
        else:
            params[name] = _fill(text, {**built_in, **params}, settings.where["params"])
        if name in inputs and params[name]:
            params[name] = _existing_path(name, params[name])
    return params


def _existing_path(name: str, text: str) -> str:
    """Return the path, or brace pattern of paths, with `~` and variables expanded."""
    if os.path.exists(text):
        return text
    import braceexpand

    expanded = os.path.expanduser(os.path.expandvars(text))
    try:
        missing = next((path for path in braceexpand.braceexpand(expanded) if not os.path.exists(path)), None)
    except ValueError:
        missing = expanded
    if missing is not None:
        raise InputError(f"The {name} path {missing!r} does not exist; give another with --set {name}=PATH.")
    return expanded

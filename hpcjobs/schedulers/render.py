"""Render a run's batch script. A dry run and a real submit both print and use this very text."""

import contextlib
import dataclasses
import functools
import os
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2

from hpcjobs import files, words
from hpcjobs.errors import InputError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec import expansion, places
from hpcjobs.spec.directives import directive_lines, read_directives
from hpcjobs.spec.job import JobSpec, with_folder_moved
from hpcjobs.spec.options import OUR_SBATCH_OPTIONS
from hpcjobs.spec.values import format_walltime

BASE = "base.sbatch.j2"
# A job that does not set these leaves them to its batch script.
_FOR_EITHER = ("partition", "account", "qos", "constraint", "mail-user")


def in_job_environment(spec: JobSpec, command: Sequence[str]) -> list[str]:
    """Return a command that runs `command` here, after the job's set-up lines and with its variables."""
    # Here, a variable that only a job has is not set.
    spec = dataclasses.replace(spec, env={k: v for k, v in spec.env.items() if not expansion.needs_a_job(v)})
    no_run = RunFolder(Path(tempfile.gettempdir()))
    return after_blocks(spec, no_run, ("modules", "setup", "environment"), command)


def after_blocks(spec: JobSpec, run: RunFolder, names: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return a command that runs these blocks of the batch script, and then `command`."""
    own = spec.batch_script if spec.batch_script and os.path.isfile(spec.batch_script) else None
    with _explained(own):
        context = _template(own).new_context(_names(spec, run))
        "".join(_template(own).root_render_func(context))  # which finds the blocks that it inherits
        blocks = ["".join(context.blocks[name][0](context)) for name in names if name in context.blocks]
    return ["bash", "-c", "\n".join(["set -eo pipefail", *blocks, " ".join(["exec", *map(_shell_word, command)])])]


def _template(own: str | None) -> jinja2.Template:
    return _jinja(*([os.path.dirname(own)] if own else [])).get_template(os.path.basename(own or BASE))


@functools.cache
def _jinja(*own_folders: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([places.our_folder(), *own_folders]),
        undefined=jinja2.StrictUndefined,
        optimized=False,  # it is rendered too few times to gain from that
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(shell=_shell_word, directive=_directive_value, exported=_exported)
    return environment


@contextlib.contextmanager
def _explained(own: str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a template's expressions can raise anything
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == own]
        where = f"{own}, line {lines[-1]}" if lines else own or BASE
        raise InputError(f"{where}: the batch script cannot be rendered: {str(error).rstrip('.')}.") from None


def _names(spec: JobSpec, run: RunFolder) -> dict[str, object]:
    is_on_slurm = spec.scheduler == "slurm"
    return {
        "spec": spec,
        "run_id": run.id,
        "understood": _understood(spec) if spec.command else [],
        "run_dir": str(run.path),
        "directives": _directives(spec, run),
        "submitting_python": sys.executable if is_on_slurm and spec.has_setup else None,
        "typed_workdir": spec.linked and with_folder_moved(spec, *spec.linked).workdir,
        "may_be_swapped": is_on_slurm and files.may_be_swapped(run.path),
    }


def _understood(spec: JobSpec) -> list[str]:
    """Return comments that tell what a job with a command does."""
    each = spec.processes_set
    lines = [
        f"It runs, on the first node and in {spec.workdir}:",
        f"  {shlex.join([*spec.command, *filter(None, [spec.shell_file]), *spec.args])}",
        f"srun starts {spec.ranks_per_node} task(s) a node, and a launcher {each or 'its own number of'} process(es).",
        *(f"Its {name} is {pattern}." for name, pattern in spec.streams.items()),
        "After an interruption it runs again from the top, but for the trainings that have finished.",
    ]
    return [words.plain(line).replace("\n", " ") for line in lines]


def render(spec: JobSpec, run: RunFolder) -> str:
    own = spec.batch_script
    if own and not os.path.isfile(own):
        raise InputError(f"{own} does not exist; check the `batch_script` setting.")
    if own and os.path.basename(own) == BASE:
        raise InputError(f"{own} has the name of the file that it would extend; rename it.")
    with _explained(own):
        script = _template(own).render(_names(spec, run))
    if not re.search(r"hpcjobs\.supervisor(?!.*--before-setup)", script):
        raise InputError(f'{own} never starts the job; begin it with {{% extends "{BASE}" %}}.')
    if own:
        _check_directives(own, script, _directives(spec, run))
    return script


def _check_directives(own: str, script: str, ours: Mapping[str, str | bool]) -> None:
    """Slurm would give the job other resources than the supervisor counts on."""
    try:
        found = read_directives(script)
    except ValueError as error:
        raise InputError(f"{own}: in `{script.splitlines()[error.args[1] - 1]}`, {error.args[0]}.") from None
    for text in (text for _, text, is_read in directive_lines(script) if not is_read):
        raise InputError(f"{own}: sbatch would not read `{text}` after a command; put it in the block `directives`.")
    for name, value, line in found:
        text = script.split("\n")[line - 1]
        is_the_jobs = name in ("gres", "time-min", "signal", *OUR_SBATCH_OPTIONS)
        if is_the_jobs and (value or True) != ours.get(name) and (name in ours or name not in _FOR_EITHER):
            setting = OUR_SBATCH_OPTIONS.get(name, {"gres": "gpus", "time-min": "time_min"}.get(name, f"sbatch.{name}"))
            fix = f"use the setting {setting!r} instead" if setting else "hpcjobs manages that option, so remove it"
            raise InputError(f"{own}: `{text}` does not agree with the job; {fix}.")
    for name in {"nodes", "chdir", "output", "gres", "gpus-per-node"} & ours.keys() - {each.name for each in found}:
        raise InputError(f'{own} lacks the job\'s #SBATCH --{name}; begin it with {{% extends "{BASE}" %}}.')


def _directives(spec: JobSpec, run: RunFolder) -> dict[str, str | bool]:
    """Return sbatch's options by long name; True stands for a switch."""
    further = dict(spec.sbatch)
    gpus = ":".join(filter(None, ["gpu", spec.gpu_model, str(spec.gpus)])) if spec.gpus else None
    gpus_per_node = gpus and spec.gpu_option == "gpus-per-node" and gpus.removeprefix("gpu:")
    directives = {
        "job-name": spec.name,
        "nodes": spec.allocated_nodes,
        "no-kill": spec.allocated_nodes > spec.nodes or None,
        "ntasks-per-node": (tasks := spec.ranks_per_node if spec.task_per_gpu else 1),
        "gres": ",".join(filter(None, [None if gpus_per_node else gpus, further.pop("gres", None)])) or None,
        "gpus-per-node": gpus_per_node or None,
        "cpus-per-task": spec.cpus and spec.cpus * spec.ranks_per_node // tasks,
        "mem": None if spec.mem is None else f"{spec.mem}M",
        "time": format_walltime(spec.time),
        "time-min": spec.time_min and format_walltime(min(spec.time_min, spec.time)),
        "partition": spec.partition,
        "account": spec.account,
        "qos": spec.qos,
        "constraint": spec.constraint,
        "mail-user": spec.mail,
        "mail-type": spec.mail and "END,FAIL",
        "chdir": run.path,
        "output": _log_pattern(run),
        "open-mode": "append",
        "requeue" if spec.requeue else "no-requeue": True,
        **{name: {"true": True, "": True, "false": None}.get(v.lower(), v) for name, v in further.items()},
    }
    return {name: value is True or str(value) for name, value in directives.items() if value is not None}


def _log_pattern(run: RunFolder) -> str:
    """Slurm expands % anywhere in the log's path and drops backslashes, then dies unheard if that is no folder."""
    if "\\" in str(run.path):
        raise InputError(f"Slurm cannot write logs to a path with a backslash, like {run.path}; set HPCJOBS_HOME.")
    return str(run.job_log("\0")).replace("%", "%%").replace("\0", "%j")


def _directive_value(value: object) -> str:
    """Quote for an #SBATCH line, which is not shell: it has quotes and backslashes, but no variables."""
    if not (text := str(value)).isprintable():
        raise InputError(f"{text!r} holds a control character, which an #SBATCH line cannot; rename it.")
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _exported(text: str, name: str) -> str:
    """A search path that extends itself, as `src:$PYTHONPATH` does, may be unset."""
    itself = f"${{{name}@job}}"
    if name.endswith("PATH") and text.endswith(f":{itself}"):
        return _shell_word(text.removesuffix(f":{itself}")) + f'"${{{name}:+:${name}}}"'
    if name.endswith("PATH") and text.startswith(f"{itself}:"):
        return f'"${{{name}:+${name}:}}"' + _shell_word(text.removeprefix(f"{itself}:"))
    return _shell_word(text)


def _shell_word(value: object) -> str:
    """Quote for bash. The job file's variables are expanded, and one that is unset ends the script."""
    parts = enumerate(expansion.DEFERRED.split(str(value)))
    quoted = (f'"${{{part}?{expansion.UNSET}}}"' if place % 2 else _quoted(part) for place, part in parts if part)
    return "".join(quoted) or "''"


def _quoted(text: str) -> str:
    """On one line: sbatch refuses a script that holds a carriage return."""
    if text.isprintable() and not re.search(r"[$`\\~\u2018-\u201f]", text):
        return shlex.quote(text)
    # In this form shellcheck, too, takes `$` and its kin as the plain text that they are.
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in raw) + "'"

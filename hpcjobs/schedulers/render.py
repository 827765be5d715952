"""Render a run's batch script. A dry run and a real submit both print and use this very text."""

import functools
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from hpcjobs.errors import InputError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec import places
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.values import format_walltime

BASE_TEMPLATE = "base.sbatch.j2"


def in_job_environment(spec: JobSpec, command: Sequence[str]) -> list[str]:
    """Return a command that runs `command` here, after the job's set-up lines and with its variables."""
    template = _jinja().get_template(BASE_TEMPLATE)
    context = template.new_context({"spec": spec})
    blocks = ("".join(template.blocks[name](context)) for name in ("setup", "environment"))
    # The command is kept aside, since a sourced set-up script would see it as its own arguments.
    script = ["set -eo pipefail", 'hpcjobs_command=("$@"); set --', *blocks, 'exec "${hpcjobs_command[@]}"']
    return ["bash", "-c", "\n".join(script), "bash", *command]


@functools.cache
def _jinja(*own_folders: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([places.templates_folder(), *own_folders]),
        undefined=jinja2.StrictUndefined,
        optimized=False,  # it is rendered too few times to gain from that
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(shell=_shell_word, directive=_directive_value)
    return environment


def render(spec: JobSpec, run: RunFolder) -> str:
    own = Path(spec.template) if spec.template else None
    if own and not own.is_file():
        raise InputError(f"The sbatch template {own} does not exist; check the `template` setting.")
    if own and own.name == BASE_TEMPLATE:
        raise InputError(f"{own} has the name of the template that it would extend; rename it.")
    environment = _jinja(own.parent) if own else _jinja()
    try:
        script = environment.get_template(own.name if own else BASE_TEMPLATE).render(
            spec=spec,
            run_id=run.id,
            run_dir=str(run.path),
            directives=_directives(spec, run),
            submitting_python=sys.executable if spec.scheduler == "slurm" and (spec.setup or own) else None,
        )
    except jinja2.TemplateError as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"The sbatch template {own}{line} cannot be rendered: {error}.") from None
    if not re.search(r"hpcjobs\.supervisor(?!.*--before-setup)", script):
        raise InputError(f'{own} never starts the job; begin it with {{% extends "{BASE_TEMPLATE}" %}}.')
    return script


def _directives(spec: JobSpec, run: RunFolder) -> dict[str, str | bool]:
    """Return sbatch's options by long name; True stands for a switch."""
    further = dict(spec.sbatch)
    gpus = ":".join(filter(None, ["gpu", spec.gpu_model, str(spec.gpus)])) if spec.gpus else None
    gpus_per_node = gpus and spec.gpu_option == "gpus-per-node" and gpus.removeprefix("gpu:")
    directives = {
        "job-name": spec.name,
        "nodes": spec.allocated_nodes,
        "no-kill": spec.allocated_nodes > spec.nodes or None,
        "ntasks-per-node": 1,
        "gres": ",".join(filter(None, [None if gpus_per_node else gpus, further.pop("gres", None)])) or None,
        "gpus-per-node": gpus_per_node or None,
        "cpus-per-task": spec.cpus and spec.cpus * spec.ranks_per_node,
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


def _directive_value(text: str) -> str:
    """Quote for an #SBATCH line, which is not shell: it has quotes and backslashes, but no variables."""
    if not text.isprintable():
        raise InputError(f"{text!r} holds a control character, which an #SBATCH line cannot; rename it.")
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _shell_word(text: str) -> str:
    """Quote for bash, on one line: sbatch refuses a script that holds a carriage return."""
    if text.isprintable() and not re.search(r"[$`\\~\u2018-\u201f]", text):
        return shlex.quote(text)
    # In this form shellcheck, too, takes `$` and its kin as the plain text that they are.
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in raw) + "'"

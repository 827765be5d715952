"""What is done on the login node, in the job's own environment, before anything queues."""

import ast
import importlib.util
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.control.job_python import FIND_MISSING, ready_interpreter
from hpcjobs.control.plan import Plan
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.libraries import versions
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.spec.job import JobSpec, is_installed_program
from hpcjobs.spec.sources import sources_of

# DeepSpeed compiles its operations with ninja when it first needs them.
_INSTALL = {"deepspeed": "DS_BUILD_OPS=0 pip install --no-build-isolation deepspeed ninja"}


def prepare(plans: Sequence[Plan]) -> None:
    """Runs that need the same modules, or name the same command, get them checked or run once."""
    for spec in {p.spec.python: p.spec for p in plans}.values():
        ready_interpreter(spec)
    needs = {(p.spec.python, *p.spec.setup, "", *needed_modules(p.spec)): p.spec for p in plans}
    for spec in needs.values():
        check_modules(spec)
    for spec in {
        (p.spec.python, p.spec.script, bool(p.spec.setup or p.spec.container)): p.spec for p in plans
    }.values():
        check_versions(spec)
        _check_program(spec)
    for planned in {tuple(p.spec.prepare): p for p in plans if p.spec.prepare}.values():
        _run_command(planned)


def needed_modules(spec: JobSpec) -> list[str]:
    strategies = [spec.strategy] if spec.strategy else _strategies_named(spec)
    uses_deepspeed = bool(strategies) and all(name.lower().startswith("deepspeed") for name in strategies)
    return list(dict.fromkeys([*spec.requires, *(["deepspeed"] * uses_deepspeed)]))


def _strategies_named(spec: JobSpec) -> list[str]:
    """Return the strategies that the arguments, or else the script's source, plainly name."""
    if in_arguments := re.findall(r"strategy[= ](\w+)", " ".join(spec.args)):
        return in_arguments[-1:]
    try:
        nodes = ast.walk(ast.parse(Path(spec.script).read_bytes()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    given = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "strategy"]
    plain = [isinstance(value, ast.Constant | ast.Call) for value in given]
    names = [ast.unparse(getattr(value, "func", value)).rpartition(".")[2].strip("'") for value in given]
    return names if all(plain) else []


def check_modules(spec: JobSpec) -> None:
    modules = needed_modules(spec)
    if not modules:
        return
    if spec.python == sys.executable and not spec.has_setup and "PYTHONPATH" not in spec.env:
        missing = [name for name in modules if importlib.util.find_spec(name) is None]
    else:
        command = in_job_environment(spec, [spec.python, "-c", FIND_MISSING, *modules])
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        # Set-up lines may work on compute nodes only. Then the job will tell.
        missing = result.stdout.splitlines()[-1].split() if result.returncode == 0 else []
    if missing:
        plain = " ".join(name for name in missing if name not in _INSTALL)
        commands = "; ".join(filter(None, [plain and f"pip install {plain}", *map(_INSTALL.get, missing)]))
        raise InputError(f"This job needs {' and '.join(missing)}, which {spec.python} lacks. Run: {commands}")


def _check_program(spec: JobSpec) -> None:
    if (
        spec.module
        and is_installed_program(spec.script)
        and (spec.python != sys.executable or spec.has_setup)
        and not spec.container
    ):
        command = in_job_environment(spec, [spec.python, "-m", "hpcjobs.spec.programs", str(spec.module)])
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if result.stdout.split()[-1:] == ["False"]:
            raise InputError(
                f"{spec.module!r} is not a template, a .yaml job file or a .py script, and the job's environment has "
                "no such command or module. Install its package there."
            )


def check_versions(spec: JobSpec) -> None:
    """Set-up lines, shells and containers may bring other versions. There a rank refuses, with the same message."""
    if spec.has_setup or spec.container or spec.command:
        return
    source = "\n".join(sources_of(spec))
    used = [name for name, each in versions.LIBRARIES.items() if each.used_by and re.search(each.used_by, source, re.M)]
    for name, version in _installed(spec, used).items():
        if refusal := versions.refusal(name, version):
            raise InputError(refusal)


def _installed(spec: JobSpec, names: list[str]) -> dict[str, str]:
    if not names:
        return {}
    if spec.python == sys.executable and "PYTHONPATH" not in spec.env:
        return versions.installed(names)
    command = in_job_environment(spec, [spec.python, "-m", "hpcjobs.libraries.versions", *names])
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return dict(re.findall(r"^(\w+)==(\S+)$", result.stdout, re.MULTILINE))


def _run_command(planned: Plan) -> None:
    spec = planned.spec
    program, *arguments = spec.prepare
    words = [spec.python, *arguments] if program == "python" else spec.prepare
    words = [spec.python, *words] if program.endswith(".py") else words
    files.make_folder(planned.run.cache)
    # stdout may have to hold nothing but JSON.
    status = subprocess.run(in_job_environment(spec, words), stdout=2, umask=files.careful_umask()).returncode
    if status != 0:
        raise HpcjobsError(f"`prepare` exited with status {status}, so nothing was queued: {shlex.join(words)}")

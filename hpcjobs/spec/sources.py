"""A script's source, which tells at submit what the script needs and which arguments it takes."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcjobs.spec import commands, places, programs
from hpcjobs.spec.job import JobSpec, import_root, is_installed_program

# Parsing takes 16 times as long, and fails on the syntax of a Python that is newer than the login node's.
_IMPORT = re.compile(r"^\s*(?:from\s+(\.*)([\w.]*)\s+)?import\s+(\([^)]*|.*)", re.MULTILINE)
_MAY_READ_ARGUMENTS = re.compile(r"argv|argparse|optparse|getopt|CLI|cmdline|importlib|__import__|runpy|\bexec\(")
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning"}
_READ_NO_ARGUMENTS = {*_FRAMEWORKS, "torchvision", "torchmetrics", "numpy", "tqdm", "hpcjobs", *sys.stdlib_module_names}


def command_sources(shell_file: str | None, args: Sequence[str], workdir: str) -> list[str]:
    scripts = commands.scripts_named(shell_file, args, workdir)
    return [text for script in scripts for text in program_sources(script, None, places.project_root(script))]


def sources_of(spec: JobSpec) -> list[str]:
    if spec.command:
        return command_sources(spec.shell_file, spec.args, spec.workdir)
    return [] if is_installed_program(spec.script) else program_sources(Path(spec.script), spec.module, Path(spec.code))


def program_sources(script: Path, module: str | None, code: Path) -> list[str]:
    """Return the script, and the project's modules that it plainly imports, without lines that are comments.

    Of an installed program it is the one module, if this environment has it.
    """
    if module and is_installed_program(script):
        entry_point = programs.console_script(module)
        stems = (Path(folder, *(entry_point.module if entry_point else module).split(".")) for folder in sys.path)
        found = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__main__.py") if _is_readable(file))
        return [_read(file) for file in found][:1]
    return list(plainly_imported(script, module, code).values())


def plainly_imported(script: Path, module: str | None, code: Path) -> dict[Path, str]:
    roots = {import_root(script, module), code}
    sources: dict[Path, str] = {}
    pending = [script]
    while pending:
        if (path := pending.pop()) not in sources and _is_readable(path):
            sources[path] = _read(path)
            for stem in _imported(sources[path], path, roots):
                pending += [Path(f"{stem}.py"), stem / "__init__.py"]
    return sources


def trains_without_arguments(sources: Sequence[str]) -> bool:
    """Return whether it is certain that a training script never looks at its arguments. Any other import might."""
    packages = {
        module.strip().partition(" ")[0].partition(".")[0]
        for source in sources
        for _, package, names in _IMPORT.findall(source)
        for module in ([package] if package else names.split(","))
    }
    is_closed = bool(packages & _FRAMEWORKS) and packages <= _READ_NO_ARGUMENTS
    return is_closed and not any(map(_MAY_READ_ARGUMENTS.search, sources))


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _read(path: Path) -> str:
    return re.sub(r"(?m)^[ \t]*#.*|  # .*", "", path.read_text("utf-8-sig", errors="replace"))


def _imported(source: str, path: Path, roots: set[Path]) -> Iterator[Path]:
    """Yield where each imported module may be, without its suffix."""
    for dots, package, names in _IMPORT.findall(source):
        modules = [package, *(f"{package}.{name}" for name in re.findall(r"(?:^|[(,])\s*(\w[\w.]*)", names))]
        for root in path.parents[len(dots) - 1 : len(dots)] if dots else roots:
            yield from (root.joinpath(*module.split(".")) for module in modules if module)

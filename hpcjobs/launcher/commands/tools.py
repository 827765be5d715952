"""What a job's shell finds in the run folder: our stand-ins, and the packages that hpcjobs needs in another Python."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from hpcjobs import files, package
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec import programs

OF_SLURM = ("sbatch", "scontrol", "srun")
_AGAIN = package.INSTALLED / "launcher" / "commands" / "again.sh"


def install(run: RunFolder, env: Mapping[str, str]) -> None:
    folder, libraries = run.shell_tools / "bin", shlex.quote(env.get("LD_LIBRARY_PATH", ""))
    root = package.copy_in_use() or package.IMPORTED.parent
    code = f"import sys; sys.path.insert(0, {str(root)!a}); import hpcjobs.launcher.commands.stand_ins as s; s.main()"
    path = os.pathsep.join(each for each in env.get("PATH", os.defpath).split(os.pathsep) if each != str(folder))
    for name in (*OF_SLURM, "date", "mktemp"):
        real = shutil.which(name, path=path) or ""
        # The shell may have unloaded the module that our Python needs.
        lines = [f'export HPCJOBS_LIBRARIES="${{LD_LIBRARY_PATH-}}" LD_LIBRARY_PATH={libraries}']
        lines += [f'exec {shlex.join([sys.executable, "-I", "-c", code, name, real])} "$@"']
        _write(folder / name, "/bin/sh", *lines)
    record = files.make_folder(run.shell_tools / "made")
    for name in ("mkdir", "ln", "cp", "mv"):
        given = {"name": name, "real": shutil.which(name, path=path), "record": record, "aside": run.taken_back}
        _write(
            folder / name,
            "/bin/sh",
            *(f"{key}={shlex.quote(str(each))}" for key, each in given.items()),
            _AGAIN.read_text(),
        )
    for name, place in package.needed_packages().items():
        if name != "hpcjobs":
            files.link(files.make_folder(run.shell_tools / "packages") / name, place)


def command_for(run: RunFolder, name: str, path: str) -> list[str]:
    """A package's command need not be on the PATH."""
    if shutil.which(name, path=path) or not (entry := programs.console_script(name)):
        return [name]
    call = f"import pkgutil, sys; sys.exit(pkgutil.resolve_name({entry.module + ':' + entry.attr!a})())"
    _write(script := run.shell_tools / name, sys.executable, f"if __name__ == '__main__': {call}")
    return [sys.executable, str(script)]


def _write(path: Path, interpreter: str, *lines: str) -> None:
    if files.read_text(path) != (text := "\n".join([f"#!{interpreter}", *lines, ""])):
        with files.replacing(files.make_folder(path.parent) / path.name) as temporary:
            files.write_new(temporary, os.fsencode(text), 0o755)

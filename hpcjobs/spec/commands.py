"""Targets that start the training themselves: batch files, shell wrappers and launchers.

Their text is read here only for what a submit must know beforehand, which is the job's size and its project. What they
really start shows when they run.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.spec.directives import SBATCH, SRUN, Option, read_options
from hpcjobs.spec.launchers import LAUNCHERS
from hpcjobs.spec.yaml_file import Entry

MAX_BYTES = 4 << 20  # as for sbatch
SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sl", ".job")
_OF_MPI = ("mpirun", "mpiexec", "mpiexec.hydra", "horovodrun")
# These are installed as Python packages too, but run other programs.
_RUNS_OTHERS = re.compile(r"python[\d.]*|uv|poetry|pdm|hatch|conda")
_NUMBER = r"""[= ]\s*["']?(\$?\{?\w+(?::[-=]\w+)?\}?)"""


def unwrapped(target: str, args: Sequence[str]) -> tuple[str, list[str], list[Option] | None, str | None]:
    """For `sbatch OPTIONS FILE` and `bash FILE`, return the file, its arguments, those options and that shell."""
    if target == "sbatch":
        options, rest = _options(target, args, SBATCH)
        if ":" in rest[:1] or not rest:
            fix = "a heterogeneous job cannot be resumed, so use sbatch" if rest else "name the batch file after them"
            raise InputError(f"After sbatch's options: {fix}.")
        if not os.path.isfile(rest[0]):
            raise InputError(f"The batch file {rest[0]} does not exist; check its path.")
        return rest[0], rest[1:], options, None
    if target in SHELLS and args and os.path.isfile(args[0]):
        return args[0], list(args[1:]), None, target
    return target, list(args), None, None


def _options(program: str, args: Sequence[str], table: str) -> tuple[list[Option], list[str]]:
    try:
        return read_options(args, table)
    except ValueError as error:
        raise InputError(f"{program}: {error.args[0]}.") from None


def of_srun(args: Sequence[str]) -> list[Option]:
    """Return those of srun's options that sbatch has too. Outside a job, srun would have allocated by them."""
    options, rest = _options("srun", args, SRUN)
    if ":" in rest:
        raise InputError("srun: a heterogeneous job cannot be resumed, so start it without hpcjobs.")
    of_the_step = ("wait", "input", "output", "error", "chdir", "export", "no-kill")
    return [each for each in options if re.search(rf"\s{each.name}[\s/:]", SBATCH) and each.name not in of_the_step]


def is_shell_file(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(1 << 16).removeprefix(b"\xef\xbb\xbf")
    is_pythons = re.match(rb"#!.*python", start)
    return b"\n#SBATCH" in b"\n" + start or (not is_pythons and (start.startswith(b"#!") or path.endswith(_SUFFIXES)))


def is_command(name: str, is_installed: bool) -> bool:
    """`is_installed` says that it is a Python package's command or module."""
    if os.path.basename(name) in _OF_MPI:
        raise InputError(
            f"hpcjobs cannot resume the processes that {name} starts. Submit the script itself, or `srun -- python "
            f"SCRIPT`, which gives it Slurm's MPI. Inside a shell file, {name} runs as it is, and is restarted."
        )
    is_known = name in LAUNCHERS or name == "srun" or _RUNS_OTHERS.fullmatch(name)
    return bool(is_known or (not is_installed and shutil.which(name)))


def text_of(path: str) -> str:
    """Return a shell file as a shell can run it, however it was saved."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
        content = content.decode("utf-16", errors="replace").encode()
    if len(content) > MAX_BYTES or b"\0" in content:
        raise InputError(f"{path} is not a text file of at most {MAX_BYTES >> 20} MiB; name a shell script.")
    content = content.removeprefix(b"\xef\xbb\xbf")
    return re.sub(rb"\r+\n" if b"\n" in content else rb"\r", b"\n", content).decode(errors="surrogateescape")


def shell_of(text: str) -> list[str]:
    """Return the program that a file's first line names, with its options."""
    words = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    return words or ["bash"]


def _code(shell_file: str | None, args: Sequence[str]) -> str:
    """Return the text without its comments, or else the command line."""
    if not shell_file or not os.path.isfile(shell_file):
        return shlex.join(args)
    return re.sub(r"(?m)(^|\s)#.*", "", text_of(shell_file)).replace("\\\n", " ")


def takes_arguments(shell_file: str) -> bool:
    return bool(re.search(r"\$\{?[@*#1-9]|\bgetopts\b|argv|\bfor \w+\s*;?\s*do", _code(shell_file, [])))


def scripts_named(shell_file: str | None, args: Sequence[str], workdir: str) -> list[Path]:
    """Return the Python scripts that a shell file or a command line plainly names."""
    code = f"{_code(shell_file, args)} {shlex.join(args)}"
    moves = (os.path.expanduser(os.path.expandvars(each)) for each in re.findall(r"""\bcd +["']?([^\s"';&]+)""", code))
    beside = Path(shell_file).parents[:2] if shell_file else ()
    folders = [*(Path(workdir, each) for each in dict.fromkeys(moves)), Path(workdir), *beside][-20:]
    names = [word for word in (*args, *re.split(r"""[\s"'=(){}]+""", code)) if word.endswith(".py") and len(word) < 999]
    names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"\s-m +(\w[\w.]{0,200})", f" {code}")]
    found = (
        next(
            (folder / each for each in (name, name.lstrip("/")) for folder in folders if os.path.isfile(folder / each)),
            None,
        )
        for name in list(dict.fromkeys(names))[:100]
    )
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in found if path))


def size_asked_for(name: str, shell_file: str | None, args: Sequence[str]) -> list[Entry]:
    """Return the nodes and GPUs that a launcher's options plainly ask for."""
    code = _code(shell_file, [name, *args])

    def value_of(word: str, depth: int = 0) -> int:
        if not (variable := re.fullmatch(r"\$\{?(\w+)(?::[-=](\w+))?\}?", word)) or depth > 3:
            return int(word) if re.fullmatch(r"[0-9]{1,4}", word) else 0
        if variable[1].isdecimal():
            return value_of("".join(args[int(variable[1]) - 1 :][:1]) or variable[2] or "", depth + 1)
        assigned = re.findall(rf"""\b{variable[1]}=["']?([^\s"';]+)""", code.replace(':-"', ":-").replace('"}', "}"))
        is_a_default = depth and variable[2]
        inherited = os.environ.get(variable[1]) or variable[2] or ""
        return value_of(assigned[-1] if assigned and not is_a_default else inherited, depth + 1)

    def most(option: str) -> int:
        return max(map(value_of, re.findall(rf"--(?:{option}){_NUMBER}", code)), default=0)

    def of(program: str, option: str) -> int:
        return most(option) if re.search(rf"\b(?:{program})\b", code) else 0

    config = _accelerates_config(code) if re.search(r"\b(accelerate.launch|trl)\b", code) else {}
    nodes = most("nnodes") or of("accelerate|trl", "num[-_]machines") or of("deepspeed", "num_nodes")
    nodes = nodes or config.get("num_machines", 0)
    in_all = of("accelerate|trl", "num[-_]processes") or config.get("num_processes", 0)
    listed = re.search(r"\bdeepspeed\b.*(?:--include|-i)[= ]\W?localhost:([\d,]+)", code)
    each = most("nproc[-_]per[-_]node") or of("deepspeed", "num_gpus") or of("fabric", "devices")
    each = each or in_all // (nodes or 1) or (len(listed[1].split(",")) if listed else 0)
    each = 0 if re.search(r"\baccelerate.launch\b.* --cpu\b", code) else each
    where = f"{os.path.basename(shell_file or name)}'s count of processes"
    return [Entry(key, str(count), where) for key, count in (("nodes", nodes), ("gpus", each)) if count]


def _accelerates_config(code: str) -> dict[str, int]:
    named = re.search(r"""--config[-_]file[= ]\s*["']?([^\s"']+)""", code)
    cache = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    with (
        ignoring(OSError),
        open(os.path.expanduser(named[1] if named else f"{cache}/accelerate/default_config.yaml"), "rb") as file,
    ):
        text = file.read(1 << 20)
        text = b"" if re.search(rb"(?im)^\W*use_cpu\W*: *true", text) else text
        found = re.findall(rb"""(?m)^\W*(num_processes|num_machines)\W*: *["']?(\d{1,5})""", text)
        return {key.decode(): int(count) for key, count in found}
    return {}

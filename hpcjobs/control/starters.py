"""Files to start from: a job file for a script, or a copy of a template with its example."""

import ast
import json
import os
import re
from pathlib import Path

from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.spec import places
from hpcjobs.spec.declared import dest_of, options_in
from hpcjobs.spec.options import BUILT_IN_PLACEHOLDERS, OPTIONS, canonical

_JOB_FILE = """\
# Check it with `hpcjobs rehearse job.yaml`, and start it with `hpcjobs submit job.yaml`.
name: {name}
script: {script}

nodes: 1
# gpus: 4           # per node, one rank each; default: 1 where the partition has any
# time: 12h         # per allocation; the run takes as many as it needs
# cpus: 8           # per rank; default: a GPU's share of the node, as for mem
# partition: gpu    # with account and qos, better kept in a site profile: `hpcjobs init --site`

# Change these with `--set KEY=VALUE`, or try several with `--sweep KEY=A,B`.
{params}

# setup: [module load cuda]           # shell lines to run first
# env: {{OMP_NUM_THREADS: "4"}}         # no tokens: the job inherits those from your shell
# prepare: python download.py         # runs on the login node, before the job queues
# stage_in: [data/train.tar]          # unpacked to each node's own disk
"""
_NO_PARAMS = """# params: {lr: 3e-4}
# args: [--lr, "{{ lr }}", --out, "{{ run_dir }}/outputs"]"""


def starter_files(target: str | None, folder: Path | None) -> dict[Path, bytes]:
    """Return the files to write, the job file first."""
    target = target or _likely_script()
    if target.endswith(".py"):
        if not Path(target).is_file():
            raise InputError(f"The script {target} does not exist; check its path.")
        return {(folder or Path()) / "job.yaml": _job_file(Path(target), folder or Path()).encode()}
    templates = places.templates()
    if target not in templates:
        raise InputError(f"{target!r} is neither a .py script nor a template.{did_you_mean(target, templates)}")
    path, folder = templates[target].path, folder or Path(target)
    text = re.sub(r"(?m)^name: .*\n", "", path.read_text("utf-8-sig"))
    text = f"name: {quoted(folder.absolute().name)}\n{text}"
    if not places.is_built_in(target):  # its code stays where it is
        is_path = "|".join(["template", *(name for name, option in OPTIONS.items() if option.is_path)])
        relative = rf"""(?m)(^ *|[{{,] *)({is_path}): +(["']?)(?=[\w.])"""
        return {folder / "job.yaml": re.sub(relative, lambda m: f"{m[0]}{path.parent}/", text).encode()}
    example = places.our_folder().parent / "examples" / target
    text = text.replace(f"../examples/{target}/", "").replace(f"../examples/{target}", ".")
    sources = (path for path in sorted(example.rglob("*")) if path.suffix in (".py", ".yaml"))
    return {
        folder / "job.yaml": text.encode(),
        **{folder / path.relative_to(example): path.read_bytes() for path in sources},
    }


def _likely_script() -> str:
    scripts = sorted(Path().glob("*.py"))
    for likely in (
        [p for p in scripts if b".fit(" in p.read_bytes()],
        [p for p in scripts if p.stem == "train"],
        scripts,
    ):
        if len(likely) == 1:
            return str(likely[0])
    raise InputError("Name your script, as in `hpcjobs init train.py`, or one of `hpcjobs templates`.")


def quoted(text: str) -> str:
    """Return the text as a YAML value."""
    return text if re.fullmatch(r"[\w./][\w./+-]*", text) else json.dumps(text, ensure_ascii=not text.isprintable())


def _job_file(script: Path, folder: Path) -> str:
    options = _argparse_defaults(script)
    lines = ["params:", *(f"  {name}: {quoted(default)}" for name, (_, default) in options.items())]
    lines += ["args:", *(f"  - {flag}={{{{ {name} }}}}" for name, (flag, _) in options.items())]
    return _JOB_FILE.format(
        name=quoted(script.stem),
        script=quoted(os.path.relpath(script, folder)),
        params="\n".join(lines) if options else _NO_PARAMS,
    )


def _argparse_defaults(script: Path) -> dict[str, tuple[str, str]]:
    """Return the flag and the default of each option for which passing that default changes nothing."""
    try:
        source = ast.unparse(ast.parse(script.read_bytes()))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is not valid Python: {error}.") from None
    found: dict[str, tuple[str, str]] = {}
    for flag, option in options_in([] if ".add_subparsers(" in source else [source]).items():
        name, default = dest_of(flag), option.as_default
        is_free = re.fullmatch(r"--[a-zA-Z][\w-]*", flag, re.ASCII) and canonical(name) not in OPTIONS
        is_text = default is not None and not re.search(r"\{[{%]|\$|^~/", default)
        if is_free and is_text and name not in BUILT_IN_PLACEHOLDERS:
            found.setdefault(option.dest, (flag, str(default)))
    return {dest_of(flag): (flag, default) for flag, default in found.values()}

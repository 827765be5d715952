"""The names of what is staged to a node's own disk. Where that disk is, only the node knows."""

import os
from pathlib import PurePath

from hpcjobs.errors import InputError
from hpcjobs.spec import expansion
from hpcjobs.spec.job import JobSpec

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def local_dir_marker(run_id: str) -> str:
    """Return what `{{ local_dir }}` stands for until a rank starts. Nobody's own text can hold it."""
    return f"/local-dir-of-{run_id}"


def staged_name(source: str) -> str:
    name = os.path.basename(source)
    return next((name.removesuffix(suffix) for suffix in ARCHIVES if name.endswith(suffix)), name)


def on_this_node(text: str, spec: JobSpec, run_id: str, local_dir: str) -> str:
    """Point an argument or variable that names staged data, alone or after `=`, at this node's copy."""
    key, equals, value = (text := expansion.in_the_job(text)).partition("=")
    for prefix, written in (("", text), (key + equals, value)):
        # A bare word may be a folder's name by chance, as `train` is in `--split train`.
        is_path = os.sep in written or written.endswith(ARCHIVES) or written in spec.params.values()
        path = PurePath(os.path.normpath(os.path.join(spec.workdir, written)))
        is_input = os.path.exists(path) or any(sign in written for sign in "{*")
        for source in spec.stage_in if written and is_path and is_input else ():
            if path.is_relative_to(source):
                return prefix + str(PurePath(local_dir, staged_name(source), path.relative_to(source)))
    return text.replace(local_dir_marker(run_id), local_dir)


def check(spec: JobSpec) -> None:
    names = [staged_name(source) for source in spec.stage_in]
    for source, name in zip(spec.stage_in, names, strict=True):
        if not os.path.exists(source) and not spec.after and not spec.prepare:  # either may yet make it
            raise InputError(f"stage_in names {source}, which does not exist; check its path.")
        if not name or names.count(name) > 1:
            raise InputError(f"stage_in has several things called {name!r}, or one with no name; rename one.")
    for path in spec.stage_out:
        if os.path.isabs(path) or ".." in PurePath(path).parts:
            raise InputError(f"stage_out names {path}, outside {{{{ local_dir }}}}; give a path within it.")

"""Mend what a job finds amiss in its run folder: files that a purge took, and paths that only the login node has."""

import os

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.schedulers.render import render
from hpcjobs.spec.job import JobSpec, with_folder_moved


def usable_spec(run: RunFolder) -> JobSpec:
    spec = run.read_spec()
    if spec.linked and not os.path.isdir(spec.workdir):
        real, typed = spec.linked
        for folder, subfolders, names in os.walk(run.code):
            for link in (run.code / folder / name for name in (*subfolders, *names)):
                if link.is_symlink() and link.readlink().is_relative_to(real):
                    files.link(link, typed / link.readlink().relative_to(real))
        record = files.read_json(run.code_record)
        spec = with_folder_moved(spec, real, typed)
        files.write_json(run.code_record, {**record, "root": spec.code})
        run.write_spec(spec)
    restore_records(run, spec)
    return spec


def restore_records(run: RunFolder, spec: JobSpec) -> None:
    """They are a run's oldest files, and the next job needs them."""
    with ignoring(OSError, HpcjobsError):
        if not run.spec_file.exists():
            run.write_spec(spec)
        if not run.batch_script.exists():
            files.write_text(run.batch_script, render(spec, run))
        files.make_folder(run.logs)

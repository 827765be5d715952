"""Make a run folder one of the user's runs: their own that they have moved, or their copy of someone else's."""

import dataclasses
import os
import re
import sys

from hpcjobs import files
from hpcjobs.errors import InputError
from hpcjobs.runs import index
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers.render import render
from hpcjobs.spec import places
from hpcjobs.spec.directives import read_directives
from hpcjobs.spec.job import JobSpec, with_folder_moved, with_texts_changed
from hpcjobs.spec.staging import local_dir_marker


def own_runs(reference: str) -> list[IndexEntry]:
    return [_adopt(entry) if entry.read_only else entry for entry in index.find_all(reference, to_read=True)]


def _adopt(entry: IndexEntry) -> IndexEntry:
    run, listed = entry.folder, index.by_id(entry.id)
    if not files.is_own(run.path):
        raise InputError(
            f"{run.path} is someone else's, so it can only be read. Copy it with `cp -r`, and name the copy."
        )
    if listed and listed.folder.events.is_dir():
        raise InputError(f"Your run {run.id} is still in {listed.dir}. Name that one, or give this copy another name.")
    spec = _spec_at_its_place(run, was_listed=listed is not None)
    run.write_spec(spec)
    files.write_text(run.batch_script, render(spec, run))
    EventWriter(run, "user").write(Notice, text=f"{places.user_name()} took the run over in {run.path}.")
    index.add(entry := dataclasses.replace(entry, read_only=False, project=spec.workdir, purge_after=spec.purge_after))
    return entry


def _spec_at_its_place(run: RunFolder, was_listed: bool) -> JobSpec:
    """Return the spec with the paths of the folder as it is now, and without what was another user's own."""
    spec, script = run.read_spec(), files.read_text(run.batch_script)
    in_script = next((each.value for each in read_directives(script) if each.name == "chdir"), None)
    if old := run.check_format().get("folder", in_script):
        spec = with_folder_moved(spec, old, str(run.path))
        # What a copy writes under the run's id must not land on what the original does.
        old_id = os.path.basename(old) if os.path.isdir(old) else local_dir_marker(os.path.basename(old))
        new_id = run.id if os.path.isdir(old) else local_dir_marker(run.id)
        pattern = re.compile(rf"{re.escape(str(run.path))}|{re.escape(old_id)}(?![\w-])")
        spec = with_texts_changed(spec, lambda text: pattern.sub(lambda m: new_id if m[0] == old_id else m[0], text))
    spec = dataclasses.replace(spec, at_once=None, pack=None, halving=None)
    spec = dataclasses.replace(spec, after=[each for each in spec.after if os.path.isdir(each)])
    if not was_listed and spec.user != places.user_name():
        python = spec.python if os.access(spec.python, os.X_OK) or os.sep not in spec.python else sys.executable
        spec = dataclasses.replace(spec, user=places.user_name(), umask=files.umask(), python=python)
        spec = dataclasses.replace(spec, mail=None, on_end=[], keep_results=None, after=[])
    is_open = os.access(spec.workdir, os.R_OK | os.X_OK)
    return spec if is_open else dataclasses.replace(spec, workdir=os.getcwd(), linked=[])

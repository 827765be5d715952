"""A script that names its folder by the clock, or numbers it, makes a new one at each start. A resume goes back to the
first, so that the run ends with one folder.
"""

import os
from collections.abc import Iterator

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.runs.script_files.record import Record, is_below
from hpcjobs.training.resume.curves import move_summary_writers
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.own_files import SHORTEST_NAME
from hpcjobs.training.script_files.undo_log import undo_log_of
from hpcjobs.training.script_files.wrappers import Access, unwatched
from hpcjobs.training.script_state.comparing import Place

Labels = dict[Place, str]


def naming_folders(fit: Fit) -> Labels:
    """Return the script's texts that are the path of a folder, lead into one, or are part of the name of one."""
    local = os.environ.get("HPCJOBS_LOCAL_DIR", os.devnull)
    lasting = {place: text for place, text in fit.script_state.labels.items() if local not in text}
    with unwatched():
        folders = {text for text in set(lasting.values()) if os.path.isdir(text)} | _written_in(fit)
    names = {name for text in folders for name in text.split(os.sep) if any(map(str.isdigit, name))}
    return {
        place: text
        for place, text in lasting.items()
        if not names.isdisjoint(text.split(os.sep)) or (len(text) >= SHORTEST_NAME and text in "\n".join(names))
    }


def _written_in(fit: Fit) -> set[str]:
    made = (row["made"] for row in Record(fit.rank.run).rows("made"))
    return {*made, *map(os.path.dirname, list(undo_log_of(fit.rank).paths))}


def go_back(fit: Fit, first: Labels) -> Labels:
    """Leave the folders that stand for earlier ones. Return the texts to put back. All ranks call this."""
    now, job = fit.script_state.labels, os.environ.get("SLURM_JOB_ID") if fit.rank.command else None
    changed = {place: text for place, text in first.items() if now.get(place, text) != text}
    put_back, folders = {}, set()
    with unwatched():
        used = _written_in(fit) if changed else ()
        for place, old in changed.items():
            paths = (now[place], *(each for each in used if len(old) >= SHORTEST_NAME and now[place] in each))
            pairs = [pair for path in paths for pair in _differing_folders(path, path.replace(now[place], old))]
            if pairs and not (job and job in now[place]):  # the shell goes on in the folder of its job
                put_back[place] = old
                folders |= {(os.path.realpath(new), os.path.realpath(old)) for new, old in pairs}
        for new, old in folders:
            _move_writers(fit, new, old)
        fit.group.barrier()
        for new, old in folders:
            _clear(fit, new, old)
    return put_back


def _differing_folders(new: str, old: str) -> Iterator[tuple[str, str]]:
    news, olds = new.split(os.sep), old.split(os.sep)
    if len(news) == len(olds):
        depth = next(depth for depth, name in enumerate(news, 1) if name != olds[depth - 1])
        if os.path.isdir(first := os.sep.join(olds[:depth])):
            yield os.sep.join(news[:depth]), first


def _move_writers(fit: Fit, new: str, old: str) -> None:
    move_summary_writers(new, old)
    log = undo_log_of(fit.rank)
    for path, file, _ in list(log.open_files()):
        if is_below(path, new) and os.path.isfile(first := old + path[len(new) :]):
            file.flush()
            log.before(first, Access.APPEND)
            descriptor = os.open(first, os.O_RDWR | os.O_APPEND)
            os.lseek(descriptor, 0, os.SEEK_END)
            os.dup2(descriptor, file.fileno(), inheritable=False)
            os.close(descriptor)


def _clear(fit: Fit, new: str, old: str) -> None:
    """Only what this start has made, and the first folder has too, is removed."""
    in_use = {each.path for each in psutil.Process().open_files()}
    for path in (path for path in undo_log_of(fit.rank).paths if is_below(path, new) and path not in in_use):
        is_made_again = path in fit.rank.files_made and os.path.lexists(old + path[len(new) :])
        with ignoring(OSError):
            if is_made_again or f".{os.getpid()}." in os.path.basename(path):  # TensorBoard's, with no event yet
                os.unlink(path)
    for folder, _, _ in os.walk(new, topdown=False):
        with ignoring(OSError):
            os.rmdir(folder) if os.path.isdir(old + folder[len(new) :]) else None

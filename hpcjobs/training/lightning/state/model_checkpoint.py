"""The script's own ModelCheckpoint: one set of files across attempts, and the run's `best.ckpt` and `final.ckpt`."""

import functools
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around
from hpcjobs.runs.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.event_types import ScriptCheckpoint
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.fits import FitSequence

# The script's best files as of our last two saves, to either of which the run may go back.
_best_at_last_saves: deque[set[str]] = deque(maxlen=2)


def install(fits: FitSequence, package: str) -> None:
    rank, callback_class = fits.rank, resolve(package, "callbacks.ModelCheckpoint")

    @around(callback_class, "_save_checkpoint")
    def record_save(save: Callable[..., None], callback: Any, trainer: Trainer, path: str) -> None:
        if rank.number == 0:
            rank.events.write(ScriptCheckpoint, path=path, fit=fits.latest, step=trainer.global_step)
        before = _stamp(path)
        save(callback, trainer, path)
        # Lightning swallows a PermissionError here, and then names the missing file as the best.
        if rank.number == 0 and "://" not in path and _stamp(path) == before:
            _check_writable(Path(path))
        # A run that is still going, or has failed, has a best checkpoint too.
        if rank.number == 0 and (best := _scripts_best(trainer)):
            with ignoring(OSError):  # the end of the fit tries again
                _point(rank.run.best, best)

    @functools.cache
    def saved_before() -> set[tuple[str, int, int]]:
        return {(event["path"], event["fit"], event["step"]) for event in fits.earlier_events(ScriptCheckpoint)}

    # A redone step overwrites the file that it saved the first time, instead of adding a "-v1".
    @around(callback_class, "file_exists")
    def exists_unless_redone(exists: Callable[..., bool], callback: Any, path: str, trainer: Trainer) -> bool:
        is_redone = (path, fits.latest, trainer.global_step) in saved_before()
        in_use = path in (*callback.best_k_models, callback.best_model_path, callback.last_model_path)
        # Only rank 0 knows, and every rank must get the same answer.
        return bool(trainer.strategy.broadcast(exists(callback, path, trainer) and (in_use or not is_redone)))

    # If we go back to a checkpoint in which this file is the best, redone steps may not beat it again.
    @around(callback_class, "_remove_checkpoint")
    def set_best_aside(remove: Callable[..., None], callback: Any, trainer: Trainer, path: str) -> None:
        if rank.number == 0 and any(path in paths for paths in _best_at_last_saves):
            with ignoring(OSError):
                os.replace(path, _set_aside(rank, path))
        remove(callback, trainer, path)


def _stamp(path: str) -> tuple[int, int] | None:
    with ignoring(OSError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_ctime_ns
    return None


def _check_writable(path: Path) -> None:
    files.append_text(trial := files.temporary_beside(path), "")
    trial.unlink()


def _set_aside(rank: Rank, path: str) -> Path:
    return Path(path).with_name(f".{Path(path).name}.{rank.run.id}")


class BestFiles:
    """A best file that ModelCheckpoint removes is only set aside, for as long as one of our checkpoints names it."""

    def __init__(self, fits: FitSequence, trainer: Trainer) -> None:
        self._rank, self._store, self._trainer = fits.rank, fits.store, trainer
        self._last_saved: Checkpoint | None = None

    def _paths(self) -> set[str]:
        callbacks: list[Any] = [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]
        return {path for callback in callbacks for path in (*callback.best_k_models, callback.best_model_path) if path}

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: None) -> None:
        _best_at_last_saves.append(paths := self._paths())
        if self._rank.number != 0:
            return
        for path in paths:
            if (aside := _set_aside(self._rank, path)).exists():
                if os.path.isdir(path):  # a rename cannot replace a folder of shards
                    files.remove(Path(path))
                aside.replace(path)

    def before_save(self) -> None:
        # A save that failed must not displace the one before it. In the background, its outcome is known only now.
        if self._rank.number == 0 and self._last_saved not in (None, self._store.published):
            _best_at_last_saves.pop()

    def after_save(self, checkpoint: Checkpoint) -> None:
        self._last_saved = checkpoint
        _best_at_last_saves.append(self._paths())
        if self._rank.number != 0:
            return
        is_over = checkpoint.final and self._store.published == checkpoint
        needed = set() if is_over else {_set_aside(self._rank, path) for paths in _best_at_last_saves for path in paths}
        for folder in _folders(self._trainer):
            for path in set(Path(folder).glob(f".*.{self._rank.run.id}")) - needed:
                files.remove(path)


def _folders(trainer: Trainer) -> set[str]:
    return {str(folder) for each in trainer.checkpoint_callbacks if (folder := getattr(each, "dirpath", None))}


def written_by_this_run(rank: Rank, path: str) -> bool:
    written = (event["path"] for event in of_kind(read_events(rank.run), ScriptCheckpoint))
    return os.path.realpath(path) in map(os.path.realpath, written)


def warn_of_shared_folders(rank: Rank, trainer: Trainer) -> None:
    for folder in _folders(trainer) if rank.number == 0 else ():
        with ignoring(OSError):
            writers = rank.run.writers_of(folder)
            files.write_text(writers / rank.run.id, str(rank.run.path))
            for entry in writers.glob("[!.]*"):
                other = RunFolder(Path(entry.read_text()))
                if not other.path.exists() or History.of(other).ending:
                    entry.unlink(missing_ok=True)
                elif other != rank.run:
                    rank.notice(
                        f"Run {other.id} also writes checkpoints to {folder}, so each may overwrite or "
                        "delete the other's. Give each run its own folder, such as {{ run_dir }}/outputs."
                    )


def link_results(rank: Rank, trainer: Trainer, fit: int) -> None:
    """Later stages and `export` find the run's results by these links."""
    if rank.number == 0:
        finals = [each.path(rank.state) for each in list_checkpoints(rank.state) if each.fit == fit and each.final]
        final = finals[-1] if finals else None
        for link, target in ((rank.run.final, final), (rank.run.best, _scripts_best(trainer) or final)):
            try:
                _point(link, target)
            except OSError as error:
                rank.record_not_saved(f"the link {link.name}", str(error.strerror))


def _scripts_best(trainer: Trainer) -> Path | None:
    callbacks: list[Any] = trainer.checkpoint_callbacks
    paths = (each.best_model_path for each in callbacks if getattr(each, "monitor", None))
    return next((Path(os.path.abspath(path)) for path in paths if path and os.path.exists(path)), None)


def _point(link: Path, target: Path | None) -> None:
    if target is None:
        link.unlink(missing_ok=True)  # an earlier fit's result must not pass for this one's
    elif target != link:
        files.link(link, target)

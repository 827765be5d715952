"""The script's own ModelCheckpoint: one set of files across attempts, whatever steps are redone."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.runs.events import read_events
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.training.lightning.fits import Fits
from hpcjobs.training.lightning.internals import internal
from hpcjobs.training.patching import around
from hpcjobs.training.rank import Rank


def install(fits: Fits, package: str) -> None:
    rank, callback_class = fits.rank, internal(package, "callbacks.ModelCheckpoint")

    @around(callback_class, "_save_checkpoint")
    def _(save: Callable[..., None], callback: Any, trainer: Any, path: str) -> None:
        if rank.number == 0:
            rank.events.write("script_checkpoint", path=path, fit=fits.latest, step=trainer.global_step)
        before = _stamp(path)
        save(callback, trainer, path)
        # Lightning swallows a PermissionError here, and then names the missing file as the best.
        if rank.number == 0 and "://" not in path and _stamp(path) == before:
            _check_writable(Path(path))

    @functools.cache
    def saved_before() -> set[tuple[str, int, int]]:
        return {(event["path"], event["fit"], event["step"]) for event in fits.earlier_events("script_checkpoint")}

    # A redone step overwrites the file that it saved the first time, instead of adding a "-v1".
    @around(callback_class, "file_exists")
    def _(exists: Callable[..., bool], callback: Any, path: str, trainer: Any) -> bool:
        is_redone = (path, fits.latest, trainer.global_step) in saved_before()
        in_use = path in (*callback.best_k_models, callback.best_model_path, callback.last_model_path)
        # Only rank 0 knows, and every rank must get the same answer.
        return bool(trainer.strategy.broadcast(exists(callback, path, trainer) and (in_use or not is_redone)))

    # If we go back to a checkpoint in which this file is the best, redone steps may not beat it again.
    @around(callback_class, "_remove_checkpoint")
    def _(remove: Callable[..., None], callback: Any, trainer: Any, path: str) -> None:
        if rank.number == 0 and any(path in paths for paths in fits.best_files_at_saves):
            with contextlib.suppress(OSError):
                os.replace(path, _set_aside(rank, path))
        remove(callback, trainer, path)


def _stamp(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_ctime_ns
    return None


def _check_writable(path: Path) -> None:
    files.append_text(trial := files.temporary_beside(path), "")
    trial.unlink()


def _set_aside(rank: Rank, path: str) -> Path:
    return Path(path).with_name(f".{Path(path).name}.{rank.run.id}")


def best_files(trainer: Any) -> set[str]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "best_k_models")]
    return {path for callback in callbacks for path in (*callback.best_k_models, callback.best_model_path) if path}


def bring_back_best_files(rank: Rank, trainer: Any) -> None:
    for path in best_files(trainer) if rank.number == 0 else ():
        if _set_aside(rank, path).exists():
            if os.path.isdir(path):  # a rename cannot replace a folder of shards
                files.remove(Path(path))
            _set_aside(rank, path).replace(path)


def drop_files_set_aside(rank: Rank, trainer: Any, still_needed: Collection[str]) -> None:
    needed = {_set_aside(rank, path) for path in still_needed}
    for folder in _folders(trainer) if rank.number == 0 else ():
        for path in set(Path(folder).glob(f".*.{rank.run.id}")) - needed:
            files.remove(path)


def _folders(trainer: Any) -> set[str]:
    return {str(callback.dirpath) for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)}


def written_by_this_run(rank: Rank, path: str) -> bool:
    written = (event["path"] for event in read_events(rank.run) if event["event"] == "script_checkpoint")
    return os.path.realpath(path) in map(os.path.realpath, written)


def warn_of_shared_folders(rank: Rank, trainer: Any) -> None:
    for folder in _folders(trainer) if rank.number == 0 else ():
        with contextlib.suppress(OSError):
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

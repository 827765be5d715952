"""The script's own ModelCheckpoint: one set of files across attempts, and the run's `best.ckpt` and `final.ckpt`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around
from hpcjobs.runs.event_types import ScriptCheckpoint
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.fits import Fit, FitSequence
from hpcjobs.training.resume.kept_files import KeptFiles, moved, point

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
# Lightning saves only some of these, and forgets most if the folder has changed.
_REST = ("best_model_score", "kth_value", "current_score", "_last_global_step_saved", "_defer_save_until_validation")


def install(fits: FitSequence, package: str) -> None:
    rank, callback_class = fits.rank, resolve(package, "callbacks.ModelCheckpoint")

    @around(callback_class, "_save_checkpoint")
    def record_save(save: Callable[..., None], callback: Any, trainer: Trainer, path: str) -> None:
        if rank.number == 0:
            step, monitor, mode = trainer.global_step, callback.monitor, callback.mode
            rank.events.write(ScriptCheckpoint, path=path, fit=fits.latest, step=step, monitor=monitor, mode=mode)
        before = _stamp(path)
        save(callback, trainer, path)
        # Lightning swallows a PermissionError here, and then names the missing file as the best.
        if rank.number == 0 and "://" not in path and _stamp(path) == before:
            _check_writable(Path(path))
        # A run that is still going, or has failed, has a best checkpoint too.
        if rank.number == 0 and (best := scripts_best(trainer)):
            with ignoring(OSError):  # the end of the fit tries again
                point(rank.run.best, best)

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


def _stamp(path: str) -> tuple[int, int] | None:
    with ignoring(OSError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_ctime_ns
    return None


def _check_writable(path: Path) -> None:
    files.append_text(trial := files.temporary_beside(path), "")
    trial.unlink()


# By monitored metric: each best checkpoint of the trials so far, with its score made so that lower is better.
_of_trials: dict[str, dict[Path, float]] = {}


def scripts_best(trainer: Trainer) -> Path | None:
    callbacks: list[Any] = trainer.checkpoint_callbacks
    ranking = (each for each in callbacks if getattr(each, "monitor", None) and os.path.exists(each.best_model_path))
    if (callback := next(ranking, None)) is None:
        return None
    path = Path(os.path.abspath(callback.best_model_path))
    if not (Rank.current and Rank.current.fits_are_trials) or callback.best_model_score is None:
        return path
    scores = _of_trials.setdefault(callback.monitor, {})
    scores[path] = float(callback.best_model_score) * (-1 if callback.mode == "max" else 1)
    return min(filter(Path.exists, scores), key=scores.__getitem__)


class ModelCheckpointFiles(KeptFiles):
    def __init__(self, fit: Fit, trainer: Trainer) -> None:
        super().__init__(fit)
        self._trainer = trainer

    @property
    def best(self) -> Path | None:
        return scripts_best(self._trainer)

    def _named(self) -> set[str]:
        named = {path for each in self._callbacks() for path in (each.best_model_path, each.last_model_path)}
        return named | {path for each in self._callbacks() if each.save_top_k > 0 for path in each.best_k_models}

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]

    def _notes(self) -> dict[str, Any]:
        names = {*_PATHS, *_REST, "best_k_models", "dirpath"}
        return {
            "callbacks": [{name: vars(each)[name] for name in names & vars(each).keys()} for each in self._callbacks()]
        }

    def _set_notes(self, notes: dict[str, Any], is_inherited: bool) -> dict[str, str]:
        moves: dict[str, str] = {}
        for callback, saved in zip(self._callbacks(), notes["callbacks"], strict=False):
            move = {str(saved["dirpath"]): str(callback.dirpath)}
            if is_inherited and saved["dirpath"] == callback.dirpath:
                # Outside its folder, a ModelCheckpoint deletes nothing. So the other run keeps its files.
                move = {str(saved["dirpath"]): str(self._rank.run.outputs / "earlier-checkpoints")}
                saved = {**saved, "last_model_path": ""}
            vars(callback).update({name: value for name, value in saved.items() if name in _REST})
            vars(callback).update({name: moved(value, move) for name, value in saved.items() if name in _PATHS})
            callback.best_k_models = {moved(path, move): score for path, score in saved["best_k_models"].items()}
            moves |= move
        return moves

"""The run's `final.ckpt` and `best.ckpt`, by which later stages and `export` find its results."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.runs.checkpoints import list_checkpoints
from hpcjobs.training.lightning.internals import internal
from hpcjobs.training.patching import around
from hpcjobs.training.rank import Rank


def install(rank: Rank, package: str) -> None:
    # A run that is still going, or has failed, has a best checkpoint too.
    @around(internal(package, "callbacks.ModelCheckpoint"), "_save_checkpoint")
    def _(save: Callable[..., None], callback: Any, trainer: Any, path: str) -> None:
        save(callback, trainer, path)
        if rank.number == 0 and (best := _scripts_best(trainer)):
            with contextlib.suppress(OSError):  # the end of the fit tries again
                _point(rank.run.best, best)


def point_at_results(rank: Rank, trainer: Any, fit: int) -> None:
    if rank.number == 0:
        finals = [each.path(rank.state) for each in list_checkpoints(rank.state) if each.fit == fit and each.final]
        final = finals[-1] if finals else None
        for link, target in ((rank.run.final, final), (rank.run.best, _scripts_best(trainer) or final)):
            try:
                _point(link, target)
            except OSError as error:
                rank.record_not_saved(f"the link {link.name}", str(error.strerror))


def _scripts_best(trainer: Any) -> Path | None:
    paths = (each.best_model_path for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None))
    return next((Path(os.path.abspath(path)) for path in paths if path and os.path.exists(path)), None)


def _point(link: Path, target: Path | None) -> None:
    if target is None:
        link.unlink(missing_ok=True)  # an earlier fit's result must not pass for this one's
    elif target != link:
        files.link(link, target)

"""The Trainer's own `checkpoint-N` folders."""

import os
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.runs.event_types import ScriptCheckpoint
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.kept_files import KeptFiles, moved, point, written_by_this_run

STATE_FILE = "trainer_state.json"  # the Trainer writes it last


class ScriptCheckpoints(KeptFiles):
    """Only the best is kept for a resume, as `load_best_model_at_end` needs it. Steps that are redone save the rest."""

    def __init__(self, fit: Fit, trainer: Any) -> None:
        super().__init__(fit)
        self._trainer = trainer

    @property
    def best(self) -> Path | None:
        path = self._trainer.state.best_model_checkpoint
        return Path(os.path.abspath(path)) if path and os.path.exists(path) else None

    def path_to_resume_from(self, given: Any) -> str | None:
        """Return what the script's `resume_from_checkpoint` means, as `Trainer.train` would find it."""
        if given is True:
            folder = self._trainer.args.output_dir
            if not (given := resolve("transformers", "trainer_utils.get_last_checkpoint")(folder)):
                raise ValueError(f"resume_from_checkpoint=True, but there is no checkpoint in {folder}")
        # An earlier fit's folder is also where an uninterrupted run goes on from.
        is_looking = given and self._rank.number == 0
        if is_looking and os.path.realpath(given) in written_by_this_run(self._rank, self._fits.latest):
            self._rank.lower(Reason.OWN_RESUME, path=given)
        return os.fspath(given) if given else None

    def remove_incomplete(self) -> None:
        """Hugging Face's tools take the folder with the highest number, whether it is whole or not."""
        for folder in map(Path, written_by_this_run(self._rank)) if self._rank.number == 0 else ():
            is_ours = folder.is_dir() and folder.name.startswith("checkpoint-")
            if is_ours and not isinstance(files.read_json(folder / STATE_FILE), dict):
                with ignoring(OSError):
                    files.remove(folder)

    def before_saving(self, trial: Any) -> None:
        if self._rank.number == 0:
            step = self._trainer.state.global_step
            folder = Path(os.path.abspath(self._trainer._get_output_dir(trial)), f"checkpoint-{step}")
            args, fit = self._trainer.args, self._fits.latest
            monitor = args.metric_for_best_model and f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
            mode = "max" if args.greater_is_better else "min"
            self._rank.events.write(ScriptCheckpoint, path=str(folder), fit=fit, step=step, monitor=monitor, mode=mode)
            (folder / STATE_FILE).unlink(missing_ok=True)  # a step that is redone writes over its folder

    def after_saving(self) -> None:
        if self._rank.number == 0 and (best := self.best):
            with ignoring(OSError):  # the end of the fit tries again
                point(self._rank.run.best, best)

    def _notes(self) -> dict[str, Any]:
        best = self._trainer.state.best_model_checkpoint if self._rank.number == 0 else None
        self._written = {best: self._written.get(best)} if best else {}
        return {"folder": os.fspath(self._trainer.args.output_dir)}

    def _set_notes(self, notes: dict[str, Any], is_inherited: bool) -> dict[str, str]:
        moves, state = {notes["folder"]: os.fspath(self._trainer.args.output_dir)}, self._trainer.state
        state.best_model_checkpoint = moved(state.best_model_checkpoint, moves)
        return moves

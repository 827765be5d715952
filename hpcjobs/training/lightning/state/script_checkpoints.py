"""The script's ModelCheckpoint callbacks: what they know of their files, and the files."""

from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.training.components.kept_files import KeptFiles, moved
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.fits import FitSequence

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
# Lightning saves only some of these, and forgets most if the folder has changed.
_REST = ("best_model_score", "kth_value", "current_score", "_last_global_step_saved", "_defer_save_until_validation")


class ScriptCheckpoints(KeptFiles):
    def __init__(self, fits: FitSequence, trainer: Trainer) -> None:
        super().__init__(fits)
        self._trainer = trainer

    def _named(self) -> set[str]:
        named = {path for each in self._callbacks() for path in (each.best_model_path, each.last_model_path)}
        return named | {path for each in self._callbacks() if each.save_top_k > 0 for path in each.best_k_models}

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]

    def state_dict(self) -> dict[str, Any]:
        names = (*_PATHS, *_REST, "best_k_models", "dirpath")
        return {
            "callbacks": [
                {name: vars(each)[name] for name in names if name in vars(each)} for each in self._callbacks()
            ],
            "files": self.files(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "older" in state:
            return self._load_older_format(state["older"])
        moves: dict[str, str] = {}
        is_inherited = state.get("of_another_run", False)
        for callback, saved in zip(self._callbacks(), state["callbacks"], strict=False):
            move = {str(saved["dirpath"]): str(callback.dirpath)}
            if is_inherited and saved["dirpath"] == callback.dirpath:
                # Outside its folder, a ModelCheckpoint deletes nothing. So the other run keeps its files.
                move = {str(saved["dirpath"]): str(self._rank.run.outputs / "earlier-checkpoints")}
                saved = {**saved, "last_model_path": ""}
            vars(callback).update({name: value for name, value in saved.items() if name in _REST})
            vars(callback).update({name: moved(value, move) for name, value in saved.items() if name in _PATHS})
            callback.best_k_models = {moved(path, move): score for path, score in saved["best_k_models"].items()}
            moves |= move
        return self.put_back(state["files"], moves, is_inherited)

    def _load_older_format(self, saved: list[dict[str, Any]]) -> None:
        """It set a replaced best file aside, in the script's own folder."""
        for callback, attributes in zip(self._trainer.checkpoint_callbacks, saved, strict=False):
            vars(callback).update(attributes)
        for callback in self._callbacks() if self._rank.number == 0 else ():
            for path in filter(None, {*callback.best_k_models, callback.best_model_path}):
                if (aside := Path(path).with_name(f".{Path(path).name}.{self._rank.run.id}")).exists():
                    files.remove(Path(path))
                    aside.replace(path)
                self.note_written(path)

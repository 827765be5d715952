"""The checkpoint files that the script has written are part of its state.

Its next attempt may empty their folder or name a new one, and steps that are lost may have replaced them. So the run
keeps a hard link to each, for as long as one of its own checkpoints names it.
"""

import errno
import os
import shutil
from collections import deque
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpoints import Checkpoint
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.fits import FitSequence

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
# Lightning saves only some of these, and forgets most if the folder has changed.
_REST = ("best_model_score", "kth_value", "current_score", "_last_global_step_saved", "_defer_save_until_validation")


class ScriptCheckpoints:
    """Only rank 0 touches the files."""

    def __init__(self, fits: FitSequence, trainer: Trainer) -> None:
        self._fits, self._rank, self._trainer = fits, fits.rank, trainer
        self._written: dict[str, str | None] = {}  # each path, and the name under which it is kept
        self._at_saves: deque[tuple[Checkpoint | None, set[str | None]]] = deque()

    @property
    def _folder(self) -> Path:
        return self._rank.state.script_checkpoints / f"fit{self._fits.latest}"

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]

    def copy_of(self, path: Path) -> Path | None:
        kept = (name for written, name in self._written.items() if os.path.abspath(written) == str(path))
        return next((self._folder / name for name in kept if name), None)

    def before_writing(self, path: str) -> None:
        """Lightning may write over the file in place, which would change the link's content too."""
        with ignoring(OSError):
            if (
                (kept := self._written.get(path))
                and not os.path.islink(path)
                and os.path.samefile(path, self._folder / kept)
            ):
                os.unlink(path)

    def note_written(self, path: str) -> None:
        if self._rank.number == 0 and "://" not in path:
            self._written[path] = None
            self._keep()

    def _keep(self) -> None:
        # Where a link is not possible, only the few files that a ModelCheckpoint would load are worth a copy.
        named = {path for each in self._callbacks() for path in (each.best_model_path, each.last_model_path)}
        named |= {path for each in self._callbacks() if each.save_top_k > 0 for path in each.best_k_models}
        for path, kept in list(self._written.items()):
            if kept and not os.path.exists(path):
                del self._written[path]
            elif not kept and os.path.exists(path):
                name = f"{os.urandom(4).hex()}-{os.path.basename(path)}"[:200]
                try:
                    _link(Path(path), files.make_folder(self._folder) / name, may_copy=path in named)
                    self._written[path] = name
                except OSError as error:
                    if path in named:
                        self._rank.notice(f"No copy of {path} could be kept for a resume: {error.strerror}.")
        needed = {*self._written.values(), *(name for _, names in self._at_saves for name in names)}
        with ignoring(OSError):
            for unneeded in [each for each in self._folder.iterdir() if each.name not in needed]:
                files.remove(unneeded)

    def state_dict(self) -> dict[str, Any]:
        if self._written:
            self._keep()  # a file that is written in the background is there only now
        names = (*_PATHS, *_REST, "best_k_models", "dirpath")
        return {
            "callbacks": [
                {name: vars(each)[name] for name in names if name in vars(each)} for each in self._callbacks()
            ],
            "files": {path: kept for path, kept in self._written.items() if kept or os.path.exists(path)},
        }

    def after_save(self, checkpoint: Checkpoint) -> None:
        self._at_saves.append((checkpoint, set(self._written.values())))
        # The run goes back to the last save that reached the disk or, if that is damaged, to the one before.
        published = self._fits.store.published
        while published and len(self._at_saves) > 2 and (self._at_saves[2][0] or published) <= published:
            self._at_saves.popleft()
        if checkpoint.final and published == checkpoint:
            self._at_saves.clear()
        if self._written:
            self._keep()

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
            vars(callback).update({name: _moved(value, move) for name, value in saved.items() if name in _PATHS})
            callback.best_k_models = {_moved(path, move): score for path, score in saved["best_k_models"].items()}
            moves |= move
        for path, kept in state["files"].items() if self._rank.number == 0 else ():
            if is_inherited and _moved(path, moves) == path:
                continue
            if is_inherited and not (kept and (self._folder / kept).exists()):
                # A completed run has only the files themselves. One that it has replaced since, we will replace too.
                if not os.path.exists(path):
                    continue
                kept = None
            self._put_back(path, _moved(path, moves), kept)
        return self._at_saves.append((None, set(self._written.values())))

    def _put_back(self, earlier: str, path: str, kept: str | None) -> None:
        source = self._folder / kept if kept else Path(earlier)
        try:
            if not (os.path.exists(path) and _stamp(Path(path)) == _stamp(source)):
                temporary = files.temporary_beside(files.make_folder(Path(path).absolute().parent) / Path(path).name)
                _link(source, temporary, may_copy=True)
                if os.path.isdir(path):  # a rename cannot replace a folder of shards
                    files.remove(Path(path))
                temporary.replace(path)
            self._written[path] = kept
        except OSError as error:
            if not os.path.exists(path):
                self._rank.notice(
                    f"The script's checkpoint {path} is gone, and could not be put back: {error.strerror}. Have the "
                    "script use the same folder at each start, and not empty it.",
                    inexact=True,
                )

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


def _moved(path: Any, moves: dict[str, str]) -> Any:
    for old, new in moves.items():
        if isinstance(path, str) and path.startswith(old.rstrip(os.sep) + os.sep):
            return os.path.join(new, os.path.relpath(path, old))
    return path


def _stamp(path: Path) -> list[tuple[int, int]]:
    paths = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in paths]


def _link(source: Path, target: Path, may_copy: bool) -> None:
    def link_or_copy(one: Any, other: Any) -> None:
        try:
            os.link(os.path.realpath(one), other)
        except OSError as error:
            if not may_copy or error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.EMLINK):
                raise
            shutil.copy2(one, other)

    if source.is_dir():
        for path in (path for path in source.rglob("*") if path.is_file()):
            link_or_copy(path, files.make_folder((target / path.relative_to(source)).parent) / path.name)
    else:
        link_or_copy(source, target)

"""When a fit's loaders were made, and from what state. A resume makes them again in the same way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of
from hpcjobs.training.lightning.resume_loop import loader_loop, remake_loader, will_make_loader
from hpcjobs.training.lightning.state import older_formats, roots
from hpcjobs.training.lightning.state.batches import TrainingBatches, ValidationBatches
from hpcjobs.training.lightning.state.loop_state import reset_metrics
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.seeds import derive
from hpcjobs.training.session.replay import Replay
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import rng
from hpcjobs.training.state.graph import Root
from hpcjobs.training.state.packing import unpack


class Loaders:
    """Each is made under a seed of its own, so it comes out the same each time."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self.training: TrainingBatches | None = None
        self.validation: ValidationBatches | None = None
        self.has_started = False  # before that, only `estimated_stepping_batches` and the Tuner make loaders
        self._made: dict[str, dict[str, Any]] = {}  # in the order of making

    def of(self, stage: str) -> list[Any]:
        combined = loader_loop(self._trainer, stage)._combined_loader
        return roots.given_to_fit(self._trainer, stage) if combined is None else list(combined.flattened)

    def roots(self) -> list[Root]:
        return [root for stage in ("train", "val") for root in roots.loader_roots(stage, self.of(stage))]

    def make(self, stage: str, set_up: Callable[[], None]) -> None:
        session, trainer, loop = self._session, self._trainer, loader_loop(self._trainer, stage)
        if not will_make_loader(trainer, stage):
            return set_up()
        saved = (
            session.resumed.states["loaders"]["made"].get(stage) if session.is_restoring and session.resumed else None
        )
        if saved and saved["state"] and saved["has_started"] <= self.has_started:
            session.script_state.load(saved["state"])
        made = {"state": session.script_state.capture(for_data=True), "has_started": self.has_started}
        before, reloads = loop._combined_loader, trainer.reload_dataloaders_every_n_epochs
        with (
            session.script_state.building(f"{stage} loader", lambda: roots.loader_roots(stage, self.of(stage))),
            rng.fork(derive(session.seeds().shared, stage, reloads and trainer.current_epoch)),
        ):
            set_up()
            if stage == "val" and loop._combined_loader is not before:
                self.validation = ValidationBatches(session, loop._combined_loader)
        if loop._combined_loader is not before:
            self._made.pop(stage, None)
            self._made[stage] = {**made, "epoch": trainer.current_epoch}
        return None

    def take_over(self, fetcher: Any, combined: Any) -> Any:
        """Return what a fetcher is to read from, in place of `combined`."""
        fit_loop = self._trainer.fit_loop
        if combined is fit_loop._combined_loader:
            self.training = TrainingBatches(self._session, self._trainer, fetcher, combined)
            return self.training
        if self.validation is not None and combined is self.validation.combined:
            self.validation.begin(fit_loop.epoch_loop.batch_progress.total.ready)
            return self.validation
        return combined

    def replay(self) -> Replay:
        set_epoch = resolve(package_of(self._trainer), "loops.fit_loop._set_sampler_epoch")
        return Replay(self._session.rank, self._session.exit_if_nothing_is_lost, set_epoch)

    def state_dict(self) -> dict[str, Any]:
        loops = {stage: loader_loop(self._trainer, stage) for stage in self._made}
        return {
            "made": {
                stage: {**self._made[stage], "counts_from": getattr(loop, f"_last_{stage}_dl_reload_epoch")}
                for stage, loop in loops.items()
                if loop._combined_loader is not None
            }
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        if state.get("older") is not None:
            older_formats.load_attributes(trainer, [], unpack(state["older"], {}, trainer.strategy.root_device))
        for stage, made in state["made"].items():
            if made["has_started"] or loader_loop(trainer, stage)._combined_loader is None:
                remake_loader(trainer, stage, made["epoch"], made["counts_from"])


@dataclass
class ValidationData:
    """Validation starts again from its first batch. Only workers that last from one to the next need care."""

    session: Session
    loaders: Loaders

    def state_dict(self) -> dict[str, Any]:
        return {"workers": [] if self.loaders.validation is None else self.loaders.validation.at_workers_start()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        resumed = self.session.resume_point
        if self.loaders.validation is None or resumed.resized:
            return
        for loader, each in zip(self.loaders.of("val"), state.get("older", ()), strict=False):
            older_formats.load_loader(loader, each)
        if not resumed.final:
            self.loaders.validation.start_workers(state["workers"])


@dataclass
class TrainingData:
    """The place in whichever training loaders the fit has now."""

    session: Session
    trainer: Trainer
    loaders: Loaders

    def state_dict(self) -> dict[str, Any] | None:
        return None if self.loaders.training is None else self.loaders.training.position(self.session.is_final)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        batches, session = self.loaders.training, self.session
        if older := session.resume_point.states.get("older_attributes"):
            older_formats.load_attributes(self.trainer, self.loaders.of("train"), older)
        if batches is None or state is None:
            return session.load_script_state()
        if older:
            for loader, mark in zip(batches.loaders, state["marks"], strict=False):
                older_formats.load_loader(loader, mark["state"])
            now, epoch = session.script_state.capture(for_data=True), self.trainer.current_epoch
            state = {**state, "marks": [older_formats.position_from(mark, epoch, now) for mark in state["marks"]]}
        batches.resume(state, self.loaders.replay())
        if session.resume_point.resized and session.rank.number:
            reset_metrics(self.trainer)  # rank 0's share must not be counted again by each new rank
        return None

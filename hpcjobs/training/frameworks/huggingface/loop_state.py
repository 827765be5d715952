"""The Trainer's own state and the variables of its loop, and how the loop is entered again from them."""

import copy
from pathlib import Path
from typing import Any

import torch

from hpcjobs.libraries.internals import resolve
from hpcjobs.training.frameworks.huggingface.script_checkpoints import STATE_FILE
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.wrapped_loader import WrappedLoader

# The last two are transformers 5's.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "current_flos",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)
_OF_THIS_ATTEMPT = ("is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs")


class LoopState:
    def __init__(self, fit: Fit, trainer: Any) -> None:
        self._fit, self._trainer = fit, trainer
        self.epoch = self.steps_in_epoch = 0
        self.pending: dict[str, Any] = {}  # the arguments of the call that logs, evaluates and saves after a step
        self.output: Any = None  # what the loop returned
        self.batch_size: int | None = None  # from the script's own checkpoint
        self.moved_to: int | None = None  # the Trainer's step, once an epoch has another number of them

    def state_dict(self) -> dict[str, Any]:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        state = {name: each for name, each in vars(trainer.state).items() if name not in _OF_THIS_ATTEMPT}
        return {
            # Only rank 0's history is of use, and it is large.
            "state": state if self._fit.rank.number == 0 else None,
            "is_at_limit": trainer.state.global_step >= trainer.state.max_steps,
            "control": dict(vars(trainer.control)),
            "counters": {name: vars(trainer)[name] for name in _COUNTERS if name in vars(trainer)},
            "scaler": scaler and scaler.state_dict(),
            "ours": {name: vars(self)[name] for name in ("epoch", "steps_in_epoch", "pending", "output", "batch_size")},
        }

    @property
    def _saved(self) -> dict[str, Any]:
        return dict(self._fit.resume_point.states["counters"])

    def read(self) -> None:
        vars(self).update(self._saved["ours"])
        self._state = self._fit.group.broadcast(self._saved["state"])

    def write_entry(self, folder: Path, batches: WrappedLoader, steps_an_epoch: int) -> None:
        """Write the state from which the Trainer's own resume comes to the saved step's epoch, and to the next batch.

        It finds the place by dividing its step by an epoch's steps. That fails for a stream, after an epoch that was
        ended early, and on an epoch's last step. So it is given a step that leads to the right place.
        """
        args, resumed = self._trainer.args, self._fit.resume_point
        if (data := resumed.states["training_data"]) and (resumed.resized or data["length"] != batches.length):
            done = batches.done_by(data)
            self.steps_in_epoch = steps_an_epoch if done == batches.length else done // args.gradient_accumulation_steps
            if args.max_steps <= 0:  # the schedule spans the epochs
                self.moved_to = self.epoch * steps_an_epoch + self.steps_in_epoch
        step = self.epoch * steps_an_epoch + min(self.steps_in_epoch, steps_an_epoch - 1)
        same = {name: self._state[name] for name in ("logging_steps", "eval_steps", "save_steps", "train_batch_size")}
        type(self._trainer.state)(global_step=0 if resumed.final else step, **same).save_to_json(
            str(folder / STATE_FILE)
        )

    def put_back_state(self) -> None:
        """The script's callbacks see it in `on_train_begin`, as they would after the Trainer's own resume."""
        vars(self._trainer.state).update(copy.deepcopy(self._state))
        if self.moved_to is not None:
            self._trainer.state.global_step = self.moved_to

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self.put_back_state()
        vars(trainer.control).update(state["control"])
        if state["is_at_limit"] and trainer.state.global_step < trainer.state.max_steps and self.output is None:
            # The limit was raised, so what the Trainer does only at its last step is not due.
            vars(trainer.control).update(vars(type(trainer.control)()))
            resolve("transformers", "DefaultFlowCallback")().on_step_end(trainer.args, trainer.state, trainer.control)
        vars(trainer).update(state["counters"])
        trainer._globalstep_last_logged += trainer.state.global_step - self._state["global_step"]
        if state["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(state["scaler"])

    def move_schedule(self) -> None:
        scheduler = self._trainer.lr_scheduler
        if self.moved_to is not None and isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.last_epoch = self.moved_to

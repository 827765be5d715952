"""One run of a Trainer's loop, as the engine's `Adapter`.

The place to stop is after `on_step_end`, before the Trainer logs, evaluates or saves. A resumed loop is led to that
step's epoch by the Trainer's own resume. When it asks for its first batch, all is restored, and that work is done.
"""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import temporarily
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.huggingface.loop_state import LoopState
from hpcjobs.training.frameworks.huggingface.script_checkpoints import STATE_FILE, ScriptCheckpoints
from hpcjobs.training.frameworks.huggingface.trainer_roots import roots_of
from hpcjobs.training.resume import rehearsal, unwrapping
from hpcjobs.training.resume.adapter import Adapter, Layout, Parts, State
from hpcjobs.training.resume.data import count_shares
from hpcjobs.training.resume.engine import Engine, Point
from hpcjobs.training.resume.fits import Fit, FitSequence
from hpcjobs.training.resume.wrapped_loader import WrappedLoader
from hpcjobs.training.script_state.walk import Area, Root

Call = Callable[..., Any]
# The Trainer passes these to `_maybe_log_save_evaluate` by position. A subclass may have other names for them.
_BY_POSITION = ("tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time")


def _layout_of(trainer: Any) -> Layout:
    """The Trainer wraps the model only once its loop has begun."""
    if trainer.is_deepspeed_enabled:
        return Layout.DEEPSPEED
    if trainer.is_fsdp_enabled:
        return Layout.DISTRIBUTED if getattr(trainer.accelerator, "is_fsdp2", False) else Layout.FLAT
    return unwrapping.layout_of({"model": trainer.model})


def why_unsupported(trainer: Any, world_size: int) -> str | None:
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        return "it uses tensor or context parallelism"
    return unwrapping.why_unsupported({"model": trainer.model}, _layout_of(trainer), world_size)


class TrainerAdapter(Adapter):
    """A method that takes a `Call` runs in place of a method of the Trainer's, which it is given."""

    current: ClassVar["TrainerAdapter | None"] = None
    data: WrappedLoader

    def __init__(self, fits: FitSequence, trainer: Any) -> None:
        self.trainer, self._fits, self._rank, self._timer = trainer, fits, fits.rank, fits.rank.timer
        self._step = 0  # the Trainer's own count changes with the number of ranks
        self._layout = _layout_of(trainer)
        self._engine = Engine(fits, self)
        self._fit, self._rehearser = self._engine.fit, self._engine.rehearser
        self._loop = LoopState(self._fit, trainer)
        self._logged: dict[str, Any] = {}
        self._losses: list[torch.Tensor] = []
        self._carried_loss: torch.Tensor | None = None  # the running sum, which is a variable of the Trainer's loop
        self._is_step_end = self._is_in_resumed_epoch = self._is_described = self._has_begun = False

    # What the engine asks.

    @property
    def step(self) -> int:
        return self._step

    @property
    def device(self) -> torch.device:
        return torch.device(self.trainer.args.device)

    @property
    def layout(self) -> Layout:
        return self._layout

    def parts(self) -> Parts:
        return unwrapping.parts_among(
            {"model": self.trainer.model_wrapped, "optimizer": self.trainer.optimizer}, self._layout
        )

    def roots(self) -> list[Root]:
        loaders = (*self.data.roots(), *self._evaluation_roots())
        return [*loaders, *unwrapping.roots_among(self.parts()), *roots_of(self.trainer)]

    def loaders_made(self) -> dict[str, State]:
        return {f"eval {key}": {"key": key} for key in self._lasting_loaders()}

    def make_loaders(self, stage: str, made: State) -> None:
        named = self.trainer.eval_dataset
        self.trainer.get_eval_dataloader(made["key"] if isinstance(named, dict) and made["key"] in named else None)

    def kept_files(self, fit: Fit) -> ScriptCheckpoints:
        self._checkpoints = ScriptCheckpoints(fit, self.trainer)
        return self._checkpoints

    def counters(self) -> State:
        return self._loop.state_dict()

    def set_counters(self, saved: State) -> None:
        self._loop.load_state_dict(saved)

    def position(self) -> State | None:
        control = self.trainer.control
        pauses = control.should_evaluate or control.should_save or control.should_epoch_stop
        return None if self._fit.is_final else self.data.position(not (pauses or control.should_training_stop))

    # The steps of a fit, in the order in which the Trainer takes them.

    def run(self, loop: Call, resume_from_checkpoint: Any) -> Any:
        engine = self._engine
        with engine.running(), self._patched() as patches:
            self._checkpoints.remove_incomplete()
            engine.open(is_built=False)
            folder = self._enter_at_ours(patches) if self._fit.resumed else self._load_scripts(resume_from_checkpoint)
            may_choose = self._loop.batch_size is None or self.trainer.args.auto_find_batch_size
            output = loop(
                resume_from_checkpoint=folder, **({} if may_choose else {"batch_size": self._loop.batch_size})
            )
            if self._fit.was_finished:
                engine.reached(Point.READY)
                for logs in self.trainer.state.log_history:
                    self._logged |= metrics_in(logs)
            else:
                self._loop.output, self._loop.pending = output, {}
            self._report(keep=not self._fit.was_finished)
            engine.finish()
        return self._loop.output

    @contextlib.contextmanager
    def _patched(self) -> Iterator[contextlib.ExitStack]:
        trainer = self.trainer
        with contextlib.ExitStack() as stack:
            for owner, name, method in (
                (trainer, "set_initial_training_values", self._take_over_loader),
                (trainer.callback_handler, "call_event", self._call_event),
                (resolve("transformers", "trainer"), "skip_first_batches", self._skip_batches),
                (trainer, "get_batch_samples", self._get_batches),
                (trainer, "training_step", self._train_batch),
                (trainer, "_maybe_log_save_evaluate", self._after_step_or_epoch),
                (trainer, "_evaluate", self._evaluate),
                (trainer, "get_eval_dataloader", self._get_evaluation_loader),
                (trainer, "_save_checkpoint", self._save_scripts_checkpoint),
            ):
                stack.enter_context(temporarily(owner, name, functools.partial(method, getattr(owner, name))))
            TrainerAdapter.current = self
            stack.callback(setattr, TrainerAdapter, "current", None)
            yield stack

    def _load_scripts(self, given: Any) -> str | None:
        """Do what `Trainer.train` does with `resume_from_checkpoint`."""
        trainer = self.trainer
        if path := self._fit.group.broadcast(self._checkpoints.path_to_resume_from(given)):
            if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):  # the loop loads those
                trainer._load_from_checkpoint(path)
            state = type(trainer.state).load_from_json(str(Path(path, STATE_FILE)))
            self._step, self._loop.batch_size = state.global_step, state.train_batch_size
        return path

    def _enter_at_ours(self, patches: contextlib.ExitStack) -> str:
        """The folder holds only a place in the loop, so the Trainer finds nothing else to load."""
        self._step = self._fit.resume_point.step
        self._loop.read()
        if self.trainer._trial is not None:
            self._rank.lower(Reason.SEARCH_BEGAN_AGAIN)
        self._entry = Path(patches.enter_context(tempfile.TemporaryDirectory()))
        self._loading = loading = patches.enter_context(contextlib.ExitStack())
        for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            loading.enter_context(temporarily(self.trainer, name, _nothing))
        loading.enter_context(temporarily(resolve("transformers", "trainer"), "deepspeed_load_checkpoint", _nothing))
        loading.enter_context(temporarily(self.trainer.args, "ignore_data_skip", False))
        return str(self._entry)

    def _take_over_loader(self, count_steps: Call, args: Any, loader: Any, *more: Any, **kwargs: Any) -> Any:
        values = count_steps(args, loader, *more, **kwargs)
        self.data, self._steps_an_epoch = WrappedLoader(self._fit, loader, args.gradient_accumulation_steps), values[1]
        if self._fit.resumed:
            self._loop.write_entry(self._entry, self.data, self._steps_an_epoch)
        return values

    def _call_event(self, call: Call, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        call = functools.partial(call, event, args, state, control, **kwargs)
        if event == "on_train_begin":
            return self._begin(call, control)
        if self._fit.is_restoring and (event == "on_epoch_begin" or self._fit.was_finished):
            return control
        if event == "on_prediction_step" and self._timer.phase is Phase.VALIDATION:
            self._fit.exit_if_nothing_is_lost()
            self._timer.enter(Phase.VALIDATION)
        elif event == "on_substep_end":
            self._timer.enter(self._timer.phase)
        elif event == "on_epoch_begin":
            self._begin_epoch()
        elif event == "on_epoch_end":
            self._end_epoch(control)
        self._is_step_end |= event == "on_step_end"
        return call()

    def _begin(self, callbacks: Call, control: Any) -> Any:
        engine, trainer = self._engine, self.trainer
        if self._fit.resumed:
            self._loading.close()
            self._loop.put_back_state()
        else:
            self._loop.epoch = trainer.state.global_step // self._steps_an_epoch - 1
        engine.reached(Point.BUILT)
        self._has_begun = True
        engine.reached(Point.BEFORE_START_HOOKS)
        engine.start()
        if self._fit.was_finished:
            for callback in trainer.callback_handler.callbacks:
                if "TensorBoardCallback" in unwrapping.class_names(callback):  # a later evaluation needs its folder
                    callback.on_train_begin(trainer.args, trainer.state, control)
            engine.curves.begin()
            vars(trainer.state).update(best_model_checkpoint=None, log_history=[])  # the loop is to do nothing
            control.should_training_stop = True
            return control
        control = callbacks()
        engine.curves.begin()
        if self._fit.resumed:
            self._loading.enter_context(temporarily(trainer.args, "ignore_data_skip", False))
        else:
            engine.reached(Point.READY)
        return control

    def _begin_epoch(self) -> None:
        self._timer.enter(Phase.FIRST_BATCH)
        self._loop.epoch, self._loop.steps_in_epoch = self._loop.epoch + 1, 0
        self.data.begin(self._loop.epoch)

    def _skip_batches(self, skip: Call, loader: Any, count: int) -> Any:
        """The Trainer would make a new loader."""
        if not self._fit.resumed:
            self._loop.steps_in_epoch = count // self.trainer.args.gradient_accumulation_steps
            self.data.begin(self._loop.epoch, count)
        return loader

    def _get_batches(self, get: Call, _: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        control, batches, is_first = self.trainer.control, self.data, self._loop.steps_in_epoch == 0
        if self._fit.is_restoring and not self._fit.was_finished:
            self._resume()
            control, is_first = self.trainer.control, True
        if (length := batches.length) is not None:
            count = min(count, length - batches.done)
        has_stopped = self._is_in_resumed_epoch and (control.should_epoch_stop or control.should_training_stop)
        if count <= 0 or has_stopped or self._fit.was_finished:
            return [], None
        self._timer.enter(Phase.FIRST_BATCH if is_first else Phase.STEP)
        self._step_began = self._rank.now()
        return get(batches, count, *args, **kwargs)

    def _resume(self) -> None:
        trainer, pending = self.trainer, self._loop.pending
        self._loading.close()
        self._engine.reached(Point.READY)
        self._loop.move_schedule()
        if trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        loss = pending["tr_loss"].to(self.device)
        given = {"tr_loss": loss, "model": trainer.model_wrapped, "trial": trainer._trial, "start_time": time.time()}
        self._is_in_resumed_epoch = True
        trainer._maybe_log_save_evaluate(**{**pending, **given})
        self._carried_loss, self._stops = loss, trainer.control.should_training_stop

    def _train_batch(self, train: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_in_resumed_epoch = False
        if self._rehearser:
            self._rehearser.note_batch(inputs)
        loss = train(model, inputs, *args, **kwargs)
        # A batch with no labels gives NaN and does no harm, so only many in a row count.
        self._engine.note_loss(loss, is_scaled=True)
        self._losses.append(loss)
        carried, self._carried_loss = self._carried_loss, None
        return loss if carried is None else carried + loss

    def _after_step_or_epoch(self, follow_up: Call, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_BY_POSITION, args, strict=False), **kwargs)
        if self._carried_loss is not None:  # the epoch has ended with no step since the resume
            given["tr_loss"].add_(self._carried_loss)
            given.update({name: self._loop.pending.get(name) for name in ("grad_norm", "learning_rate")})
            self._carried_loss = None
        is_step_end, self._is_step_end = self._is_step_end, False
        if is_step_end:
            self._loop.pending = {name: given[name] for name in given.keys() - {"model", "trial", "start_time"}}
            self._step_end()
        control = self.trainer.control
        if control.should_evaluate or control.should_save:
            self._timer.enter(Phase.HOOKS)
        follow_up(*[given.pop(name) for name in _BY_POSITION], **given)
        if self.trainer.control.should_training_stop:
            self._timer.enter(Phase.SCRIPT)  # what follows runs once, so nothing is known of how long it may take

    def _step_end(self) -> None:
        trainer, control = self.trainer, self.trainer.control
        self._step += 1
        self._loop.steps_in_epoch += 1
        self._engine.saver.batch_end(self._rank.now() - self._step_began)
        if not self._is_described:
            self._describe()
        self._logged["step_loss"], self._losses = sum(self._losses[1:], self._losses[0]), []
        self._fits.progress.total_steps = self._fit.step + trainer.state.max_steps - trainer.state.global_step
        self._report(keep=False)
        if self._rehearser:
            self._shorten_for_rehearsal()
        is_last = self._loop.steps_in_epoch == self._steps_an_epoch or control.should_epoch_stop
        at_epoch_end = is_last or control.should_training_stop
        validates = control.should_evaluate or (at_epoch_end and trainer.args.eval_strategy == "epoch")
        # With a checkpoint of ours from before the script's first, a restart never has to go on from the script's.
        will_save = control.should_save or (at_epoch_end and trainer.args.save_strategy == "epoch")
        self._engine.step_end(
            validates=validates,
            pauses=validates or will_save or is_last,
            must_save=(will_save and not self._engine.saver.has_checkpoint)
            or trainer.state.global_step >= trainer.state.max_steps,
        )

    def _describe(self) -> None:
        self._is_described, args = True, self.trainer.args
        of_a_rank = self.trainer._train_batch_size * args.gradient_accumulation_steps
        ranks = self.trainer.get_total_train_batch_size(args) // of_a_rank
        size = self._fits.progress.batch_size = of_a_rank * count_shares(self._fit, self.data.first_batch, ranks)
        self._rank.say(f"training with {self._rank.layout}; the global batch size is {size}")

    def _shorten_for_rehearsal(self) -> None:
        control, steps = self.trainer.control, self._fit.steps_passed + 1
        control.should_epoch_stop |= self._loop.steps_in_epoch >= rehearsal.STEPS_AN_EPOCH
        control.should_evaluate |= steps == rehearsal.STEPS_AN_EPOCH and self.trainer.args.eval_strategy == "steps"
        control.should_training_stop |= steps >= rehearsal.STEPS

    def _end_epoch(self, control: Any) -> None:
        if self._is_in_resumed_epoch:  # the Trainer takes an epoch in which it saw no batch for the end of the data
            control.should_training_stop, self._is_in_resumed_epoch = self._stops, False
        self._fit.checks.note_epoch(self._loop.epoch, self.data.done)
        self._timer.enter(Phase.HOOKS)

    def _evaluate(self, evaluate: Call, *args: Any, **kwargs: Any) -> Any:
        if self._fit.is_restoring:  # eval_on_start
            return {}
        with self._engine.validating():
            return evaluate(*args, **kwargs)

    def _get_evaluation_loader(self, get: Call, eval_dataset: Any = None) -> Any:
        """The Trainer keeps one whose workers are persistent, and so a resume must make it again."""
        key = eval_dataset if isinstance(eval_dataset, str) else "eval"
        if not self.trainer.args.dataloader_persistent_workers or key in self._lasting_loaders() or not self._has_begun:
            return get(eval_dataset)
        with self._engine.making_loaders(f"eval {key}", self._evaluation_roots, 0):
            return get(eval_dataset)

    def _lasting_loaders(self) -> dict[str, Any]:
        return dict(vars(self.trainer).get("_eval_dataloaders", {}))

    def _evaluation_roots(self) -> list[Root]:
        return [Root(f"eval_dataloader[{key!r}]", each, Area.DATA) for key, each in self._lasting_loaders().items()]

    def _save_scripts_checkpoint(self, save: Call, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if not self._fits.store.published:
            self._engine.saver.wait()
        with self._timer.during(Phase.SAVE):
            self._checkpoints.before_saving(trial)
            save(model, trial, *args, **kwargs)
            self._checkpoints.after_saving()

    def note_logged(self, logs: dict[str, Any]) -> None:
        if not self._fit.is_restoring:
            self._logged |= metrics_in(logs)
            self._report(keep=True)

    def _report(self, keep: bool) -> None:
        self._fits.progress.update(self._fit.step, self._logged, keep)


def metrics_in(logs: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's timings are of one attempt only."""
    timings = ("_runtime", "_per_second", "_preparation_time")
    return {name: value for name, value in logs.items() if name != "step" and not name.endswith(timings)}


def _nothing(*_: Any, **__: Any) -> None:
    pass

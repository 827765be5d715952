"""Connect transformers to `TrainerAdapter`, and fit its arguments to the allocation."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs.libraries import versions
from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.huggingface import trainer_roots
from hpcjobs.training.frameworks.huggingface.trainer_adapter import TrainerAdapter, metrics_in, why_unsupported
from hpcjobs.training.rank.among_commands import obstacle
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.resume.fits import fits_of

Call = Callable[..., Any]


def adapt_arguments(rank: Rank, module: ModuleType) -> None:
    @around(module.TrainingArguments, "__post_init__")
    def fit_to_allocation(finish: Call, args: Any) -> None:
        if getattr(args, "enable_jit_checkpoint", False):
            args.enable_jit_checkpoint = False  # it would let the script go on to save a half-trained model
        if not rank.on_gpu:
            args.use_cpu, args.ddp_backend, args.tf32 = not args.deepspeed, None, None
            args.dataloader_pin_memory = False
            if args.fp16 or args.fp16_full_eval:
                rank.notice("This CPU lacks fp16; using 32-bit precision.")
                args.fp16 = args.fp16_full_eval = False
        if rank.config.rehearsal_pass:
            args.output_dir = str(rank.state.outputs / f"{derive(str(args.output_dir)):08x}")
            args.push_to_hub = False
            vars(args).update({"logging_dir": None} if "logging_dir" in vars(args) else {})
            os.environ.pop("TENSORBOARD_LOGGING_DIR", None)
        finish(args)
        if rank.config.rehearsal_pass:
            args.report_to = [name for name in args.report_to if name in ("tensorboard", "wandb")]

    _keep_log_folder(rank, module)


def _keep_log_folder(rank: Rank, module: ModuleType) -> None:
    """TensorBoard's default folder is named after the time and the host, so each attempt would get its own curve."""
    if not hasattr(module, "default_logdir"):  # transformers 5 has moved it
        return
    calls = itertools.count()

    @around(module, "default_logdir")
    def as_in_first_attempt(name: Call) -> str:
        return choose_once(rank.state, Choice.LOGGER_VERSION, module.__name__, "runs", next(calls), value=name())


def adapt_trainer(rank: Rank, module: ModuleType) -> None:
    if mismatch("torch"):  # pytorch.py reports it
        return
    if problem := mismatch("transformers"):
        rank.lower(Reason.TRAINER_UNSUPPORTED, problem=problem)
        return
    fits, trainer_class = fits_of(rank), module.Trainer
    _keep_log_folder(rank, resolve("transformers", "integrations.integration_utils"))
    trainer_roots.install()
    held_back: dict[int, Any] = {}  # the script's `resume_from_checkpoint`, by its trainer

    def problem_with(trainer: Any) -> str | None:
        loops = (name for name in ("_inner_training_loop", "_run_epoch") if hasattr(trainer_class, name))
        if own := [name for name in loops if getattr(type(trainer), name) is not getattr(trainer_class, name)]:
            return f"it has its own {own[0]}"
        return why_unsupported(trainer, rank.world_size) or obstacle(rank)

    @around(trainer_class, "train")
    def hold_back_checkpoint(train: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if TrainerAdapter.current:  # a fit inside another's callback is part of that one's step
            return train(trainer, *args, **kwargs)
        if caution := versions.caution("transformers", resolve("transformers", "__version__")):
            rank.lower(Reason.UNTESTED_LIBRARY, problem=caution)
        if problem := problem_with(trainer):
            rank.decline(type(trainer).__name__, problem)
            return train(trainer, *args, **kwargs)
        given = inspect.signature(train).bind(trainer, *args, **kwargs)
        held_back[id(trainer)] = given.arguments.get("resume_from_checkpoint")
        given.arguments["resume_from_checkpoint"] = None
        try:
            return train(*given.args, **given.kwargs)
        finally:
            del held_back[id(trainer)]

    # With auto_find_batch_size, `train` calls this again after running out of memory. Each call is a fit.
    @around(trainer_class, "_inner_training_loop")
    def as_a_fit(loop: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if TrainerAdapter.current or id(trainer) not in held_back:
            return loop(trainer, *args, **kwargs)
        given = dict(inspect.signature(loop).bind(trainer, *args, **kwargs).arguments)
        given.pop("self")
        return TrainerAdapter(fits, trainer).run(functools.partial(loop, trainer, **given), held_back[id(trainer)])

    @around(trainer_class, "log")
    def report(log: Call, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        log(trainer, logs, *args, **kwargs)
        if TrainerAdapter.current is None:
            fits.progress.update(fits.steps_done, metrics_in(logs), keep=True)
            fits.progress.flush()
        elif TrainerAdapter.current.trainer is trainer:
            TrainerAdapter.current.note_logged(logs)

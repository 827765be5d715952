"""Where a Trainer script keeps its state."""

from collections.abc import Iterator
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.training.resume.unwrapping import class_names
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.walk import Area, Root

# Of the attributes that the Trainer itself assigns, those that hold the script's objects.
_OF_THE_SCRIPT = frozenset(
    "args compute_loss_func compute_metrics data_collator eval_dataset lr_scheduler model "  # noqa: SIM905
    "preprocess_logits_for_metrics train_dataset".split()
)


def install() -> None:
    parts = ("trainer", "trainer_callback", "integrations", "utils.notebook")
    kinds.leave_to_framework(*(f"transformers.{part}" for part in parts))


def roots_of(trainer: Any) -> Iterator[Root]:
    """Yield all but the loader, the model and the optimizer."""
    for name in ("train_dataset", "eval_dataset", "data_collator"):
        if kinds.kind_of(data := getattr(trainer, name)) is not kinds.Kind.VALUE:
            yield Root(name, data, Area.DATA)
    for callback in trainer.callback_handler.callbacks:
        only = None
        if kinds.kind_of(callback) is kinds.Kind.PROCESS:  # of transformers' own, only early stopping counts
            only = frozenset(vars(callback) if "ExportableState" in class_names(callback) else ())
        yield Root(type(callback).__name__, callback, Area.MODEL, only)
    # What a subclass adds is looked into, such as TRL's running metrics and its buffered samples.
    its_own = kinds.assigned_by(resolve("transformers", "Trainer")) - _OF_THE_SCRIPT
    patched = {
        name for name in vars(trainer) if hasattr(type(trainer), name) and callable(getattr(type(trainer), name))
    }
    yield Root("trainer", trainer, Area.MODEL, frozenset(vars(trainer).keys() - its_own - patched))

"""Checkpoints of formats 1 and 4."""

from typing import Any

from hpcjobs import tags

# Format 4 named our functions by their modules, and each as its tag after an underscore.
_MODULES_OF_FORMAT_4 = ("hpcjobs.training.state.kinds", "hpcjobs.training.state.pickling")


def current_name(module: str, name: str) -> tuple[str, str]:
    return (tags.__name__, name.removeprefix("_")) if module in _MODULES_OF_FORMAT_4 else (module, name)


def current_states(states: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return one rank's states under the names that components have now."""
    return {"optimizer_tensors": [], **(_from_format_1(states) if stored_format == 1 else states)}


def _from_format_1(states: dict[str, Any]) -> dict[str, Any]:
    loop_state = dict(states["rank"])
    made = {
        stage: {"epoch": int(max(epoch, 0)), "counts_from": epoch, "state": None, "has_started": epoch > 0}
        for stage, epoch in states["loader_epochs"].items()
    }
    session = {name: states[name] for name in ("seed", "steps_passed", "validation_seconds")}
    return {
        "session": {**session, "code_version": None},
        "rng": loop_state.pop("generators"),
        "loop_state": loop_state,
        "loaders": {"made": made, "older": states["attributes_at_reload"]},
        "training_data": states["batches"],
        "validation_data": {"workers": [], "older": states["validation_data"]},
        "parameter_groups": {"groups": states["parameter_groups"], "replaced": False},
        "older_attributes": states["attributes"],
        "epoch_hooks": states["attributes"]["unsaved"],
        "script_checkpoints": {"older": loop_state["checkpoint_callbacks"]},
        "loggers": states.get("curves"),
        "as_built": states["as_built"],
        **dict.fromkeys(("weights", "schedules", "optimizers", "structure", "script_state")),
    }

"""A checkpoint is the framework's own, with one more key. That holds each rank's packed state, by component."""

from pathlib import Path
from typing import Any

from hpcjobs.errors import HpcjobsError

KEY = "hpcjobs"
FORMAT = 5
OURS_IN_A_FOLDER = "hpcjobs.pt"  # beside DeepSpeed's shards, where the framework has no checkpoint of its own


def check_readable(content: dict[str, Any], path: Path) -> None:
    if content[KEY]["format"] > FORMAT:
        raise HpcjobsError(f"{path} was saved by a newer hpcjobs; upgrade to resume from it.")


def migrated(states: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return one rank's states under the names that components have now."""
    states = states if stored_format >= 2 else _from_format_1(states)
    return {"optimizer_tensors": [], **(states if stored_format >= 3 else _from_format_2(states))}


def _from_format_2(states: dict[str, Any]) -> dict[str, Any]:
    made = {
        stage: {"epoch": int(max(epoch, 0)), "counts_from": epoch, "state": None, "has_started": epoch > 0}
        for stage, epoch in states["loaders"]["epochs"].items()
    }
    return {
        **states,
        "session": {**states["session"], "code_version": None},
        "loaders": {"made": made, "older": states["loaders"]["script_state"]},
        "validation_data": {"workers": [], "older": states["validation_data"]},
        "parameter_groups": {"groups": states["parameter_groups"], "replaced": False},
        "optimizers": None,
        "structure": None,
        "script_state": None,
        "older_attributes": states["script_state"],
        "script_checkpoints": {"older": states["loop_state"]["checkpoint_callbacks"]},
    }


def _from_format_1(states: dict[str, Any]) -> dict[str, Any]:
    loop_state = dict(states["rank"])
    return {
        "session": {name: states[name] for name in ("seed", "steps_passed", "validation_seconds")},
        "rng": loop_state.pop("generators"),
        "loop_state": loop_state,
        "loaders": {"epochs": states["loader_epochs"], "script_state": states["attributes_at_reload"]},
        "training_data": states["batches"],
        "script_state": states["attributes"],
        "epoch_hooks": states["attributes"]["unsaved"],
        "loggers": states.get("curves"),
        **{name: states[name] for name in ("parameter_groups", "validation_data", "as_built")},
        **dict.fromkeys(("weights", "schedules")),
    }

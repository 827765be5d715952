"""A checkpoint is the framework's own, with one more key. That holds each rank's packed state, by component."""

from pathlib import Path
from typing import Any

from hpcjobs.errors import HpcjobsError

KEY = "hpcjobs"
FORMAT = 2


def check_readable(content: dict[str, Any], path: Path) -> None:
    if content[KEY]["format"] > FORMAT:
        raise HpcjobsError(f"{path} was saved by a newer hpcjobs; upgrade to resume from it.")


def migrated(states: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return one rank's states under the names that components have now."""
    if stored_format >= 2:
        return states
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
        **dict.fromkeys(("weights", "schedules", "best_files")),
    }

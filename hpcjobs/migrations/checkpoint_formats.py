"""Checkpoints of formats 1 and 4. `lightning_1.py` has what needs the script's own objects."""

from typing import Any

from hpcjobs import tags

State = dict[str, Any]
# Format 4 named our functions by their modules, and each as its tag after an underscore.
_MODULES_OF_FORMAT_4 = ("hpcjobs.training.state.kinds", "hpcjobs.training.state.pickling")


def current_name(module: str, name: str) -> tuple[str, str]:
    return (tags.__name__, name.removeprefix("_")) if module in _MODULES_OF_FORMAT_4 else (module, name)


def current_content(content: State, key: str) -> State:
    """Return a checkpoint with all that ours holds under `key` now. In older formats each adapter has only some."""
    if (ours := content[key])["format"] < 5:
        step = content["global_step"] + ours.get("uncounted_steps", 0)
        empty = ("gradients", "true_weights", "unchanged", "tensors", "new_weights", "own_gradients")
        content[key] = {"step": step, **{name: {} for name in empty}, **ours}
    return content


def current_states(states: State, stored_format: int) -> State:
    """Return one rank's states in the form that they have now."""
    if stored_format == 1:
        states = _format_4_from_1(states)
    return _format_5_from_4(states) if stored_format < 5 else states


def _format_5_from_4(states: State) -> State:
    counters, structure = dict(states["loop_state"]), dict(states["structure"] or {})
    if "as_built" in states:  # Lightning
        optimizers, syncs = states["parameter_groups"], counters.pop("syncs_next")
        model = {name: counters.pop(name) for name in ("in_eval_mode", "frozen", "buffers")}
        model |= {"shards": states["weights"] or {}, "hparams": states["as_built"]["hparams"]}
        model["syncs_next"] = [] if syncs is None else [syncs]
    else:
        optimizers = {"groups": states["optimizers"], "replaced": False}
        model = {**states["weights"], "in_eval_mode": None, "shards": {}, "hparams": {}}
        for name, value in list(structure.items()):
            if isinstance(value, tuple) and isinstance(value[0], tuple):  # an optimizer's
                structure[name], structure[f"{name}.state"] = value
            elif value == []:  # no gradients, of which DeepSpeed has no fingerprint now
                del structure[name]
    return {
        **{name: states.get(name) for name in ("script_state", "training_data", "rng", "format_1")},
        "fit": {"lowered": {}, **states["session"]},
        "optimizers": {**optimizers, "tensors": states.get("optimizer_tensors", [])},
        "loaders": states.get("loaders", {}).get("made", {}),
        "validation_workers": states.get("validation_data", {}).get("workers", []),
        "model": model,
        "epoch_start": counters.pop("at_epoch_start", None),
        "counters": {"break": None, **counters},
        "script_checkpoints": states.get("script_checkpoints", {"files": {}}),
        "curves": states["loggers"],
        "structure": structure,
    }


def _format_4_from_1(states: State) -> State:
    loop_state = dict(states["rank"])
    made = {
        stage: {"epoch": int(max(epoch, 0)), "counts_from": epoch, "state": None, "has_started": epoch > 0}
        for stage, epoch in states["loader_epochs"].items()
    }
    session = {name: states[name] for name in ("seed", "steps_passed", "validation_seconds")}
    return {
        "format_1": states,
        "session": {**session, "code_version": None},
        "rng": loop_state.pop("generators"),
        "loop_state": loop_state,
        "loaders": {"made": made},
        "training_data": states["batches"],
        "parameter_groups": {"groups": states["parameter_groups"], "replaced": False},
        "script_checkpoints": {"callbacks": [], "files": {}},
        "loggers": states.get("curves"),
        "as_built": states["as_built"],
        **dict.fromkeys(("weights", "structure", "script_state")),
    }

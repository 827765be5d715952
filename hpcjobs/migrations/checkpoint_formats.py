"""Checkpoints of formats 1 and 4. `lightning_1.py` has what needs the script's own objects."""

import marshal
import pickle
import re
from collections.abc import Container
from typing import Any

from hpcjobs import tags
from hpcjobs.object_paths import extended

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
        content[key]["unchanged"] = dict.fromkeys(content[key]["unchanged"])  # their checksums were of another kind
    return content


def current_states(states: State, stored_format: int) -> State:
    """Return one rank's states in the form that they have now."""
    if stored_format == 1:
        states = _format_4_from_1(states)
    return _format_5_from_4(states) if stored_format < 5 else states


def _format_5_from_4(states: State) -> State:
    counters = dict(states["loop_state"])
    if "as_built" in states:  # Lightning
        optimizers, syncs = states["parameter_groups"], counters.pop("syncs_next")
        model = {name: counters.pop(name) for name in ("in_eval_mode", "frozen", "buffers")}
        model |= {"shards": states["weights"] or {}, "hparams": states["as_built"]["hparams"]}
        model["syncs_next"] = [] if syncs is None else [syncs]
    else:
        optimizers = {"groups": states["optimizers"], "replaced": False}
        model = {**states["weights"], "in_eval_mode": None, "shards": {}, "hparams": {}}
    loaders, start = states.get("loaders", {}).get("made", {}), counters.pop("at_epoch_start", None)
    return {
        **{name: states.get(name) for name in ("script_state", "training_data", "format_1")},
        "rng": _generators(states["rng"]),
        "fit": {"lowered": {}, **states["session"]},
        "optimizers": {**optimizers, "tensors": states.get("optimizer_tensors", [])},
        "loaders": {stage: {**made, "rng": {}, "weights": {}} for stage, made in loaders.items()},
        "model": model,
        "epoch_start": start and {"state": start["state"], "rng": _generators(start["rng"]), "weights": {}},
        "counters": {"break": None, **counters},
        "script_checkpoints": states.get("script_checkpoints", {"files": {}}),
        "curves": states["loggers"],
        "own_files": None,
        "structure": {},  # it had samples of the weights
    }


def _generators(states: State) -> State:
    tensors = {name: states[name].cpu().numpy().tobytes() for name in states.keys() & {"torch", "gpu"}}
    return {"python": marshal.dumps(states["python"], 2), "numpy": pickle.dumps(states["numpy"]), **tensors}


def current_snapshot(snapshot: State, known: Container[str]) -> None:
    """Bring a state of the script's up to date, but for its pickle. `known` are the names of this process's objects.

    Its fingerprints were samples, and are dropped. It may be converted again, when more objects have names.
    """
    stored = snapshot.setdefault("as_stored", {"places": snapshot["places"], "unsaved": snapshot["unsaved"]})
    snapshot["places"] = [((current_object_name(name, known), key), *rest) for (name, key), *rest in stored["places"]]
    snapshot["unsaved"] = {
        (current_object_name(name, known), key): {**each, "fingerprint": None}
        for (name, key), each in stored["unsaved"].items()
    }
    snapshot |= {"fingerprints": {}, "built": [], "drawn": [], "hooks": None, "doors": {}, "modules": [], "moved": {}}
    snapshot["has_generators"] = False


def current_object_name(name: str, known: Container[str]) -> str:
    """Paths were not shortened, and a second object with the same path was numbered by all that came before it."""
    stage, _, path = name.partition(":")
    if name in known:
        return name
    second, third = (f"{stage}:{extended('', re.sub('#[0-9]+', number, path))}" for number in ("#2", "#3"))
    return second if second in known and (third == second or third not in known) else name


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

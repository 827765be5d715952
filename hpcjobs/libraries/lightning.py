"""Tell Lightning's objects apart without importing it. `lightning` and `pytorch_lightning` have distinct classes."""

import functools
from typing import Any


def package_of(thing: Any) -> str:
    """Return the Lightning package that an object's class comes or descends from, if any."""
    for ancestor in type(thing).__mro__:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            if ancestor.__module__.startswith(f"{package}."):
                return package
    return ""


def is_a(thing: Any, *class_names: str) -> bool:
    """isinstance by name, for Lightning's classes in either package and any version."""
    return not _lightnings_ancestors(type(thing)).isdisjoint(class_names)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _lightnings_ancestors(cls: type) -> set[str]:
    return {each.__name__ for each in cls.__mro__ if each.__module__.startswith(("lightning", "pytorch_lightning"))}


def scripts_callbacks(trainer: Any) -> dict[int, Any]:
    """Return the callbacks that are not Lightning's own, by their place among those that the script can see."""
    theirs = (callback for callback in trainer.callbacks if not type(callback).__module__.startswith("hpcjobs."))
    lightnings = ("lightning.", "pytorch_lightning.")
    return {place: each for place, each in enumerate(theirs) if not type(each).__module__.startswith(lightnings)}


def holders_of(trainer: Any) -> dict[str, Any]:
    """Return the model's modules, the script's callbacks and its data module, by name."""
    holders: dict[str, Any] = {f"model.{name}": module for name, module in trainer.lightning_module.named_modules()}
    holders |= {f"{type(callback).__name__}{place}": callback for place, callback in scripts_callbacks(trainer).items()}
    return holders | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})

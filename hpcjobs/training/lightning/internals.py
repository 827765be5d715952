"""Reach into whichever Lightning package a script uses."""

import importlib
from typing import Any


def internal(package: str, path: str) -> Any:
    """Return, for example, `loops.fit_loop._FitLoop` of the given package."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}".rstrip(".")), name)


def package_of(thing: Any) -> str:
    """Return the Lightning package that an object's class comes or descends from, if any."""
    for ancestor in type(thing).__mro__:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            if ancestor.__module__.startswith(f"{package}."):
                return package
    return ""


def is_a(thing: Any, *class_names: str) -> bool:
    """isinstance by name, for Lightning's classes in either package and any version."""
    return any(
        ancestor.__name__ in class_names and ancestor.__module__.startswith(("lightning", "pytorch_lightning"))
        for ancestor in type(thing).__mro__
    )


def is_lightnings_own(thing: Any) -> bool:
    return type(thing).__module__.startswith(("lightning.", "pytorch_lightning."))

"""The keys of `hydra.launcher`."""

from collections.abc import Mapping
from typing import Any

from hpcjobs.errors import InputError
from hpcjobs.spec.options import OPTIONS

# Hydra's command line says what runs, and the rest is for job files and site profiles.
_NOT_FOR_HYDRA = ("script", "module", "args", "params", "inputs", "description", "clusters", "required")


def launcher_config(target: str) -> dict[str, Any]:
    settings: dict[str, Any] = {name: {} if each.shape is dict else None for name, each in OPTIONS.items()}
    own = {"_target_": target, "wait": None, "local": False}
    return own | {name: default for name, default in settings.items() if name not in _NOT_FOR_HYDRA}


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in config.items() if name not in ("_target_", "wait", "local")}
    for name in settings:
        if name not in OPTIONS or name in _NOT_FOR_HYDRA:
            raise InputError(f"hydra.launcher.{name} is not a setting; `--cfg hydra -p hydra.launcher` lists them.")
        # Hydra has read 12:00:00 as a number of seconds, which cannot be told from a number of minutes.
        if name in ("time", "max_total_time") and isinstance(settings[name], int):
            raise InputError(f"hydra.launcher.{name} needs a unit, like 90m or 12h, or quotes, like '12:00:00'.")
    return settings

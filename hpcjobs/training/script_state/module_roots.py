"""The roots that every script has: its own modules, the environment, and the globals of libraries that it uses."""

import contextlib
import functools
import importlib.machinery
import os
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from hpcjobs.libraries.patching import temporarily
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.kinds import is_a, is_scripts_module
from hpcjobs.training.script_state.walk import Area, Root
from hpcjobs.training.values import rng

# Their globals are settings, registries and caches, which each process fills again. Only their generators are kept.
_EXAMINED = sys.stdlib_module_names | frozenset(
    """accelerate datasets deepspeed hpcjobs huggingface_hub hydra lightning lightning_fabric litdata matplotlib numpy
    omegaconf pandas peft PIL pytorch_lightning rich safetensors tensorboard tokenizers torch torchdata torchmetrics
    tqdm transformers trl wandb webdataset yaml""".split()  # noqa: SIM905
)
# Of a library with more modules, only those count of which the script holds something.
_MOST_MODULES = 30
_CODE = (types.ModuleType, types.FunctionType, type)


def scripts_modules() -> list[Root]:
    names = sorted(name for name in list(sys.modules) if is_scripts_module(name) and name != "__mp_main__")
    return [Root(name, sys.modules[name], Area.GLOBAL) for name in names if name in sys.modules]


def scripts_files() -> list[str]:
    return [path for root in scripts_modules() if str(path := vars(root.value).get("__file__")).endswith(".py")]


def libraries_globals(scripts: list[Root]) -> list[Root]:
    modules = {name: each for name, each in sorted(sys.modules.copy().items()) if type(each) is types.ModuleType}
    by_package = defaultdict(list)
    for name in modules:
        by_package[name.partition(".")[0]].append(name)
    held = (each for root in scripts for each in list(vars(root.value).values()) if is_a(each, _CODE))
    used = {str(each.__name__ if is_a(each, types.ModuleType) else each.__module__) for each in held}
    used = {name for name in used if name.partition(".")[0] not in _EXAMINED}
    used.update(*(names for name in used if len(names := by_package[name.partition(".")[0]]) <= _MOST_MODULES))
    roots = []
    for name, module in modules.items():
        if name in used:
            only = {key for key, each in kinds.attributes(module).items() if not is_a(each, _CODE)}
        else:
            only = generators_in(module).keys() if name.partition(".")[0] not in sys.stdlib_module_names else set()  # type: ignore[assignment]
        if only and not is_scripts_module(name) and not name.startswith("numpy.random"):
            roots.append(Root(name, module, Area.LIBRARY, frozenset(only)))
    return roots


@functools.lru_cache(4096)
def _is_a_generator(cls: type) -> bool:
    return issubclass(cls, rng.GENERATOR_TYPES)


def generators_in(module: types.ModuleType) -> dict[str, Any]:
    held = vars(module).copy()
    if not any(map(_is_a_generator, set(map(type, held.values())))):
        return {}
    return {name: each for name, each in held.items() if rng.is_generator(each)}


@contextlib.contextmanager
def noting_imports(note: Callable[[Root], None]) -> Iterator[None]:
    """For the script's modules that it imports only during training."""
    loader, execute = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.exec_module

    def execute_and_note(self: Any, module: types.ModuleType) -> None:
        execute(self, module)
        if sys.modules.get(module.__name__) is module and is_scripts_module(module.__name__):
            note(Root(module.__name__, module, Area.GLOBAL))

    with temporarily(loader, "exec_module", execute_and_note):
        yield


class Environment:
    """The variables that are set or removed during training. Libraries' ports and folders are this process's own."""

    def __init__(self) -> None:
        self._set = types.SimpleNamespace()
        self.root = Root("os.environ", self._set, Area.GLOBAL)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        def note(change: Callable[..., None], environment: Any, name: Any, value: Any = None) -> None:
            change(environment, name) if value is None else change(environment, name, value)
            frame: Any = sys._getframe(2)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if environment is os.environ and frame.f_globals.get("__name__", "").partition(".")[0] not in _EXAMINED:
                vars(self._set)[name] = value

        cls: Any = type(os.environ)
        put, remove = cls.__setitem__, cls.__delitem__
        with (
            temporarily(cls, "__setitem__", lambda *args: note(put, *args)),
            temporarily(cls, "__delitem__", lambda *args: note(remove, *args)),
        ):
            yield

    def apply(self) -> None:
        for name, value in vars(self._set).copy().items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

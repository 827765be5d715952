"""A Lightning callback of ours, for the hooks that are public."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of
from hpcjobs.training.frameworks.lightning.types import Trainer


@contextlib.contextmanager
def callback(trainer: Trainer, **hooks: Callable[..., None]) -> Iterator[None]:
    """Call each function as the hook of that name, without the arguments `trainer` and `pl_module`."""

    def as_method(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda _self, _trainer, _module, *args, **kwargs: hook(*args, **kwargs)

    base = resolve(package_of(trainer), "Callback")
    members: dict[str, Any] = {name: as_method(hook) for name, hook in hooks.items()}
    # A script may copy or pickle the Trainer's callbacks.
    members |= {"__module__": __name__, "__reduce__": lambda _: (base, ())}
    ours = type("Hpcjobs", (base,), members)()
    # Scripts look for their own callback at the start of the list, and for ModelCheckpoint at its end.
    trainer.callbacks.insert(max(len(trainer.callbacks) - 1, 1), ours)
    try:
        yield
    finally:
        trainer.callbacks[:] = [each for each in trainer.callbacks if each is not ours]

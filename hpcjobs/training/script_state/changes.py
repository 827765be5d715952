"""Tell whether an array, a large container or a compiled object has changed. All of it is read each time."""

from typing import Any

import torch

from hpcjobs.debug import ignoring
from hpcjobs.training.script_state import known_types
from hpcjobs.training.script_state.digests import PLAIN, Names, Reading
from hpcjobs.training.script_state.kinds import Kind, gradient_of


class Watch:
    def __init__(self, value: Any, kind: Kind, names: Names) -> None:
        self._names, self._is_quick = names, kind is not Kind.RUNNING and not isinstance(value, set | frozenset)
        reading = Reading(value, names, self._is_quick)
        self.as_built, self.bytes, self.doors = reading.digest, reading.bytes, reading.doors
        if reading.has_failed and kind is not Kind.RUNNING:
            self.doors.append("a compiled object")
        self._gradient = _gradient_of(value)
        is_flat = type(value) in (list, tuple) and PLAIN.issuperset(map(type, value))
        self._copy = value[:] if is_flat else None  # comparing with it goes by identity first, which is quick
        self._is_immutable = known_types.is_immutable(type(value)) or (is_flat and type(value) is tuple)
        self.is_constant = self._is_immutable or bool(self.doors)  # as far as can be seen

    def digest(self, value: Any) -> str:
        return self.as_built if self._is_immutable else Reading(value, self._names, self._is_quick).digest

    def has_changed(self, value: Any) -> bool:
        if self._copy is None:
            return _gradient_of(value) != self._gradient or self.digest(value) != self.as_built
        with ignoring(RuntimeError, ValueError):  # an item has become an array
            return not self._is_immutable and value != self._copy
        return True


def _gradient_of(value: Any) -> tuple[bool, bool]:
    trains, gradient = gradient_of(value) if isinstance(value, torch.Tensor) else (False, None)
    return trains, gradient is None

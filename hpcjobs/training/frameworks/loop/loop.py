"""What `hpcjobs.context().loop(...)` returns. Outside hpcjobs it only iterates."""

from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from hpcjobs.errors import HpcjobsError
from hpcjobs.training.rank.rank import Rank

if TYPE_CHECKING:
    from hpcjobs.training.frameworks.loop.loop_adapter import LoopAdapter

T = TypeVar("T")


class _Iterable(Generic[T]):
    """It has a length where what it stands for has one, as tqdm asks for that."""

    def __init__(self, of: Iterable[Any], iterate: Any) -> None:
        self._of, self._iterate = of, iterate

    def __iter__(self) -> Iterator[T]:
        return iter(self._iterate())

    def __len__(self) -> int:
        if not isinstance(self._of, Sized):
            raise TypeError(f"{type(self._of).__name__} has no length")
        return len(self._of)

    def __bool__(self) -> bool:
        return True


class Loop:
    """Iterate over `steps`, inside `epochs` or by itself. hpcjobs then saves, stops and resumes between two steps."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = objects
        self._fit: LoopAdapter | None = None

    def epochs(self, count: int | range) -> Iterable[int]:
        """Yield 0 to `count` - 1. After a resume it begins with the epoch that was interrupted."""
        epochs = range(count) if isinstance(count, int) else count
        if not isinstance(epochs, range):
            raise HpcjobsError(f"loop.epochs takes a number or a range, not {type(count).__name__}.")
        return _Iterable(epochs, lambda: fit.epochs(epochs) if (fit := self._new_fit()) else epochs)

    @overload
    def steps(self, batches: int) -> Iterable[int]: ...

    @overload
    def steps(self, batches: Iterable[T]) -> Iterable[T]: ...

    def steps(self, batches: int | Iterable[Any]) -> Iterable[Any]:
        """Yield a loader's batches, or that many step numbers. After a resume it begins with the first that is new."""
        given = range(batches) if isinstance(batches, int) else batches

        def iterate() -> Iterable[Any]:
            fit = self._fit if self._fit and self._fit.is_in_an_epoch else self._new_fit()
            return fit.steps(given) if fit else given

        return _Iterable(given, iterate)

    def log(self, **metrics: Any) -> None:
        """Show these numbers in `status` and `report`. A tensor is read later, so no step waits for the device."""
        if self._fit:
            self._fit.log(metrics)

    def _new_fit(self) -> "LoopAdapter | None":
        if Rank.current:
            from hpcjobs.training.frameworks.loop.loop_adapter import new_fit

            self._fit = new_fit(Rank.current, self._objects)
        return self._fit

"""Every iterator of a DataLoader has a record, from which another process can open one at the same place.

Nothing here draws a random number, or changes when the loader does. The script gets torch's own iterator.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from hpcjobs.libraries.patching import around
from hpcjobs.tags import tagged
from hpcjobs.training.loaders.draws import Draws, has_gaps
from hpcjobs.training.loaders.workers import NoIndex, Workers, digest_of_next
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.digests import Reading
from hpcjobs.training.script_state.kinds import ABSENT, Kind, is_a, kind_of
from hpcjobs.training.script_state.running import RECORD
from hpcjobs.training.script_state.walk import MOST_ITEMS, parts_of

# Where an iterator is. Any key may be missing.
#   position  the batches given out       first    the one that worker 0 began with
#   draws     the sampler's               iters    how often torch asked the sampler for an iterator
#   workers   their generators            seed     the state from which their seed was drawn
#   is_new    whether the iterator was made for this pass, which draws that seed
Place = dict[str, Any]
Contents = list[tuple[Any, Any]]  # objects, each with what it held at some time
_END: Any = object()
_LARGEST_COPY = 1 << 20  # bytes

# What a loader inside a stream is to begin its next pass with.
presets: "weakref.WeakKeyDictionary[DataLoader, Place]" = weakref.WeakKeyDictionary()


class _Training:
    is_loading = False


class NotForWorkers:
    """A spawned worker is sent all that its data set refers to, which may be the Trainer. It has no use for ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class _Generator(NotForWorkers, torch.Generator):
    """torch's own does not survive being sent."""


@functools.cache
def install() -> None:
    @around(DataLoader, "__iter__")
    def with_a_record(begin: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        if get_worker_info():
            return begin(loader)
        return iterate(loader, lambda: begin(loader), presets.pop(loader, {}) if presets else {})


@contextlib.contextmanager
def for_training() -> Iterator[None]:
    """A training loader goes back through whole states of the script, so its record needs no copies of its parts."""
    before, _Training.is_loading = _Training.is_loading, True
    try:
        yield
    finally:
        _Training.is_loading = before


def record_of(iterator: Any) -> "Record | None":
    return getattr(iterator, RECORD, None)


def iterate(loader: DataLoader, begin: Callable[[], Any], place: Place, draws: Draws | None = None) -> Any:
    """`begin` is the loader's own way to begin a pass."""
    lasting = record_of(loader._iterator) if loader.persistent_workers else None
    record = lasting or Record(loader)
    record.begin_pass(place, draws or Draws(place.get("draws")))
    with (
        contextlib.nullcontext()
        if lasting
        else record.standing_in(loader, has_its_seed=bool(place.keys() & {"seed", "position"}))
    ):
        iterator = begin()
    vars(iterator)[RECORD] = record
    record.finish_beginning(iterator)
    return iterator


def iterate_for_training(loader: DataLoader, place: Place, draws: Draws) -> Any:
    # Asked for its state, as Accelerate does at once, torchdata's loader makes the iterator of its first pass ahead.
    is_made = vars(loader).get("_initial_iter_for_state_dict")
    if (is_made and place.get("iters")) or (loader.persistent_workers and not record_of(loader._iterator)):
        vars(loader).update(_iterator=None, _initial_iter_for_state_dict=(is_made := False))
    with for_training():
        iterator = iterate(loader, functools.partial(inspect.unwrap(type(loader).__iter__), loader), place, draws)
    return dropping(iterator, place.get("position", 0)) if is_made else iterator


class Pass:
    """One pass of a loader. A map-style one has its sampler's indices drawn through this."""

    has_ended = False

    def __init__(self, record: "Record", place: Place, draws: Draws, order: list[Contents] | None) -> None:
        self._workers, self._sampler, self.draws, self.order = record.workers, record.sampler, draws, order
        self.seed, self._iters, self._is_new = (
            record.seed,
            0,
            place.get("is_new", "position" not in place and record.passes == 1),
        )
        self.start = int(place.get("position", 0)) if self._sampler is not None else 0
        self._first = place.get("first", self.start)
        states, count = place.get("workers"), self._workers.count if self._workers else 0
        self._number = self._workers.begin_pass(states if _fit(states, count) else None) if self._workers else 0
        self.turns_left_out = (self.start - self._first) % (count or 1)

    def place(self, position: int) -> Place:
        states = None
        if workers := self._workers:
            turns = (
                range(self.start + (worker + self._first - self.start) % workers.count, position, workers.count)
                for worker in range(workers.count)
            )
            states = workers.states(self._number, [len(each) * (self._sampler is not None) for each in turns])
        where = {"position": position, "first": self._first, "iters": self._iters, "is_new": self._is_new}
        return {**where, "draws": self.draws.saved(), "workers": states, "seed": self.seed}

    def indices(self) -> Iterator[Any]:
        self._iters += 1
        return self._drawn(self.draws.call(iter, self._sampler))

    def indices_from_start(self, iters: int, draw_seed: Callable[[], None]) -> Iterator[Any]:
        sampler = self._sampler
        for number in range(iters):
            indices = self.indices()
            if number == 0 and self._is_new:
                draw_seed()
        if not (self.start and type(sampler) is BatchSampler and _draws_only_at_start(sampler)):
            return dropping(indices, self.start)
        self._note_order()  # skipping bare indices is quicker than gathering them into batches first
        rest = self.draws.call(lambda: dropping(iter(sampler.sampler), self.start * sampler.batch_size))
        return iter(BatchSampler(rest, sampler.batch_size, sampler.drop_last))

    def _drawn(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._note_order()
        draws_once = _draws_only_at_start(self._sampler)
        while (index := self.draws.call(next, indices, _END)) is not _END:
            yield index
            if draws_once:
                yield from indices
                return

    def _note_order(self) -> None:
        """A sampler mostly begins its work only now, and the script may have set its epoch meanwhile."""
        if self.order and len(self.order) == 1:
            self.order.append(_contents(part for part, _ in self.order[0]))


class Record(NotForWorkers):
    """It lasts as long as the iterator, and stands in for the sampler there."""

    current: Pass

    def __init__(self, loader: DataLoader) -> None:
        # Such a loader holds its iterator, and a cycle would keep the workers alive.
        self._loader = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.sampler: Any = None if isinstance(loader.dataset, IterableDataset) else getattr(loader, self._slot)
        self.workers = Workers(loader) if loader.num_workers else None
        self._own_generator, self._generator = loader.generator, loader.generator or _default_generator()
        self.seed: Any = None
        self.passes = 0
        self._prepared: Iterator[Any] | None = None
        parts = parts_of([loader.dataset, loader.collate_fn]) if self.workers and not _Training.is_loading else []
        self._at_fork, self._not_kept = (
            _contents(filter(_is_small, parts)),
            list(itertools.filterfalse(_is_small, parts)),
        )

    @contextlib.contextmanager
    def standing_in(self, loader: DataLoader, has_its_seed: bool) -> Iterator[None]:
        attributes, ours = vars(loader), dict[str, Any]()  # DataLoader forbids plain assignment
        if self.workers:
            ours["worker_init_fn"] = self.workers.start
        if has_its_seed:
            ours["generator"] = generator = _Generator(self._generator.device)
            if self.seed is not None:
                generator.manual_seed(self.seed) if type(self.seed) is int else generator.set_state(self.seed)
        if self.sampler is not None:
            ours[self._slot] = self
        else:
            self._note_seed()
        theirs = {name: attributes[name] for name in ours}
        attributes.update(ours)
        try:
            yield
        finally:
            attributes.update(theirs)

    def _note_seed(self) -> None:
        if self.seed is None and self.workers:
            self.seed = self._generator.get_state()

    def _draw_seed(self) -> None:
        self._note_seed()
        draw_seed(self._generator)

    def begin_pass(self, place: Place, draws: Draws) -> None:
        loader, order = self._loader(), None
        if loader is not None and self.sampler is not None and not _Training.is_loading:
            order = [_contents(parts_of([self.sampler, self._own_generator], [loader.dataset]))]
        self.passes += 1
        self.seed = place.get("seed") if self.seed is None else self.seed
        self.current = Pass(self, place, draws, order)
        if self.sampler is not None and "position" in place:
            indices = self.current.indices_from_start(place["iters"], self._draw_seed) if place["iters"] else iter(())
            self._prepared = itertools.chain([NoIndex] * self.current.turns_left_out, indices)

    def finish_beginning(self, iterator: Any) -> None:
        self._prepared, self.current.seed = None, self.seed
        dropping(iterator, self.current.turns_left_out)

    def __iter__(self) -> Iterator[Any]:
        indices = self._prepared or self.current.indices()
        self._note_seed()  # torch draws it next
        return itertools.chain(indices, iter(functools.partial(setattr, self.current, "has_ended", True), None))

    def __len__(self) -> int:
        return len(self.sampler)

    def __bool__(self) -> bool:
        return True

    def state_for_script(self, iterator: Any) -> "SideIterator | None":
        """For an iterator that the script reads by itself. Return None if its place cannot be found again."""
        loader, current = self._loader(), self.current
        if loader is None or has_gaps(current.draws.saved()) or (self.sampler is not None and not current.order):
            return None
        if any(is_a(part, Iterator) for part, _ in (current.order or [[]])[0]):
            return None  # the sampler's own place is put back, so it cannot be drawn again
        place = current.place(current.start - current.turns_left_out + iterator._num_yielded)
        if current.has_ended and not self.workers:  # a sampler may draw as it ends, and must not do so twice
            place["iters"] = 0
        stream = iterator._dataset_fetcher.dataset_iter if self.sampler is None and not self.workers else None
        upcoming = digest_of_next(iterator) if self.workers else None
        order = [_that_differ(each) for each in current.order or ()]
        return SideIterator(loader, place, order, _that_differ(self._at_fork), self._not_kept, stream, upcoming)


@tagged("SideIterator")
class SideIterator(NamedTuple):
    loader: DataLoader
    place: Place
    order: list[Contents]  # how the sampler differed when it was asked for an iterator, and for its first index
    at_fork: Contents  # how the data set differed when the workers got their copies
    not_kept: list[Any]  # its parts that are too large for that
    stream: Any  # the data set's own iterator, if there are no workers
    upcoming: str | None = None  # the digest of the batch that the workers had made next

    def open_at_start(self, iterator: Any) -> None:
        """For a new one, from which a generator is about to read on its way to a `yield`."""
        if RECORD not in vars(iterator):
            vars(self.loader)["_iterator"] = None
            iterate(self.loader, lambda: iterator.__init__(self.loader) or iterator, {})

    def open_in(self, iterator: Any, replay: Any) -> list[str]:
        """It must be the same object, as the script may hold it. Return why it is not in its place, if so."""

        def differs() -> bool:
            return self.upcoming is not None and digest_of_next(iterator) not in (None, self.upcoming)

        is_a_stream, position = isinstance(self.loader.dataset, IterableDataset), self.place["position"]
        is_in_time = self._open(iterator, self.place, position * (is_a_stream and self.stream is None), replay)
        if is_in_time and not is_a_stream and differs():  # the workers keep more than their generators
            from_start = {**self.place, "position": 0, "first": 0, "workers": None}
            if not (self._open(iterator, from_start, position, replay) and not differs()):
                self._open(iterator, self.place, 0, replay)
        return ["replay_too_slow"] if not is_in_time else ["data_differs"] if differs() else []

    def _open(self, iterator: Any, place: Place, to_drop: int, replay: Any) -> bool:
        loader, draws = self.loader, Draws(self.place["draws"])
        parts = [part for part in parts_of([loader]) if part is not loader]
        now = _contents([*filter(_is_small, parts), *(part for each in self.order for part, _ in each)])
        getattr(iterator, "_shutdown_workers", lambda: None)()
        vars(iterator).clear()
        vars(iterator)["_shutdown"], vars(loader)["_iterator"] = True, None
        _put(self.at_fork)
        _put(self.order[0] if self.order else [])
        if later := self.order[1:]:
            draws.before_call[self.place["iters"]] = lambda: _put([*_of(now, self.order[0]), *later[0]])
        try:
            iterate(loader, lambda: iterator.__init__(loader) or iterator, place, draws)
            if self.stream is not None:
                iterator._dataset_fetcher.dataset_iter, iterator._num_yielded = self.stream, self.place["position"]
            replay.expect(to_drop)
            is_in_time = all(replay.passed_a_batch() for _ in itertools.islice(iterator, to_drop))
        finally:
            _put(now)
        vars(loader)["_iterator"] = iterator if loader.persistent_workers else None
        return is_in_time


def _default_generator() -> torch.Generator:
    device = torch.empty(()).device  # the script may have set another default
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def draw_seed(generator: torch.Generator | None) -> None:
    """As torch does for a new iterator's workers, whether it has any or not."""
    torch.empty((), dtype=torch.int64, device=generator.device if generator else None).random_(generator=generator)


def _fit(states: Any, count: int) -> bool:
    return type(states) is int or len(states or ()) == count


def dropping(items: Iterator[Any], count: int) -> Iterator[Any]:
    next(itertools.islice(items, count, count), None)
    return items


def _draws_only_at_start(sampler: Any) -> bool:
    """Return whether it is made of torch's own samplers, which leave the global streams alone after one index."""
    is_torchs = getattr(type(sampler).__iter__, "__module__", "").startswith("torch.utils.data.")
    is_plain = type(sampler) in (list, range, tuple)
    return is_plain or (is_torchs and (not isinstance(sampler, BatchSampler) or _draws_only_at_start(sampler.sampler)))


# What a sampler and a data set held when a pass began. A replay needs that back for a moment.


def _is_small(part: Any) -> bool:
    kind = kind_of(part)
    if kind is Kind.CONTAINER:
        return not hasattr(type(part), "__len__") or len(part) <= MOST_ITEMS
    return kind is not Kind.ARRAY or getattr(part, "nbytes", 0) <= _LARGEST_COPY


def _content(part: Any) -> Any:
    kind = kind_of(part)
    if kind is Kind.OBJECT:
        return kinds.attributes(part)
    return copy.deepcopy(kinds.content_of(part)) if kind is Kind.ARRAY else kinds.content_of(part)


def _contents(parts: Iterable[Any]) -> Contents:
    can_be_put = (Kind.OBJECT, Kind.CONTAINER, Kind.ARRAY, Kind.RANDOM)
    return [(part, _content(part) if kind_of(part) in can_be_put else None) for part in parts]


def _of(contents: Contents, others: Contents) -> Contents:
    wanted = {id(part) for part, _ in others}
    return [each for each in contents if id(each[0]) in wanted]


def _that_differ(contents: Contents) -> Contents:
    def read(content: Any) -> str:
        return Reading(content, lambda each: str(id(each)) if id(each) in parts else None).digest

    parts = {id(part) for part, _ in contents}
    return [(part, then) for part, then in contents if then is not None and read(then) != read(_content(part))]


def _put(contents: Contents) -> None:
    for part, content in (each for each in contents if each[1] is not None):
        if kind_of(part) is not Kind.OBJECT:
            kinds.fill(part, content)
            continue
        for name in content.keys() | (now := kinds.attributes(part)).keys():
            if content.get(name, ABSENT) is not now.get(name, ABSENT):
                kinds.set_attribute(part, name, content.get(name, ABSENT))

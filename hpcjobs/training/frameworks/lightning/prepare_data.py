"""Keep `prepare_data` from setting ranks or attempts apart.

It does its work on one rank and only while the data is missing. If that draws from the global generators, a
`random_split` after it would differ between attempts. So later attempts go on with the generators as the first left
them. In a script that sets no seed, they are left as they were, which also keeps the ranks alike.
"""

import base64
import itertools
import pickle
import time
from collections.abc import Callable
from typing import Any

from hpcjobs import files
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.runs.choices import Choice, choose_once, chosen_value
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.fits import fits_of
from hpcjobs.training.values import rng

_calls, _preparations = itertools.count(), itertools.count()


def _as_in_first_attempt(rank: Rank, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, key = rng.capture(), (next(_preparations), rank.number)
    result = prepare(*args, **kwargs)
    if rank.local_rank == 0 and rank.config.attempt > 1 and (first := chosen_value(rank.state, Choice.PREPARED, *key)):
        rng.restore(pickle.loads(base64.b64decode(first)))
    elif rank.local_rank == 0 and (after := rng.capture()) != before:
        choose_once(rank.state, Choice.PREPARED, *key, value=base64.b64encode(pickle.dumps(after)).decode())
    return result


def install(rank: Rank, package: str) -> None:
    nested = False

    def isolated(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal nested
        was_nested, nested = nested, True
        try:
            if not fits_of(rank).script_has_seeded():
                with rng.fork():
                    return prepare(*args, **kwargs)
            return prepare(*args, **kwargs) if was_nested else _as_in_first_attempt(rank, prepare, *args, **kwargs)
        finally:
            nested = was_nested

    def called_by_script(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Rank 0 goes first, as it does when Lightning starts the other ranks itself."""
        if nested or rank.world_size == 1:
            return isolated(prepare, *args, **kwargs)
        call = next(_calls)
        done = rank.run.data_prepared(rank.config.attempt, call)
        # One rank a node asks the shared disk. Listing gets past an NFS client's memory that the file was missing.
        while rank.local_rank == 0 and rank.number != 0 and done not in done.parent.iterdir():
            time.sleep(0.5)
        while rank.local_rank != 0 and rank.shared_state.records[0].prepared <= call:
            time.sleep(0.05)
        rank.record.prepared = call + (rank.number != 0)
        result = isolated(prepare, *args, **kwargs)
        if rank.number == 0:
            files.write_text(done, "")
            rank.record.prepared = call + 1
        return result

    def on_subclass(subclass: type, **kwargs: Any) -> None:
        super(hooks, subclass).__init_subclass__(**kwargs)
        if "prepare_data" in vars(subclass):
            around(subclass, "prepare_data")(called_by_script)

    hooks = resolve(package, "core.hooks.DataHooks")
    assign(hooks, "__init_subclass__", classmethod(on_subclass))
    around(resolve(package, "trainer.connectors.data_connector._DataConnector"), "prepare_data")(isolated)

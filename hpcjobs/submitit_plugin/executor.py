"""The executor that submitit finds by its entry point."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from submitit.auto.auto import AutoExecutor
from submitit.core.core import Executor, Job
from submitit.core.utils import DelayedSubmission


class HpcjobsExecutor(Executor):
    """What `AutoExecutor(cluster="hpcjobs")` uses. Each submission becomes a run."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        _pass_on_slurm_parameters()

    @classmethod
    def affinity(cls) -> int:
        return -1  # chosen only by name

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        # Nothing that Slurm's executor has too: submitit would send us a bare `partition=` meant for that one.
        return {"settings"}

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[Job[Any]]:
        from hpcjobs.submitit_plugin.submitting import submit_all

        return list(submit_all(self.folder, self.parameters, delayed_submissions))


@functools.cache
def _pass_on_slurm_parameters() -> None:
    """AutoExecutor silently drops `slurm_partition` and its kin unless the cluster is "slurm"."""
    # Imported here, as submitit loads this module for every user of it.
    from hpcjobs.libraries.internals import require
    from hpcjobs.libraries.patching import around

    require("submitit")

    @around(AutoExecutor, "_internal_update_parameters")
    def update_and_pass_on(update: Callable[..., None], self: Any, **given: Any) -> None:
        update(self, **given)
        if isinstance(self._executor, HpcjobsExecutor):
            named = {self._deprecated_args.get(name, name): value for name, value in given.items() if value is not None}
            self._executor.parameters |= {
                name.removeprefix("slurm_"): value for name, value in named.items() if name.startswith("slurm_")
            }

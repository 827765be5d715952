"""`hydra/launcher=hpcjobs`. Every Hydra program loads this module as it starts, so the work is done elsewhere."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from hpcjobs.hydra_plugin.config import launcher_config

ConfigStore.instance().store(
    group="hydra/launcher", name="hpcjobs", node=launcher_config(f"{__name__}.HpcjobsLauncher"), provider="hpcjobs"
)


class HpcjobsLauncher(Launcher):
    """Each trial becomes a run, and the runs one sweep."""

    def __init__(self, **_: Any) -> None:
        """The settings are read from the whole config."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from hpcjobs.hydra_plugin.sweep import Sweep

        self._sweep = Sweep(hydra_context, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(dict(enumerate(job_overrides, initial_job_idx)))

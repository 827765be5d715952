"""The Trainer's type, for mypy alone: importing one Lightning package is wrong if the script uses the other."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.profilers import Profiler

    class Trainer(pl.Trainer):
        """Lightning's connectors set these, where mypy does not see it."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        log_every_n_steps: int
        profiler: Profiler
        reload_dataloaders_every_n_epochs: int
        _val_check_time_interval: float | None

else:
    Trainer = Any

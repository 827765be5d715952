"""Where a Lightning script keeps its state, and what Lightning saves of it by itself."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a, package_of, scripts_callbacks
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import kinds
from hpcjobs.training.state.digests import digest
from hpcjobs.training.state.graph import Area, Root
from hpcjobs.training.state.script.snapshot import Snapshot

_LIGHTNINGS_OWN = "accelerators callbacks cli core.optimizer loggers loops plugins profilers strategies trainer"
# What hooks may change of the Trainer's settings.
_OF_THE_TRAINER = frozenset(
    "check_val_every_n_epoch gradient_clip_algorithm gradient_clip_val limit_train_batches limit_val_batches "  # noqa: SIM905
    "log_every_n_steps reload_dataloaders_every_n_epochs val_check_interval".split()
)


_DERIVED = frozenset({"accumulate_grad_batches", "num_sanity_val_steps", "val_check_batch"})


def install(package: str) -> None:
    fabric = "lightning.fabric" if package == "lightning.pytorch" else "lightning_fabric"
    parts = [*_LIGHTNINGS_OWN.split(), "utilities.combined_loader"]
    kinds.leave_to_framework(*(f"{package}.{part}" for part in parts), fabric + ".loggers", fabric + ".fabric")
    module, data = resolve(package, "LightningModule"), resolve(package, "LightningDataModule")
    kinds.hide(module, vars(module()).keys() - {"training", "_automatic_optimization"} | {"_hparams_initial"})
    kinds.hide(data, vars(data()).keys() | {"_hparams_initial"})
    kinds.hide(resolve(package, "Callback"), ["log", "log_dict"])
    # It notes a loader's arguments only if its class was imported before, and an object's name must not depend on that.
    kinds.hide(DataLoader, ["__pl_saved_args", "__pl_saved_kwargs", "__dataset"])
    # It makes this list anew for every pass.
    kinds.hide(resolve(package, "overrides.distributed._DatasetSamplerWrapper"), ["_sampler_list"])


def roots_of(trainer: Trainer) -> list[Root]:
    """Return all but the loaders."""
    module, loop = trainer.lightning_module, trainer.fit_loop
    roots = [Root("datamodule", trainer.datamodule, Area.DATA)] if trainer.datamodule else []
    roots.append(Root("model", module, Area.MODEL))
    # Lightning's own are not looked into. They need names, as the script's objects refer to them.
    callbacks = [each for each in trainer.callbacks if not type(each).__module__.startswith("hpcjobs.")]
    roots += [Root(type(each).__name__, each, Area.MODEL, _settings_of(each)) for each in callbacks]
    roots += [Root(type(each).__name__, each, Area.MODEL) for each in (*trainer.loggers, trainer.strategy)]
    for number, optimizer in enumerate(trainer.optimizers):
        roots.append(Root(name := f"trainer.optimizers[{number}]", optimizer, Area.MODEL))
        roots += [Root(f"{name}.param_groups", group, Area.MODEL) for group in optimizer.param_groups]
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        # A state_dict leaves out the script's functions, and what they close over.
        roots.append(Root("scheduler", scheduler, Area.MODEL))
        roots += [Root("scheduler.lr_lambdas", each, Area.MODEL) for each in getattr(scheduler, "lr_lambdas", ())]
    return [
        *roots,
        Root("trainer", trainer, Area.MODEL, _OF_THE_TRAINER | (_settings_of(trainer) or frozenset()) - _DERIVED),
        Root("trainer.fit_loop", loop, Area.MODEL, frozenset({"max_epochs", "min_epochs"})),
        Root("trainer.fit_loop.epoch_loop", loop.epoch_loop, Area.MODEL, frozenset({"max_steps", "min_steps"})),
    ]


def _settings_of(thing: Any) -> frozenset[str] | None:
    """Return the attributes of one of Lightning's own objects that a hook may have set, such as a patience."""
    # A progress bar's numbers are the ids of this process's bars.
    if is_a(thing, "ProgressBar") or (kinds.kind_of(thing) is not kinds.Kind.PROCESS and not is_a(thing, "Trainer")):
        return None
    return frozenset(name for name, each in vars(thing).items() if name[0] != "_" and type(each) in (int, float))


def loader_roots(stage: str, loaders: list[Any]) -> list[Root]:
    area = Area.ORDER if stage == "train" else Area.DATA
    return [Root(loader_name(stage, number, len(loaders)), loader, area) for number, loader in enumerate(loaders)]


def loader_name(stage: str, number: int, count: int) -> str:
    return f"{stage}_dataloader" + f"[{number}]" * (count > 1)


def given_to_fit(trainer: Trainer, stage: str) -> list[Any]:
    """Return the loaders that the script has built itself, if it has."""
    loop = trainer.fit_loop if stage == "train" else trainer.fit_loop.epoch_loop.val_loop
    given: Any = loop._data_source.instance
    if given is None or given is trainer.datamodule or given is trainer.lightning_module:
        return []
    combined = resolve(package_of(trainer), "utilities.combined_loader.CombinedLoader")
    return list((given if is_a(given, "CombinedLoader") else combined(given)).flattened)


def saved_by_lightning(trainer: Trainer) -> Iterator[Any]:
    for module in trainer.lightning_module.modules():
        yield from module._parameters.values()
        yield from (each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set)
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    yield from (each for each in (*trainer.optimizers, *schedulers) if not kinds.is_scripts(each))
    yield from (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    yield from (trainer.strategy, getattr(trainer.precision_plugin, "scaler", None))


class EpochHooks:
    """If the epoch's first hooks open a file, or make something else that cannot be saved, they are run again."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, unsaved_in_older_formats: list[Any] | None) -> None:
        session, trainer = self._session, self._trainer
        snapshot: Snapshot | None = session.resume_point.states["script_state"]
        names = [each["label"] for each in snapshot["unsaved"].values() if each["from_epoch_hook"]] if snapshot else []
        if session.resume_point.final or not (names or unsaved_in_older_formats):
            return
        before = self._optimizers()
        session.load_script_state()
        with session.script_state.in_epoch_hooks():
            run_scripts_hooks(trainer, "on_train_epoch_start")
        # The weights and the script's state are restored after this. The optimizers are not.
        if unsaved_in_older_formats or self._optimizers() != before:
            session.rank.lower(Reason.EPOCH_HOOK_RAN_TWICE, name=(names or ["an object"])[0])

    def _optimizers(self) -> Any:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        settings = [{**group, "params": len(group["params"])} for group in groups]
        return digest(
            [settings, [getattr(config.scheduler, "last_epoch", None) for config in self._trainer.lr_scheduler_configs]]
        )


def run_scripts_hooks(trainer: Trainer, hook: str) -> None:
    for callback in scripts_callbacks(trainer).values():
        getattr(callback, hook)(trainer, trainer.lightning_module)
    resolve(package_of(trainer), "trainer.call._call_lightning_module_hook")(trainer, hook)

"""Where a Lightning script keeps its state, and what Lightning saves of it by itself."""

import functools
import inspect
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a, package_of, scripts_callbacks
from hpcjobs.training.frameworks.lightning.loops import loader_loop
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.resume.adapter import Layout, Parts
from hpcjobs.training.resume.data import loader_name
from hpcjobs.training.resume.unwrapping import hook_roots, is_saved_whole, optimizer_roots
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.walk import Area, Root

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
    module, loop = trainer.lightning_module, trainer.fit_loop
    roots = [*loader_roots(trainer, "train"), *loader_roots(trainer, "val")]
    roots += [Root("datamodule", trainer.datamodule, Area.DATA)] if trainer.datamodule else []
    roots.append(Root("model", module, Area.MODEL))
    # Lightning's own are not looked into. They need names, as the script's objects refer to them.
    callbacks = [each for each in trainer.callbacks if not type(each).__module__.startswith("hpcjobs.")]
    roots += [Root(type(each).__name__, each, Area.MODEL, _settings_of(each)) for each in callbacks]
    roots += [Root(type(each).__name__, each, Area.MODEL) for each in (*trainer.loggers, trainer.strategy)]
    roots += optimizer_roots(_optimizers(trainer))
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        # A state_dict leaves out the script's functions, and what they close over.
        roots.append(Root("scheduler", scheduler, Area.MODEL))
        roots += [Root("scheduler.lr_lambdas", each, Area.MODEL) for each in getattr(scheduler, "lr_lambdas", ())]
    added = frozenset(name for name in vars(trainer) if name[0] != "_") - _of_a_new_trainer(package_of(trainer))
    return [
        *roots,
        *hook_roots({"model": trainer.strategy.model} if trainer.strategy.model is not None else {}),
        Root(
            "trainer", trainer, Area.MODEL, _OF_THE_TRAINER | (_settings_of(trainer) or frozenset()) - _DERIVED | added
        ),
        Root("trainer.fit_loop", loop, Area.MODEL, frozenset({"max_epochs", "min_epochs"})),
        Root("trainer.fit_loop.epoch_loop", loop.epoch_loop, Area.MODEL, frozenset({"max_steps", "min_steps"})),
    ]


@functools.cache
def _of_a_new_trainer(package: str) -> frozenset[str]:
    """Return the names that Lightning gives attributes of a Trainer, among others. The script may add its own."""
    connectors = (f"trainer.connectors.{name}_connector" for name in ("data", "callback", "logger_connector.logger"))
    modules = (resolve(package, name) for name in ("trainer.trainer", "trainer.setup", "loops.fit_loop", *connectors))
    codes = [module.__loader__.get_code(module.__name__) for module in modules]
    for code in codes:
        codes += [each for each in code.co_consts if inspect.iscode(each)]
    return frozenset(name for code in codes for name in code.co_names)


def _settings_of(thing: Any) -> frozenset[str] | None:
    """Return the attributes of one of Lightning's own objects that a hook may have set, such as a patience."""
    # A progress bar's numbers are the ids of this process's bars.
    if is_a(thing, "ProgressBar") or (kinds.kind_of(thing) is not kinds.Kind.PROCESS and not is_a(thing, "Trainer")):
        return None
    return frozenset(name for name, each in vars(thing).items() if name[0] != "_" and type(each) in (int, float))


def loaders_of(trainer: Trainer, stage: str) -> list[Any]:
    """Before Lightning has set them up, these are those that the script has built itself, if any."""
    loop = loader_loop(trainer, stage)
    given = loop._data_source.instance if loop._combined_loader is None else loop._combined_loader
    if given is None or given is trainer.datamodule or given is trainer.lightning_module:
        return []
    combined = resolve(package_of(trainer), "utilities.combined_loader.CombinedLoader")
    return list((given if is_a(given, "CombinedLoader") else combined(given)).flattened)


def loader_roots(trainer: Trainer, stage: str) -> list[Root]:
    area, loaders = Area.ORDER if stage == "train" else Area.DATA, loaders_of(trainer, stage)
    return [Root(loader_name(stage, number, len(loaders)), loader, area) for number, loader in enumerate(loaders)]


def parts_of(trainer: Trainer, layout: Layout) -> Parts:
    module, schedules = trainer.lightning_module, trainer.lr_scheduler_configs
    hyperparameters = module.hparams.items() if isinstance(module.hparams, dict) else ()
    loads_as_usual = type(module).load_state_dict is torch.nn.Module.load_state_dict
    return Parts(
        modules={"model": module},
        optimizers=_optimizers(trainer),
        wrappers={"model": module if trainer.strategy.model is None else trainer.strategy.model},
        saved_elsewhere=[
            *(each for each in trainer.optimizers if is_saved_whole(each, layout)),
            *(each.scheduler for each in schedules if not kinds.is_scripts(each.scheduler)),
            *(group for optimizer in trainer.optimizers for group in optimizer.param_groups),
            *(trainer.strategy, getattr(trainer.precision_plugin, "scaler", None)),
        ],
        schedules=list(schedules),
        callbacks={each.state_key: each for each in scripts_callbacks(trainer).values()},
        hyperparameters={str(name): value for name, value in hyperparameters if type(value) in (int, float)},
        is_strict=module.strict_loading and loads_as_usual and not is_pruned(trainer),
        swaps_schedulers=any(is_a(each, "StochasticWeightAveraging") for each in trainer.callbacks),
        clears_gradients=module.automatic_optimization,
    )


def _optimizers(trainer: Trainer) -> dict[str, torch.optim.Optimizer]:
    return {f"trainer.optimizers[{number}]": each for number, each in enumerate(trainer.optimizers)}


def is_pruned(trainer: Trainer) -> bool:
    return any(is_a(callback, "ModelPruning") for callback in trainer.callbacks)

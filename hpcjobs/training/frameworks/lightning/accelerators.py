"""The allocation decides a Trainer's devices. The script keeps its strategy, unless the job names one."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch

from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.libraries.internals import require
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around, temporarily
from hpcjobs.spec.layout import several_layouts
from hpcjobs.training.frameworks.lightning import deepspeed
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.rank.rank import Place, Rank
from hpcjobs.training.takeover import launchers

_OLD_PRECISION_NAMES = {"16": "16-mixed", "bf16": "bf16-mixed"}
# Streams such as WebDataset's take their share by these. LOCAL_RANK stays, as it names the device.
_AS_THE_ONLY_RANK = {
    **dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK", "SLURM_PROCID"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "SLURM_NTASKS"), "1"),
}


@dataclass
class _Request:
    """What the script asked of one Trainer."""

    given: dict[str, Any]
    adapted: dict[str, Any]
    devices: int | None  # over all nodes; None for "whatever there is"


_REQUEST = "_hpcjobs_request"  # kept on the Trainer, so that a copy has it too


def _request_of(trainer: Trainer) -> _Request:
    return cast(_Request, vars(trainer)[_REQUEST])


# In either package, as a script may use both.
_fitted_on: list[int | None] = []


def requested_devices(devices: Any, num_nodes: int) -> int | None:
    if isinstance(devices, str):
        devices = [part for part in devices.split(",") if part.strip()] if "," in devices else devices.strip()
    if devices in (None, "auto", "-1", -1):
        return None
    return (int(devices) if isinstance(devices, int | str) else len(devices)) * num_nodes


def usable_precision(precision: Any, on_gpu: bool, has_bf16: bool) -> Any:
    name = _OLD_PRECISION_NAMES.get(str(precision), str(precision))
    if not on_gpu:
        # Lightning would pick bfloat16, which most CPUs emulate at a tenth of the speed.
        return "32-true" if name.startswith(("16-", "transformer-engine")) else precision
    return precision if has_bf16 else {"bf16-mixed": "16-mixed", "bf16-true": "32-true"}.get(name, precision)


def install(rank: Rank, trainer_class: Any) -> None:
    @around(trainer_class, "__init__")
    def fit_to_allocation(init: Callable[..., None], trainer: Trainer, *args: Any, **given: Any) -> None:
        _start_ranks(rank, given)
        adapted = _adapted(rank, given)
        init(trainer, *args, **adapted)
        if deepspeed.is_used_by(trainer):
            require("deepspeed")
        devices = requested_devices(given.get("devices"), given.get("num_nodes") or 1)
        vars(trainer)[_REQUEST] = _Request(given, adapted, devices)

    @around(trainer_class, "fit")
    def refuse_other_layouts(fit: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        request = _request_of(trainer)
        if others := {count for count in _fitted_on if request.devices and count} - {request.devices}:
            counts = sorted(filter(None, {request.devices, *others}))
            raise HpcjobsError(several_layouts(counts), code=ErrorCode.LAYOUTS)
        _fitted_on.append(request.devices)
        fit(trainer, *args, **kwargs)

    def evaluate(run: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        is_idle = trainer.state.status != "running"
        # A script written for one device counts on getting every prediction, and metrics over all the data.
        for_one_device = _request_of(trainer).devices == 1
        given = inspect.signature(run).bind(trainer, *args, **kwargs).arguments
        if for_one_device and is_idle and _can_evaluate_alone(trainer, given):
            with _on_own_device_alone(rank, trainer):
                return run(trainer, *args, **kwargs)
        if run.__name__ == "predict" and rank.world_size > 1:
            remedy = (
                "this strategy cannot predict on one alone"
                if for_one_device
                else "with Trainer(devices=1) it gives all"
            )
            rank.notice(f"predict() gives each rank only its share of the data; {remedy}.")
        elif for_one_device and is_idle and rank.world_size > 1:
            rank.notice(
                f"This strategy cannot run {run.__name__}() on one device alone, so each rank gets only its share of "
                "the data. Log with sync_dist=True, or use torchmetrics."
            )
        return run(trainer, *args, **kwargs)

    for name in ("validate", "test", "predict"):
        around(trainer_class, name)(evaluate)


def _can_evaluate_alone(trainer: Trainer, given: Mapping[str, Any]) -> bool:
    """By exact name, since a subclass may hold or load its weights in a way of its own."""
    name = type(trainer.strategy).__name__
    if name == "DeepSpeedStrategy":
        return not deepspeed.needs_all_ranks(trainer, given.get("model"), given.get("ckpt_path"))
    return name == "DDPStrategy"


def install_in_fabric(rank: Rank, fabric_class: Any) -> None:
    @around(fabric_class, "__init__")
    def fit_fabric_to_allocation(init: Callable[..., None], fabric: Any, *args: Any, **given: Any) -> None:
        strategy = given.get("strategy") or "auto"
        if args or not isinstance(strategy, str):  # a strategy object may have chosen its devices
            return init(fabric, *args, **given)
        _start_ranks(rank, given)
        if requested_devices(given.get("devices"), given.get("num_nodes") or 1) not in (None, rank.world_size):
            rank.notice(f"The script's Fabric devices were overridden by the allocation's {rank.world_size} rank(s).")
        return init(fabric, **{**given, **_layout(rank), "strategy": _adapted_strategy(rank, strategy)})


def _start_ranks(rank: Rank, given: Mapping[str, Any]) -> None:
    """Under plain Python, Lightning would start the script again for each device. Under srun it finds its ranks."""
    if not rank.command or rank.has_variables:
        return
    is_on_gpus = rank.on_gpu and given.get("accelerator") != "cpu"
    devices = requested_devices(given.get("devices"), 1) or (torch.cuda.device_count() if is_on_gpus else 1)
    nodes = given.get("num_nodes") or 1
    if devices * nodes > 1 and rank.world_size == rank.nodes and rank.place is Place.BEFORE_TRAINING:
        launchers.start_again_as_ranks(rank, devices, nodes)
    if rank.world_size > 1 or os.environ.get("SLURM_NTASKS", "1") != "1":
        os.environ.update(rank.command["withheld"])


def _layout(rank: Rank) -> dict[str, Any]:
    return {
        "accelerator": "cuda" if rank.on_gpu else "cpu",
        "devices": rank.world_size // rank.nodes,
        "num_nodes": rank.nodes,
    }


@contextlib.contextmanager
def _on_own_device_alone(rank: Rank, trainer: Trainer) -> Iterator[None]:
    """Other ranks may not be making this call, so nothing in it may wait for them."""

    def use(connector: Any) -> None:
        module = trainer.lightning_module
        trainer._accelerator_connector = connector
        if module is not None:
            connector.strategy.connect(module)

    together, wrapper = trainer._accelerator_connector, trainer.strategy.model
    own_device = [rank.local_rank] if rank.on_gpu else 1
    arguments = {**_request_of(trainer).adapted, "devices": own_device, "num_nodes": 1, "strategy": "auto"}
    accepted = inspect.signature(type(together)).parameters
    use(type(together)(**{name: value for name, value in arguments.items() if name in accepted}))
    of_the_job = {name: os.environ[name] for name in _AS_THE_ONLY_RANK if name in os.environ}
    os.environ.update({name: _AS_THE_ONLY_RANK[name] for name in of_the_job})
    try:
        # torchmetrics and prepare_data go by this.
        with temporarily(torch.distributed, "is_initialized", lambda: False):
            yield
    finally:
        os.environ.update(of_the_job)
        use(together)
        if deepspeed.is_used_by(trainer) and getattr(wrapper, "module", None) is trainer.lightning_module:
            trainer.strategy.model = wrapper  # its engine, without which it cannot save


def _adapted(rank: Rank, given: dict[str, Any]) -> dict[str, Any]:
    adapted = {
        **given,
        **_layout(rank),
        "strategy": _adapted_strategy(rank, rank.spec.strategy or given.get("strategy") or "auto"),
    }
    theirs = given.get("strategy") or "auto"
    if rank.spec.strategy and theirs not in ("auto", rank.spec.strategy):
        name = theirs if isinstance(theirs, str) else type(theirs).__name__
        rank.notice(f"The script's strategy, {name}, was overridden by the job's: {rank.spec.strategy}.")
    if plugins := given.get("plugins"):
        listed = plugins if isinstance(plugins, list | tuple) else [plugins]
        adapted["plugins"] = [plugin for plugin in listed if not is_a(plugin, "ClusterEnvironment")]
    precision = given.get("precision")
    usable = usable_precision(precision, rank.on_gpu, _has_bf16(rank))
    if usable != precision:
        adapted["precision"] = usable
        rank.notice(f"This {'GPU' if rank.on_gpu else 'CPU'} lacks precision {precision}; using {usable}.")
    if rank.spec.deterministic:
        adapted |= {"deterministic": True, "benchmark": False}
    return adapted


def _has_bf16(rank: Rank) -> bool:
    if rank.command and rank.config.device == "cuda":  # its launcher has not looked
        return torch.cuda.get_device_capability(rank.local_rank % torch.cuda.device_count())[0] >= 8
    return rank.config.has_bf16


def _adapted_strategy(rank: Rank, strategy: Any) -> Any:
    """The ranks exist already, so a strategy must neither start its own nor choose their devices."""
    if isinstance(strategy, str):
        for starter in ("ddp_spawn", "ddp_fork", "ddp_notebook"):
            strategy = strategy.replace(starter, "ddp")
        return "auto" if strategy == "single_device" else strategy
    if is_a(strategy, "SingleDeviceStrategy"):
        return "auto"
    strategy.accelerator = None
    if is_a(strategy, "ParallelStrategy"):
        strategy.cluster_environment = strategy.parallel_devices = None
    if is_a(strategy, "DDPStrategy"):
        strategy._start_method = "popen"
        if not rank.on_gpu and strategy._process_group_backend == "nccl":
            strategy._process_group_backend = "gloo"
    return strategy


def describe(rank: Rank, trainer: Trainer, global_batch_size: int) -> None:
    request = _request_of(trainer)
    text = rank.layout
    if global_batch_size:
        text += f"; the global batch size is {global_batch_size}"
    wanted = request.given.get("accelerator")
    nodes = request.given.get("num_nodes") or 1
    overridden = request.devices not in (None, rank.world_size) or nodes not in (1, rank.nodes)
    if overridden or (wanted in ("cpu", "gpu", "cuda", "mps") and (wanted != "cpu") != rank.on_gpu):
        asked = [
            f"{key}={request.given[key]!r}" for key in ("accelerator", "devices", "num_nodes") if key in request.given
        ]
        rank.notice(f"The allocation overrides the script's {', '.join(asked)}: {text}.")
    else:
        rank.say(f"training with {text}")

"""Every patch that hpcjobs makes to another library, and every private name that it relies on.

`patching.py` makes no patch that is not listed here, and a test finds private names that are missing.
"""

import importlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.libraries.versions import LIBRARIES, Release, dotted, release


class Owner(NamedTuple):
    """A class or module, and the names in it, separated by spaces."""

    path: str  # below the library's package
    patched: str = ""
    members: str = ""  # methods and class attributes that we use
    fields: str = ""  # attributes of instances, which we read or assign
    since: Release = ()  # older versions lack these names, and we do without them
    before: Release = (sys.maxsize,)  # and so do versions from this one on


_CONNECTORS = "trainer.connectors"
_EPOCH_LOOP = "loops.training_epoch_loop._TrainingEpochLoop"
_LIGHTNING = [
    Owner(
        "Trainer",
        patched="__init__ fit validate test predict save_checkpoint _run_stage",
        fields="_accelerator_connector _checkpoint_connector _logger_connector _detect_anomaly",
    ),
    Owner("trainer.setup", fields="_val_check_time_interval", since=(2, 6)),
    Owner("trainer.call", members="_call_lightning_module_hook"),
    Owner(
        f"{_CONNECTORS}.checkpoint_connector._CheckpointConnector",
        patched="_restore_modules_and_callbacks restore_optimizers_and_schedulers _hpc_resume_path",
        members="dump_checkpoint restore",
    ),
    Owner(f"{_CONNECTORS}.signal_connector._SignalConnector", patched="register_signal_handlers"),
    Owner(f"{_CONNECTORS}.data_connector._DataConnector", patched="prepare_data"),
    Owner(
        f"{_CONNECTORS}.logger_connector.logger_connector._LoggerConnector",
        patched="configure_logger",
        fields="_callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx",
    ),
    Owner("core.hooks.DataHooks", patched="__init_subclass__ prepare_data"),
    Owner("LightningModule", fields="_strict_loading"),
    Owner("loops.loop._Loop", fields="_restarting"),
    Owner("loops.loop._Loop", fields="_loaded_from_state_dict _resuming_from_checkpoint", since=(2, 6)),
    Owner("loops.fit_loop", members="_set_sampler_epoch"),
    Owner(
        "loops.fit_loop._FitLoop",
        patched="setup_data on_run_start on_advance_start on_advance_end on_run_end",
        members="advance done _should_reload_train_dl _skip_backward",
        fields="epoch_progress _data_source _combined_loader _combined_loader_states_to_load _data_fetcher "
        "_last_train_dl_reload_epoch",
    ),
    Owner(
        _EPOCH_LOOP,
        patched="on_run_start advance",
        members="on_advance_end done _should_accumulate _should_check_val_fx",
        fields="batch_progress max_steps val_loop _results",
    ),
    Owner(_EPOCH_LOOP, patched="_broadcast_sigterm_tensor", since=(2, 6)),
    Owner(
        "loops.evaluation_loop._EvaluationLoop",
        patched="setup_data run on_run_end",
        members="_should_reload_val_dl",
        fields="_combined_loader _data_source _has_run _last_val_dl_reload_epoch _seen_batches_per_dataloader",
    ),
    Owner("loops.fetchers._DataFetcher", patched="setup", fields="fetched length"),
    Owner("loops.fetchers._PrefetchDataFetcher", fields="batches prefetch_batches"),
    Owner("utilities.data", members="_extract_batch_size"),
    Owner("utilities.combined_loader.CombinedLoader", patched="flattened", fields="_iterator"),
    Owner("utilities.combined_loader._MaxSizeCycle", fields="_consumed _idx"),
    Owner("overrides.distributed._DatasetSamplerWrapper", fields="_sampler_list"),
    Owner(
        "callbacks.ModelCheckpoint",
        patched="setup file_exists _save_checkpoint",
        fields="_last_global_step_saved _last_checkpoint_saved",
    ),
    Owner("callbacks.ModelCheckpoint", fields="_defer_save_until_validation", since=(2, 6)),
    Owner("loggers.TensorBoardLogger", patched="_get_next_version", fields="_root_dir _version"),
    Owner("loggers.CSVLogger", patched="_get_next_version", fields="_root_dir _save_dir"),
    Owner("loggers.WandbLogger", fields="_save_dir _wandb_init"),
    Owner("loggers.csv_logs.ExperimentWriter", patched="__init__", fields="metrics_keys"),
    Owner("cli.SaveConfigCallback", patched="__init__"),
    Owner("strategies.Strategy", patched="load_checkpoint lightning_module_state_dict optimizer_state"),
    Owner("strategies.DDPStrategy", fields="_process_group_backend _start_method"),
    Owner("strategies.FSDPStrategy", fields="_state_dict_type"),
    Owner("strategies.ModelParallelStrategy", fields="_save_distributed_checkpoint", since=(2, 3)),
    Owner("strategies.DeepSpeedStrategy", patched="save_checkpoint", fields="load_full_weights"),
    Owner("strategies.DeepSpeedStrategy", fields="exclude_frozen_parameters", since=(2, 6)),
    Owner("strategies.deepspeed", patched="CUDAAccelerator"),
    Owner("strategies.deepspeed", patched="_validate_device_index_selection", since=(2, 6)),
]
_FABRIC = [
    Owner("Fabric", patched="__init__"),
    Owner("wrappers._FabricModule", fields="_original_module"),
    Owner("wrappers._FabricOptimizer", fields="_strategy"),
    Owner("wrappers._FabricDataLoader", fields="_dataloader"),
]
_TRANSFORMERS = [
    Owner(
        "Trainer",
        patched="train log set_initial_training_values get_batch_samples training_step _inner_training_loop _evaluate "
        "_maybe_log_save_evaluate _save_checkpoint _load_optimizer_and_scheduler _load_from_checkpoint "
        "get_eval_dataloader",
        members="get_total_train_batch_size _get_output_dir",
        fields="current_flos _total_loss_scalar _globalstep_last_logged _eval_dataloaders _trial _train_batch_size",
    ),
    Owner("Trainer", members="_run_epoch", fields="_initial_global_step _initial_num_input_tokens_seen", since=(5, 27)),
    Owner("trainer", patched="skip_first_batches deepspeed_load_checkpoint"),
    Owner("trainer_callback.CallbackHandler", patched="call_event"),
    Owner("TrainingArguments", patched="__post_init__ ignore_data_skip"),
    Owner("training_args", patched="default_logdir", before=(5,)),
    Owner("integrations.integration_utils", patched="default_logdir", since=(5,)),
]

# These are slow to import.
_UNCHECKED = (
    "distributed.checkpoint.filesystem",
    "distributed.launcher.api",
    "launcher.runner",
    "cli.SaveConfigCallback",
    "utils.tensorboard.SummaryWriter",
    "_dynamo.eval_frame.OptimizedModule",
)

_PYTHON = {
    "_signal": [Owner("", patched="signal getsignal")],
    "os": [Owner("", patched="kill killpg system"), Owner("_Environ", patched="__setitem__ __delitem__")],
    "multiprocessing.process": [Owner("BaseProcess", patched="start")],
    "runpy": [Owner("", patched="_get_code_from_file")],
    "subprocess": [Owner("Popen", patched="__init__ wait poll")],
    "sys": [Owner("", members="_current_exceptions _getframe")],
    "threading": [Owner("", members="_shutdown"), Owner("Condition", fields="_waiters")],
}

# By package.
TABLE = {
    **_PYTHON,
    "lightning.pytorch": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "lightning.fabric": _FABRIC,
    "lightning_fabric": _FABRIC,
    "transformers": _TRANSFORMERS,
    "accelerate": [
        Owner("Accelerator", fields="_custom_objects"),
        Owner("PartialState", patched="_prepare_backend"),
        Owner("utils.launch", patched="prepare_simple_launcher_cmd_env"),
        Owner("data_loader.DataLoaderAdapter", fields="base_dataloader"),
        Owner("data_loader.DataLoaderDispatcher", fields="split_batches"),
    ],
    "torch": [
        Owner("", patched="save load seed"),
        Owner("random", patched="seed"),
        Owner("serialization", patched="save load"),
        Owner("jit", patched="load", before=(2, 14)),
        Owner("jit.ScriptModule", patched="save"),
        Owner("utils.tensorboard.SummaryWriter", patched="__init__ add_scalar add_scalars"),
        Owner("cuda.amp.GradScaler", patched="scale"),
        Owner("", members="_C _utils _disable_dynamo"),
        Owner("_C", members="_dynamo"),
        Owner("utils.file_baton.FileBaton", patched="try_acquire release", fields="lock_file_path"),
        Owner("_dynamo.eval_frame.OptimizedModule", fields="_orig_mod"),
        Owner("TypedStorage", members="_pickle_storage_type", fields="_untyped_storage"),
        Owner("UntypedStorage", members="_cdata"),
        Owner("Tensor", patched="backward", members="_backward_hooks _post_accumulate_grad_hooks"),
        Owner("optim.Optimizer", fields="_optimizer_step_post_hooks _optimizer_step_pre_hooks"),
        Owner("utils.data.dataloader._BaseDataLoaderIter", fields="_num_yielded"),
        Owner(
            "utils.data.dataloader._MultiProcessingDataLoaderIter",
            members="_shutdown_workers _try_get_data",
            fields="_shutdown _task_info _rcvd_idx _tasks_outstanding _data_queue",
        ),
        Owner("utils.data.dataloader._MultiProcessingDataLoaderIter", fields="_in_order", since=(2, 6)),
        Owner("utils.data.dataloader._DatasetKind", patched="create_fetcher"),
        Owner("utils.data.dataloader._SingleProcessDataLoaderIter", fields="_dataset_fetcher"),
        Owner("distributed", patched="is_initialized"),
        Owner("distributed.distributed_c10d", patched="rendezvous", members="_get_default_store"),
        Owner("distributed.launcher.api", patched="launch_agent"),
        Owner("multiprocessing", patched="start_processes"),
        Owner("multiprocessing.spawn", patched="start_processes"),
        Owner("distributed.rendezvous", patched="_create_c10d_store"),
        Owner("distributed.checkpoint.filesystem", members="_StorageInfo", since=(2, 7)),
        Owner("distributed.fsdp._fully_shard._fully_shard", fields="_is_fsdp_managed_module", since=(2, 7)),
        Owner("distributed.Reducer", members="_push_all_rebuilt_params _rebuild_buckets"),
        Owner(
            "nn.parallel.DistributedDataParallel",
            patched="__init__ _build_params_for_reducer register_comm_hook",
            members="will_sync_module_buffers",
            fields="require_forward_param_sync _has_rebuilt_buckets",
        ),
        Owner("nn.parallel.DistributedDataParallel", fields="_comm_hooks", since=(2, 3)),
        Owner(
            "nn.Module",
            fields="_buffers _forward_hooks _forward_pre_hooks _backward_pre_hooks _modules _parameters "
            "_non_persistent_buffers_set",
        ),
        Owner(
            "utils.data.DataLoader",
            patched="__iter__",
            members="_index_sampler",
            fields="sampler batch_sampler generator worker_init_fn _iterator",
        ),
    ],
    "safetensors": [
        *(Owner(module, patched="serialize_file safe_open") for module in ("", "numpy", "torch")),
        Owner("torch", patched="save_file"),
    ],
    "argparse": [Owner("ArgumentParser", patched="parse_known_args", fields="_actions")],
    "click": [Owner("Parameter", patched="get_default")],
    "cv2": [Owner("", patched="imwrite")],
    "h5py": [Owner("File", patched="__init__")],
    "importlib.machinery": [Owner("SourceFileLoader", patched="get_code exec_module")],
    "pyarrow.parquet": [Owner("ParquetWriter", patched="__init__")],
    "sqlite3": [Owner("", patched="connect"), Owner("dbapi2", patched="connect")],
    "tensorboardX": [Owner("SummaryWriter", patched="add_scalar add_scalars")],
    "tokenizers": [Owner("Tokenizer", patched="save")],
    "torchdata": [Owner("stateful_dataloader.StatefulDataLoader", fields="_initial_iter_for_state_dict")],
    "deepspeed": [
        Owner("", patched="initialize"),
        Owner("launcher.runner", patched="main", members="parse_args fetch_hostfile"),
        Owner("comm.torch", patched="build_shm_op"),
        Owner("runtime.engine.DeepSpeedEngine", members="gradient_accumulation_steps", fields="micro_steps"),
        Owner(
            "runtime.engine.DeepSpeedEngine",
            patched="load_universal_checkpoint",
            members="load_module_state_dict zero_optimization_partition_weights",
            since=(0, 20, 4),
        ),
        Owner("checkpoint.ds_to_universal", members="main", since=(0, 20, 4)),
        Owner(
            "runtime.zero.parameter_offload.DeepSpeedZeRoOffload",
            fields="pre_bwd_fn post_bwd_fn applied_pre_backward_ref_cnt ds_grads_remaining _external_params",
        ),
        Owner("runtime.zero.partition_parameters.Init", fields="ds_id ds_shape ds_tensor"),
        Owner("runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3", fields="_z3_optimizer"),
    ],
    "wandb": [
        Owner("", patched="init login"),
        Owner("sdk.wandb_run.Run", patched="step _finish _log _log_artifact", fields="_settings _interface"),
        Owner("sdk.wandb_run.Run", fields="_finish_timed_out", since=(0, 31)),
        Owner("sdk.interface.interface_sock.InterfaceSock", patched="_publish"),
        Owner("Settings", members="_shared", since=(0, 31)),
    ],
    "hydra": [
        Owner("_internal.hydra.Hydra", patched="run multirun"),
        Owner("core.utils", patched="datetime"),
        Owner("core.plugins.Plugins", patched="instantiate_launcher"),
    ],
    "submitit": [
        Owner("AutoExecutor", patched="_internal_update_parameters", fields="_deprecated_args _executor"),
        Owner("Executor", members="_internal_process_submissions _valid_parameters"),
        Owner("Job", members="_get_logs_string _results_timeout_s"),
        Owner("JobEnvironment", members="_env"),
        Owner("core.core.InfoWatcher", fields="_finished _last_status_check _registered"),
        Owner("core.utils.DelayedSubmission", members="_checkpoint_function"),
        Owner("helpers.TorchDistributedEnvironment", patched="export"),
    ],
}


def resolve(package: str, path: str) -> Any:
    """Return, for example, `loops.fit_loop._FitLoop` of the given package."""
    found: Any = importlib.import_module(package)
    for name in filter(None, path.split(".")):
        # A package may have bound a submodule's name to something else, as deepspeed.comm has with `torch`.
        is_module = isinstance(found, ModuleType) and (
            f"{found.__name__}.{name}" in sys.modules or not hasattr(found, name)
        )
        found = importlib.import_module(f"{found.__name__}.{name}") if is_module else getattr(found, name)
    return found


def _names_in_code(owner: Any) -> set[str]:
    """A field leaves no trace on its class but in the code that uses it."""
    members = (member for each in getattr(owner, "__mro__", [owner]) for member in vars(each).values())
    functions: Iterator[Any] = (
        getattr(each, "fget", each) for each in members if isinstance(each, property) or inspect.isfunction(each)
    )
    pending = [getattr(inspect.unwrap(function), "__code__", None) for function in functions]
    names: set[str] = set()
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            names.update(code.co_names)
            pending += code.co_consts
    return names


def _missing_from(package: str, row: Owner) -> list[str]:
    try:
        owner = resolve(package, row.path)
    except (AttributeError, ImportError):
        return [row.path]
    missing = [name for name in f"{row.patched} {row.members}".split() if not hasattr(owner, name)]
    missing += sorted(set(row.fields.split()) - _names_in_code(owner)) if row.fields else []
    return [f"{row.path.rpartition('.')[2] or package}.{name}" for name in missing]


def mismatch(package: str) -> str | None:
    """Import a package, and return a message if it lacks something that we rely on."""
    version = str(getattr(importlib.import_module(package), "__version__", "of unknown version"))
    rows = (row for row in TABLE[package] if row.path not in _UNCHECKED and row.since <= release(version) < row.before)
    if not (missing := [name for row in rows for name in _missing_from(package, row)]):
        return None
    name = package.partition(".")[0].replace("lightning_fabric", "pytorch_lightning")
    if (library := LIBRARIES.get(name)) is None:
        return f"{name} {version} has no {missing[0]}, which hpcjobs relies on. Upgrade hpcjobs."
    on_pypi = "hydra-core" if name == "hydra" else name
    return (
        f"{library.title} {version} has no {missing[0]}, which hpcjobs relies on. Run "
        f"`pip install '{on_pypi}=={dotted(library.newest)}.*'` in the job's environment, or upgrade hpcjobs."
    )


def require(*packages: str) -> None:
    for package in packages:
        if message := mismatch(package):
            raise HpcjobsError(message, code=ErrorCode.LIBRARY)


if __name__ == "__main__":  # for `doctor`, which runs this in the job's environment
    for each in (name for name in sys.argv[1:] if name not in _PYTHON):
        with ignoring(ImportError):
            print(f"\nchecked {each}: {mismatch(each) or ''}")

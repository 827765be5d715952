"""Let Accelerate and DeepSpeed train on ranks that have no GPU. Nothing here imports them, which may start CUDA."""

import functools
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_state import kinds

# ZeRO-3 keeps these on the script's modules. They belong to this process's hooks, and must not be restored.
_OF_ZERO_3 = """
    pre_bwd_fn post_bwd_fn applied_pre_backward_ref_cnt ds_grads_remaining ds_id ds_recompute_parameters all_parameters
    ds_external_parameters ds_inflight_param_registry ds_model_granularity _external_params _original_parameters
""".split()  # noqa: SIM905


def adapt_accelerate(rank: Rank, accelerate: ModuleType) -> None:
    """Left alone, each rank would train by itself on all of the data."""
    prepare_for_deepspeed(rank)
    if problem := mismatch("accelerate"):
        rank.lower(Reason.UNTESTED_LIBRARY, problem=problem)
    elif not rank.on_gpu:

        @around(accelerate.PartialState, "_prepare_backend")
        def over_gloo(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[str | None, Any]:
            if rank.world_size > 1 or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
                return "gloo", accelerate.DistributedType.MULTI_CPU
            return None, accelerate.DistributedType.NO


@functools.cache
def prepare_for_deepspeed(rank: Rank) -> None:
    when_imported("deepspeed", lambda deepspeed: _adapt_deepspeed(rank, deepspeed))
    if not rank.on_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"


def _adapt_deepspeed(rank: Rank, deepspeed: Any) -> None:
    kinds.hide(resolve("torch", "nn.Module"), _OF_ZERO_3)
    # Under ZeRO-3, a newer torch repeats this at every step, and no script can act on it.
    stale_call = r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated"
    warnings.filterwarnings("ignore", stale_call, FutureWarning)
    if rank.on_gpu or mismatch("deepspeed"):  # run_script.py reports a mismatch
        return
    # Its shared-memory collectives take minutes to compile, and serve one node only. gloo does without them.
    assign(resolve("deepspeed", "comm.torch"), "build_shm_op", lambda: None)

    @around(deepspeed, "initialize")
    def initialize_on_cpu(initialize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("args"), "device_rank", 0) is None:  # a CPU has no index
            kwargs["args"].device_rank = rank.local_rank
        return initialize(*args, **kwargs)

"""gloo under the name `nccl`. Such a group has no backend for the CPU, so torch itself refuses CPU tensors."""

import functools
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._C._distributed_c10d import ProcessGroupGloo, Work, _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

import simulated_gpu
from simulated_gpu.cuda import ops

NETWORK_ERROR = (
    "NCCL error in: /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3690, unhandled system error (run with "
    "NCCL_DEBUG=INFO for details), NCCL version 2.28.9\nncclSystemError: System call (e.g. socket, malloc) or external "
    "library call failed or device error. \nLast error:\nNET/IB : Got completion with error 12"
)
network_is_down = False


class ProcessGroupNCCL(ProcessGroupGloo):
    Options = type("Options", (SimpleNamespace,), {})
    supports_splitting = False

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)


def _collective(name, op, keys, *args):
    """It runs on the tensors as the host sees them, and has ended when it returns. That is no wait of the script's."""
    keys = keys.remove(DispatchKey.BackendSelect)
    if not keys.has(DispatchKey.CUDA):
        return op.redispatch(keys, *args)
    ops.check()
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    if "nccl" in dist.get_backend_config(group) and (network_is_down or simulated_gpu.fault_of("network")):
        raise dist.DistBackendError(NETWORK_ERROR)
    # NCCL can average integers, and gloo cannot.
    is_integer = name == "allreduce_" and not args[0][0].is_floating_point()
    if averages := is_integer and args[2].op() == int(dist.ReduceOp.AVG):
        args = (*args[:2], torch.classes.c10d.ReduceOp(), *args[3:])  # a sum
    hosts = tree_map_only(torch.Tensor, ops.on_host, args)
    if name.endswith("_base_"):  # NCCL goes by the number of elements, and gloo by shapes
        hosts = tree_map_only(torch.Tensor, lambda each: each.view(-1), hosts)
    results = op.redispatch(keys, *hosts)
    if name in ("send", "recv_", "recv_any_source_") or results is None:  # waiting here could deadlock
        return results
    Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
    if averages:
        args[0][0].div_(group.size(), rounding_mode="trunc")
    future = torch.futures.Future()
    future.set_result(tree_leaves(args[0]))
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if isinstance(results, tuple) else work


def install():
    c10d = dist.distributed_c10d
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = timedelta(minutes=10)
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.device_mesh.split_group = lambda split_ranks, **_: dist.new_subgroups_by_enumeration(split_ranks)[0]
    c10d._get_split_source = lambda group: None
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    kernels = torch.library.Library("c10d", "IMPL")
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space, _, name = full_name.partition("::")
        if space == "c10d":
            # Above gloo's own kernel, not in its place: only a redispatch lets go of the GIL, which its threads need.
            through_gloo = functools.partial(_collective, name, getattr(torch.ops.c10d, name).default)
            kernels.impl(name, through_gloo, "BackendSelect", with_keyset=True)
    return kernels

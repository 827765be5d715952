"""Give torch.cuda the functions of torch._C that a build with CUDA has. Its own Python code runs unchanged."""

import ctypes
import os
import warnings
from types import ModuleType, SimpleNamespace

import torch

import simulated_gpu
from simulated_gpu.build import library

device = ctypes.CDLL(str(library()))
ops = torch.ops.simulated_gpu
in_use = []  # the machine's numbers of this process's GPUs
_kept = []


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **parts):
        if not parts:
            made = torch.Stream(torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))
            parts = {name: getattr(made, name) for name in ("stream_id", "device_index", "device_type")}
        return super().__new__(cls, **parts)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class CUDAGraph:
    def capture_begin(self, *_, **__):
        self.number = ops.capture(True)

    def capture_end(self):
        ops.capture(False)

    def replay(self):
        ops.replay(self.number)


def _count():
    count = len(in_use or simulated_gpu.visible())
    device.set_devices(count)
    return count


def _start():
    if in_use:
        return
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")
    in_use.extend(simulated_gpu.visible())
    ops.start(simulated_gpu.memory_mib() << 20, "SIMULATED_GPU_NOISE" in os.environ)
    for number, each in enumerate(in_use):
        if "SIMULATED_GPU_FAULTS" in os.environ:
            ops.share(number, simulated_gpu.open_memory(each))
        if simulated_gpu.fault_of(each) == "ecc":
            device.set_broken(number)
    torch.cuda.default_generators = tuple(ops.generator(number) for number in range(len(in_use)))


def _use(number):
    torch.cuda._lazy_init()
    before = device.get_device()
    if number >= 0:
        torch._C._accelerator_setDeviceIndex(number)
    return before


def _exchange(number):
    return -1 if number < 0 else _use(number)


def _properties(number):
    place = {"pci_domain_id": 0, "pci_bus_id": 0xF0 + in_use[number], "pci_device_id": 0}
    size = {"total_memory": simulated_gpu.memory_mib() << 20, "multi_processor_count": 108}
    name = os.environ.get("SIMULATED_GPU_NAME", "Simulated GPU")
    return SimpleNamespace(name=name, major=8, minor=0, uuid=str(in_use[number]), **place, **size)


def _parts(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _resize(storage, size, on_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_host(storage, size)
    ops.resize(storage, size)
    return storage


def _new_storage(cls, *args, device=None, **options):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options, **({} if device is None else {"device": device}))
    return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def install():
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError("the simulated GPU needs a torch that is built for CPUs alone")
    ops.install()
    _count()
    torch.version.cuda = "13.0"
    C = torch._C
    functions = {
        "init": _start,
        "getDeviceCount": _count,
        "getDevice": lambda: device.get_device(),
        "setDevice": _use,
        "exchangeDevice": _exchange,
        "maybeExchangeDevice": _exchange,
        "isInBadFork": lambda: bool(device.is_forked()),
        "getArchFlags": lambda: None,
        "getCompiledVersion": lambda: 13000,
        "synchronize": lambda: C._accelerator_synchronizeDevice(device.get_device()),
        "getCurrentStream": lambda number: _parts(C._accelerator_getStream(number)),
        "getCurrentRawStream": lambda number: C._accelerator_getStream(number).stream_id,
        "getDefaultStream": lambda number: (0, number, int(C._autograd.DeviceType.CUDA)),
        "setStream": lambda **parts: C._accelerator_setStream(torch.Stream(**parts)),
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "getAllocatorBackend": lambda: "native",
        **dict.fromkeys(("emptyCache", "clearCublasWorkspaces"), lambda: None),
    }
    vars(C).update({f"_cuda_{name}": function for name, function in functions.items()}, _host_emptyCache=lambda: None)
    C._set_storage_access_error_msg = lambda tensor, text: ops.take_back(tensor, text)
    runtime = ModuleType("cudart")
    vars(runtime).update(
        cudaHostRegister=lambda address, size, flags: ops.pin(address, size) or 0,
        cudaHostUnregister=lambda address: ops.pin(address, 0) or 0,
        cudaMemGetInfo=C._accelerator_getMemoryInfo,
    )
    classes = {"Stream": Stream, "Event": Event, "CUDAGraph": CUDAGraph}
    for name, cls in classes.items():
        cls.__module__ = getattr(torch.cuda, name).__module__
    for module in (torch.cuda, torch.cuda.streams, torch.cuda.graphs):
        vars(module).update({name: cls for name, cls in classes.items() if hasattr(module, name)})
    vars(torch.cuda).update(
        _cudart=runtime,
        _is_in_bad_fork=functions["isInBadFork"],
        _exchange_device=_exchange,
        _maybe_exchange_device=_exchange,
        _get_device_properties=_properties,
        _device_count_nvml=_count,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(device.is_capturing())
    torch.cuda.nvtx._nvtx = SimpleNamespace(**dict.fromkeys(("rangePushA", "rangePop", "markA"), lambda *_: 0))
    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = _resize, staticmethod(_new_storage)

    _kept.append(kernels := torch.library.Library("aten", "IMPL"))
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of replacing a kernel
        for key in ("AutogradCUDA", "CUDA"):
            kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        from simulated_gpu import nccl

        _kept.append(nccl.install())

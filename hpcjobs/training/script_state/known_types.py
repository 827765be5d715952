"""The one table of types that the walk does not look into: those that cannot affect training, and doors.

A door leads to state outside Python's objects. It is named, and a resumed run is then `unverified` at best. A type is
given by its package and its own name, so that nothing has to be imported. A row holds for subclasses too.
"""

import functools
import queue
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

_HARMLESS = {
    "it keeps threads in step": """
        _thread: lock RLock; threading: Condition Semaphore Event Barrier; filelock: BaseFileLock;
        multiprocessing: SemLock Condition Event Barrier; concurrent: ThreadPoolExecutor Future""",
    "it only records or shows": """
        logging: Logger Handler Formatter Manager; loguru: Logger; _csv: writer; tqdm: tqdm;
        rich: Console Progress Live;
        torch: SummaryWriter FileWriter _KinetoProfile profile record_function; _lsprof: Profiler; psutil: Process;
        tensorboardX: SummaryWriter; wandb: Run Settings SummaryDict Artifact PreInitObject; accelerate: GeneralTracker;
        mlflow: MlflowClient ActiveRun; comet_ml: BaseExperiment CometExperiment; neptune: Run; aim: Run;
        clearml: Task Logger; matplotlib: Artist FigureCanvasBase RcParams""",
    "it is a handle that each process makes anew": """
        torch: ProcessGroup Backend Work Store DeviceMesh Reducer Logger RemovableHandle Stream Event CUDAGraph
        _CudaStreamBase _CudaEventBase _CUDAGraph Future _ComposableState _State FlatParamHandle DisableContext;
        hpcjobs: Context Loop _Iterable Rank; random: SystemRandom; fsspec: AbstractFileSystem; os: _Environ;
        tempfile: TemporaryDirectory _TemporaryFileWrapper; accelerate: PartialState AcceleratorState GradientState""",
    "it only refers to what is found elsewhere": """
        weakref: ReferenceType ProxyType CallableProxyType finalize; builtins: weakref weakproxy weakcallableproxy
        mappingproxy dict_keys dict_values dict_items odict_keys odict_values odict_items memoryview frame traceback""",
    "it is a cache of what is found elsewhere": "pandas: BlockValuesRefs",
    "it is code, or cannot change": """
        builtins: member_descriptor getset_descriptor method_descriptor wrapper_descriptor method-wrapper
        classmethod_descriptor instancemethod PyCapsule; _struct: Struct; posix: DirEntry; typing: _Final;
        torch: ScriptFunction ScriptMethod ScriptModule ScriptObject OpOverload OpOverloadPacket finfo iinfo;
        tokenizers: Tokenizer; builtins: CoreBPE; sentencepiece: SentencePieceProcessor; numba: Dispatcher;
        triton: KernelInterface; _regex: Pattern""",
    "it reads a file that it cannot change": """
        datasets: MemoryMappedTable; tarfile: TarFile; zipfile: ZipFile; builtins: safe_open; numpy: NpzFile""",
    "DeepSpeed saves it": "deepspeed: DeepSpeedOptimizer",
}


class Door(NamedTuple):
    what: str
    types: str
    is_open: Callable[[Any], object] = lambda _: True


def _is_at_work(thread: Any) -> bool:
    """One that waits for its next task, as a logger's does, is ahead of training in nothing."""
    frame = sys._current_frames().get(thread.ident) if thread.is_alive() else None
    return frame is not None and all(
        each.f_code is not queue.Queue.get.__code__ for each, _ in traceback.walk_stack(frame)
    )


_DOORS = (
    Door("a child process", "subprocess: Popen", lambda child: child.returncode is None),
    Door("a child process", "multiprocessing: BaseProcess", lambda child: child.is_alive()),
    Door("a child process", "multiprocessing: Pool BaseProxy BaseManager; concurrent: ProcessPoolExecutor"),
    Door("a child process", "ray: ActorHandle"),
    Door("a thread", "threading: Thread", _is_at_work),
    Door("a pipe", "multiprocessing: _ConnectionBase", lambda pipe: not pipe.closed),
    Door("a pipe", "multiprocessing: Queue SimpleQueue; _queue: SimpleQueue"),
    Door("a connection", "_socket: socket", lambda socket: socket.fileno() >= 0),
    Door("a connection", "sqlite3: Connection", lambda database: database.total_changes >= 0),
    Door(
        "a connection",
        """requests: Session; httpx: BaseClient; urllib3: PoolManager; botocore: BaseClient; boto3: ServiceResource;
        redis: Redis; pymongo: MongoClient; sqlalchemy: Engine Connection Session; psycopg: BaseConnection;
        psycopg2: connection; grpc: Channel; zmq: Socket""",
    ),
    Door("a writable map", "mmap: mmap", lambda mapped: not memoryview(mapped).readonly),
    Door("a writable map", "h5py: HLObject", lambda part: part.file.mode != "r"),
    Door("a writable map", "builtins: Environment; lmdb: Environment", lambda lmdb: not lmdb.flags()["readonly"]),
)
# Modules of which only the modules inside count. The rest belongs to this process, or is saved by their library.
_WRAPPERS = """
    torch: DistributedDataParallel FullyShardedDataParallel ActivationWrapper OptimizedModule ScriptModule;
    deepspeed: DeepSpeedEngine"""
# Compiled objects that cannot change, and so are read only once.
_IMMUTABLE = "pyarrow: _Tabular Table RecordBatch Array ChunkedArray Schema Field DataType"


def has_lossy_pickling(cls: type) -> bool:
    """Its own leaves out what it needs to go on, so its attributes are taken instead."""
    return is_among(cls, "pytorch_lightning: _ResultMetric _Metadata ResultMetric")


def _parsed(text: str) -> frozenset[tuple[str, str]]:
    rows = (row.split(":") for row in text.split(";"))
    return frozenset((package.strip(), name) for package, names in rows for name in names.split())


def is_among(cls: type, types: str) -> bool:
    return not _names_of(cls).isdisjoint(_cached(types))


_cached = functools.cache(_parsed)


@functools.lru_cache(4096)
def _names_of(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)


def is_harmless(cls: type) -> bool:
    return any(is_among(cls, types) for types in _HARMLESS.values())


def is_wrapper(cls: type) -> bool:
    return is_among(cls, _WRAPPERS)


def is_immutable(cls: type) -> bool:
    return is_among(cls, _IMMUTABLE)


@functools.lru_cache(4096)
def door_of(cls: type) -> Door | None:
    return next((door for door in _DOORS if is_among(cls, door.types)), None)


def is_door(cls: type) -> bool:
    return door_of(cls) is not None


def open_door(value: Any) -> str | None:
    """Return what kind of door it is, if it is one that is open."""
    door = door_of(type(value))  # type: ignore[arg-type]
    try:
        return door.what if door and door.is_open(value) else None
    except Exception as error:  # as libraries do once it is closed, or when it is another thread's
        return door.what if door and "thread" in str(error) else None

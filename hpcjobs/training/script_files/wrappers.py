"""Wrappers around the calls by which Python code, and the compiled libraries that we know, reach files.

An audit hook would see more, but it slows `id` and `deepcopy` in the whole process.
"""

import builtins
import contextlib
import fcntl
import functools
import importlib.machinery
import io
import os
import pathlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import ModuleType
from typing import Any, Protocol

from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.training.rank.import_hooks import when_imported


class Access(Enum):
    READ = auto()
    REPLACE = auto()
    APPEND = auto()
    UPDATE = auto()  # write into what is there
    CREATE = auto()  # fails if the file exists
    TEMPORARY = auto()  # the same, as `tempfile` does it
    REMOVE = auto()
    RENAME = auto()  # another file takes its name
    LOOK = auto()  # see whether it exists
    LIST = auto()
    PEEK = auto()  # the same as a look, but mostly on the way to another path


class Listener(Protocol):
    """It is told before each call. Paths are absolute."""

    def access(self, path: str, how: Access, is_weights: bool) -> str | None:
        """Return a path to open instead, if there is one; for a removal, any path if the file is gone already."""

    def opened(self, path: str, file: Any) -> None:
        """This alone comes after the call, for a file that is to be written."""

    def make_link(self, path: str) -> None: ...
    def rename(self, source: str, target: str) -> None: ...
    def make_folder(self, folder: str) -> None: ...
    def lock(self, descriptor: int, is_held: bool) -> None: ...
    def child_starts(self, command: str) -> None: ...
    def child_ran(self, since: float) -> None: ...


class _State(threading.local):
    is_busy = False  # what the listener itself does is not the script's doing
    is_loading_weights = False


_state = _State()
_listener: Listener | None = None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    before, _state.is_busy = _state.is_busy, True
    try:
        yield
    finally:
        _state.is_busy = before


def _tell(method: str, *arguments: Any) -> Any:
    if _listener is None or _state.is_busy:
        return None
    with unwatched():
        return getattr(_listener, method)(*arguments)


def announce(path: str, how: Access) -> None:
    """For a file that we make on the script's behalf, from where nothing is watched."""
    if _listener is not None:
        _listener.access(path, how, False)


def _absolute(path: Any, folder_descriptor: int | None = None) -> str | None:
    """Return None for a descriptor or a file object. `shutil.rmtree` gives names relative to an open folder."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        if not (text := os.fsdecode(path)) or text[0] == os.sep:
            return text or None
        return f"{os.getcwd() if folder_descriptor is None else path_of(folder_descriptor)}/{text}"
    except (OSError, TypeError):
        return None


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _checked(path: Any, how: Access, is_weights: bool = False, folder_descriptor: int | None = None) -> Any:
    absolute = _listener and _absolute(path, folder_descriptor)
    return (absolute and _tell("access", absolute, how, is_weights or _state.is_loading_weights)) or path


@functools.lru_cache(64)
def _by_mode(mode: str) -> Access:
    if "w" in mode and "-" not in mode:
        return Access.REPLACE
    if "x" in mode or "-" in mode:
        return Access.CREATE
    return Access.APPEND if "a" in mode else Access.UPDATE if "+" in mode else Access.READ


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not isinstance(mode, str) or kwargs.get("opener"):
        return original(file, mode, *args, **kwargs)
    opened = original(_checked(file, how := _by_mode(mode)), mode, *args, **kwargs)
    if how is not Access.READ and (path := _absolute(file)):
        _tell("opened", path, opened)
    return opened


def _open_code(original: Callable[..., Any], path: str) -> Any:
    return original(_checked(path, Access.READ))


def _os_open(original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, **kwargs: Any) -> int:
    if flags & os.O_EXCL:
        how = Access.TEMPORARY if mode == 0o600 else Access.CREATE
    elif flags & (os.O_WRONLY | os.O_RDWR):
        how = Access.REPLACE if flags & os.O_TRUNC else Access.APPEND if flags & os.O_APPEND else Access.UPDATE
    else:
        how = Access.READ
    return original(_checked(path, how, False, kwargs.get("dir_fd")), flags, mode, **kwargs)


def _on_first(how: Access, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and not kwargs.get("dir_fd"):
        args = (_checked(args[0], how), *args[1:])
    return original(*args, **kwargs)


def _remove(original: Callable[..., None], path: Any, **kwargs: Any) -> None:
    if _checked(path, Access.REMOVE, False, kwargs.get("dir_fd")) is path:  # or else it has been moved away
        original(path, **kwargs)


def _rename(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    if (source := _absolute(src, kwargs.get("src_dir_fd"))) and (target := _absolute(dst, kwargs.get("dst_dir_fd"))):
        _tell("rename", source, target)
    original(src, dst, **kwargs)


def _link(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    original(src, _checked(dst, Access.CREATE, False, kwargs.get("dst_dir_fd")), **kwargs)


def _symlink(original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if path := _absolute(dst, kwargs.get("dir_fd")):
        _tell("make_link", path)
    original(src, dst, *args, **kwargs)


def _make_folder(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if folder := _absolute(path, kwargs.get("dir_fd")):
        _tell("make_folder", folder)
    original(path, *args, **kwargs)


def _lock(original: Callable[..., None], file: Any, operation: int, *args: Any) -> None:
    descriptor = file if isinstance(file, int) else file.fileno()
    _tell("lock", descriptor, False)  # before it waits: the file is a lock, whoever gets it
    original(file, operation, *args)
    if not operation & fcntl.LOCK_UN:
        _tell("lock", descriptor, True)


def _run_child(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    _tell("child_starts", str(args))
    since = time.time()
    status = original(*args, **kwargs)
    _tell("child_ran", since)
    return status


class _Wrapped:
    """Stands in for a built-in function. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = getattr(module, name), wrapper
        functools.update_wrapper(self, self._original)
        self.__module__ = module.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._wrapper(self._original, *args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # it then ends at the script's own line
            raise

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __repr__(self) -> str:
        return repr(self._original)


_OF_PYTHON: list[tuple[ModuleType, str, Callable[..., Any]]] = [
    (builtins, "open", _open),
    (io, "open_code", _open_code),
    (os, "open", _os_open),
    (os, "stat", functools.partial(_on_first, Access.LOOK)),
    (os, "chdir", functools.partial(_on_first, Access.LOOK)),
    (os, "listdir", functools.partial(_on_first, Access.LIST)),
    (os, "scandir", functools.partial(_on_first, Access.LIST)),
    (os, "truncate", functools.partial(_on_first, Access.UPDATE)),
    (os, "remove", _remove),
    (os, "unlink", _remove),
    (os, "rename", _rename),
    (os, "replace", _rename),
    (os, "link", _link),
    (os, "symlink", _symlink),
    (os, "mkdir", _make_folder),
    (os, "system", _run_child),
    (fcntl, "flock", _lock),
    (fcntl, "lockf", _lock),
]


@functools.cache
def install() -> None:
    """Call this before libraries are imported, since some keep `open` in a table of their own."""
    wrapped = {id(getattr(module, name)): _Wrapped(module, name, wrapper) for module, name, wrapper in _OF_PYTHON}
    # Python's own imports go through these two.
    holders = [each for name, each in sys.modules.items() if name not in ("posix", "_io") and type(each) is ModuleType]
    for holder in (*holders, getattr(pathlib, "_NormalAccessor", pathlib)):
        for name in [name for name, value in vars(holder).items() if id(value) in wrapped]:
            setattr(holder, name, wrapped[id(vars(holder)[name])])
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported.update([wrapped[id(each)] for each in supported if id(each) in wrapped])


@functools.cache
def watch_peeks() -> None:
    """These calls are many, and matter only where code is packed."""
    for name in ("lstat", "access"):
        setattr(os, name, _Wrapped(os, name, functools.partial(_on_first, Access.PEEK)))


def listen(listener: Listener) -> None:
    global _listener
    install()
    _listener = listener
    _watch_imports()
    _watch_children()
    when_imported("torch", _watch_torch)
    when_imported("safetensors", _watch_safetensors)
    for package, owner, name, place, keyword, how in _COMPILED:
        when_imported(package, functools.partial(_watch_compiled, owner, name, place, keyword, how))


def _watch_imports() -> None:
    """A config in Python is imported from its live path, as is a module once the script has changed `sys.path`."""

    @around(importlib.machinery.SourceFileLoader, "get_code")
    def get_code(original: Callable[..., Any], loader: Any, name: str) -> Any:
        if (copy := _checked(loader.path, Access.READ)) is loader.path:
            return original(loader, name)
        return loader.source_to_code(loader.get_data(copy), loader.path)


def _watch_children() -> None:
    started: dict[int, float] = {}

    @around(subprocess.Popen, "__init__")
    def start(init: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        # With our own PYTHONPATH, a Python process unpacks what it imports.
        path = (kwargs.get("env") or os.environ).get("PYTHONPATH")
        _tell("child_starts", str([args, {**kwargs, "env": path != os.environ.get("PYTHONPATH") and path}]))
        started[id(child)] = time.time()
        init(child, *args, **kwargs)

    @around(subprocess.Popen, "wait")
    def wait(original: Callable[..., int], child: Any, *args: Any, **kwargs: Any) -> int:
        status = original(child, *args, **kwargs)
        if since := started.pop(id(child), None):
            _tell("child_ran", since)
        return status


def _wrap(owner: Any, name: str, place: int, keyword: str, how: Access | None, is_weights: bool = False) -> None:
    """The function's path is at that place among its arguments. Without `how`, a mode follows the path."""

    @around(owner, name)
    def check_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        access = how or _by_mode(
            str(kwargs.get("mode", args[place + 1] if args[place + 1 :] else "r")).replace("a", "+")
        )
        if args[place:]:
            # Weights that go to an open file have been seen, but not as weights.
            is_open = is_weights and isinstance(args[place], io.IOBase)
            path = _checked(getattr(args[place], "name", None) if is_open else args[place], access, is_weights)
            args = args if is_open else (*args[:place], path, *args[place + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _checked(kwargs[keyword], access, is_weights)
        return original(*args, **kwargs)


def _watch_torch(torch: ModuleType) -> None:
    _wrap(torch, "save", 1, "f", Access.REPLACE, is_weights=True)
    if hasattr(torch.jit, "load"):  # 2.16 has none
        _wrap(torch.jit, "load", 0, "f", Access.READ, is_weights=True)
    _wrap(torch.jit.ScriptModule, "save", 1, "f", Access.REPLACE, is_weights=True)

    @around(torch, "load")
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, _state.is_loading_weights = _state.is_loading_weights, True
        try:
            return original(*args, **kwargs)
        finally:
            _state.is_loading_weights = before

    assign(torch.serialization, "load", torch.load)  # pickle looks for it there


def _watch_safetensors(safetensors: ModuleType) -> None:
    """Its modules for each framework take these two from the package as they are imported, perhaps before now."""
    for module in filter(None, [safetensors, *map(sys.modules.get, ("safetensors.torch", "safetensors.numpy"))]):
        _wrap(module, "serialize_file", 1, "filename", Access.REPLACE, is_weights=True)
        _wrap(module, "safe_open", 0, "filename", Access.READ, is_weights=True)


# The package, the owner and the name of a function, and the place and the keyword of its path.
_COMPILED: list[tuple[str, str, str, int, str, Access | None]] = [
    ("sqlite3", "", "connect", 0, "database", Access.UPDATE),
    ("sqlite3", "dbapi2", "connect", 0, "database", Access.UPDATE),
    ("tokenizers", "Tokenizer", "save", 1, "path", Access.REPLACE),
    ("h5py", "File", "__init__", 1, "name", None),
    ("cv2", "", "imwrite", 0, "filename", Access.REPLACE),
    ("pyarrow.parquet", "ParquetWriter", "__init__", 1, "where", Access.REPLACE),
]


def _watch_compiled(owner: str, name: str, place: int, keyword: str, how: Access | None, module: ModuleType) -> None:
    with ignoring(AttributeError, ImportError, TypeError):  # another version of the library, which then goes unseen
        _wrap(resolve(module.__name__, owner), name, place, keyword, how)

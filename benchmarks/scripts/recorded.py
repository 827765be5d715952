"""Times one piece of work with the record of the script's files and without it, in turns, and prints each pair."""

import contextlib
import importlib.machinery
import os
import sys
import tempfile
import time
from pathlib import Path

import hpcjobs
from hpcjobs.training.script_files import wrappers


@contextlib.contextmanager
def without_the_record():
    modules = [each for each in sys.modules.values() if type(each) is type(sys)]
    patched = [(m, name, f) for m in modules for name, f in vars(m).items() if type(f) is wrappers._Wrapped]
    patched.append((loader := importlib.machinery.SourceFileLoader, "get_code", loader.get_code))
    listener, wrappers._listener = wrappers._listener, None
    for owner, name, function in patched:
        setattr(owner, name, function.__wrapped__)
    yield
    for owner, name, function in patched:
        setattr(owner, name, function)
    wrappers._listener = listener


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def in_a_fork(work):
    """For work that is done only once in a process."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writer, str(seconds(work)).encode())
        os._exit(0)
    os.waitpid(pid, 0)
    return float(os.read(reader, 100))


def compare(take, rounds):
    for number in range(rounds):
        pair = {}
        for is_recorded in (True, False) if number % 2 else (False, True):
            with contextlib.nullcontext() if is_recorded else without_the_record():
                pair[is_recorded] = take()
        print("pair", pair[True], pair[False])


def load(paths, seconds_each=0.001):
    """A file takes a millisecond of decoding, by the clock, beside what it takes to open it."""
    for path in paths:
        with open(path, "rb") as file:
            file.read()
        until = time.process_time() + seconds_each
        while time.process_time() < until:
            pass


def compile_a_model():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=hpcjobs.context().local_dir)
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0) for _ in range(2)))
    torch.compile(model, backend="aot_eager")(torch.ones(4, 1, 16)).sum().backward()


case = sys.argv[1]
if case == "calls":
    paths = sorted(Path("samples").iterdir())[: int(sys.argv[2])]
    with contextlib.nullcontext() if sys.argv[3] == "with" else without_the_record():
        load(paths, 0)
    sys.exit()
torch = __import__("torch")
__import__("torch._dynamo")
if case == "loader":
    paths = iter(sorted(map(str, Path("samples").iterdir())))
    compare(lambda: seconds(lambda: load([next(paths) for _ in range(500)])), 20)
elif case == "import":
    compare(lambda: in_a_fork(lambda: __import__("transformers").Trainer), 16)
elif case == "compile":
    compare(lambda: in_a_fork(compile_a_model), 16)
else:
    records = [{"label": number, "weight": [1.0]} for number in range(5000)]
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    times = []
    for step in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(805):
        times.append(time.process_time())
        if step % 10 == 5:
            off = without_the_record()
            off.__enter__()
        elif step % 10 == 0 and step:
            off.__exit__(None, None, None)
        records[step]["weight"][0] += 1
        optimizer.step()
    for first in range(20, 800, 10):  # the steps that switch are left out
        print("pair", times[first + 5] - times[first + 1], times[first + 10] - times[first + 6])

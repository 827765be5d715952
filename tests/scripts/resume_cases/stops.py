"""stops.py ADAPTER HABIT: what a script may do about a stop, or have under way when one comes. It trains 12 steps."""

import concurrent.futures
import ctypes
import gzip
import io
import lzma
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
import threading
import time
import zipfile

import psutil
import torch
from rig import MODE, OUT, L, Net, fault, finish, trainer

import hpcjobs

ADAPTER, HABIT = MODE
model, warned, facts = Net(), [], {}


class Habit:
    def start(self):
        pass

    def step(self, number):
        """Return whether to end the training."""
        fault(number)
        return bool(warned)

    def end(self):
        pass


class Handler(Habit):
    def start(self):
        self.earlier = signal.signal(signal.SIGTERM, self.handle)

    def handle(self, number, frame):
        warned.append(number)
        if HABIT == "restores":
            signal.signal(signal.SIGTERM, self.earlier)
        {"exit": sys.exit, "os_exit": os._exit, "raises": lambda zero: 1 / zero}.get(HABIT, id)(0)


class Asks(Habit):
    def step(self, number):
        fault(number)
        return hpcjobs.context().should_stop


class Compiled(Habit):
    def start(self):
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc._exit)


class Waiter(Habit):
    def start(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=lambda: warned.append(signal.sigwait([signal.SIGTERM])), daemon=True).start()


class Files(Habit):
    def __init__(self):
        mine = OUT / os.environ["HPCJOBS_ATTEMPT"]
        self.texts = [open(OUT / "rows.csv", "a"), gzip.open(OUT / "rows.gz", "at"), lzma.open(OUT / "rows.xz", "at")]  # noqa: SIM115
        self.zip, self.tar = zipfile.ZipFile(f"{mine}.zip", "w"), tarfile.open(f"{mine}.tgz", "w:gz")  # noqa: SIM115
        self.packer = subprocess.Popen(f"gzip >> {OUT}/piped.gz", shell=True, stdin=subprocess.PIPE, text=True)
        self.texts += [io.TextIOWrapper(self.zip.open("rows", "w")), self.packer.stdin]
        self.database = sqlite3.connect(OUT / "rows.db")
        self.database.execute("create table if not exists rows (step)")

    def step(self, number):
        for text in self.texts:
            print(number, file=text)
        self.tar.addfile(tarfile.TarInfo(str(number)))
        self.database.execute("insert into rows values (?)", [number])
        fault(number)

    def end(self):
        for each in (*self.texts, self.zip, self.tar):
            each.close()
        self.packer.wait()
        openers = {"rows.csv": open, "rows.gz": gzip.open, "rows.xz": lzma.open, "piped.gz": gzip.open}
        rows = {name: opener(OUT / name).read().split() for name, opener in openers.items()}
        rows["zip"] = [row for path in sorted(OUT.glob("*.zip")) for row in zipfile.ZipFile(path).read("rows").split()]
        rows["tar"] = [row for path in sorted(OUT.glob("*.tgz")) for row in tarfile.open(path).getnames()]  # noqa: SIM115
        rows["db"] = [row for [row] in self.database.execute("select step from rows")]
        facts["whole"] = [name for name, its in rows.items() if list(map(int, its)) == list(range(1, 13))]


def save_slowly(name, save=lambda path: path.touch()):
    """The disk is slower than our own save."""
    while not list(OUT.parent.glob("runs/*/checkpoints/*.ckpt")):
        time.sleep(0.05)
    time.sleep(0.5)
    save(OUT / name)


class Background(Habit):
    def step(self, number):
        if number == 6:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            if HABIT == "executor":
                concurrent.futures.ThreadPoolExecutor().submit(save_slowly, "saved")
            else:
                kind = multiprocessing.Process if HABIT == "process" else threading.Thread
                kind(target=save_slowly, args=["saved"], daemon=HABIT == "daemon").start()
        fault(number)

    def end(self):
        facts["saved"] = (OUT / "saved").exists()


class Helpers(Habit):
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.helpers = [subprocess.Popen(["cat"], **pipes), subprocess.Popen("cat | cat", shell=True, **pipes)]

    def step(self, number):
        if number == 7 and os.environ["FAULTS"]:  # as Slurm does under proctrack/linuxproc
            for child in psutil.Process().children(recursive=True):
                ctypes.CDLL(None).kill(child.pid, signal.SIGTERM)
        fault(number)
        for helper in self.helpers:
            helper.stdin.write(b"x")
            assert helper.stdout.read(1) == b"x"

    def end(self):
        self.helpers[0].terminate()
        pool = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: pool.map(abs, [1])"
        facts["ended"] = [self.helpers[0].wait(60) < 0, subprocess.Popen([sys.executable, "-c", pool]).wait(60) == 0]


kinds = {"asks": Asks, "compiled": Compiled, "sigwait": Waiter, "files": Files, "helpers": Helpers, "async_io": Habit}
habit = {**kinds, **dict.fromkeys(["thread", "daemon", "executor", "process"], Background)}.get(HABIT, Handler)()
batches = torch.utils.data.DataLoader(torch.arange(16), 4, shuffle=True)
if ADAPTER == "plain":
    optimizer, steps = model.configure_optimizers(), 0
    for number in hpcjobs.context().loop(model=model, optimizer=optimizer).steps(12):
        if number == 0:
            habit.start()
        optimizer.zero_grad()
        model.loss(torch.randint(16, [4])).backward()
        optimizer.step()
        steps = number + 1
        if habit.step(steps):
            break
else:

    class Hooks(L.Callback):
        def on_train_start(self, *_):
            habit.start()

        def on_train_batch_end(self, fitter, *_):
            fitter.should_stop = bool(habit.step(fitter.global_step))

    class SlowDisk(L.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, *_, **__):
            save_slowly(path, lambda path: torch.save(checkpoint, path))

    Net.training_step = lambda self, ids: self.loss(ids)
    options = {"callbacks": [Hooks()], "enable_checkpointing": HABIT == "async_io"}
    if HABIT == "async_io":
        options["callbacks"].append(L.callbacks.ModelCheckpoint(OUT, save_top_k=-1))
        options["plugins"] = [L.plugins.AsyncCheckpointIO(SlowDisk())]
    (fitter := trainer(max_epochs=3, **options)).fit(model, batches)
    steps = fitter.global_step
    if HABIT == "async_io":
        facts["files"] = len(list(OUT.glob("epoch*.ckpt")))
habit.end()
finish(model, steps=steps, **facts)

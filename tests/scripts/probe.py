"""Lets a test script show what it did, and meet its faults at exact places. It uses nothing of hpcjobs.

OUT            the folder for records
FAULTS         like "term@start,term@batch:3,kill@batch:9,term@val:2"; each strikes once, on the last rank. A `bug`
               strikes every time; `stop` freezes the rank, `sleep` puts it to sleep, and `fill` fills the runs' disk.
               A simulated GPU can be `lost`, have an `ecc` error or `hang`, and its `network` can fail
FAULTY_RANK    the rank that meets them, if not the last
PASSING        the faults of a simulated GPU end with the process
SLOW_ATTEMPTS  this many attempts train slowly, so that a test has time to act on them
SLOW_DISK      in those attempts, flushing a file takes this many seconds
"""

import contextlib
import hashlib
import io
import json
import os
import signal
import stat
import sys
import threading
import time
from pathlib import Path

import torch

OUT = Path(os.environ.get("OUT", "."))
RANK = int(os.environ.get("RANK", 0))


def attempt():
    """In a global, it would be a number that differs from what the earlier attempt built."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) + 1


def is_slow():
    return int(os.environ.get("SLOW_ATTEMPTS", 0)) >= attempt()


def append(path, line):
    """It is for what a test must see of all attempts. A resume would take back what goes through `open`."""
    with io.FileIO(path, "a") as file:
        file.write(f"{line}\n".encode())


def record(kind, **fields):
    append(OUT / f"rank-{RANK}.jsonl", json.dumps({"kind": kind, "attempt": attempt(), **fields}))


def throttled_flush(descriptor, flush=os.fsync):
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        record("process", flushing=True, pid=os.getpid())
        time.sleep(float(os.environ["SLOW_DISK"]))
    flush(descriptor)


if is_slow() and os.environ.get("SLOW_DISK"):
    os.fsync = throttled_flush


def fingerprint(value):
    def flat(value):
        if isinstance(value, torch.Tensor):
            return (value.to_local() if hasattr(value, "to_local") else value).detach().cpu().tolist()
        if isinstance(value, dict):
            return [(str(key), flat(item)) for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))]
        return [flat(item) for item in value] if isinstance(value, list | tuple) else value

    return hashlib.sha256(repr(flat(value)).encode()).hexdigest()[:16]


def await_saves():
    for thread in threading.enumerate():
        if thread.name == "checkpoint writer":
            thread.join()


def fill_disk():
    await_saves()
    with contextlib.suppress(OSError), open(f"{os.environ['HPCJOBS_HOME']}/filler", "wb", 0) as filler:
        filler.writelines([b"x" * 4096] * 9999)


def meet_faults(place):
    if int(os.environ.get("FAULTY_RANK", int(os.environ.get("WORLD_SIZE", 1)) - 1)) != RANK:
        return
    for number, fault in enumerate(os.environ.get("FAULTS", "").split(",")):
        kind, _, where = fault.partition("@")
        struck = OUT / f"struck-{number}"
        if where == place and not struck.exists():
            if kind != "bug":
                struck.touch()
            if kind in ("raise", "bug"):
                raise ValueError(f"a bug at {place}")
            if kind == "fill":
                fill_disk()
                return
            if kind in ("lost", "ecc", "hang", "network"):
                await_saves()
                sys.modules["simulated_gpu"].inject(kind, lasting="PASSING" not in os.environ)
                return
            if kind == "brittle":  # it sleeps, and crashes when it is asked for its stack
                signal.signal(signal.SIGURG, lambda *_: os.kill(os.getpid(), signal.SIGSEGV))
            if kind in ("sleep", "brittle"):
                time.sleep(3600)
            if kind == "kill" and "saved" not in place and "copy" not in place:
                await_saves()  # so that it is known from which checkpoint the run goes on
            os.kill(os.getpid(), getattr(signal, f"SIG{kind.upper()}"))
            return


def result(trainer, name="fit"):
    """Record everything that a fit leaves behind."""
    state = {
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "weights": fingerprint(trainer.lightning_module.state_dict()),
        "optimizers": fingerprint([optimizer.state_dict() for optimizer in trainer.optimizers]),
        "scaler": trainer.precision_plugin.state_dict(),
        "metrics": {key: float(value) for key, value in trainer.callback_metrics.items()},
        "best": [sorted(Path(path).name for path in each.best_k_models) for each in trainer.checkpoint_callbacks],
        "patience": [each.wait_count for each in trainer.early_stopping_callbacks],
        "random": torch.rand(1).item(),
    }
    record("result", name=name, state=state)


def callback(lightning, fit=""):
    class Probe(lightning.Callback):
        def on_fit_start(self, trainer, module):
            record("process", pid=os.getpid(), host=os.uname().nodename)
            meet_faults(f"{fit}start")

        def on_train_batch_start(self, trainer, module, batch, index):
            self.batch = fingerprint(batch)
            if is_slow():
                time.sleep(0.2)
            meet_faults(f"{fit}batch:{trainer.fit_loop.total_batch_idx + 1}")

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            rates = [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
            ids = batch[2].tolist() if isinstance(batch, list | tuple) and len(batch) == 3 else None
            record(
                "batch", time=time.time(), at=[fit, trainer.current_epoch, index], data=self.batch, ids=ids, lr=rates
            )

        def on_validation_batch_start(self, trainer, module, batch, index, dataloader_idx=0):
            if not trainer.sanity_checking and index == 0:
                meet_faults(f"{fit}val:{trainer.current_epoch + 1}")

        def on_train_epoch_start(self, trainer, module):
            record("epoch_start", epoch=trainer.current_epoch)

        def on_train_epoch_end(self, trainer, module):
            metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
            record("epoch_end", epoch=trainer.current_epoch, metrics=metrics)

    return Probe()

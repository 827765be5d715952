"""The usual ways in which scripts write their own files."""

import csv
import gzip
import hashlib
import json
import logging
import os
import shutil

import torch

WAYS = [
    "clears",
    "opens_anew",
    "appends",
    "appends_each_step",
    "opens_in_a_step",
    "logs",
    "compresses",
    "rewrites",
    "best",
    "renames",
    "rotates",
    "numbers_folders",
    "links",
]


class Files:
    def __init__(self, folder, ways):
        self.folder, self.ways, self.best, self.table = folder, ways, float("inf"), None
        if "clears" in ways:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        openers = {"opens_anew": (open, "w"), "appends": (open, "a"), "compresses": (gzip.open, "wt")}
        self.open = [call(folder / way, mode) for way, (call, mode) in openers.items() if way in ways]
        for file in self.open:
            print("step,loss", file=file)
        self.logger = logging.getLogger("writing")
        if "logs" in ways:
            self.logger.propagate = False
            self.logger.addHandler(logging.FileHandler(folder / "log"))
        if "best" in ways or "clears" in ways:
            torch.save({"step": "untrained"}, folder / "best.pt")

    def write(self, step, loss, weights):
        folder, ways = self.folder, self.ways
        for file in self.open:
            print(step, loss, sep=",", file=file)
        if "logs" in ways:
            self.logger.error("%s %s", step, loss)
        if "appends_each_step" in ways:
            with open(folder / "rows.jsonl", "a") as file:
                print(json.dumps([step, loss]), file=file)
        if "opens_in_a_step" in ways:
            if self.table is None:
                self.file = open(folder / "table.csv", "w", newline="")  # noqa: SIM115
                self.table = csv.writer(self.file)
            self.table.writerow([step, loss])
        if "rewrites" in ways:
            path = folder / "history.json"
            path.write_text(json.dumps([*(json.loads(path.read_text()) if path.exists() else []), loss]))
        if ("best" in ways or "clears" in ways) and loss < self.best:
            self.best = loss
            torch.save({"step": step, **weights}, folder / "best.pt")
        if "renames" in ways and step % 2:
            torch.save({"step": step}, folder / "last.tmp")
            if (folder / "last.pt").exists():
                os.replace(folder / "last.pt", folder / "previous.pt")
            os.replace(folder / "last.tmp", folder / "last.pt")
        if "rotates" in ways and step % 3 == 0:
            torch.save({"step": step}, folder / f"step-{step:03}.pt")
            for old in sorted(folder.glob("step-*.pt"))[:-2]:
                old.unlink()
        if "numbers_folders" in ways and step % 4 == 0:
            (new := folder / f"state-{len(list(folder.glob('state-*')))}").mkdir()
            (new / "step").write_text(str(step))
        if "links" in ways and step % 5 == 0:
            (folder / "latest").unlink(missing_ok=True)
            (folder / "latest").symlink_to(f"epoch-{step}")

    def read(self):
        for file in (*self.open, *([self.file] if self.table else [])):
            file.close()
        paths = sorted(path for path in self.folder.rglob("*") if not path.is_dir())
        return {str(path.relative_to(self.folder)): hashlib.sha1(_content(path)).hexdigest()[:6] for path in paths}


def _content(path):
    if path.is_symlink():
        return os.readlink(path).encode()
    if path.suffix == ".pt":
        return str(torch.load(path)).encode()
    return gzip.decompress(path.read_bytes()) if path.name == "compresses" else path.read_bytes()

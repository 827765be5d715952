"""Writes its results in the ways that $PLAN lists, as JSON: [way, place, name]. Each file holds the run's `--value`.

With $GATE it stands still before each write whose number $GATED lists, until the file $GATE/VALUE exists.
"""

import argparse
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--value", default="0")
parser.add_argument("--out", default="out")
parser.add_argument("--save-dir", type=Path, default="saved")
args = parser.parse_args()
PLACES = {
    "argument": Path(args.out),
    "default": args.save_dir,
    "fixed": Path("fixed"),
    "absolute": Path(os.environ["ELSEWHERE"]),
    "table": Path("tables"),
    "own": Path("by-value", args.value),
}

for number, (way, place, name) in enumerate(json.loads(os.environ["PLAN"])):
    if str(number) in os.environ.get("GATED", "").split():
        Path(os.environ["GATE"], f"{args.value}-waits").mkdir(exist_ok=True)
        while not Path(os.environ["GATE"], args.value).exists():
            time.sleep(0.02)
    path, text = PLACES[place] / name, f"{args.value} {place}/{name}"
    if way == "clear":
        shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    if way in ("w", "clear"):
        path.write_text(text)
    elif way == "append":
        with open(path, "a") as table:
            print(text, file=table)
    elif way == "sqlite":
        with sqlite3.connect(path, timeout=60) as database:
            database.execute("create table if not exists rows (text)")
            database.execute("insert into rows values (?)", [text])
    elif way == "rename":
        (draft := path.with_suffix(".tmp")).write_text(text)
        os.replace(draft, path)
    elif way == "folder":
        (draft := path.with_name(f"tmp-{name}")).mkdir(exist_ok=True)
        (draft / "part").write_text(text)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    elif way == "resume":
        path.write_text(text + (f" after {path.read_text()}" if path.exists() else ""))
    elif way == "torch":
        torch = __import__("torch")  # an import statement would make every launcher load torch
        torch.save(text, path)

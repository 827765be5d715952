"""What the record of the script's files costs."""

import shutil
import statistics
import subprocess
from pathlib import Path

from benchmarks.figures import row, shown
from support.user import with_transformers

CASES = {
    "loader": "A loader that opens 1,000 files a second",
    "walk": "A save, with its walk",
    "compile": "`torch.compile`",
    "import": "Importing transformers' Trainer",
}
FILES = 20_000


def calls_on_files(user, count, record):
    """Return the system calls of a whole local run that name or look at a file."""
    trace = user.folder / "trace"
    strace = ["strace", "-fqq", "-etrace=%file,%stat,%fstat,getdents64", "-o", trace, *user.command]
    command = [*strace, "submit", "recorded.py", "--local", "--wait", "--", "calls", str(count), record]
    subprocess.run(command, env=user.env, cwd=user.project, check=True, capture_output=True)
    return sum("samples" in line for line in trace.read_text().splitlines())


def measure(lab, user):
    shutil.copy(Path(__file__).with_name("scripts") / "recorded.py", user.project)
    for number in range(FILES):
        user.write(f"samples/{number}.bin", "\0" * 1000)
    user.env |= with_transformers(5)
    for case, title in CASES.items():
        options = ["--checkpoint-every", "1000steps", "--set", "memory_checkpoints=1steps", "--hang-timeout", "off"]
        run = user.submit("recorded.py", *options, args=[case])
        run.wait(timeout=1800)
        pairs = [list(map(float, line.split()[1:])) for line in run.logs().splitlines() if line.startswith("pair")]
        ratio = statistics.median(ours / plain for ours, plain in pairs)
        ours, plain = (shown(each, " s") for each in zip(*pairs, strict=True))
        yield row(title, ours, f"without the record: {plain}", f"{ratio:.3f}", "≤ 1.02", ratio <= 1.02)
    added = {n: calls_on_files(user, n, "with") - calls_on_files(user, n, "without") for n in (1000, FILES)}
    text = "; ".join(f"{count:,} files: {calls}" for count, calls in added.items())
    yield row("Calls of ours on a data set that is read", text, "", "", "flat", added[FILES] <= added[1000])

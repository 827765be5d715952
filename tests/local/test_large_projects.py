"""Most of a large project stays packed, and no script can tell."""

import tarfile

USES = """
import glob, importlib, multiprocessing, os, pkgutil, subprocess, sys
from pathlib import Path

def in_a_child():
    print("child", importlib.import_module("pkg.part2.m1").X)

if __name__ == "__main__":
    root = Path(__file__).parent
    module = importlib.import_module("pkg.part1.m" + sys.argv[1])
    Path(module.__file__).with_name("result.txt").write_text(sys.argv[1])
    print("found", module.X, Path(module.__file__).resolve().parents[2] == root.resolve())
    print("listed", len(glob.glob(f"{root}/pkg/part3/*.py")), (root / "pkg/part4/m1.py").read_text())
    sys.path.append(str(root / "pkg/part5"))
    print("on the path", importlib.import_module("m7").X, open("pkg/part6/m1.py").read())
    print("peeked", len(glob.glob(f"{root}/pkg/part7/m1.py")), os.access(root / "pkg/part8/m1.py", os.R_OK))
    (child := multiprocessing.get_context("spawn").Process(target=in_a_child)).start()
    child.join()
    if sys.argv[1] == "2":
        print("walked", len(list(pkgutil.iter_modules([str(root / "pkg")]))))
        subprocess.run(["cat", root / "other/tool.py"], check=True)
"""


def test_packed_modules_are_as_at_submit_and_what_is_written_beside_them_is_the_runs_own(user):
    user.without_torch().write("uses.py", USES)
    modules = [f"pkg/part{n // 20}/{f'm{n % 20}' if n % 20 else '__init__'}.py" for n in range(400)]
    for name in ("pkg/__init__.py", "other/tool.py", *modules):
        user.write(name, "X = 'old'")
    blocker = user.submit("uses.py", "--set", "setup=false")
    blocker.wait("failed")
    first, second = (user.submit("uses.py", "--after", blocker.id, args=[number]) for number in (1, 2))
    assert not (first.folder / "code/pkg").exists()
    for name in modules:
        user.write(name, "X = 'new'")
    blocker.resume("--set", "setup=", "--", "1")
    for run, number in ((first, "1"), (second, "2")):
        run.wait()
        lines = {"found old True", "listed 20 X = 'old'", "on the path old X = 'old'", "child old", "peeked 1 True"}
        assert lines <= set(run.logs().splitlines()), run.logs()
        assert (run.folder / "code/pkg/part1/result.txt").read_text() == number
    assert "walked 20" in second.logs() and not (first.folder / "code/pkg/part9").exists()
    assert first.status()["outputs"] == [str(first.folder / "code/pkg/part1")]
    repeated = user.json("submit", "--from", first.id, "--local", "--wait")[0]
    assert "found old" in user.run("logs", repeated["id"]).stdout
    user.run("collect", first.id, "--out", "run.tar.gz")
    with tarfile.open(user.project / "run.tar.gz") as archive:
        assert {f"{first.id}/code/{name}" for name in modules} <= set(archive.getnames())

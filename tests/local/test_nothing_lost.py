"""Races, full disks, newer run folders, and the code that really runs."""

import json
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.user import ROOT, Run


def test_two_submits_and_two_resumes_at_once(user):
    user.without_torch().write(
        "job.py", "import os, time\ntime.sleep(600 * (int(os.environ['HPCJOBS_ATTEMPT']) - 1))\n1 / 0\n"
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: user.run("submit", "job.py", "--local", "--wait", status=1), range(2)))
        first, _ = user.json("status")
        resumes = list(pool.map(lambda _: user.run("resume", first["id"], status=None), range(3)))
    assert sorted(result.returncode for result in resumes) == [0, 2, 2]
    assert len(Run(user, first["id"], user.home / "runs" / first["id"], None, {}).events("submitted")) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_disk_that_fills_up_or_turns_read_only(user):
    filler = user.home / "filler"
    user.without_torch().write(
        "job.py",
        f"import os\nif os.path.exists('fill'):\n    os.remove('fill')\n"
        f"    open({str(filler)!r}, 'wb', 0).writelines([b'x' * 4096] * 9999)\n",
    )
    user.write("fill", "")
    user.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "small", user.home], check=True)
    try:
        run = user.submit("job.py")
        run.wait("failed")
        assert run.why()["cause"] == "disk_full"
        assert "No space left" in user.run("submit", "job.py", "--local", status=2).stderr
        assert "Free some space" in user.run("resume", run.id, status=1).stderr
        filler.unlink()
        subprocess.run(["mount", "-o", "remount,ro", user.home], check=True)
        assert "Read-only" in user.run("submit", "job.py", "--local", status=2).stderr
        assert [status["state"] for status in user.json("status")] == ["failed"]
        subprocess.run(["mount", "-o", "remount,rw", user.home], check=True)
        run.resume("--wait")
    finally:
        subprocess.run(["umount", "--lazy", user.home], check=True)


def test_a_run_from_a_newer_version_is_refused_and_left_as_it_is(user):
    user.without_torch().write("job.py", "1 / 0")
    run = user.submit("job.py", "--set", "sbatch.hold=true")
    run.wait("failed")
    (run.folder / "spec.json").write_text(json.dumps({"format": 2, "all": "different"}))
    for command in ("status", "logs", "resume", "why", "clean"):
        assert "made by a newer hpcjobs" in user.run(command, run.id, status=2).stderr


FINDER = """
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "by_finder" else None
sys.meta_path.append(Finder)
"""


def test_the_frozen_code_is_what_runs(user):
    """A src layout behind a link, both kinds of editable install, a module with a relative import, and no git."""
    user.without_torch()
    venv = user.folder / "venv"
    subprocess.run([user.command[-3], "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/python*/site-packages")
    (user.folder / "link").symlink_to(user.project)
    (packages / "paths.pth").write_text(
        f"{ROOT}\n{sysconfig.get_path('purelib')}\n{user.folder}/link/libs\nimport finder\n"
    )
    (packages / "finder.py").write_text(FINDER.format(str(user.project / "elsewhere/__init__.py")))
    edited = ["src/app/near.py", "libs/by_path.py", "elsewhere/__init__.py", "elsewhere/inner.py"]
    for name in edited:
        user.write(name, "age = 'frozen'\n")
    user.write("src/app/__init__.py", "")
    user.write(
        "src/app/train.py",
        "from . import near\nimport by_path, by_finder.inner\n"
        "print(__name__, near.age, by_path.age, by_finder.age, by_finder.inner.age)\n",
    )
    user.write(
        "job.yaml", f"module: app.train\npython: {venv}/bin/python\nsetup: 'until [ -e edited ]; do sleep 0.1; done'\n"
    )
    run = user.submit("job.yaml")
    for name in edited:
        user.write(name, "age = 'live'\n")
    user.write("edited", "")
    run.wait()
    assert "__main__ frozen frozen frozen frozen" in run.logs()

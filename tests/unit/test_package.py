import os
import subprocess
import sys

from support.user import ROOT

SWITCH = """
import os, sys, pathlib
from hpcjobs import package
input()
package.import_from_copy(*map(pathlib.Path, sys.argv[1:]))
from hpcjobs import words
passed_on = package.for_another_job({"PYTHONPATH": package.python_path()})
assert passed_on["PYTHONPATH"] == os.environ["PYTHONPATH"]
print(package.copy_in_use().stat().st_ino, words.__file__)
"""


def switch(*folders, processes=1):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    started = [subprocess.Popen([sys.executable, "-c", SWITCH, *folders], **options) for _ in range(processes)]
    for process in started:
        os.write(process.stdin.fileno(), b"\n")
    [said] = {process.communicate()[0].decode() for process in started}
    return said.split()[1]


def test_jobs_that_start_together_share_one_copy_and_a_torn_one_is_made_again(tmp_path):
    module = switch(tmp_path, processes=4)
    [copy] = tmp_path.glob("*/*")
    assert module.startswith(str(copy))
    copy.write_bytes(b"")
    assert switch(tmp_path) == module


def test_no_copy_is_taken_from_where_others_can_write(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o775)
    assert switch(shared, tmp_path / "own").startswith(str(tmp_path / "own"))

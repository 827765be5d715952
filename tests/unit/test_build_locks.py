import subprocess
import sys

from support.user import until

BUILDER = """
import sys
from torch.utils import file_baton
from hpcjobs.training.rank import build_locks

build_locks.BEAT_SECONDS, build_locks.STALE_SECONDS = 0.1, 2
build_locks.install(file_baton)
baton = file_baton.FileBaton(sys.argv[1])
print("asks", flush=True)
print(builds := baton.try_acquire(), flush=True)
if builds and input():
    baton.release()
"""


def test_a_killed_builders_lock_is_taken_over_and_a_live_ones_is_not(tmp_path):
    def builder():
        pipe = subprocess.PIPE
        process = subprocess.Popen([sys.executable, "-c", BUILDER, lock], stdin=pipe, stdout=pipe, text=True)
        assert process.stdout.readline() == "asks\n"
        return process

    def beats():
        return int(lock.read_text().split()[-1]) if lock.exists() and lock.read_text() else 0

    lock = tmp_path / "lock"
    killed = builder()
    until(beats, "the lock")
    killed.kill()
    second = builder()
    assert second.stdout.readline() == "True\n"
    third, before = builder(), beats()
    until(lambda: beats() > before + 30, "longer than a stale lock may last")
    second.communicate("done\n")
    assert third.communicate()[0] == "False\n" and not lock.exists() and killed.wait() < 0

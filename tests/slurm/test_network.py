"""A file system that caches, stalls and fails late, and nodes that lose Slurm but keep the disk."""

import subprocess
import threading
import time

import pytest

from hpcjobs import files
from support.network import NetworkFolder
from support.user import until

TICKS = """
import os, sys, time
attempt = int(os.environ["HPCJOBS_ATTEMPT"])
while not os.path.exists(os.environ["OUT"] + "/done"):
    with open(f"{os.environ['OUT']}/ticks-{attempt}-{os.environ['RANK']}", "w") as file:
        time.sleep(0.1)
"""


@pytest.fixture
def network(lab, researcher):
    with NetworkFolder(lab, researcher, researcher.home) as folder:
        yield folder


@pytest.mark.parametrize("options", [[], pytest.param(["--nodes", 2, "--spare-nodes", 1], marks=pytest.mark.thorough)])
def test_a_first_node_that_loses_slurm_but_not_the_disk_leaves_the_run_alone(lab, researcher, network, options):
    researcher.without_torch().write("ticks.py", TICKS)
    run = researcher.submit("ticks.py", *options)
    run.until((run.out / "ticks-1-0").exists, "the script")
    first = run.events("attempt_started")[0]["hosts"][0]
    supervisor = run.supervisor()
    with lab.dead(first, "unplug-node"):
        run.until((run.out / "ticks-2-0").exists, "the next attempt")
        replaced_at = (run.folder / "attempts/002/claim.json").stat().st_mtime

        def old_commands():
            found = (each.info for each in researcher.processes())
            return [each["cmdline"] for each in found if each["environ"].get("SLURMD_NODENAME") == first]

        until(lambda: not any("hpcjobs.launcher" in each for each in old_commands()), "the old ranks to end")
    assert (run.out / "ticks-1-0").stat().st_mtime < replaced_at + 10
    until(lambda: not supervisor.is_running() or supervisor.status() == "zombie", "the old supervisor to leave")
    assert run.status()["state"] == "running" and not run.events("ended")
    (run.out / "done").touch()
    assert run.wait()["attempts"] == 2 and run.causes() == ["node_lost", "finished"]


def test_a_brief_quota_and_a_stalled_server_cost_nothing(lab, researcher, network):
    options = ["--checkpoint-every", "10steps", "--set", "memory_checkpoints=3steps", "--set", "sbatch.nodelist=n1"]
    run = researcher.submit("table.py", *options, args=[1000], slow_attempts=1, table=1)
    run.until_training(batches=15)

    def train(steps):
        run.until_training(batches=len(run.records("batch")) + steps)

    network.set("n1", quota="bytes")
    train(25)
    network.set("n1")
    train(15)
    network.set("n1", stall=True)
    saves = len(run.events("checkpoint_saved"))
    train(60)
    assert len(run.events("checkpoint_saved")) <= saves + 1
    network.set("n1")
    (run.out / "hurry").touch()
    status = run.wait()
    assert (status["attempts"], status["exactness"]) == (1, "bitwise")
    rows = (run.out / "table.csv").read_text().split()
    assert rows == list(map(str, range(int(rows[0]), 1000)))


def test_follow_shows_the_error_of_a_script_that_fails_at_once(researcher, network):
    researcher.without_torch().write("crash.py", "print('about to fail')\nraise ValueError('at once')")
    shown = researcher.run("submit", "crash.py", "--follow", status=1).stdout
    assert "about to fail" in shown and "Traceback" in shown


def test_a_file_that_another_host_keeps_replacing_is_read_whole(researcher, network):
    path, done = researcher.home / "progress.json", threading.Event()
    files.write_json(path, 1)

    def replace():
        while not done.wait(0.05):
            files.write_json(path, time.time())

    network.set("login", latency=0.005)
    (writer := threading.Thread(target=replace)).start()
    read = f"from hpcjobs import files; assert all(files.read_json({str(path)!r}) for _ in range(200))"
    result = subprocess.run([*researcher.command[:-2], "-c", read], capture_output=True, text=True)
    done.set()
    writer.join()
    assert result.returncode == 0, result.stderr


def test_a_project_behind_a_link_whose_target_only_the_login_node_has(lab, researcher):
    real, typed = researcher.make_folder(researcher.folder / "login/p"), researcher.folder / "links/p"
    researcher.make_folder(typed.parent)
    typed.symlink_to(real)
    researcher.project = real
    researcher.write("data.bin", "\0data")
    researcher.write(
        "job.py", "import os\nassert open(os.path.dirname(__file__) + '/data.bin').read() == open('data.bin').read()"
    )
    on_the_node = f"mount -t tmpfs none {typed.parent} && mkdir {typed} && mount --bind {real} {typed}"
    lab.on_node("n3", "sh", "-c", f"{on_the_node} && mount -t tmpfs none {real.parent}")
    try:
        researcher.submit("job.py", "--set", "sbatch.nodelist=n3", pwd=typed).wait()
    finally:
        lab.on_node("n3", "umount", "--lazy", real.parent, typed.parent)

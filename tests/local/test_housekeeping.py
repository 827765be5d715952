"""`logs`, `collect`, `clean`, `init` and `prepare`."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

TOKEN = "s3cr3t-value-of-the-token"
SAVES = """
import hpcjobs, os, time
here = hpcjobs.context()
for step in (1, 2, 3):
    (here.checkpoint_dir / f"fit0-step{step:09}.ckpt").write_bytes(b"x" * 1000)
(here.run_dir / "outputs/profile").mkdir(parents=True)
for name in ("mine.ckpt", "profile/rank0.pt.trace.json", "samples.txt"):
    (here.run_dir / "outputs" / name).write_text("{}")
print("up", os.environ.get("HF_TOKEN"), "password=" + "hunter2" * 2)
time.sleep(float(os.environ.get("STAY", 0)))
"""


@pytest.fixture(autouse=True)
def no_lightning_in_the_project(user):
    user.without_torch().write("saves.py", SAVES)


def test_logs_capture_everything_and_can_be_narrowed(user):
    user.write(
        "talk.py",
        "import ctypes, multiprocessing, os, time\n"
        "print('from every rank')\n"
        "ctypes.CDLL(None).dprintf(2, b'from C\\n')\n"
        "worker = multiprocessing.get_context('fork').Process(target=print, args=['from a worker'])\n"
        "worker.start(), worker.join()\n"
        "print('rank', os.environ['RANK'], '\\x1b]0;title\\x07')\n"
        "if os.environ['HPCJOBS_ATTEMPT'] + os.environ['RANK'] == '11':\n"
        "    print('last words', end='', flush=True), os.kill(os.getpid(), 9)\n",
    )
    run = user.submit("talk.py", "--gpus", 3)
    run.wait()
    assert "[rank 1] last words" in run.logs() and "\x1b" not in run.logs()
    merged = run.logs("--rank", "all", "--attempt", 2).splitlines()[1:-1]
    own = [f"[{rank}] rank {rank} \\x1b]0;title\\x07" for rank in range(3)]
    assert sorted(merged) == sorted(["[all] from every rank", "[all] from C", "[all] from a worker", *own])
    assert run.logs("--tail", 3).splitlines() == run.logs().splitlines()[-3:]
    assert run.logs("--rank", 1, "--grep", "^(last|from C)", "--tail", 2).splitlines() == ["last words", "from C"]
    assert "regular expression" in user.run("logs", "last", "--grep", "(", status=2).stderr


def test_collect_packs_the_evidence_and_no_secret(user):
    user.write("secrets.yaml", f"key: {TOKEN}\n")
    run = user.submit("saves.py", hf_token=TOKEN)
    run.wait()
    written = [path for path in user.home.rglob("*") if path.is_file() and not path.is_symlink()]
    assert "up [secret]" in run.logs() and not any(TOKEN.encode() in path.read_bytes() for path in written)
    assert (
        "secret variables"
        in user.run("submit", "--local", "saves.py", "--", TOKEN, env={"HF_TOKEN": TOKEN}, status=2).stderr
    )

    def collected(*options):
        user.run("collect", run.id, "--out", "run.tar.gz", *options)
        with tarfile.open(user.project / "run.tar.gz") as archive:
            return {member.name.removeprefix(f"{run.id}/"): archive.extractfile(member).read() for member in archive}

    packed = collected()
    wanted = {"spec.json", "job.sbatch", "code/saves.py", "logs/attempt-001/rank-0.log", "report.html", "why.json"}
    assert packed.keys() >= wanted | {"outputs/profile/rank0.pt.trace.json"}
    assert any(name.startswith("events/") for name in packed) and json.loads(packed["spec.json"])["name"] == "saves"
    assert not any(b"hunter2hunter2" in content or TOKEN.encode() in content for content in packed.values())
    assert not any(name.endswith((".ckpt", "samples.txt")) for name in packed)
    assert collected("--checkpoints")["checkpoints/fit0-step000000003.ckpt"] == b"x" * 1000


def test_clean_frees_only_what_nothing_needs(user):
    plain, base, linked = (user.submit("saves.py") for _ in range(3))
    for run in (plain, base, linked):
        run.wait()
    user.write("config.yaml", f"start: {base.folder}/checkpoints/fit0-step000000001.ckpt")
    live = user.submit("saves.py", args=["--config=config.yaml"], stay=600)
    user.write("config.yaml", "start: elsewhere.ckpt")
    live.until(lambda: "up" in live.logs(), "output")
    outside = Path(shutil.move(linked.folder / "checkpoints", user.folder / "outside"))
    (linked.folder / "checkpoints").symlink_to(outside)

    def kept():
        return [
            sorted(int(path.stem[-1]) for path in run.folder.glob("checkpoints/*"))
            for run in (plain, base, linked, live)
        ]

    assert "2 old checkpoints   1.95 KiB" in user.run("clean", input="n\n", status=1).stdout
    assert "add --yes" in user.run("clean", status=2).stderr
    assert "nothing to free" in user.run("clean", "--older-than", "1d").stdout
    assert kept() == [[1, 2, 3]] * 4
    user.run("clean", input="y\n")
    assert kept() == [[3], [1, 3], [1, 2, 3], [1, 2, 3]] and (plain.folder / "outputs/mine.ckpt").exists()

    assert f"run {live.id} starts from it" in user.run("clean", "--runs", "--yes").stdout
    assert [run["id"] for run in user.json("status")] == [base.id, live.id]
    assert len(list(outside.iterdir())) == 3 and (user.project / "saves.py").exists()
    assert sorted(path.name for path in (user.home / "runs").iterdir()) == sorted([base.id, live.id])


def test_init_writes_a_job_file_that_works_as_it_is(user):
    user.write(
        "my train.py",
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--lr', type=float, default=1e-4)\n"
        "p.add_argument('--out-dir', default='a: b')\np.add_argument('--seed', type=int, default=1)\n"
        "p.add_argument('--fast', action='store_true')\nprint(vars(p.parse_args()))\n",
    )
    user.run("init", "my train.py")
    said = user.run("submit", "job.yaml", "--local", "--set", "lr=0.5", "--follow").stdout
    assert "{'lr': 0.5, 'out_dir': 'a: b', 'seed': 1, 'fast': False}" in said
    assert "add --force" in user.run("init", "my train.py", status=2).stderr

    user.run("init", "motion", "mine")
    assert user.run("submit", "mine/job.yaml", "--local", "--dry-run").stdout.count("hpcjobs.supervisor") == 4
    assert (user.project / "mine/configs/base.yaml").exists()


def test_prepare_runs_once_before_anything_queues(user):
    user.write(
        "fetch.py",
        "import sys\nopen(sys.argv[1] + '/got', 'a').write('x')\nprint('noise')\nsys.exit(int(sys.argv[2]))\n",
    )
    user.write("use.py", "import sys\nprint('found', open(sys.argv[1]).read())\n")
    job = "script: use.py\nparams: {status: 0, n: 0}\nprepare: python fetch.py {{ cache }} {{ status }}\n"
    user.write("job.yaml", job + "args: ['{{ cache }}/got', '{{ n }}']\n")
    runs = user.submit_group("job.yaml", "--sweep", "n=1,2", "--wait")
    assert all("found x\n" in run.logs() for run in runs)
    assert "nothing was queued" in user.run("submit", "job.yaml", "--local", "--set", "status=3", status=1).stderr
    assert (
        "pip install not_here"
        in user.run("submit", "job.yaml", "--local", "--set", "requires=not_here", status=2).stderr
    )
    assert len(user.json("status")) == 2


def test_status_filters_watches_and_completes(user):
    done, live = user.submit("saves.py", "--name", "first"), user.submit("saves.py", "--name", "second", stay=1)
    shown = user.run("status", "--watch").stdout
    assert "completed" in shown.rpartition("RUN")[2] and "\x1b" not in shown

    def ids(*options):
        return [run["id"] for run in user.json("status", *options)]

    assert (ids("--name", "f*t"), ids("--state", "failed"), ids("--since", "1h")) == ([done.id], [], [done.id, live.id])
    assert ids("--since", "0.001s") == []
    script = shutil.which("hpcjobs", path=Path(user.command[-3]).parent)
    typed = {"_HPCJOBS_COMPLETE": "bash_complete", "COMP_WORDS": "hpcjobs why sec", "COMP_CWORD": "2"}
    assert subprocess.check_output([script], env=user.env | typed, text=True).split() == [
        "plain,second",
        f"plain,{live.id}",
    ]


def test_from_python(user):
    user.write(
        "driver.py",
        "import hpcjobs, pytest\n"
        "slow = hpcjobs.submit('saves.py', local=True, env={'STAY': 600}, name='slow')\n"
        "with pytest.raises(TimeoutError):\n    slow.wait(timeout=0)\n"
        "print(slow.status()['name'], slow.cancel()['state'])\n"
        "first = hpcjobs.submit('saves.py', ['--x', 1], local=True, deterministic=True)\n"
        "sweep = hpcjobs.submit('saves.py', local=True, after=first, sweep={'seed': [1, 2]})\n"
        "print([run['state'] for run in sweep.wait()['runs']], first.status()['state'])\n"
        "with pytest.raises(hpcjobs.HpcjobsError, match='nodes'):\n"
        "    hpcjobs.submit('saves.py', ndoes=2, local=True)\n",
    )
    assert user.python("driver.py").splitlines() == ["slow cancelled", "['completed', 'completed'] completed"]

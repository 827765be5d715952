"""Submitting from odd places, staging, and containers."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.user import stand_ins, until

SHOW = """
import json, os, socket, sys
seen = {"argv": sys.argv[1:], "host": socket.gethostname(), "cwd": os.getcwd(), **os.environ}
json.dump(seen, open(f"{os.environ['HPCJOBS_RUN_DIR']}/seen-{os.environ['RANK']}.json", "w"))
"""


@pytest.fixture
def person(researcher):
    researcher.without_torch().write("show.py", SHOW)
    return researcher


def seen(folder, rank=0):
    return json.loads((folder / f"seen-{rank}.json").read_text())


@pytest.mark.parametrize("inside", [["salloc"], ["srun", "--ntasks-per-node=1"]], ids=["salloc", "a-step"])
def test_from_inside_an_allocation(lab, person, inside):
    submit = f"{shlex.join(person.command)} submit show.py --wait"
    both = f'[ "${{SLURM_PROCID:-0}}" != 0 ] || {{ {submit} --local --name here && {submit} --gpus 1 --name queued; }}'
    meddling = {"SBATCH_NODES": "3", "SBATCH_JOB_NAME": "bash", "SBATCH_EXPORT": "NONE", "SBATCH_ARRAY_INX": "1-2"}
    command = [*inside, "-N2", "--gres=gpu:2", "--mem=2G", "-Jinteractive", "sh", "-c", both]
    options = {"cwd": person.project, "env": person.env | meddling, "stdin": subprocess.DEVNULL, **person.account}
    subprocess.run(command, check=True, timeout=120, **options)
    here, queued = (person.home / "runs" / run["id"] for run in person.json("status"))
    assert [seen(here, rank)["host"] for rank in range(4)] == ["n1", "n1", "n2", "n2"]
    assert (seen(here)["SLURM_JOB_NAME"], seen(queued)["SLURM_JOB_NAME"]) == ("interactive", "queued")
    assert seen(queued)["WORLD_SIZE"] == "1"


def test_an_sbatch_that_times_out_yields_one_job(lab, person):
    late = '$REAL "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    [run] = person.json("submit", "show.py", "--set", "sbatch.hold=true", env=stand_ins(person, sbatch=late))
    assert lab.queue() == [f"{run['job_id']} PENDING"]


def test_a_submit_that_is_killed_is_explained_and_resumed_as_one_job(lab, person):
    dying = '$REAL --hold "$@"; kill -9 $PPID'
    person.run("submit", "show.py", env=stand_ins(person, sbatch=dying), status=-9)
    [run] = person.json("status")
    assert (run["state"], run["reason"]) == ("failed", "its submit was interrupted")
    person.run("resume", "last", "--wait")
    until(lambda: not lab.queue(), "an empty queue", timeout=20)

    person.run(
        "submit", "show.py", env=stand_ins(person, sbatch='$REAL --hold "$@"; kill -INT $PPID; sleep 9'), status=1
    )
    assert len(person.json("status")) == 1 and not lab.queue(), "Ctrl-C leaves nothing"


_PIECES = [
    "a",
    " ",
    "'",
    '"',
    "$(touch ran)",
    "`touch ran`",
    "%j",
    ",",
    "{{ name }}",
    "\\",
    "#",
    ";",
    "é語",
    "*",
    "~",
    "-",
]
_LINES = st.lists(st.sampled_from(_PIECES), min_size=3, max_size=9).map("".join).filter(str.strip)
_TEXTS = st.lists(st.sampled_from([*_PIECES, "\n#SBATCH --nodes=3\n", "\r", "\t", "\x1b[2J"]), max_size=9).map("".join)


@settings(max_examples=6, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(name=_LINES, folder=_LINES, texts=st.lists(_TEXTS, min_size=8, max_size=8))
def test_text_stays_text_through_real_sbatch(person, name, folder, texts):
    project = person.project = person.folder / f"in {folder}"
    person.write("show.py", SHOW)
    person.write("job.yaml", "script: show.py\nparams: {p: x}\nargs: ['{{ p }}']\n")
    variables = [word for number, text in enumerate(texts) for word in ("--set", f"env.V{number}={text}")]
    run = person.submit("job.yaml", f"--name={name}", "--set", f"p={texts[0]}", *variables, "--wait", args=texts)
    got = seen(run.folder)
    assert (got["SLURM_JOB_NAME"], got["cwd"], got["WORLD_SIZE"]) == (name, str(project), "1")
    assert got["argv"] == [texts[0], *texts] and [got[f"V{number}"] for number in range(8)] == texts
    assert not list(person.folder.rglob("ran"))


STAGED = """
import os, pathlib, socket, sys, time
data, archive, results = (pathlib.Path(word.rpartition("=")[2]) for word in sys.argv[1:])
results.mkdir(exist_ok=True)
name = f"{os.environ['HPCJOBS_ATTEMPT']}-{os.environ['RANK']}"
(results / name).write_text(f"{data} {(data / 'a').read_text()} {(archive / 'b').read_text()}")
(data / "made").write_text("here")
print("written")
time.sleep(600 * name.startswith("1-"))
raise SystemExit("a bug")
"""


def test_staging_is_repeated_on_new_nodes_and_results_come_back_on_failure(lab, person):
    person.write("staged.py", STAGED)
    person.write("data/a", "plain")
    with tarfile.open(person.project / "more.tar.gz", "w:gz") as archive:
        archive.add(person.write("b", "packed"), "b")
    job = "script: staged.py\nstage_in: [data, more.tar.gz]\nstage_out: results\n"
    person.write("job.yaml", job + "args: [--data=./data, more.tar.gz, '{{ local_dir }}/results']\n")
    run = person.submit("job.yaml", "--nodes", 2, "--gpus", 2)
    run.until(lambda: "[all] written" in run.logs("--rank", "all"), "the ranks")
    lab.slurm("scancel", "--batch", "--signal=USR2", run.job_id)
    run.wait("cancelled")
    run.resume("--set", "sbatch.exclude=n1")
    run.wait("failed")
    results = {path.name: path.read_text() for path in (run.folder / "outputs/results").iterdir()}
    assert set(results.values()) == {f"/local/hpcjobs-{run.id}/data plain packed"}
    assert set(results) > {f"1-{rank}" for rank in range(4)}
    logs = "".join(path.read_text() for path in run.folder.glob("logs/job-*"))
    assert [logs.count(f"{node} staged") for node in ("n1", "n2", "n3")] == [2, 4, 2]
    assert [path.name for path in (run.folder / "outputs/data").iterdir()] == ["made"]
    assert run.id not in lab.on_node("n2", "ls", "/local")

    os.truncate(person.project / "data/a", 1 << 42)
    assert "stage_in needs 4 TiB" in person.submit("job.yaml", "--nodes", 2).wait("failed")["reason"]


def test_ranks_run_under_apptainer(researcher):
    person = researcher.without_torch()
    person.write("show.py", SHOW)
    if not shutil.which("apptainer"):
        pytest.skip("apptainer is not installed")
    # A root of its own, with the system's programs bound into it. Its Python has no hpcjobs and no psutil.
    image = person.folder / "image"
    system = [name for name in ("usr", "bin", "lib", "lib64", "sbin") if os.path.exists(f"/{name}")]
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev", "root", "local", *system):
        (image / name).mkdir(parents=True)
    person.write(image / ".singularity.d/env/90-image.sh", "export NCCL_DEBUG=image LD_LIBRARY_PATH=/image/lib\n")
    mounts = [f"/{name}" for name in system]
    python = os.path.realpath(person.command[0])
    mounts += [] if python.startswith("/usr") else [sys.base_prefix]
    person.write(
        "job.yaml", f"script: show.py\ncontainer: {image}\ncontainer_python: {python}\ncontainer_mounts: {mounts}\n"
    )
    variables = ["--set", "env.NCCL_DEBUG=$(job)", "--set", "env.LD_LIBRARY_PATH=/plugin"]
    run = person.submit(
        "job.yaml", "--nodes", 2, "--gpus", 2, "--set", "start_method=spawn", *variables, args=["$(a b)"]
    )
    run.wait()
    got = seen(run.folder, rank=3)
    assert (got["APPTAINER_CONTAINER"], got["host"], got["argv"]) == (str(image), "n2", ["$(a b)"])
    assert got["NCCL_DEBUG"] == "$(job)" and got["LD_LIBRARY_PATH"].startswith("/plugin")

"""Batch files, wrappers and launchers on the lab: preempted, with a lost rank, and beside real sbatch."""

import os
import re
import signal
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcjobs.spec.directives import read_directives
from support.launching import assert_exact, left_alone, steps_of, with_launched
from support.user import SCRIPTS, Run, User

thorough = pytest.mark.thorough
MEETING = 'export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) MASTER_PORT=$PORT\n'
HEAD = "#!/bin/bash\n#SBATCH -N {nodes} --gres=gpu:{each}\n#SBATCH -o job-%j.out --signal=B:USR1@30 --requeue\n"
HEAD += "trap 'sbatch job.sh' USR1 TERM\nrm -rf out\n"
TAIL = "cp out/weights.txt copy.txt || touch too-early\n"
TORCHRUN = "torchrun --nnodes {nodes} --nproc-per-node {each} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$PORT"
# Each has two ranks. It is a file's text, or what follows `hpcjobs submit`.
FORMS = {
    "srun-python": HEAD.replace("\n#SBATCH -o", " --ntasks-per-node={each}\n#SBATCH -o")
    + MEETING
    + "srun python launched.py &\nwait\n"
    + TAIL,
    "srun-torchrun": HEAD + MEETING + f'srun bash -c "{TORCHRUN} launched.py; true" 2>&1 | tee train.log\n' + TAIL,
    "step-a-node": HEAD
    + MEETING
    + f"for host in $(scontrol show hostnames); do srun -N1 -n1 -w $host {TORCHRUN} launched.py & done\nwait\n"
    + TAIL,
    "wrapper": "rm -rf out\ntorchrun --nproc_per_node=8 launched.py\n" + TAIL,
    "wrapper-srun": MEETING + "srun -p other --gres=gpu:8 --ntasks=8 python launched.py\n" + TAIL,
    "srun-spawn": HEAD + "srun python launched.py --spawn 2\n" + TAIL,
    "torchrun": ["torchrun", "--standalone", "launched.py"],
    "launch": ["python", "-m", "torch.distributed.launch", "launched.py"],
    "accelerate": ["accelerate", "launch", "launched.py"],
    "deepspeed": ["deepspeed", "launched.py"],
    "spawn": ["launched.py", "--spawn", "2"],
}
IN_CI = {("srun-python", 2), ("wrapper", 2), ("srun-torchrun", 1)}
CASES = [
    pytest.param(form, nodes, marks=[] if (form, nodes) in IN_CI else thorough)
    for form in FORMS
    for nodes in (1, 2)
    if nodes == 1 or "spawn" not in form
]


@pytest.fixture(scope="module")
def by_torchrun(tmp_path_factory):
    user = with_launched(User(tmp_path_factory.mktemp("plain")))
    return left_alone(user, "torchrun --standalone --nproc-per-node 2 launched.py --steps 60")


@pytest.fixture
def person(researcher):
    with_launched(researcher)
    script = (researcher.project / "launched.py").read_text().replace("default=30", "default=60")
    researcher.write("launched.py", script)
    return researcher


def preempt_and_kill(lab, run):
    def is_waiting(attempt):
        return any(each["attempt"] == attempt and each["step"] > 21 for each in run.records("batch", rank=1))

    first = run.until(lambda: run.records("batch", rank=1), "a step")[0]["attempt"]
    run.until(lambda: is_waiting(first), "step 21")
    lab.preempt()
    run.until(lambda: is_waiting(first + 1), "a step after the preemption")
    os.kill(run.rank_pid(1), signal.SIGKILL)


@pytest.mark.parametrize(("form", "nodes"), CASES)
def test_each_form_is_preempted_and_loses_a_rank(lab, person, by_torchrun, form, nodes):
    size = ["--nodes", nodes, "--gpus", 2 // nodes, "--cpus", 1]
    target, *args = FORMS[form] if isinstance(FORMS[form], list) else ["job.sh"]
    if not args:
        person.write("job.sh", text := FORMS[form].format(nodes=nodes, each=2 // nodes))
        size = [] if "#SBATCH" in text else size
    run = person.submit(target, *size, args=args, slow_attempts=2 + (form == "spawn"))
    preempt_and_kill(lab, run)
    assert_exact(run, by_torchrun, steps=60)
    assert run.causes()[-3:] == ["preempted", "rank_killed", "finished"]
    assert not (person.project / "too-early").exists() and (
        args or (person.project / "copy.txt").read_text() == by_torchrun
    )
    if not size:
        assert "step 60" in (person.project / f"job-{run.job_id}.out").read_text()
        assert set(lab.slurm("sacct", "-nXa", "-oJobName%20").split()) & {"job.sh"} == set()


@pytest.mark.parametrize("lab", ["linuxproc"], indirect=True)
@pytest.mark.parametrize("form", ["srun-torchrun", pytest.param("wrapper", marks=thorough)])
def test_where_slurm_signals_the_shell_too_nothing_follows_the_training(lab, person, by_torchrun, form):
    person.write("job.sh", FORMS[form].format(nodes=2, each=1))
    run = person.submit("job.sh", "--nodes", 2, "--gpus", 1, "--cpus", 1, slow_attempts=1)
    run.until(lambda: len(run.records("batch")) > 21, "step 21")
    lab.preempt()
    assert_exact(run, by_torchrun, steps=60)
    assert steps_of(run) == list(range(1, 61)) and not (person.project / "too-early").exists()


@thorough
def test_a_batch_file_outlives_a_dead_node_and_a_new_job_id(lab, person, by_torchrun):
    text = (
        FORMS["srun-python"]
        .replace("launched.py", "launched.py --out out-$SLURM_JOB_ID")
        .replace("cp out/", "cp out-$SLURM_JOB_ID/")
    )
    person.write("job.sh", text.format(nodes=2, each=1))
    run = person.submit("job.sh", "--checkpoint-every", "5steps", slow_attempts=1)
    run.until(lambda: len(run.records("batch")) > 21, "step 21")
    first = run.job_id
    with lab.dead(run.events("allocation_started")[0]["hosts"][1]):
        run.wait()
    assert run.job_id != first and "resuming at step" in run.logs()
    assert_exact(run, by_torchrun, out=f"out-{run.job_id}", steps=60)
    assert (person.project / "copy.txt").read_text() == by_torchrun and not (person.project / "too-early").exists()


@thorough
def test_a_script_that_submits_itself_through_submitit(lab, person, by_torchrun):
    person.write("run_with_submitit.py", (SCRIPTS / "run_with_submitit.py").read_text())
    records = person.make_folder(person.folder / "records")
    person.env |= {"OUT": str(records), "SLOW_ATTEMPTS": "2"}
    run_id = person.python("run_with_submitit.py").split()[-1]
    preempt_and_kill(lab, run := Run(person, run_id, person.home / "runs" / run_id, records, {}))
    assert_exact(run, by_torchrun, out=f"jobs/{run_id}", steps=60)


def test_the_body_and_its_steps_see_what_they_see_under_sbatch(lab, person):
    names = (
        "NTASKS NTASKS_PER_NODE CPUS_PER_TASK NNODES JOB_NAME SUBMIT_DIR PROCID LOCALID GPUS_PER_TASK STEP_NUM_TASKS"
    )
    person.write(
        "show.py",
        f"import os\nprint(os.getcwd(), [os.getenv('SLURM_' + n) for n in {names.split()}], os.getenv('RANK'))",
    )
    person.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=2 -c 3 --gpus-per-task=1 -J name -o shown\n"
        "python show.py\nsrun python show.py | sort\nsrun -N1 -n1 python show.py\n"
        "srun printenv CUDA_VISIBLE_DEVICES | sort\n"
        "srun bash -c '[ $SLURM_PROCID != 0 ] || python -m this | tail -1; python show.py' | sort\n",
    )
    person.slurm("sbatch", "--wait", "job.sh")
    expected = (shown := person.project / "shown").read_text()
    shown.unlink()
    person.submit("job.sh").wait()
    assert [line for line in shown.read_text().splitlines() if not line.startswith("hpcjobs:")] == expected.splitlines()


TEXTS = st.text("ab #'\"\\=-$%", min_size=1, max_size=6)
QUOTED = st.one_of(TEXTS, *(TEXTS.map(lambda text, q=q: f"{q}{text}{q}") for q in "'\""))
SPELLINGS = {
    "job-name": (["-J", "-J ", "-OJ ", "--job-name=", "--job-name ", "--job=", "--j\t"], QUOTED),
    "comment": (["--comment=", "--comment ", "--comm=", "--co=", "--comment\n#SBATCH "], QUOTED),
    "cpus-per-task": (
        ["-c", "-c ", "--cpus-per-task=", "--cpus-per-t ", "--cpus="],
        st.sampled_from(["2", "'3'", "4#5"]),
    ),
    "contiguous": (["--contiguous", "--contig", "--contiguous=1"], st.just("")),
}
OPTIONS = st.one_of(*(st.tuples(st.sampled_from(names), values).map("".join) for names, values in SPELLINGS.values()))
LINES = st.one_of(
    st.tuples(
        st.sampled_from(["#SBATCH "] * 4 + ["#SBATCH", "#SBATCH\t", " #SBATCH ", "##SBATCH ", "# SBATCH ", "#sbatch "]),
        st.lists(OPTIONS, min_size=1, max_size=2).map(" ".join),
        st.sampled_from(["", "  ", " # -c 9"]),
    ).map("".join),
    st.sampled_from(["", " ", "# text", "true"]),
)


def as_sbatch_reads(lab, path):
    """Return the options that sbatch has found, or None if it refuses the file. It submits nothing."""
    said = subprocess.run(
        ["sbatch", "-v", "--test-only", path], env=os.environ | lab.env, capture_output=True, text=True
    ).stderr
    options = said.partition("end of defined options")[0] if "defined options" in said else None
    return options and dict(re.findall(r"(?m)^sbatch: ([a-z-]+) *: (.*)$", options))


def test_directives_are_read_as_real_sbatch_reads_them(lab, tmp_path):
    read = []

    @settings(max_examples=400)
    @given(st.lists(LINES, max_size=4))
    def check(lines):
        (path := tmp_path / "job.sh").write_text(text := "\n".join(["#!/bin/sh", *lines, ""]))
        theirs = as_sbatch_reads(lab, path)
        try:
            ours = {name: "set" if value is None else value for name, value, _ in read_directives(text)}
        except ValueError:
            assert theirs is None
            return
        if theirs is None:  # it also checks the values, and knows that no plugin has added an option
            assert ours.keys() - {*SPELLINGS, "overcommit"} or not ours.get("cpus-per-task", "1").isdecimal()
        else:
            assert {name: theirs.get(name) for name in SPELLINGS} == {name: ours.get(name) for name in SPELLINGS}
            read.append(bool(ours))

    check()
    assert sum(read) > 40

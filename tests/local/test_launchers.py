"""torchrun and its kin as the target, and scripts that start their own ranks."""

import signal

import pytest

from support.launching import assert_exact, left_alone, steps_of, with_launched
from support.user import SCRIPTS, User, with_transformers

thorough = pytest.mark.thorough
ACCELERATE = (
    "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: 'no'\n"
)


@pytest.fixture
def person(user):
    return with_launched(user)


@pytest.fixture(scope="module")
def by_torchrun(tmp_path_factory):
    return left_alone(
        with_launched(User(tmp_path_factory.mktemp("plain"))), "torchrun --standalone --nproc-per-node 2 launched.py"
    )


@pytest.mark.parametrize(
    ("target", "options", "local_rank"),
    [
        ("torchrun", "--standalone --nproc_per_node=2 launched.py", None),
        ("torch.distributed.run", "--nproc-per-node 2 -r 0 -m launched", None),  # torchrun reads this itself
        ("python", "-um torch.distributed.launch --nproc_per_node 2 launched.py", 1),
        ("accelerate", "launch --config_file two.yaml launched.py", None),
        pytest.param("accelerate", "launch --multi_gpu --num_processes 2 launched.py", None, marks=thorough),
        ("deepspeed", "--num_gpus 2 launched.py", 1),
        pytest.param("fabric", "run --accelerator cpu --devices 2 launched.py", None, marks=thorough),
    ],
)
def test_a_launcher_decides_its_ranks_and_is_resumed(person, by_torchrun, target, options, local_rank):
    person.write("two.yaml", ACCELERATE)
    run = person.submit(target, args=options.split(), faults="term@7")
    assert_exact(run, by_torchrun)
    assert run.causes() == ["signalled", "finished"] and steps_of(run) == list(range(1, 31))
    started = run.records("process", rank=1)[-1]
    assert (started["size"], started["local_rank"]) == (2, local_rank) and str(run.folder) in started["file"]
    assert "rank 1 of 2 is done" in run.logs("--rank", 1) and "rank 1 of" not in run.logs("--rank", 0)


def test_flags_win_over_a_launchers_count_and_reach_other_nodes(person, by_torchrun):
    args = ["--standalone", "--nproc-per-node", 8, "launched.py"]
    assert (
        "the flags win: 2 x 1"
        in person.run("submit", "torchrun", "--local", "--dry-run", "-N", 2, "--gpus", 1, "--", *args).stderr
    )
    run = person.submit(
        "torchrun",
        "--nodes",
        2,
        "--gpus",
        1,
        "--set",
        "memory_checkpoints=5steps",
        args=args,
        faults="kill@18",
        given="a b",
    )
    assert "asks for 1 x 8 processes, and gets the job's 2 x 1" in str(assert_exact(run, by_torchrun)["notices"])
    assert "from memory" in run.logs() and run.records("process", rank=1)[0]["env"]["GIVEN"] == "a b"


@pytest.mark.parametrize(
    "submit",
    [
        ["launched.py", "--gpus", 2],
        pytest.param(["launched.py", "--gpus", 1], marks=thorough),
        pytest.param(["python"], marks=thorough),
    ],
)
def test_a_script_that_spawns_its_ranks(person, by_torchrun, submit):
    args = [*(["launched.py"] if submit == ["python"] else []), "--spawn", 2]
    run = person.submit(*submit, "--checkpoint-every", "5steps", args=args, faults="term@7,kill@18")
    assert_exact(run, by_torchrun)
    assert run.causes()[-3:] == ["signalled", "rank_killed", "finished"]
    assert run.logs().count("after the spawn") == 1 and f"after the spawn: {by_torchrun}" in run.logs()


def test_a_command_that_calls_a_launcher_runs_once(person, by_torchrun):
    person.write(
        "main.py",
        "import subprocess\nsubprocess.run('torchrun --nproc-per-node 2 launched.py'.split())\nprint('went on')",
    )
    run = person.submit("main.py", "--gpus", 2, faults="term@7")
    assert_exact(run, by_torchrun)
    assert run.causes() == ["own_ranks", "signalled", "finished"] and run.logs().count("went on") == 1


@pytest.mark.parametrize(
    ("submit", "rank"),
    [
        (["python"], None),
        (["launched.py", "--ranks-per-node", 1], None),
        pytest.param(["launched.py", "--gpus", 1], "0", marks=thorough),
    ],
)
def test_one_plain_process_gets_no_variables_of_torchrun(person, submit, rank):
    run = person.submit(
        submit[0], "--gpus", 4, *submit[1:], args=["launched.py"] * (submit == ["python"]), faults="term@7"
    )
    assert_exact(run, left_alone(person, "python launched.py"))
    assert [each["env"]["RANK"] for each in run.records("process")] == [rank] * 2 and not run.records(rank=1)


def test_lightning_under_plain_python_gets_the_devices_that_it_asks_for(person):
    person.write(
        "two.py",
        "import lightning as L, os, torch\n"
        "from lightning.pytorch.demos.boring_classes import BoringModel\n"
        "class Model(BoringModel):\n"
        "    def on_train_batch_end(self, *_):\n"
        "        if self.global_step == 3 and os.environ.get('HPCJOBS_ATTEMPT') == '1': os.kill(os.getpid(), 15)\n"
        "L.seed_everything(0)\n"
        "quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)\n"
        "trainer = L.Trainer(devices=2, max_steps=20, **quiet)\n"
        "trainer.fit(model := Model())\n"
        "print(f'result {trainer.world_size} {model.layer.weight.sum().item()}\\n', end='')\n",
    )
    [expected] = {
        line for line in person.slurm("sh", "-c", "python two.py || true").splitlines() if line.startswith("result 2")
    }
    run = person.submit("python", args=["two.py"])
    assert run.wait()["exactness"] == "bitwise" and run.causes() == ["signalled", "finished"]
    assert run.logs().count(expected) == 2


def test_a_launchers_own_error_and_a_ranks_are_explained(person):
    run = person.submit("torchrun", args=["--no-such-option", "launched.py"])
    assert "torchrun exited with status 2" in run.wait("failed")["reason"]
    assert "--no-such-option" in str(run.why()["evidence"])
    run = person.submit("torchrun", args=["--nproc-per-node=2", "launched.py"], faults="bug@3")
    assert "rank 1" in run.wait("failed")["reason"] and "ValueError: a bug" in str(run.why()["evidence"])


@thorough
def test_a_launcher_is_swept_and_rehearsed(person):
    runs = person.submit_group("torchrun", "--sweep", "lr=0.1,0.01", args=["--nproc-per-node=2", "launched.py"])
    assert [run.wait()["exactness"] for run in runs] == ["bitwise"] * 2
    results = {path.read_text() for path in (*person.home.rglob("weights.txt"), *person.project.rglob("weights.txt"))}
    assert len(results) == 2
    env = {"OUT": str(runs[0].out)}
    assert person.run(
        "rehearse", "torchrun", "--local", "--", "--nproc-per-node=2", "launched.py", "--out", "other", env=env
    ).stdout.startswith("exact")


@thorough
def test_trls_own_command_is_resumed(person):
    person.env |= with_transformers(5, person.env)
    for name in ("hf_cases.py", "probe.py"):
        person.write(f"made/{name}", (SCRIPTS / name).read_text())
    person.write(
        "made/make.py",
        "import json, os, hf_cases as c\n"
        "c.gpt().save_pretrained('model'), c.tokenizer().save_pretrained('model'), os.mkdir('data')\n"
        "rows = [json.dumps({'text': ' '.join(c.WORDS[i] for i in c.ids(n))}) for n in range(40)]\n"
        "open('data/train.jsonl', 'w').write('\\n'.join(rows))",
    )
    person.python("made/make.py")
    person.env["HF_HOME"] = str(person.folder / "hf")
    args = "sft --model_name_or_path model --dataset_name data --max_steps 300 --use_cpu --bf16 false --max_length 16"
    args = [*args.split(), "--save_strategy", "no", "--report_to", "none", "--output_dir"]
    (straight := person.submit("trl", "--gpus", 2, args=[*args, "a"])).wait()
    cut = person.submit("trl", "--gpus", 2, args=[*args, "b"])
    cut.until(lambda: cut.step, "a step")
    cut.supervisor().send_signal(signal.SIGUSR1)
    assert straight.wait()["exactness"] == cut.wait()["exactness"] == "bitwise" and "resuming at step" in cut.logs()
    assert len({(person.project / out / "model.safetensors").read_bytes() for out in "ab"}) == 1

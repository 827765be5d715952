"""What a submit makes of batch files, wrappers and launchers' command lines."""

from pathlib import Path

import pytest

from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.launcher.commands.environments import devices_of_tasks
from hpcjobs.runs.commands import CommandRecord, describe
from hpcjobs.runs.folder import RunFolder
from hpcjobs.training.takeover.proxy import split_command


def planned(text, *args, target="job.sh", sweeps=(), **flags):
    Path("job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plan(target, flags, [], args, local=True, sweeps=sweeps)


def size(*args, **flags):
    spec = planned(*args, **flags)[0].spec
    return spec.nodes, spec.gpus, spec.ranks_per_node, spec.cpus, spec.processes_set


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ("-J x", {}, (1, 0, 1, None, None)),
        ("-N2 --gres=gpu:4 -c 32", {}, (2, 4, 1, 32, None)),
        ("-N 2 --ntasks-per-node=4 --gpus-per-task=a100:1 -c8", {}, (2, 4, 4, 8, None)),
        ("--nodes=2-4 -G 8 -n 8 --cpus-per-gpu=3", {}, (2, 4, 4, 3, None)),
        ("-n 8 --tasks-per-node 4 --gres gpu", {}, (2, 1, 4, None, None)),
        ("-N4 --ntasks-per-node=4 --gpus-per-node=4", {"nodes": "1", "gpus": "2"}, (1, 2, 2, None, 2)),
        ("--ntasks-per-node=1 --gres=gpu:8", {"gpus": "2"}, (1, 2, 1, None, 2)),
    ],
)
def test_a_batch_files_size(options, flags, expected):
    assert size(f"#!/bin/sh\n#SBATCH {options}\ntorchrun --nproc-per-node 7 x.py", **flags) == expected


@pytest.mark.parametrize(
    ("text", "args", "expected"),
    [
        ("torchrun --nnodes=2 \\\n --nproc_per_node=4 x.py # --nproc_per_node=9", [], (2, 4)),
        ('NUM=$1\nshift\ntorchrun --nproc_per_node=$NUM x.py "$@"', ["3"], (1, 3)),
        ('NGPU=${NGPU:-"8"}\ntorchrun --nproc_per_node=${NGPU} x.py', [], (1, 8)),
        ("accelerate launch --num_processes 8 --num_machines 2 x.py", [], (2, 4)),
        ("deepspeed --include localhost:0,2 x.py", [], (1, 2)),
        ("python x.py --num_gpus 5", [], (1, 0)),
    ],
)
def test_a_wrappers_size_is_that_of_its_launcher(text, args, expected):
    assert size(text, *args)[:2] == expected


def test_sbatchs_and_sruns_own_options_count():
    assert size("#SBATCH -N 3 -c 2\n", "-N2", "job.sh", "-N9", target="sbatch") == (2, 0, 1, 2, None)
    assert size("", "-l", "-N2", "--ntasks-per-node", "2", "--gres=gpu:2", "python", target="srun")[:3] == (2, 2, 2)


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(saved):
    [one] = planned("#!/bin/bash -l\r\n#SBATCH -t 90:30 --mem=2g\r\n".encode(saved))
    assert (one.spec.time, one.spec.mem, one.spec.command) == (91 * 60, 2048, ["/bin/bash", "-l"])


def test_a_dry_run_tells_what_was_understood_and_keeps_text_as_text():
    [one] = planned("#SBATCH --requeue --signal=TERM@9 -o 'a b.out'\nls\n#SBATCH -N 2", "x\nrm y")
    assert "in place of --signal, --requeue" in one.notes[0] and "line 3" in one.notes[1]
    assert "# Its output is a b.out." in one.script and "\nrm y" not in one.script and "--signal" not in one.script


def test_an_array_is_a_sweep():
    plans = planned("#SBATCH --array=0-100\n", array="1-7:3%2", seed="1")
    assert [each.spec.env["SLURM_ARRAY_TASK_ID"] for each in plans] == ["1", "4", "7"]
    assert len({each.spec.seed for each in plans}) == 3 and plans[0].spec.at_once == 2


@pytest.mark.parametrize(
    ("text", "how", "message"),
    [
        ("#SBATCH -N1\n#SBATCH hetjob\n", {}, "line 2: a heterogeneous job"),
        ("#SBATCH --nodes=$N\n", {}, "have no variables"),
        ("#SBATCH -J 'a\n", {}, "line 1: a ' is not closed"),
        ("#SBATCH --array=0-9999999\n", {}, "from 1 to 1000"),
        ("#SBATCH -M other\n", {}, "--host"),
        ("a\0", {}, "not a text file"),
        ("python x.py", {"sweeps": ["lr=1,2"]}, "reads no arguments"),
        ("ls", {"spare_nodes": "1"}, "Spare nodes"),
        ("", {"target": "mpirun"}, "cannot resume the processes that mpirun starts"),
        ("", {"target": "jbo.sh"}, "Did you mean 'job.sh'"),
        ("", {"target": "torchrun x.py"}, "submit torchrun -- x.py"),
    ],
)
def test_refusals(text, how, message):
    with pytest.raises(InputError, match=message):
        planned(text, **how)


@pytest.mark.parametrize(
    ("line", "python", "words"),
    [
        ("py -u -W ignore x.py -m y", "py -u -W ignore", "x.py -m y"),
        ("py -Ouma.b -c", "py -Ou", "-m a.b -c"),
        ("py -c x", "py", ""),
        ("py - x", "py", ""),
    ],
)
def test_pythons_command_line(line, python, words):
    assert split_command(line.split()) == (python.split(), words.split())


@pytest.mark.parametrize(
    ("step", "given", "expected"),
    [
        ("4,5", ["0", "0"], ["0", "1"]),  # a GPU for each task, confined
        ("4,5", ["1", "0"], [None, None]),
        ("4,5", ["0,1", "0,1"], ["0,1", "0,1"]),
        ("5", ["0"], ["1"]),
    ],
)
def test_the_gpus_of_sruns_tasks(step, given, expected):
    tasks = [{"SLURM_STEP_ID": "1", "SLURM_STEP_GPUS": step, "CUDA_VISIBLE_DEVICES": each} for each in given]
    changes = devices_of_tasks(tasks, {"SLURM_STEP_GPUS": "4,5", "CUDA_VISIBLE_DEVICES": "0,1"})
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in changes] == expected


@pytest.mark.parametrize(
    ("then", "now", "is_same"),
    [
        ("--out runs/41", "--out runs/42", True),
        ("--seed 41", "--seed 41", True),
        ("--lr 0.41", "--lr 0.42", False),
        ("--dist-url tcp://n1:5 --master_port=5", "--dist-url tcp://n2:6 --master_port=6", True),
        ("--master_addr 10.0.0.1 --port 5", "--master_addr 10.0.0.2 --port 6", True),
        ("--lora_rank 8 --num_nodes 3", "--lora_rank 16 --num_nodes 3", False),
        ("--support 8", "--support 9", False),
        ("--data-path a", "--data-path b", False),
        ("--lr 1", "--lr 1 --resume last.pt", True),
        ("--lr 1 --fold 1", "--lr 1 --fold 2", False),
    ],
)
def test_an_interrupted_training_is_known_again_in_another_job(tmp_path, then, now, is_same):
    run = RunFolder(tmp_path / "runs" / "a")
    first, second = CommandRecord(run, run, 1), CommandRecord(run, run, 2)
    rows = [
        describe(["x.py", *args.split()], {"SLURM_JOB_ID": job}, (), [host], 0)
        for args, job, host in ((then, "41", "n1"), (now, "42", "n2"))
    ]
    first.write(trains=first.begin(rows[0]).number)
    assert second.begin(rows[1]).is_new is not is_same
    run.command_finished(0).touch()
    is_skipped = CommandRecord(run, run, 3).begin(rows[1]).number == 0
    assert is_skipped is (is_same and "--resume" not in now)

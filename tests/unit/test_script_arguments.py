"""Sweeps over a script's own arguments, and the choice of the interpreter."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.spec.target.arguments import values_in

HYDRA = "import hydra\n@hydra.main(config_name='train')\ndef main(cfg): print(cfg.seed)\n"
ARGPARSE = """
parser.add_argument("--batch-size", help="# of samples")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--ema", action=argparse.BooleanOptionalAction)
"""


def swept(source, *sweeps, args=()):
    Path("train.py").write_text(source)
    return plan("train.py", {}, [], args, local=True, sweeps=sweeps)


@pytest.mark.parametrize(
    ("source", "args", "sweep", "expected"),
    [
        ("", [], "model=a,b", [["--model", "a"], ["--model", "b"]]),
        ("", ["fit"], r"optimizer=$HOME {{ x }},a\,b", [["fit", "--optimizer", v] for v in ("$HOME {{ x }}", "a,b")]),
        ("", [], "shift=-1e-3", [["--shift=-1e-3"]]),
        ("", ["--", "x"], "args.gpus=2", [["--gpus", "2", "--", "x"]]),
        ("", [], "mood=:(,:)x(", [["--mood", ":("], ["--mood", ":)x("]]),
        ("", ["data=x"], "lr=1", [["data=x", "lr=1"]]),
        (ARGPARSE, [], "batch_size=8", [["--batch-size", "8"]]),
        (ARGPARSE, [], "amp=true,false", [["--amp"], []]),
        (ARGPARSE, [], "ema=true,false", [["--ema"], ["--no-ema"]]),
        (HYDRA, [], "+net.sizes=[1,2],[3]", [["+net.sizes=[1,2]"], ["+net.sizes=[3]"]]),
        (HYDRA, [], r"tag='a,b',c\,d", [["tag='a,b'"], [r"tag=c\,d"]]),
        (HYDRA, ["a=1", "-cn", "other"], "args.seed=5", [["a=1", "seed=5", "-cn", "other"]]),
    ],
)
def test_a_value_reaches_the_script_in_its_own_form(source, args, sweep, expected):
    assert [each.spec.args for each in swept(source, sweep, args=args)] == expected


def test_a_settings_name_stays_ours_and_a_script_that_seeds_itself_gets_a_note():
    first, second = swept(HYDRA, "seed=1,2", "time=90m")
    assert (second.spec.seed, second.spec.args, second.spec.swept) == (2, [], {"seed": "2", "time": "90m"})
    assert "args.seed" in first.notes[0] and not swept("", "seed=1,2")[0].notes


def test_a_switch_takes_only_true_and_false():
    with pytest.raises(InputError, match="amp=true,false"):
        swept(ARGPARSE, "amp=0.5")


@pytest.mark.parametrize(("source", "is_told"), [(HYDRA, True), (ARGPARSE, False)])
def test_a_multirun_is_one_run_with_a_note(source, is_told):
    Path("train.py").write_text(source)
    options = ["--local", "--dry-run", "-p", "gpu", "-N", "2", "-t", "90"]
    result = CliRunner().invoke(main, ["submit", "train.py", *options, "--", "-m", "lr=1,2"])
    assert ("hydra/launcher=hpcjobs" in result.stderr) is is_told
    wanted = {"#SBATCH --partition=gpu", "#SBATCH --nodes=2", "#SBATCH --time=01:30:00"}
    assert wanted < set(result.stdout.splitlines()) and result.stdout.count("#!/bin/bash") == 1


def test_arguments_are_read_back_by_name():
    args = ["fit", "a.b=1", "--lr", "-0.1", "--amp", "--sizes", "1", "2", "--tag=x y", "--set", "k=v"]
    expected = {"argument 1": "fit", "a.b": "1", "lr": "-0.1", "amp": "yes", "sizes": "1 2", "tag": "x y", "set": "k=v"}
    assert values_in(args) == expected


@pytest.mark.parametrize(
    ("line", "is_uv_project", "expected"),
    [
        ("python: env/bin/python", False, "{here}/jobs/env/bin/python"),
        ("python: python3", True, "python3"),
        ("python: uv run python", True, "{here}/.venv/bin/python"),
        ("", True, "{here}/.venv/bin/python"),
        ("setup: conda activate ml", True, "python"),
        ("", False, sys.executable),
    ],
)
def test_the_interpreter(line, is_uv_project, expected):
    files.write_text(Path("jobs/job.yaml"), f"script: ../train.py\n{line}\n")
    if is_uv_project:
        Path("uv.lock").touch()
    assert plan("jobs/job.yaml", {}, [], [], local=True)[0].spec.python == expected.format(here=Path.cwd())


def test_equal_variants_are_runs_of_their_own():
    Path("job.yaml").write_text("script: train.py\nvariants: [{}, {}]\n")
    assert [each.label for each in plan("job.yaml", {}, [], [], local=True)] == ["variant1", "variant2"]

"""Sweeps over a script's own arguments, and the choice of the interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.spec.arguments import values_in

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


def test_a_settings_name_stays_ours():
    _, second = swept('parser.add_argument("--time")', "seed=1,2", "time=90m")
    assert (second.spec.seed, second.spec.args, second.spec.swept) == (2, [], {"seed": "2", "time": "90m"})


def test_a_setting_that_came_later_leaves_the_script_its_argument():
    assert swept('parser.add_argument("--time-min")', "time_min=3")[0].spec.args == ["--time-min", "3"]
    assert swept("", "time_min=3")[0].spec.time_min == 180


def printed(plans):
    """Return what the script prints with each run's arguments."""
    commands = ([sys.executable, "train.py", *each.spec.args] for each in plans)
    return [subprocess.check_output(command, text=True).strip() for command in commands]


def with_argparse(lines, name):
    return f"import argparse\np = argparse.ArgumentParser()\n{lines}\nargs = p.parse_args()\nprint(args.{name})\n"


@pytest.mark.parametrize(
    ("lines", "args"),
    [
        ('p.add_argument("--amp", action="store_true")', ["--amp"]),
        ('p.add_argument("-a", "--amp", action="store_true")', ["-a", "--am"]),
        ('p.add_argument("--amp", action="store_false")', []),
        ('p.add_argument("--no-amp", dest="amp", action="store_false")', ["--no-amp"]),
        ('p.add_argument("--amp", action=argparse.BooleanOptionalAction)', ["--no-amp"]),
        ('p.add_argument("--amp", type=bool)', ["--amp", "1"]),
        (
            'p.add_argument("--amp", action="store_true")\n'
            'p.add_argument("--fp32", dest="amp", action="store_false")\np.set_defaults(amp=True)',
            ["--fp32"],
        ),
    ],
)
def test_a_swept_switch_has_the_value_of_its_label(lines, args):
    assert printed(swept(with_argparse(lines, "amp"), "amp=true,false", args=args)) == ["True", "False"]


def test_a_switch_of_click():
    source = (
        'import click\n@click.command()\n@click.option("--amp/--no-amp", default=True)\ndef f(amp): print(amp)\nf()'
    )
    assert printed(swept(source, "amp=true,false", args=["--amp"])) == ["True", "False"]


def test_a_switch_that_cannot_be_turned_off_is_refused():
    with pytest.raises(InputError, match="no argument gives the script amp=false"):
        swept('p.add_argument("--amp", action="store_true", default=True)', "amp=true,false")


def test_a_training_script_that_reads_no_arguments_is_refused():
    source = "import os, torch as t\nfrom torch.nn import Linear\n"
    with pytest.raises(InputError, match="reads no arguments, so it would not get lr"):
        swept(source, "lr=1,2")
    assert swept(source, "seed=1,2")
    for more in ("import sys; sys.argv", "import fire", "from .options import args", "exec(open('config.py').read())"):
        assert swept(source + more, "lr=1,2")


HYDRA_MAIN = "import hydra\n@hydra.main(config_path='conf', config_name='config', version_base=None)\n"


@pytest.mark.parametrize(
    ("source", "args"),
    [
        (with_argparse('p.add_argument("--seed", default=42)', "seed"), []),
        (with_argparse('p.add_argument("--seed")\np.add_argument("opts")', "seed"), ["a=1"]),
        (with_argparse('p.add_argument("-s", "--seed")', "seed"), ["-s", "7"]),
        (with_argparse('p.add_argument("--random-state")', "random_state") + "lambda: set_seed(args.random_state)", []),
        ("from lib import options\n", []),
        (HYDRA_MAIN + "def f(c): print(c.seed)\nf()", []),
        (HYDRA_MAIN + "def f(c): print(c.train.seed)\nf()\nlambda: torch.manual_seed(c.train.seed)", ["-cn", "deep"]),
    ],
    ids=["argparse", "overrides", "given", "other name", "module", "hydra", "hydra nested"],
)
def test_a_swept_seed_reaches_a_script_that_has_its_own(source, args):
    files.write_text(Path("lib/options.py"), with_argparse('p.add_argument("--seed")', "seed"))
    files.write_text(Path("conf/config.yaml"), "seed: 42\n")
    files.write_text(Path("conf/deep.yaml"), "train:\n  seed: 42\n")
    plans = swept(source, "seed=1,2", args=args)
    assert printed(plans) == ["1", "2"] and [each.spec.seed for each in plans] == [1, 2]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("HfArgumentParser((ModelArguments, TrainingArguments))", ["--seed", "1"]),
        ("LightningCLI(Model)", ["--seed_everything", "1"]),
        ("class Args:\n    seed: int = 0\ntyro.cli(Args)", ["--seed", "1"]),
        ("def main(seed=0): ...\nfire.Fire(main)", ["--seed", "1"]),
        ("flags.DEFINE_integer('seed', 0, '')", ["--seed", "1"]),
        ("def main(lr=0): TrainingArguments(seed=3)\nfire.Fire(main)", []),
        ("p.add_argument('--fold')\ntorch.manual_seed(args.fold)", []),
        ("p.add_argument('--split-seed')\ntorch.Generator().manual_seed(args.split_seed)", []),
    ],
)
def test_the_seed_of_other_parsers(source, expected):
    assert swept(source, "seed=1")[0].spec.args == expected


def test_the_seed_of_an_installed_program(tmp_path, monkeypatch):
    files.write_text(tmp_path / "site/tool.py", 'p.add_argument("--seed")')
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert plan("tool", {}, [], [], local=True, sweeps=["seed=1"])[0].spec.args == ["--seed", "1"]


@pytest.mark.parametrize(("args", "more"), [("--seed={{ seed }}", []), ("--out=s{{ seed }}", ["--seed", "1"])])
def test_a_job_file_may_pass_the_seed_itself(args, more):
    Path("train.py").write_text('p.add_argument("--seed")')
    Path("job.yaml").write_text(f"script: train.py\nargs: ['{args}']")
    assert plan("job.yaml", {}, [], [], local=True, sweeps=["seed=1"])[0].spec.args[1:] == more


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

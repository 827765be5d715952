"""What `report`, `clean` and `export` make of sweeps that really train."""

import re

import pytest

from support.user import with_transformers

LOOP = """
import argparse, torch, hpcjobs
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=42)
parser.add_argument("--fixed", type=int)
args = parser.parse_args()
torch.manual_seed(args.fixed or args.seed)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loop = hpcjobs.context().loop(model=model, optimizer=optimizer)
for batch in loop.steps(torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2)):
    loss = model(batch).square().mean()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    loop.log(loss=loss)
"""
TRAINER = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean(), "logits": super().forward(x)}

[args] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 8
gain = lambda _: {"gain": args.seed}
transformers.Trainer(Model(2, 1), args, train_dataset=data, eval_dataset=data, compute_metrics=gain).train()
"""


@pytest.mark.parametrize("is_fixed", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_seeds_are_counted_only_if_they_differ(user, is_fixed):
    user.without_torch().write("train.py", LOOP)
    runs = user.submit_group("train.py", "--sweep", "seed=1,2", "--wait", args=["--fixed=7"] if is_fixed else [])
    assert len({run.events("fit_started")[0]["seed"] for run in runs}) == (1 if is_fixed else 2)
    report = user.run("report").stdout
    assert bool(re.search(r"SEEDS.*\n2 ", report)) is not is_fixed and ("Not counted as seeds" in report) is is_fixed


@pytest.mark.thorough
def test_a_trainer_gets_its_seed_and_says_which_way_is_better(user):
    user.env |= with_transformers(5)
    user.without_torch().write("train.py", TRAINER)
    job = "--output_dir={{run_dir}}/outputs --max_steps=2 --eval_strategy=steps --eval_steps=1 --save_steps=1"
    job += " --metric_for_best_model=gain --report_to=none --use_cpu=true"
    user.write("job.yaml", f"script: train.py\nargs: {job.split()}")
    _, winner = user.submit_group("job.yaml", "--sweep", "seed=1,2", "--wait")
    said = user.run("export", "last", "--best", "--out", "best.safetensors").stderr
    assert f"Winner: {winner.id} (seed=2), with eval_gain 2" in said and "as the script ranks it" in said
    assert (user.project / "best.safetensors").read_bytes()[8:9] == b"{"

from pathlib import Path
from unittest import mock

import pytest

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.spec import places


def on_cluster(name, *assignments):
    with (
        mock.patch("shutil.which", return_value="sbatch"),
        mock.patch("hpcjobs.schedulers.slurm.Slurm.cluster_name", return_value=name),
        mock.patch("hpcjobs.schedulers.slurm.Slurm.node_kinds", return_value=[]),
    ):
        return plan("train.py", {}, assignments, [], local=False)[0]


@pytest.mark.parametrize(
    ("cluster", "line"),
    [
        ("narval", "#SBATCH --gpus-per-node=a100:2"),
        ("perlmutter", "#SBATCH --constraint=gpu"),
        ("jean-zay", "#SBATCH --hint=nomultithread"),
        ("juwelsbooster", "export GLOO_SOCKET_IFNAME=ib0"),
        ("lumi", "#SBATCH --partition=small-g"),
    ],
)
def test_shipped_profiles_are_recognised_and_ask_for_an_account(cluster, line):
    assert line in on_cluster(cluster, "account=mine", "scratch=.", "gpus=a100:2").script.splitlines()
    with pytest.raises(InputError, match="needs account; add --set account"):
        on_cluster(cluster, "scratch=.")


def test_every_shipped_profile_says_that_it_was_not_run():
    profiles = list(places.shared_sites_folders()[0].glob("*.yaml"))
    assert len(profiles) == 5 and all("has NOT been run there" in path.read_text() for path in profiles)


def test_a_users_profile_adds_to_the_administrators(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCJOBS_SITES", str(tmp_path / "etc"))
    files.write_text(tmp_path / "etc/campus.yaml", "clusters: [Owl, lark]\npartition: gpu\nqos: normal\n")
    files.write_text(places.user_sites_folder() / "campus.yaml", "qos: long\n")
    spec = on_cluster("owl").spec
    assert (spec.site, spec.partition, spec.qos) == ("campus", "gpu", "long")
    assert on_cluster("ow").spec.partition is on_cluster("owl", "site=none").spec.partition is None


def group(job, *sweeps, assignments=()):
    Path("job.yaml").write_text(f"script: train.py\nparams: {{lr: 1}}\nargs: ['{{{{ lr }}}}']\n{job}")
    return plan("job.yaml", {}, assignments, [], local=True, sweeps=sweeps)


def test_a_grid_over_variants_parameters_and_resources():
    plans = group("variants: [{name: small, gpus: 1}, {name: big, gpus: a100:4}]", r"lr=1e-4,a\,b", "nodes=1,2")
    assert [(each.spec.gpus, each.spec.args[0], each.spec.nodes) for each in plans] == [
        (gpus, lr, nodes) for gpus in (1, 4) for lr in ("1e-4", "a,b") for nodes in (1, 2)
    ]
    assert len({each.spec.seed for each in plans}) == 1 and len({each.run for each in plans}) == 8


def test_stages_have_their_own_resources_and_see_earlier_ones():
    job = "gpus: 4\nstages:\n  a: {}\n  b: {gpus: 0}\n  c: {after: a, args: ['{{ stages.a.best }}']}"
    a, b, c = group(job, assignments=["b.lr=5"])
    assert (a.spec.gpus, b.spec.gpus, a.spec.args, b.spec.args) == (4, 0, ["1"], ["5"])
    assert b.spec.after == c.spec.after == [str(a.run.path)] and c.spec.args == [str(a.run.best)]


@pytest.mark.parametrize(
    ("job", "sweeps", "message"),
    [
        ("", ["lrr=1,2"], "Did you mean 'lr'"),
        ("", ["lr"], "KEY=A,B,C"),
        ("", ["gpus=1,two"], "like 4"),
        ("stages:\n  a: {after: b}\n  b: {}", [], "line 5: 'b' is not a stage above"),
        ("stages:\n  a: {args: ['{{ stages.b.best }}']}\n  b: {}", [], "stages that it comes after"),
        ("variants: [{gpus: 1}]", ["gpus=1,2"], "Every variant"),
    ],
)
def test_mistakes(job, sweeps, message):
    with pytest.raises(InputError, match=message):
        group(job, *sweeps)


def test_a_template_whose_variant_sets_the_swept_parameter_is_refused():
    with pytest.raises(InputError, match="this variant sets its own precision"):
        plan("resnet", {}, [], [], local=True, sweeps=["precision=32-true,bf16-mixed"])


def sweep_of(job, sweeps, args=()):
    Path("job.yaml").write_text(f"script: train.py\nparams: {{lr: 1, out: 'runs/{{{{ lr }}}}'}}\n{job}")
    return plan("job.yaml", {}, [], args, local=True, sweeps=sweeps)


@pytest.mark.parametrize(
    ("job", "sweeps", "args", "message"),
    [
        ("", ["lr=1,2"], [], "does not use lr"),
        ("args: ['{{ lr }}']\nvariants: [{}, {args: [x]}]", ["lr=1,2"], [], "this variant does not use lr"),
        ("stages:\n  a: {args: ['{{ lr }}']}\n  b: {}", ["b.lr=1,2"], [], "does not use b.lr"),
        ("variants: [{}, {gpus: 1}]", ["gpus=1,2"], [], "sets its own gpus"),
        ("variants: [{}, {env: {A: x}}]", ["env.A=1,2"], [], "sets its own env.A"),
        ("args: [--lr, '{{ lr }}', '--out={{ out }}']", ["lr=1,2"], ["--lr=3"], "given again"),
        ("args: ['opt.lr={{ lr }}']", ["lr=1,2"], ["++opt.lr=3"], "given again"),
        ("args: ['--lr={{ lr }}']", ["lr=1,2", "args.lr=3,4"], [], "given again"),
        ("args: ['--lr={{ lr }}']\nvariants: [{}, {params: {lr: 2}}]", [], ["--lr", "3"], "given again"),
    ],
)
def test_a_label_that_a_run_would_not_get_is_refused(job, sweeps, args, message):
    with pytest.raises(InputError, match=message):
        sweep_of(job, sweeps, args)


@pytest.mark.parametrize(
    ("job", "args"),
    [
        ("args: ['{{ out }}']", []),
        ("env: {LR: '{{ lr }}'}", []),
        ("stages:\n  a: {}\n  b: {args: ['{{ lr }}']}", []),
        ("args: ['--lr={{ lr }}', '--out={{ out }}', '--name=x{{ lr }}']", ["--name", "y", "--out", "z"]),
        ("args: [--set, 'lr={{ lr }}']", ["--set", "depth=3"]),
        ("args: [--config, '{{ lr }}']", ["--config", "more.yaml"]),
    ],
)
def test_a_parameter_may_arrive_in_any_way(job, args):
    assert sweep_of(job, ["lr=1,2"], args)[-1].spec.params["lr"] == "2"

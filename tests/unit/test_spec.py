import dataclasses
from pathlib import Path

import pytest

from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.spec import places
from hpcjobs.spec.resources import NodeKind, with_defaults


def spec_of(job="", flags=None, assignments=(), args=(), encoding="utf-8"):
    Path("job.yaml").write_text(f"script: train.py\n{job}", encoding=encoding)
    return plan("job.yaml", flags or {}, assignments, args, local=True)[0].spec


def test_later_wins_and_collections_merge(tmp_path):
    profile = tmp_path / "config/hpcjobs/sites/default.yaml"
    profile.parent.mkdir(parents=True)
    profile.write_text("account: site\nqos: site\npartition: site\nenv: {A: site, B: site}\nsetup: module load a\n")
    spec = spec_of("qos: job\npartition: job\nenv: {B: job}\nsetup: [module load b]", {"partition": "flag"})
    assert (spec.account, spec.qos, spec.partition) == ("site", "job", "flag")
    assert (spec.env, spec.setup) == ({"A": "site", "B": "job"}, ["module load a", "module load b"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_it_looks(encoding):
    job = "time: 12:00:00\r\naccount: 0123\r\nname: no\r\nparams: {lr: 1e-4, version: 1.10}"
    spec = spec_of(job, encoding=encoding)
    assert (spec.time, spec.account, spec.name) == (43200, "0123", "no")
    assert spec.params == {"lr": "1e-4", "version": "1.10"}


def test_placeholders_are_filled_in_files_but_not_in_what_is_typed(tmp_path):
    job = 'scratch: s\nparams: {a: "{{ scratch }}/x", b: 1}\nargs: ["{{ a }}", "{{b}}"]'
    spec = spec_of(job, assignments=["b={{ a }}", "nodes=3", "env.C={{ a }}"], args=["{{ a }}"])
    assert spec.args == [f"{tmp_path}/s/x", "{{ a }}", "{{ a }}"]
    assert (spec.nodes, spec.env) == (3, {"C": "{{ a }}"})


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("ndoes: 2", "job.yaml, line 2: 'ndoes' is not a setting. Did you mean 'nodes'?"),
        ("nodes: 1\nnodes: 2", "line 3: 'nodes' is set twice"),
        ("nodes: [1]", "line 2: nodes must be a single value"),
        ("params:\n\ta: 1", "line 3: .*Indent with spaces"),
        ("args: [{{ lr }}]", "line 2: .*put it in quotes"),
        ('params: {lr: 1}\nargs: ["{{ lrr }}"]', "line 3: {{ lrr }} is not defined. Did you mean 'lr'"),
        ("params: {gpus: 1}", "rename the parameter"),
        ("params: {data: nowhere}\ninputs: [data]", "'nowhere' does not exist"),
        ("sbatch: {time: 5}", "use the setting 'time'"),
        ("env: {HF_TOKEN: abc}", "export it in your shell"),
        ('name: "a\\n#SBATCH --nodes=9"', "one line"),
        ("setup: export WANDB_API_KEY=abc", "export it in your shell"),
        ("env:\n\xa0 A: b", "line 3: there is a no-break space"),
        ("account: \u201clab\u201d", "line 2: there is a curly quote"),
        ("gres: gpu:4", "write `gpus: 4`"),
        ("site: mars", "no site profile 'mars'"),
    ],
)
def test_mistakes_name_the_place_and_the_fix(job, message):
    with pytest.raises(InputError, match=message):
        spec_of(job)


def test_a_description_is_text_as_people_type_it():
    assert spec_of("description: 10\xa0GB for \U0001f469\u200d\U0001f52c").name == "job"


def test_an_activated_environment_brings_its_own_python():
    assert spec_of("setup: [source venv/bin/activate]").python == "python"
    assert Path(spec_of("setup: [module load cuda]").python).is_absolute()


def test_defaults_follow_the_partition():
    kinds = [NodeKind(64, 200_000, 4, ("a100",), 7200), NodeKind(32, 100_000, 0)]
    spec = with_defaults(spec_of(), kinds)
    assert (spec.gpus, spec.cpus, spec.mem, spec.time) == (1, 16, 47_500, 7200)
    spec = with_defaults(spec_of("gpus: 2\ncpus: 3"), kinds)
    assert (spec.gpus, spec.cpus, spec.mem) == (2, 3, 95_000)
    assert with_defaults(spec_of("gpus: A100:4"), kinds).cpus == 16
    assert with_defaults(dataclasses.replace(spec, sbatch={"mem-per-gpu": "9G"}), kinds).mem is None
    spec = with_defaults(spec_of(), kinds[1:])
    assert (spec.gpus, spec.cpus, spec.mem, spec.time) == (0, 4, None, 4 * 3600)


def test_runs_go_to_the_first_place_that_exists(tmp_path, monkeypatch):
    def home(job=""):
        spec_of(job)
        return plan("job.yaml", {}, [], [], local=True)[0].run.home

    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert home("scratch: mine") == tmp_path / "home"
    monkeypatch.delenv("HPCJOBS_HOME")
    assert home("scratch: mine") == tmp_path / "mine/hpcjobs"
    assert home() == tmp_path / "hpcjobs"
    monkeypatch.setenv("SCRATCH", str(tmp_path / "unmounted"))
    monkeypatch.setenv("LOGNAME", "nobody-with-scratch")
    assert home() == Path.home() / "hpcjobs"
    assert not places.index_folder().is_relative_to(tmp_path / "hpcjobs")


def test_slurms_spellings_and_paths_with_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    spec = spec_of('job-name: x\ngpus-per-node: "4"\ncpus_per_task: 3\nmem: 64 GB\nscratch: $SCRATCH/s\ncode: "~"')
    assert (spec.name, spec.gpus, spec.cpus, spec.mem, spec.scratch) == ("x", 4, 3, 65536, f"{tmp_path}/s")
    spec = spec_of("params: {a: ~/x, b: $SCRATCH/y, c: $5, d: a~b}\nargs: ['{{ a }}', $SCRATCH/z]", args=["~/typed"])
    assert list(spec.params.values()) == [f"{tmp_path}/x", f"{tmp_path}/y", "$5", "a~b"]
    assert spec.args == [f"{tmp_path}/x", f"{tmp_path}/z", "~/typed"]

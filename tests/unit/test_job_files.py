"""Templates of one's own, and what is filled into a job file's values."""

import dataclasses
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from hpcjobs import files
from hpcjobs.cli.main import main
from hpcjobs.control.plan import plan
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.lifecycle.job_chain import _changed_by_hand
from hpcjobs.runs import index
from hpcjobs.runs.history import History
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.spec import expansion, places
from hpcjobs.spec.resolve import amended
from hpcjobs.spec.settings import Settings


def planned(job, *assignments, args=(), sweeps=()):
    Path("job.yaml").write_text(f"script: train.py\n{job}")
    return plan("job.yaml", {}, assignments, args, local=True, sweeps=sweeps)


def hpcjobs(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False).output


def test_the_first_template_of_a_name_counts_and_all_are_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCJOBS_TEMPLATES", f"{tmp_path}/missing:{tmp_path}/lab")
    folders = [tmp_path / "job_templates", tmp_path / "config/hpcjobs/templates", tmp_path / "lab"]
    for number, folder in enumerate(folders):
        files.write_text(folder / "seg.py", "")
        files.write_text(folder / "onset.yaml", f"script: seg.py\nparams: {{lr: {number}}}\nargs: ['{{{{ lr }}}}']\n")
    files.write_text(tmp_path / "lab/broken.yml", "a: [")
    assert f"the project: {folders[0]}/onset.yaml" in " ".join(hpcjobs("templates").split())
    assert "lr=0" in hpcjobs("templates") and "broken.yml, line 1" in " ".join(hpcjobs("templates").split())
    for number, folder in enumerate(folders):
        [run] = plan("onset", {"nodes": "2"}, [], [], local=True)
        assert (run.spec.script, run.spec.args, run.spec.nodes) == (f"{folder}/seg.py", [str(number)], 2)
        hpcjobs("init", "onset", f"copy{number}")
        [copy] = plan(f"copy{number}/job.yaml", {}, [], [], local=True)
        assert (copy.spec.name, copy.spec.script) == (f"copy{number}", run.spec.script)
        (folder / "onset.yaml").unlink()
    assert places.is_built_in("onset")


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("{{ lr * 2 }}", "0.0006"),
        ("{{ lr }} {{ id }} {{ id ~ '' }} {{ batch-size }}", "3e-4 007 007 64"),
        ("{{ 64 // (nodes * gpus) }}", "8"),
        ("{% if amp %}--amp{% else %}--no-amp{% endif %}", "--no-amp"),
        ("{{ 'yes' if id == '007' and id > 6 else 'no' }}", "yes"),
        ("{{ {'amp': amp, 'lr': [lr]} | tojson }} {{ [id, amp] }}", '{"amp": false, "lr": [0.0003]} [007, false]'),
        ("/scratch/{{ user }}", "/scratch/ada"),
        ("{% raw %}{{ text }}{% endraw %} ${#a}", "{{ text }} ${#a}"),
        ("/scratch/$USER/${USER}x", "/scratch/ada/adax"),
        ("$$USER ${lr} $lr $5 $USERs ${oc.env:USER}", "$USER ${lr} $lr $5 $USERs ${oc.env:USER}"),
        ("$ODD {{ typed }}", "{{ lr }} $USER $USER {{ lr }}"),
    ],
)
def test_what_a_value_becomes(written, filled, monkeypatch):
    for name, value in {"USER": "ada", "LOGNAME": "ada", "ODD": "{{ lr }} $USER"}.items():
        monkeypatch.setenv(name, value)
    params = "params: {lr: 3e-4, id: 007, batch-size: 64, amp: false, typed: x}"
    job = f"nodes: 2\ngpus: 4\n{params}\nargs:\n  - |-\n    {written}\n"
    [run] = planned(job, "typed=$USER {{ lr }}", args=["$USER"])
    assert run.spec.args == [filled, "$USER"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{{ lrr * 2 }}", "Did you mean 'lr'"),
        ("{{ lr * }}", "cannot be filled in"),
        ("{{ lr / 0 }}", "division"),
        ("{% if '$HOME' %}a{% endif %}", "cannot see variables"),
        ("{{ name * 2 }}", "not a product"),
        ("{{ name.__class__.__mro__ }}", "unsafe"),
        ("{{ 9 ** (9 ** 9) }}", "cannot be filled in"),
        ("{% for a in name %}{% endfor %}", "no other statement"),
        ("{{ name | center(200000) }}", "grows to over"),
    ],
)
def test_a_mistake_is_an_error_with_its_line(value, message):
    with pytest.raises(InputError, match=f"job.yaml, line 5: .*{message}"):
        planned(f'params: {{lr: 1}}\nargs:\n  - fine\n  - "{value}"\n')


def test_a_comma_does_not_cut_a_value_short():
    for job in ("env: {TAGS: base,large}", "params: {tags: a, b}", "sbatch: {exclude: n1,n2}"):
        with pytest.raises(InputError, match="line 2: a comma ends the value"):
            planned(job)
    [run] = planned("env: {TAGS: 'base,large', EMPTY: }\nsbatch: {hint: nomultithread, exclusive}")
    assert run.spec.env == {"TAGS": "base,large", "EMPTY": ""} and run.spec.sbatch["exclusive"] == ""


def test_what_only_the_job_knows_is_expanded_there_and_no_token_is_stored(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "a1" * 17)
    monkeypatch.setenv("DATA", "at-submit")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    env = "env: {PYTHONPATH: 'src:$PYTHONPATH', HEADER: Bearer $HF_TOKEN, D: $DATA/x}"
    [run] = planned(f"setup: [export DATA=in-job]\n{env}\nargs: [--out=$SLURM_TMPDIR/o, $HF_TOKEN]")
    assert token not in run.script + repr(run.spec)
    shown = subprocess.check_output(in_job_environment(run.spec, ["printenv", "PYTHONPATH", "HEADER", "D"]), text=True)
    assert shown.splitlines() == ["src", f"Bearer {token}", "in-job/x"]
    assert expansion.in_the_job(run.spec.args[0], {"SLURM_TMPDIR": "/local"}) == "--out=/local/o"
    with pytest.raises(HpcjobsError, match=r"SLURM_TMPDIR: .* not set in the job"):
        expansion.in_the_job(run.spec.args[0], {})


def test_placeholders_in_shell_lines_and_arguments_that_an_if_leaves_out():
    job = "params: {a: x y, amp: no}\nargs: ['{% if amp %}--amp{% endif %}', '']\nsetup:\n  - "
    [run] = planned(job + "echo {{ a }} {{.ID}} {% raw %}{{ a }}{% endraw %}")
    assert (run.spec.setup, run.spec.args) == (["echo 'x y' {{.ID}} {{ a }}"], [""])
    with pytest.raises(InputError, match="between quotes"):
        planned(job + "echo '{{ a }}'")


def test_an_argument_never_keeps_a_value_that_setup_has_changed(monkeypatch):
    monkeypatch.setenv("PLACE", "old")
    files.write_text(Path("env.sh"), "export PLACE=new")
    [run] = planned("setup: [source ./env.sh]\nargs: [$PLACE/x]")
    result = subprocess.run(["bash", "-c", run.script], capture_output=True, text=True)
    assert result.returncode == 1 and "setup has changed PLACE" in result.stderr


def test_what_scontrol_update_has_changed_is_told_from_what_slurm_has_chosen():
    def changed(before, now):
        return _changed_by_hand(History([{"event": "accepted", "job_id": "1", "request": before}], [], 0), "1", now)

    asked = {"partition": "a,b", "qos": "hi,lo", "time": "04:00:00", "time-min": "00:10:00", "account": "x"}
    assert changed(asked, asked | {"partition": "b", "qos": "lo", "time": "00:20:00"}) == {}
    assert changed(asked, asked | {"partition": "c", "account": "y"}) == {"partition": "c", "account": "y"}
    assert changed({"time": "04:00:00"}, {"time": "2-00:00:00"}) == {}


def test_a_swept_parameter_may_be_used_in_an_expression():
    runs = planned("params: {lr: 1}\nargs: ['--lr={{ lr * nodes }}']\nnodes: 2", sweeps=["lr=1,2"])
    assert [run.spec.args for run in runs] == [["--lr=2"], ["--lr=4"]]
    with pytest.raises(InputError, match=r"used {{ nodes }}"):
        amended(runs[0].spec, Settings({"nodes": 3}), {"run_id": "a", "run_dir": "/a"})


def test_fits_on_different_numbers_of_devices_are_warned_of():
    Path("train.py").write_text("for count in (1, 2):\n    Trainer(devices=count).fit(model)\n")
    assert "--sweep gpus=1,2" in planned("")[0].notes[0]
    Path("train.py").write_text("Trainer(devices=2).fit(model)\nTrainer(devices=1).test(model)\n")
    assert not planned("")[0].notes


def test_status_warns_before_a_purge_and_its_catalog_misses_no_change(tmp_path):
    summary = {"state": "completed", "reason": "", "job_id": "1", "life": 0}
    for number in range(12):
        folder, created = files.make_folder(tmp_path / f"runs/r{number}"), time.time() - (26 - 2 * number) * 86400
        index.add(index.IndexEntry(str(folder), "r", "local", created, purge_after=30 * 86400, summary=summary))
    assert "may soon purge 2 older runs" in hpcjobs("status")
    assert "may purge its oldest files in 4d" in " ".join(hpcjobs("status", "r0").split())
    first = index.entries()[0]
    for each in (None, summary, None):
        index.update(dataclasses.replace(first, summary=each))
    index._known_catalog.cache_clear()
    assert index.entries()[0].summary is None
    index.remove(first.folder)
    assert len(index.entries()) == 11

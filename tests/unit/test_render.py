import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.errors import InputError
from hpcjobs.schedulers.render import in_job_environment
from hpcjobs.spec.directives import read_directives

JOB = """
name: my run
script: train.py
nodes: 2
gpus: a100:4
cpus: 8
mem: 64G
time: 36h
partition: gpu
account: lab
qos: long
constraint: fast&(a|b)
mail: ada@example.org
sbatch: {exclusive: true, gres: "lscratch:50", comment: 'say "hi"'}
setup: [module load cuda, conda activate ml]
env: {GREETING: it's $$HOME, PATH: "/opt/bin:$PATH", OUT: $SLURM_TMPDIR/o}
"""


def planned(job, assignments=()):
    Path("job.yaml").write_text(job)
    return plan("job.yaml", {}, assignments, [], local=True)[0]


def test_the_whole_script(tmp_path):
    result = planned(JOB)
    assert (
        result.script
        == f"""#!/bin/bash
#SBATCH --job-name="my run"
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:4,lscratch:50
#SBATCH --cpus-per-task=32
#SBATCH --mem=65536M
#SBATCH --time=1-12:00:00
#SBATCH --partition=gpu
#SBATCH --account=lab
#SBATCH --qos=long
#SBATCH --constraint="fast&(a|b)"
#SBATCH --mail-user=ada@example.org
#SBATCH --mail-type=END,FAIL
#SBATCH --chdir={result.run.path}
#SBATCH --output={result.run.path}/logs/job-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --exclusive
#SBATCH --comment="say \\"hi\\""

# hpcjobs run {result.run.id}. The supervisor below starts one srun task a node, saves
# before preemption or the time limit, and queues the job again until the run ends.
set -eo pipefail
umask {files.umask():03o}
cd {tmp_path}
# Only bash passes `module` on to a job.
if ! type module >/dev/null 2>&1; then
  hpcjobs_path=$PATH
  set +e
  # shellcheck disable=SC1090,SC1091
  . "${{MODULESHOME:-/nowhere}}/init/bash" 2>/dev/null || . /etc/profile
  set -e
  PATH=$hpcjobs_path
fi

trap 'echo "hpcjobs: a set-up line failed with status $?: $BASH_COMMAND" >&2' ERR
eval "$(conda shell.bash hook)"
# shellcheck disable=SC1090,SC1091
{{
module load cuda
conda activate ml
}}
export GREETING=$'it\\x27s $HOME'
export PATH=/opt/bin"${{PATH:+:$PATH}}"
export OUT="${{SLURM_TMPDIR?the job file uses this variable, but it is not set in the job}}"/o

cd {result.run.path}
exec python -m hpcjobs.supervisor {result.run.path}
"""
    )


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
@pytest.mark.parametrize("job", [JOB, "script: train.py\nsetup: [source ~/venv/bin/activate]"])
def test_shellcheck_approves(job):
    result = subprocess.run(["shellcheck", "-"], input=planned(job).script, text=True, capture_output=True)
    assert (result.returncode, result.stdout) == (0, "")


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.sampled_from("a $()`'\"\\\n\r%{}#~é語;!"), max_size=12))
def test_environment_values_reach_the_job_unchanged(text):
    Path("show.j2").write_text(
        '{% extends "base.sbatch.j2" %}{% block launch %}printf %s "$VALUE" # hpcjobs.supervisor{% endblock %}'
    )
    script = planned("script: train.py\nbatch_script: show.j2", [f"env.VALUE={text}"]).script
    assert subprocess.check_output(["bash", "-c", script]).decode() == text


def extending(directives="", setup=""):
    Path("mine.j2").write_text(
        '{% extends "base.sbatch.j2" %}\n'
        f"{{% block directives %}}\n{directives}\n{{% endblock %}}\n"
        f"{{% block setup %}}\n{setup}\n{{{{ super() }}}}{{% endblock %}}\n"
    )


@pytest.mark.parametrize("setting", ["batch_script", "template"])
def test_a_batch_script_of_ones_own_extends_ours_and_reaches_prepare(setting):
    extending("#SBATCH -L scratch -A lab --comment={{ spec.nodes | directive }} -N1", "export A=own")
    result = planned(f"script: train.py\n{setting}: mine.j2\nsetup: [export A=$A+job]")
    assert result.script.index("-L scratch -A lab --comment=1") < result.script.index("set -e")
    assert subprocess.check_output(in_job_environment(result.spec, ["printenv", "A"])) == b"own+job\n"


@pytest.mark.parametrize(
    ("directives", "setup", "message"),
    [
        ("#SBATCH --nodes=4", "", "--nodes=4` does not agree with the job; use the setting 'nodes'"),
        ("#SBATCH -N 4", "", "use the setting 'nodes'"),
        ("#SBATCH --arr=1-3", "", "manages that option"),
        ("#SBATCH --output x.log", "", "manages that option"),
        ("#SBATCH --signal=B:USR2@90", "", "use the setting 'sbatch.signal'"),
        ("#SBATCH --comment='x", "", "is not closed"),
        ("", "#SBATCH --exclusive", "would not read"),
        ("{{ x }}", "", "line 3: .*'x'"),
        ("{{ 1 / 0 }}", "", "line 3: .*division"),
        ("{% if", "", "line 4: "),
    ],
)
def test_a_mistake_in_a_batch_script_is_explained(directives, setup, message):
    extending(directives, setup)
    with pytest.raises(InputError, match=message):
        planned("script: train.py\nbatch_script: mine.j2")


def test_a_batch_script_that_never_starts_the_job():
    Path("mine.j2").write_text("echo hi")
    with pytest.raises(InputError, match="never starts"):
        planned("script: train.py\nbatch_script: mine.j2")


def test_directives_are_read_as_sbatch_reads_them():
    script = '#!/bin/sh\n\n#SBATCH -J "a b" --exclus -N2 # note\n##SBATCH -p x\nls\n#SBATCH --time 5\n'
    assert list(read_directives(script)) == [
        ("job-name", "a b", 3),
        ("exclusive", None, 3),
        ("nodes", "2", 3),
    ]


def test_a_warning_signal_is_never_the_one_that_cancels():
    assert "#SBATCH --signal=B:USR1@90\n" in planned("script: train.py", ["sbatch.signal=B:USR2@90"]).script


def test_module_is_there_for_a_user_of_another_shell(tmp_path, monkeypatch):
    files.write_text(tmp_path / "modules/init/bash", "module() { export LOADED=$2; }")
    monkeypatch.setenv("MODULESHOME", str(tmp_path / "modules"))
    spec = planned("script: train.py\nsetup: [module load cuda]").spec
    assert subprocess.check_output(in_job_environment(spec, ["printenv", "LOADED"])) == b"cuda\n"

"""The commands, on runs that need no torch."""

import json
import subprocess
import sys

import pytest

from support.user import until

SHOW = "import os, sys\nprint(os.environ['RANK'], os.environ['WORLD_SIZE'], sys.argv[1:], os.getcwd())\n"
FOREVER = "import subprocess, time\nsubprocess.Popen(['setsid', 'sleep', '600'])\nprint('up')\ntime.sleep(600)\n"


@pytest.fixture(autouse=True)
def no_lightning_in_the_project(user):
    user.without_torch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["onest"], "Did you mean 'onset'?"),
        (["missing.py"], "missing.py does not exist"),
        (["missing.yaml"], "Cannot read missing.yaml"),
        (["typo.yaml"], "typo.yaml, line 2: 'gpu' is not a setting. Did you mean 'gpus'?"),
        (["onset", "--set", "data=nowhere"], "'nowhere' does not exist"),
        (["onset", "--set", "step=3"], "Did you mean 'steps'?"),
        (["onset", "--time", "12:00"], "ambiguous"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(user, arguments, message):
    user.write("typo.yaml", "script: kinds.py\ngpu: 4\n")
    result = user.run("submit", "--local", *arguments, status=2)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    assert not user.home.exists()


def test_a_dry_run_prints_the_very_script_and_creates_nothing(user):
    user.write("show.py", SHOW)
    dry = user.run("submit", "show.py", "--local", "--dry-run", "--gpus", 2).stdout
    assert not user.home.exists()
    run = user.submit("show.py", "--gpus", 2)
    dry_id = dry.split("# hpcjobs run ")[1].split(".")[0]
    assert dry.replace(dry_id, run.id) == (run.folder / "job.sbatch").read_text()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_run_from_submit_to_logs(user, start_method):
    user.write("show.py", SHOW)
    words = ["a b", "$(x)", "{{ y }}", "é\n"]
    options = ["--nodes", 2, "--gpus", 2, "--set", f"start_method={start_method}"]
    said = user.run("submit", "show.py", "--local", "--follow", *options, "--", *words).stdout
    [run] = json.loads(user.run("status", "--json").stdout)
    assert "4 GPUs in all" in said and run["dir"] in said and f"hpcjobs status {run['id']}" in said
    assert f"0 4 {words} {user.project}" in said
    assert f"3 4 {words} {user.project}" in user.run("logs", "show", "--rank", 3).stdout
    contract = {"name": "show", "state": "completed", "step": 0, "attempts": 1, "steps_redone": 0, "metrics": {}}
    assert run.items() >= contract.items() and run.keys() >= {"id", "reason", "job_id", "dir"}
    assert run["id"] in user.run("status").stdout and "completed" in user.run("status", "last").stdout
    assert "has no rank 4" in user.run("logs", "last", "--rank", 4, status=2).stderr
    assert "is completed" in user.run("resume", "last", status=2).stderr


def test_resume_keeps_the_frozen_code_unless_asked(user):
    user.write("helper.py", "raise SystemExit('old bug')\n")
    user.write("job.py", "import helper\n")
    run = user.submit("job.py")
    assert "old bug" in run.wait("failed")["reason"]
    user.write("helper.py", "print('mended')\n")
    run.resume()
    assert run.wait("failed")["attempts"] == 2
    run.resume("--current-code", "--wait")
    assert "mended" in run.logs("--attempt", 3) and "old bug" in (run.folder / "resumes/002/code/helper.py").read_text()


def test_resume_checks_and_fills_its_settings_as_submit_does(user):
    user.write("job.py", "import os\nprint(os.environ['FIRST'], os.environ['SECOND'])\n")
    user.write("other.py", "")
    run = user.submit("job.py", "--gpus", "a100:1", "--set", "setup=export FIRST=1")
    run.wait("failed")
    assert "module cannot change" in user.run("resume", run.id, "--set", "module=other", status=2).stderr
    token = {"MY_TOKEN": "a-long-enough-secret"}
    assert "secret" in user.run("resume", run.id, "--set", f"env.AUTH={token['MY_TOKEN']}", env=token, status=2).stderr
    run.resume("--gpus", 2, "--set", "setup=export SECOND=2", "--set", "on_end=touch {{ run_dir }}/told", "--wait")
    spec = json.loads((run.folder / "spec.json").read_text())
    assert "1 2" in run.logs() and (spec["gpus"], spec["gpu_model"]) == (2, "a100")
    assert spec["on_end"] == ["touch", f"{run.folder}/told"]


def test_cancel_ends_a_script_that_does_not_listen_and_all_that_it_started(user):
    user.write("forever.py", FOREVER)
    run = user.submit("forever.py", "--gpus", 2)
    run.until(lambda: "up" in run.logs(), "output")
    assert "is running" in user.run("wait", run.id, "--timeout", 0.1, status=1).stdout
    user.run("cancel", run.id)
    run.wait("cancelled")
    until(lambda: not user.processes(), "the last process to leave", timeout=20)


def test_a_run_that_makes_no_progress_stops_with_the_reason(user):
    user.write("crash.py", "import os\nos.abort()\n")
    run = user.submit("crash.py")
    status = run.wait("stopped")
    assert status["attempts"] == 4 and "no progress" in status["reason"] and "SIGABRT" in status["reason"]
    assert 'crash.py", line 2' in run.logs()


def test_a_script_that_exits_cleanly_from_its_own_handler_has_not_completed(user):
    user.write(
        "polite.py",
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    os.kill(os.getppid(), signal.SIGTERM)\n"
        "    time.sleep(600)\n",
    )
    run = user.submit("polite.py")
    run.wait()
    assert run.causes() == ["signalled", "finished"]


def test_the_login_node_never_imports_torch(user):
    code = "import sys, hpcjobs.cli.main as m\n[m.main.get_command(None, name) for name in m.COMMANDS]\n"
    modules = subprocess.check_output([sys.executable, "-c", f"{code}print(*sys.modules)"], text=True).split()
    assert "hpcjobs.cli.status" in modules and not {"torch", "numpy", "lightning", "submitit"} & set(modules)
    assert "onset" in user.run("templates").stdout


def test_a_scripts_own_slow_save_is_waited_for_after_its_peers_have_left(user):
    user.write(
        "own_save.py",
        "import os, signal, sys, time\n"
        "def save(*_):\n"
        "    time.sleep(12 * (os.environ['RANK'] == '0'))\n"
        "    print('saved')\n"
        "    sys.exit(0)\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('up')\n"
        "time.sleep(600)\n",
    )
    run = user.submit("own_save.py", "--gpus", 2)
    run.until(lambda: "up" in run.logs() and "up" in run.logs("--rank", 1), "both ranks")
    user.run("cancel", run.id)
    run.wait("cancelled")
    assert "saved" in run.logs()


def test_a_scripts_option_before_the_dashes_gets_a_hint(user):
    assert "go after `--`" in user.run("submit", "kinds.py", "--lr", 3, status=2).stderr

"""`hpcjobs --host`, against a real sshd. The runs are local ones there; tests/slurm/test_a_week.py has Slurm's."""

import itertools
import json
import os
import pty
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest

from hpcjobs.errors import InputError
from hpcjobs.remote import working_tree
from support.laptop import laptop_of, program
from support.user import until

SUBMIT = ["--host", "cluster", "submit", "--local"]
FLAG_ONLY = {"HPCJOBS_HOST": ""}
HOSTILE = ["a b", "$(touch hit)", "`touch hit`", "'; touch hit; '", '"', "*", "~", "\\n!", "two\nlines", "é", "", "-e"]
WAITS = "import os, sys, time\nprint('begun', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\n"


@pytest.fixture
def laptop(user):
    with laptop_of(user) as made:
        yield made


def submit(laptop, *args, **options):
    result = laptop.run(*SUBMIT, "--json", *args, env=FLAG_ONLY, **options)
    return Path(json.loads(result.stdout)[0]["dir"]), result.stderr


def served(laptop):
    return [each for each in laptop.user.processes() if "serve" in each.info["cmdline"]]


def test_a_submit_copies_the_working_tree_and_files_come_back(laptop):
    shows = "import json, sys, helper\njson.dump([helper.X, sys.argv[1:]], open('result.json', 'w'))\n"
    for name, text in {"src/train.py": shows, "src/helper.py": "X = 1\n", "old/gone.py": "", "data/README": ""}.items():
        laptop.write(name, text)
    laptop.write(".gitignore", "*.log\n/results\n")
    laptop.git("init", "-q"), laptop.git("add", "."), laptop.git("commit", "-qm", "First")
    laptop.write("src/helper.py", "X = 2\n")
    odd = ["#a", ";b", "-c", "$(touch hit) 'd'\n*"]
    for name in (*odd, "ignored.log", "src/named.log", "results/x", "env/pyvenv.cfg", "env/lib/x.py"):
        laptop.write(name)

    args = [*HOSTILE, "named.log", "--in=../results"]
    run, said = submit(laptop, laptop.project / "src/train.py", "--wait", "--", *args, folder="src")
    copy = laptop.copy
    assert json.loads((copy / "src/result.json").read_text()) == [2, args]
    assert set(os.listdir(copy)) == {".git", ".gitignore", "data", "old", "src", *odd}
    assert (copy / "src/named.log").exists() and "results is not copied, as git ignores it" in said
    assert f"hpcjobs --host cluster status {run.name}" in said
    record = json.loads((run / "code.json").read_text())
    assert (record["root"], record["commit"]) == (str(copy), laptop.git("rev-parse", "HEAD"))
    assert "-X = 1\n+X = 2" in (run / "code.diff").read_text()

    # An edit of the same size and time, a deletion, and a folder that the user has made a link on the cluster.
    before = (laptop.project / "src/helper.py").stat()
    os.utime(laptop.write("src/helper.py", "X = 3\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (laptop.project / "old/gone.py").unlink()
    (copy / "data").symlink_to((copy / "data").rename(laptop.user.folder / "data"))
    (copy / "src/output.txt").touch()
    assert "data is not copied" in submit(laptop, "--from", "last", "--current-code", "--wait")[1]
    assert json.loads((copy / "src/result.json").read_text())[0] == 3
    assert not (copy / "old").exists() and (copy / "data").is_symlink() and (copy / "src/output.txt").exists()

    page = laptop.project / "results" / "-a: $(touch hit) 'b'*.html"
    assert f"Wrote {page}" in laptop.run("report", run.name, "--html", page).stderr and run.name in page.read_text()
    laptop.run("collect", run.name)
    with tarfile.open(laptop.project / f"{run.name}.tar.gz") as archive:
        assert any(name.endswith("code/src/train.py") for name in archive.getnames())
    kept = laptop.write("model.pt", "earlier")
    assert "nothing to export" in laptop.run("export", "last", "--out", kept, status=1).stderr
    assert kept.read_text() == "earlier" and not list(laptop.project.glob(".hpcjobs*"))
    assert not os.listdir(laptop.user.home / "outgoing")
    assert not [*laptop.home.rglob("hit"), *laptop.user.folder.rglob("hit")]
    assert laptop.logins == 1


def test_a_dropped_connection_submits_nothing_twice(laptop):
    laptop.write("train.py", WAITS)
    laptop.write(
        "slow.py", "import os, time\nopen('preparing', 'w')\nwhile os.path.exists('preparing'): time.sleep(0.05)"
    )
    laptop.write("job.yaml", "script: train.py\nprepare: python slow.py\n")
    command = [*SUBMIT, "job.yaml", "--follow", "--json"]

    first = laptop.start(*command, env=FLAG_ONLY)
    [preparing] = until(lambda: list(laptop.user.home.glob("projects/*/preparing")), "the submit to be half done")
    laptop.drop_connection()
    assert "may have gone through" in first.communicate()[1] and first.returncode == 1

    second = laptop.start(*command, env=FLAG_ONLY)
    assert any("still at work" in line for line in second.stderr)
    preparing.unlink()
    assert any("begun" in line for line in second.stderr)
    laptop.drop_connection()
    assert "The run goes on" in second.stderr.read() and second.wait() == 1
    until(lambda: not served(laptop), "the cluster's side to end")

    third = laptop.start(*command, env=FLAG_ONLY)
    assert "Nothing was submitted now" in "".join(itertools.takewhile(lambda line: "begun" not in line, third.stderr))
    third.send_signal(signal.SIGINT)
    assert third.wait() == 130
    until(lambda: not served(laptop), "the cluster's side to end")
    assert len(list(laptop.user.home.glob("runs/*"))) == 1

    log = laptop.start("logs", "--follow")
    assert any("begun" in line for line in log.stdout), "the log streams while the run goes on"
    (laptop.copy / "go").touch()
    assert log.wait() == 0
    fourth = laptop.start(*command, env=FLAG_ONLY)
    until(preparing.exists, "a new submit, since the user has had the answer")
    preparing.unlink()
    assert fourth.wait() == 0 and len(list(laptop.user.home.glob("runs/*"))) == 2


def test_a_missing_or_other_version_is_named(laptop):
    laptop.setup.write_text("PATH=~/bin:/usr/bin:/bin\n")
    theirs = laptop.cluster_home / "bin/hpcjobs"
    program(theirs, '[ "$1" = --version ] && echo hpcjobs, version 0.0.9')
    said = laptop.run("status", status=1).stderr
    assert f"another hpcjobs than this machine: hpcjobs, version 0.0.9, at {theirs}" in said
    theirs.unlink()
    said = laptop.run("submit", laptop.write("train.py"), status=1).stderr
    assert "was not found on cluster" in said and "~/.config/hpcjobs/remote.sh" in said


def test_a_prompt_comes_once_and_only_in_a_terminal(laptop):
    """A key's passphrase is asked for as a one-time code is."""
    subprocess.run(["ssh-keygen", "-q", "-p", "-a1", "-P", "", "-N", "123456", "-f", laptop.keys / "user"], check=True)
    with laptop.config.open("a") as config:
        config.write(f'ControlPath "{laptop.home}/.ssh/own-%p"\nRemoteCommand tmux\nRequestTTY force\n')
    (laptop.home / ".ssh").mkdir()
    program(laptop.programs / "ask", f"echo >> {laptop.keys}/asked; echo 123456")
    env = {"SSH_ASKPASS": str(laptop.programs / "ask"), "SSH_ASKPASS_REQUIRE": "force"}
    assert "status` in a terminal" in laptop.run("status", env=env, status=1).stderr
    assert not (laptop.keys / "asked").exists()

    screen, terminal = pty.openpty()
    assert laptop.start("status", env=env, stdin=terminal, stdout=terminal, stderr=terminal).wait() == 0
    assert b"No runs yet" in os.read(screen, 4096)
    assert json.loads(laptop.run("status", "--json", env=env).stdout) == []
    assert (laptop.keys / "asked").read_text() == "\n" and laptop.logins == 1
    assert [path.name[:4] for path in laptop.home.glob(".ssh/*")] == ["own-"]


def test_a_connection_through_a_jump_host_outlives_ctrl_c_and_the_terminal(laptop):
    config = laptop.config.read_text().replace("Host cluster", "Host cluster gate")
    laptop.config.write_text(f"{config}Host cluster\nProxyJump gate\n")
    _, terminal = pty.openpty()
    first = laptop.start("status", stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True)
    assert first.wait() == 0
    for number in (signal.SIGINT, signal.SIGHUP):
        os.killpg(first.pid, number)
    assert "No runs yet" in laptop.run("status").stdout and laptop.logins == 2


def test_mistakes_need_no_connection(laptop):
    script = laptop.write("train.py")
    (laptop.home / "other").mkdir()
    for args, folder, fix in (
        (["--host", "-V", "status"], ".", "is not a host"),
        (["status", "--host", "cluster"], ".", "goes before the command"),
        (["submit", "train.py", "--lr", 1], ".", "go after `--`"),
        (["submit", "train.py", "--local"], ".", "--host ''"),
        (["submit", script], "..", "whole home folder"),
        (["submit", script], "../other", "go to its project"),
        (["collect", "last", "--out", "no/a.tar.gz"], ".", "does not exist"),
    ):
        assert fix in laptop.run(*args, folder=folder, status=2).stderr
    laptop.run("init", "train.py")
    assert (laptop.project / "job.yaml").exists() and laptop.logins == 0


def test_what_a_folder_without_git_sends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "logs/a", "__pycache__/a.pyc", "inner/b.py", "large.pt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    subprocess.run(["git", "init", "-q", "inner"], check=True)
    Path(".gitignore").write_text("logs/\n")
    Path("data").symlink_to(tmp_path.parent)
    os.truncate("large.pt", working_tree.LARGEST_FILE + 1)
    tree = working_tree.read_tree(tmp_path, [])
    assert tree.files == [".gitignore", "inner/b.py", "train.py"] and set(tree.left_out) == {"data", "large.pt"}
    for number in range(11):
        with open(f"inner/{number}.npy", "w") as file:
            file.truncate(working_tree.LARGEST_FILE)
    with pytest.raises(InputError, match=r"\.gitignore, first inner"):
        working_tree.read_tree(tmp_path, [])

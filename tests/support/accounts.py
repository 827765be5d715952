"""The lab's users are ordinary ones. They are accounts that every Debian has, so none is created."""

import functools
import grp
import os
import pwd
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from support.user import ROOT, User

FIRST, SECOND, GROUP = "daemon", "bin", "users"
_venv = tempfile.TemporaryDirectory(prefix="hpcjobs-lab-")


def _account(name, umask=0o022):
    return {"user": pwd.getpwnam(name).pw_uid, "group": grp.getgrnam(GROUP).gr_gid, "extra_groups": [], "umask": umask}


@functools.cache
def python():
    """Return one that they can run. Root's own may be in its home; the system's then borrows our packages."""
    os.chown(_venv.name, _account(FIRST)["user"], -1)
    os.chmod(_venv.name, 0o755)
    venv, options = Path(_venv.name), {**_account(FIRST), "cwd": "/", "capture_output": True}
    for base in filter(os.path.exists, (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}")):
        if subprocess.run(["env", base, "-m", "venv", "--without-pip", venv], **options).returncode == 0:
            [packages] = venv.glob("lib/python*/site-packages")
            (packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
            if subprocess.run([venv / "bin/python", "-c", "import hpcjobs, click"], **options).returncode == 0:
                return str(venv / "bin/python")
    return None


def ordinary_user(folder, name=FIRST, umask=0o022, **env):
    """Return a `User` whose commands run under that account, with `folder` as the home."""
    for above in (each for each in folder.parents if not each.stat().st_mode & 0o001):
        above.chmod(above.stat().st_mode | 0o011)  # pytest keeps its folders to itself
    folder.chmod(0o755)
    path = os.pathsep.join([os.path.dirname(python()), *filter(_is_open, os.environ["PATH"].split(os.pathsep))])
    person = User(folder, **env, HOME=str(folder), LOGNAME=name, USER=name, PATH=path)
    person.account, person.command[-3] = _account(name, umask), python()
    person.owner = person.account["user"], person.account["group"]
    person.take(folder)
    return person


@functools.cache
def _is_open(folder):
    return subprocess.run(["test", "-x", folder], **_account(FIRST)).returncode == 0

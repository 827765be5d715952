"""One shared connection to a cluster, made by the system's ssh with the user's own config."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hpcjobs.errors import HpcjobsError, InputError

FAILED = 255  # ssh's own exit status
# A host's entry may be meant for logging in: with a command to run, or with ports to forward.
_NOT_A_LOGIN = ("-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no")


class Connection:
    """Only `open` ever logs in. All else goes through that connection or fails, so nothing else can prompt."""

    def __init__(self, host: str) -> None:
        if not re.fullmatch(r"\w[\w.@+-]*", host, re.ASCII):
            raise InputError(f"{host!r} is not a host; give USER@HOST, or a name from your ~/.ssh/config.")
        require("ssh")
        self.host = host
        shown = subprocess.run(["ssh", "-G", host], stdin=subprocess.DEVNULL, capture_output=True)
        if shown.returncode:
            raise HpcjobsError(f"ssh cannot read its config: {_last_line(shown.stderr)}")
        self._config = dict(line.partition(" ")[::2] for line in os.fsdecode(shown.stdout).splitlines())
        # With the user's own socket, a connection that they have opened with ssh serves us too.
        socket = self._config.get("controlpath", "none")
        self._ssh = ["ssh", "-S", (self._own_socket() if socket == "none" else socket).replace("%", "%%")]

    def _own_socket(self) -> str:
        """The name is short, since a socket's whole path may have only about 100 characters."""
        route = [self._config.get(key) for key in ("user", "hostname", "port", "proxyjump", "proxycommand")]
        (folder := Path.home() / ".ssh").mkdir(0o700, exist_ok=True)
        return str(folder / f"hpcjobs-{hashlib.sha256(ascii(route).encode()).hexdigest()[:12]}")

    def open(self) -> None:
        check = [*self._ssh, "-O", "check", self.host]
        if subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return
        options = ["-T", "-oControlMaster=auto", *_NOT_A_LOGIN]
        if self._config.get("controlpersist", "no") == "no":
            options.append("-oControlPersist=12h")
        if self._config.get("serveraliveinterval", "0") == "0":
            options.append("-oServerAliveInterval=20")  # or a dead connection would hang every command
        if may_prompt := sys.stdin.isatty() and sys.stderr.isatty():
            print(f"Connecting to {self.host}. Later commands share this connection.", file=sys.stderr)
        else:
            options.append("-oBatchMode=yes")
        status = subprocess.run(
            [*self._ssh, *options, self.host, "exit 0"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            # The ssh to a jump host does not get BatchMode, so it must find no way to ask.
            start_new_session=not may_prompt,
            env=os.environ | ({} if may_prompt else {"SSH_ASKPASS_REQUIRE": "never"}),
            preexec_fn=_outlive_the_terminal,
        ).returncode
        if status:
            fix = f"Check that `ssh {self.host}` works."
            if not may_prompt:
                fix += f" If it asks for a code, first run `hpcjobs --host {self.host} status` in a terminal."
            raise HpcjobsError(f"Cannot connect to {self.host}. {fix}")

    def _shared(self, terminal: bool = False) -> list[str]:
        # Without the proxy command, ssh would log in anew if the shared connection had gone.
        only_shared = ["-oControlMaster=no", "-oBatchMode=yes", "-oProxyCommand=false", "-oLogLevel=QUIET"]
        return [*self._ssh, *only_shared, *_NOT_A_LOGIN, "-t" if terminal else "-T"]

    def command(self, line: str, terminal: bool = False) -> list[str]:
        """Return the arguments that have the user's shell on the cluster run `line`."""
        return [*self._shared(terminal), self.host, line]

    def send(self, root: Path, names: Sequence[str], folder: str) -> None:
        # Sizes and times would miss a quick edit.
        options = ["--files-from=-", "--from0", "--links", "--checksum", "--compress"]
        listing = b"".join(b"./" + os.fsencode(name) + b"\0" for name in names)  # a bare "#name" is a comment
        self._rsync(folder, [*options, f"{root}/", f"{self.host}:./"], listing)

    def fetch(self, folder: str, target: Path) -> None:
        self._rsync(folder, ["--recursive", f"{self.host}:./", f"{target.absolute()}/"], b"")

    def _rsync(self, folder: str, arguments: list[str], listing: bytes) -> None:
        """Versions of rsync quote a remote path in different ways, so it gets none. All options are in macOS's too."""
        shell = " ".join("'" + word.replace("'", "''") + "'" if " " in word else word for word in self._shared())
        there = f"cd {shlex.quote(folder)} && rsync"
        command = ["rsync", "--perms", f"--rsh={shell}", f"--rsync-path={there}", *arguments]
        result = subprocess.run(command, input=listing, capture_output=True)
        if result.returncode:
            reason = os.fsdecode(result.stderr).strip().partition("\n")[0].rstrip(".")
            raise HpcjobsError(f"The copy between here and {self.host} failed: {reason}. It is safe to try again.")


def _outlive_the_terminal() -> None:
    """The ssh to a jump host stays in our process group, where a Ctrl-C for `logs --follow` would end it too."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def require(program: str) -> None:
    if not shutil.which(program):
        raise InputError(f"--host needs {program} on this machine; install it.")


def _last_line(output: bytes) -> str:
    return os.fsdecode(output).strip().rpartition("\n")[2]

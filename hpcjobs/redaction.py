"""Keep tokens out of what we write.

In a log, a secret becomes `[secret]`. In a checkpoint it becomes a placeholder with its name, such as
`[secret:HF_TOKEN]`, for which a later attempt puts in the value that it has under that name.
"""

import contextlib
import functools
import json
import os
import re
import urllib.parse
import zlib
from collections.abc import Iterator
from pathlib import Path

_SECRET_WORD = r"(?:TOKEN|SECRET|PASSWORD|PASSWD|API[_-]?KEY|ACCESS[_-]?KEY|(?:SECRET|WANDB)[_-]?KEY|JWT)"
_SECRET_NAME = re.compile(rf"(^|_){_SECRET_WORD}$", re.IGNORECASE)
_PASSWORD_NAME = re.compile(r"(?i)(password|passwd|passphrase|_pass|webhook(_url)?)$")
# With one of these in its name, a variable may also be a setting, like SORT_KEY or TOKEN_FILE. Its value decides.
_DOUBTFUL_WORD = r"(?i)(token|key|secrets?|_pwd|_pat|auth|authorization|credentials?|cookie)"
_SPECIAL_TOKEN = r"<.*>|\[.*\]"
_WORD = r"[A-Z]?[a-z]*(\d{1,3}[A-Za-z]?)?"
_SETTING = re.compile(rf"{_SPECIAL_TOKEN}|{_WORD}([_/. -]{_WORD})*|[\d._e-]+|\w+://.*|[\w./-]+\.[a-z]{{2,5}}")
_RANDOM_LOOKING = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}"
_IN_A_URL = (r"(://[^/\s:@]{0,99}:)([^/\s@]+)(?=@)", r"""([?&](?:token|api_key|password|sig)=)([^\s&"']{8,})""")
_ISSUED = r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|wandb_v1_\w{30,}|sk-[\w-]{30,}|AKIA[A-Z0-9]{16})"
# `pad_token` is no secret.
_SECRET_ATTRIBUTE = re.compile(
    r"(?i)_*((access|auth|api|bearer|hf|hub|refresh)_?)?token|.*(client_secret|password|api_?key)"
)
_NO_TOKEN = re.compile(rf"{_SPECIAL_TOKEN}|{_WORD}|[\d.]+|[/~.].*|.*[^!-~].*", re.DOTALL)
_AUTHORIZATION = re.compile(r"(?:Bearer|Basic) (?![A-Z]?[a-z]+$)([\w+/=.~-]+)")
_BY_THEIR_LOOK = (
    # name=value, name: value, --name value, and a flag and its value in a JSON list.
    rf"""(?i)((?<![a-z])(?<!pad_)(?<!os_)(?<!unk_){_SECRET_WORD}["']?(?:\s*[=:]\s*["']?|",\s*"))[^\s"',<\\]{{8,}}""",
    rf"(?i)(--[\w-]*{_SECRET_WORD} )[^\s\"',<\\]{{8,}}",
    *_IN_A_URL,
    r"(Bearer )[\w+/=.~-]{16,}",
    rf"(){_ISSUED}",
)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.]+)[ \t]*=[ \t]*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(.*?)(?:[ \t]+#.*)?[ \t]*$)""",
    re.MULTILINE,
)
_ENV_FILE = re.compile(r"\.env(rc|[._-].+)?|.+\.env")
_CREDENTIALS_FILE = re.compile(
    r"(?i)(^|[._-])(secrets?|credentials?|(api|secret)[_-]?keys?)(\.|$)|^(secrets|credentials|client_secret)[_-]"
)
_SHORTEST = 8  # hiding a shorter value would damage ordinary text
_HIDDEN = "[secret]"
_PLACEHOLDER_START = "[secret:"
_PLACEHOLDER = r"\[secret:([\w.,/]+)(?:#(\w+))?\]"


def is_secret_name(name: str) -> bool:
    """Return whether the name alone shows that a variable is a secret."""
    return bool(_SECRET_NAME.search(name))


def is_env_file(name: str) -> bool:
    return bool(_ENV_FILE.fullmatch(name))


def is_credentials_file(name: str) -> bool:
    """`secrets.yaml` and `aws_credentials.json` are. `secret_sharing.yaml` is about something else."""
    return bool(is_env_file(name) or _CREDENTIALS_FILE.search(name)) and not name.endswith(".py")


@functools.lru_cache(4096)
def _secret_in(name: str, value: str, is_from_file: bool) -> str | None:
    """Return the part of a variable's value that is secret."""
    for pattern in _IN_A_URL:
        if password := re.search(pattern, value):
            return password[2]
    if is_secret_name(name) or _PASSWORD_NAME.search(name):
        is_path = value.startswith(("/", "~/", "./")) and os.path.exists(os.path.expanduser(value))
        return None if is_path or re.fullmatch(_SPECIAL_TOKEN, value) else value
    if value.startswith(("/", "~", ".")) or name.upper().endswith(("FILE", "PATH", "DIR")):
        return None
    if issued := re.search(_ISSUED, value):
        return issued[0]
    if _SETTING.fullmatch(value) and not value.startswith("sk-"):
        return None
    if re.search(rf"{_DOUBTFUL_WORD}(_ID)?_?\d*$", name):
        return value
    may_be_one = is_from_file or re.search(f"{_DOUBTFUL_WORD}_", name)
    return value if may_be_one and re.search(_RANDOM_LOOKING, value) else None


def _variables_in(path: Path) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError):
        for name, double_quoted, single_quoted, bare in _ASSIGNMENT.findall(path.read_text("utf-8-sig", "replace")):
            yield name, double_quoted.replace("\\n", "\n").replace('\\"', '"') or single_quoted or bare


def _checksum(value: str) -> str:
    """It is too short to give the value away."""
    return f"{zlib.crc32(os.fsencode(value)) & 0xFFFF:x}"


class Secrets:
    """The secrets that this process has met. One that has been renewed is still hidden."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}  # by value
        self._current: dict[str, str] = {}  # by name
        self._env_files: dict[Path, None] = {}
        self._report_to: int | None = None
        self.missing: set[str] = set()  # what placeholders have named, and this process lacks

    def __bool__(self) -> bool:
        return bool(self._names)

    # Finding them.

    def refresh(self) -> "Secrets":
        for name, value in list(os.environ.items()):
            self.add_variable(name, value)
        for path in list(self._env_files):
            for name, value in _variables_in(path):
                self.add_variable(f"{path.name}/{name}", value, is_from_file=True)
        return self

    def add_variable(self, name: str, value: str, is_from_file: bool = False) -> None:
        if secret := _secret_in(name.rpartition("/")[2], value, is_from_file):
            self._add(name, secret)
            self._add(f"{name}.quoted", urllib.parse.quote(secret, safe="", errors="replace"), unless=secret)
            self._add(f"{name}.escaped", json.dumps(secret)[1:-1], unless=secret)
            # A log has a private key's lines apart.
            for number, line in enumerate(secret.splitlines()):
                self._add(f"{name}.line{number}", line.strip(), unless=secret)

    def add_attribute(self, owner: str, key: str, value: str) -> None:
        """For a token that the script has got from elsewhere. Each attempt must find its own in the same place."""
        if header := _AUTHORIZATION.fullmatch(value):
            value = header[1]
        elif not _SECRET_ATTRIBUTE.fullmatch(key) or _NO_TOKEN.fullmatch(value):
            return
        self._add(f"{owner}.{self.hidden(key)}", value)

    def add_env_file(self, path: Path) -> None:
        if path not in self._env_files and os.path.isfile(path):
            self._env_files[path] = None
            self.refresh()

    def add_env_files_in(self, *folders: str) -> None:
        for folder in dict.fromkeys(folders):
            with contextlib.suppress(OSError):
                for name in sorted(filter(is_env_file, os.listdir(folder))):
                    self.add_env_file(Path(folder, name))

    def _add(self, name: str, value: str, unless: str | None = None) -> None:
        self._current[name := re.sub(r"[^\w./]+", "_", name, flags=re.ASCII)] = value
        is_worth_hiding = len(value) >= _SHORTEST and value != unless and value.lower() not in name.lower()
        if is_worth_hiding and name not in self._names.get(value, ()):
            # Replaced whole, as another thread may be going through it.
            self._names = {**self._names, value: {**self._names.get(value, {}), name: None}}
            if self._report_to is not None:
                with contextlib.suppress(OSError):
                    os.write(self._report_to, json.dumps([name, value]).encode() + b"\n")

    def watch(self, report_to: int | None) -> None:
        """In a rank: add each variable that the script sets, as `load_dotenv` does.

        The launcher writes the rank's log. It gets them through `report_to`, a file in memory, with `read_reports`.
        """
        self._names, self._report_to, putenv = {}, report_to, os.putenv

        def put_and_add(name: str | bytes, value: str | bytes) -> None:
            putenv(name, value)
            self.add_variable(os.fsdecode(name), os.fsdecode(value))

        os.putenv = put_and_add  # type: ignore[assignment]
        self.refresh()

    def read_reports(self, descriptor: int, start: int) -> int:
        """Return where to start the next time."""
        complete = os.pread(descriptor, os.fstat(descriptor).st_size - start, start).rpartition(b"\n")
        for line in complete[0].splitlines():
            with contextlib.suppress(ValueError, TypeError):
                self._add(*json.loads(line))
        return start + len(complete[0]) + len(complete[1])

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        names, self._names = self._names, {}
        try:
            yield
        finally:
            self._names |= names

    # Hiding them, and putting them back.

    @property
    def longest(self) -> int:
        return max((len(os.fsencode(value)) for value in self._names), default=0)

    def _pattern_for(self, text: str) -> str:
        """Return a pattern for the secrets that the text holds."""
        held = [value for value in self._names if value in text]
        return "|".join(map(re.escape, sorted(held, key=len, reverse=True)))

    def hidden(self, text: str) -> str:
        return re.sub(pattern, _HIDDEN, text) if (pattern := self._pattern_for(text)) else text

    def blanked(self, data: bytes) -> bytes:
        """Keep the length, so that a binary file can still be read."""
        for value in sorted(map(os.fsencode, self._names), key=len, reverse=True):
            data = data.replace(value, b"*" * len(value))
        return data

    def are_in(self, text: str | bytes | bytearray) -> bool:
        if len(text) < _SHORTEST:
            return False
        if isinstance(text, str):
            return any(value in text for value in self._names)
        return any(os.fsencode(value) in text for value in self._names)

    def split(self, text: str) -> list[str]:
        """Return the text in pieces, of which every second is the placeholder for a secret."""
        pieces = re.split(f"({pattern})", text) if (pattern := self._pattern_for(text)) else [text]
        pieces[1::2] = map(self._placeholder, pieces[1::2])
        return pieces

    def _placeholder(self, value: str) -> str:
        names = self._names[value]
        # Of several names for one value, only one may be renewed. The checksum then shows which.
        checksum = f"#{_checksum(value)}" if len(names) > 1 else ""
        return f"{_PLACEHOLDER_START}{','.join(names)}{checksum}]"

    def filled(self, text: str) -> str:
        """Replace placeholders by the values that their names have now."""

        def value(match: re.Match[str]) -> str:
            names = match[1].split(",")
            values = [self._current[name] for name in names if name in self._current]
            if not values:
                self.missing.add(names[0])
                return match[0]
            self.missing.discard(names[0])
            return next((each for each in values if _checksum(each) != match[2]), values[0])

        return re.sub(_PLACEHOLDER, value, text) if _PLACEHOLDER_START in text else text


SECRETS = Secrets()


class Redactor:
    """Hides this process's secrets in text for people."""

    def __init__(self) -> None:
        self.known = SECRETS.refresh().hidden

    def thoroughly(self, text: str) -> str:
        """Also hide whatever looks like a secret, at the price of hiding a little that is none."""
        text = self.known(text)
        for pattern in _BY_THEIR_LOOK:
            text = re.sub(pattern, rf"\1{_HIDDEN}", text)
        return text

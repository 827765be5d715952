"""Read a job file or profile as it looks: every value is text until its setting parses it.

YAML's own typing would turn `12:00:00` into 43200, `no` into false and `0123` into 83.
"""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from hpcjobs.errors import InputError
from hpcjobs.spec.options import Written

MAX_BYTES = 1024 * 1024
# Counted with aliases expanded, so that a small file cannot stand for a huge one.
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 * MAX_BYTES
MAX_MERGE_DEPTH = 20

_PASTED = {"\xa0": "a no-break space; use a plain one", "`": "a Markdown fence; remove it"}
_Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


class Located(str):
    """A value that knows its own line, which in a list or a map is not that of its setting."""

    where = ""


class Entry(NamedTuple):
    key: str
    value: Written
    where: str


class Part(NamedTuple):
    """A stage or a variant."""

    name: str | None
    entries: list[Entry]
    where: str


class JobFile(NamedTuple):
    entries: list[Entry]
    stages: list[Part]
    variants: list[Part]


def read_entries(path: Path) -> list[Entry]:
    return read_job_file(path).entries


def read_job_file(path: Path) -> JobFile:
    root = _compose(path)
    if root is None:
        return JobFile([], [], [])
    reader = _Reader(path)
    pairs = reader.pairs(root, "A job file")
    stages, variants = (pairs.pop(key, (None, None))[1] for key in ("stages", "variants"))
    return JobFile(reader.entries(pairs), reader.stages(stages), reader.variants(variants))


def _compose(path: Path) -> yaml.Node | None:
    text = _read_text(path)
    # What is pasted from a web page or a word processor may look right, and mean something else to YAML.
    if pasted := re.search(r"(?m)^( *\xa0| *[\w-]+:\xa0| *[\w-]+: *[\u201c\u2018]|```)", text):
        line, what = (
            text.count("\n", 0, pasted.start()) + 1,
            _PASTED.get(pasted[0][-1], "a curly quote; use a straight one"),
        )
        raise InputError(f"{path}, line {line}: there is {what}.")
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise InputError(
            f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}. "
            "Indent with spaces, and quote values that hold ':' or '{{'."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: there is a control character; remove it, and save as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a job file; write `key: value` lines.") from None
    return root


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: object) -> None:
        """`_compose` does, which has the text and so can name the line."""


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a job file; is it the right file?")
        return _Decoder(raw).buffer.removeprefix("\ufeff").removesuffix("\0")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _is_null(node: yaml.Node | None) -> bool:
    # `null` and `~` are a word and a folder.
    return node is None or (node.tag == "tag:yaml.org,2002:null" and not node.value)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = self._characters = 0

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def entries(self, pairs: _Pairs) -> list[Entry]:
        return [
            Entry(key, self._value(node, key), self._where(key_node))
            for key, (key_node, node) in pairs.items()
            if not _is_null(node)
        ]

    def stages(self, node: yaml.Node | None) -> list[Part]:
        if node is None or _is_null(node):
            return []
        return [
            Part(name, self.entries(self.pairs(stage, f"Stage {name}")), self._where(key))
            for name, (key, stage) in self.pairs(node, "`stages`").items()
        ]

    def variants(self, node: yaml.Node | None) -> list[Part]:
        if node is None or _is_null(node):
            return []
        if not isinstance(node, yaml.SequenceNode):
            raise InputError(f"{self._where(node)}: `variants` must be a list, like `- {{name: small, gpus: 1}}`.")
        parts = []
        for variant in node.value:
            pairs = self.pairs(variant, "A variant")
            name = self._text(pairs.pop("name")[1]) if "name" in pairs else None
            parts.append(Part(name, self.entries(pairs), self._where(variant)))
        return parts

    def pairs(self, node: yaml.Node, what: str, depth: int = 0) -> _Pairs:
        self._count(node)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._where(node)}: {what} must consist of `key: value` lines.")
        if depth > MAX_MERGE_DEPTH:
            raise InputError(f"{self._where(node)}: `<<` is nested over {MAX_MERGE_DEPTH} deep; write the keys out.")
        merged: _Pairs = {}
        own: _Pairs = {}
        for key_node, value_node in node.value:
            key = self._text(key_node)
            if key_node.tag == "tag:yaml.org,2002:merge":
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    merged = self.pairs(source, "What `<<` merges", depth + 1) | merged
            elif key in own:
                raise InputError(f"{self._where(key_node)}: {key!r} is set twice; remove one.")
            else:
                own[key] = (key_node, value_node)
        return merged | own

    def _value(self, node: yaml.Node, setting: str) -> Written:
        if isinstance(node, yaml.SequenceNode):
            return [self._text(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            self._check_commas(node, has_switches=setting == "sbatch")
            return {key: self._text(item) for key, (_, item) in self.pairs(node, "It").items()}
        return self._text(node)

    def _check_commas(self, node: yaml.MappingNode, has_switches: bool) -> None:
        """To YAML, `{TAGS: a,b}` is TAGS with the value a, and b with none."""
        for (key, value), (rest, nothing) in itertools.pairwise(node.value if node.flow_style else ()):
            is_bare = ":" not in nothing.start_mark.buffer[rest.end_mark.pointer : nothing.start_mark.pointer]
            is_joined = rest.start_mark.pointer == value.end_mark.pointer + 1
            if is_bare and (is_joined or not has_switches):
                raise InputError(
                    f"{self._where(rest)}: a comma ends the value of {self._text(key)}; put the whole value in quotes."
                )

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise InputError(
                f"{self._where(node)}: expected a single value; put it in quotes if it holds ':', '[' or '{{{{'."
            )
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise InputError(f"{self._where(node)}: YAML takes {node.tag} for a tag; put the value in quotes.")
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in set(node.value)):
            raise InputError(f"{self._where(node)}: a value holds a NUL or half a character; remove it.")
        self._count(node, len(node.value))
        text = Located(node.value)
        text.where = self._where(node)
        return text

    def _count(self, node: yaml.Node, characters: int = 0) -> None:
        self._values += 1
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise InputError(
                f"{self._where(node)}: with its aliases expanded, the file has over {MAX_VALUES} values or "
                f"{MAX_CHARACTERS >> 20} MiB; move the bulk to a file that the script reads."
            )

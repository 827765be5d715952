"""Read a job file or profile as it looks: every value is text until its setting parses it.

YAML's own typing would turn `12:00:00` into 43200, `no` into false and `0123` into 83.
"""

import codecs
from pathlib import Path
from typing import NamedTuple

import yaml

from hpcjobs.errors import InputError
from hpcjobs.spec.options import Written

MAX_BYTES = 1024 * 1024


class Entry(NamedTuple):
    key: str
    value: Written
    where: str


def read_entries(path: Path) -> list[Entry]:
    try:
        root = yaml.compose(_read_text(path), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise InputError(
            f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}. "
            "Indent with spaces, and quote values that hold ':' or '{{'."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not YAML that a job file can hold; write `key: value` lines.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must consist of `key: value` lines.")
    return [
        Entry(key, _value(path, node), _where(path, key_node))
        for key, (key_node, node) in _pairs(path, root).items()
        if not _is_null(node)
    ]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a job file; is it the right file?")
        return raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _where(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _pairs(path: Path, node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    pairs = {}
    for key_node, value_node in node.value:
        key = _text(path, key_node)
        if key in pairs:
            raise InputError(f"{_where(path, key_node)}: {key!r} is set twice; remove one.")
        pairs[key] = (key_node, value_node)
    return pairs


def _value(path: Path, node: yaml.Node) -> Written:
    if isinstance(node, yaml.SequenceNode):
        return [_text(path, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key: _text(path, item) for key, (_, item) in _pairs(path, node).items()}
    return _text(path, node)


def _text(path: Path, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(
            f"{_where(path, node)}: expected a single value; put it in quotes if it holds ':', '[' or '{{{{'."
        )
    if "\0" in node.value:
        raise InputError(f"{_where(path, node)}: a value holds a NUL character; remove it.")
    return str(node.value)

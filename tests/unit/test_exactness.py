"""Most reasons are met only in rare runs, where a name that is missing would raise."""

import ast
import string

from hpcjobs.runs.exactness import Reason
from support.user import ROOT

CALLS = [
    (path.name, node)
    for path in ROOT.glob("hpcjobs/**/*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call)
]


def test_each_reason_is_given_the_names_that_its_message_uses():
    checked = set()
    for _, call in CALLS:
        for part in (*call.args[:1], getattr(call.func, "value", None)):
            if isinstance(part, ast.Attribute) and ast.unparse(part.value) == "Reason":
                row = Reason[part.attr].value
                used = {name for _, name, _, _ in string.Formatter().parse(row.message + row.fix) if name}
                assert {each.arg for each in call.keywords} == used, part.attr
                checked.add(part.attr)
    for reason in (each for each in Reason if each.name not in checked):  # a resume's checks give these by their names
        assert reason.text(name="x")


def test_only_the_table_lowers_exactness():
    lowering = {name for name, call in CALLS if {"inexact", "unverified"} & {each.arg for each in call.keywords}}
    assert lowering == {"exactness.py", "rank.py", "rerun.py"}  # the last two pass on what the table has said

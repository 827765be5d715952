"""The table of patches and private names is true, and complete."""

import ast
import hashlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
from functools import cache

import pytest

from hpcjobs.libraries import internals
from hpcjobs.libraries.patching import assign
from support.user import ROOT, with_transformers

OF_PYTHON = {"_asdict", "_fields", "_replace", "_exit", "_current_frames", "_SimpleCData", "_abc_", "_struct"}
OF_PYTHON |= {"_io", "_signal", "_NormalAccessor"}
APART = ("transformers", "tokenizers")
KEYS_IN_DATA = {"_step", "_target_", "_per_second", "_preparation_time"}  # of wandb, Hydra and the Trainer's logs


@pytest.mark.parametrize("package", [package for package in internals.TABLE if package not in ("deepspeed", *APART)])
def test_the_installed_libraries_have_every_name(package):
    pytest.importorskip(package)
    assert internals.mismatch(package) is None


@pytest.mark.parametrize("major", [4, 5])
def test_transformers_has_every_name(major):
    command = [sys.executable, "-m", "hpcjobs.libraries.internals", *APART]
    said = subprocess.check_output(command, env=os.environ | with_transformers(major), text=True)
    assert said.split() == ["checked", "transformers:", "checked", "tokenizers:"]


@cache
def nodes():
    return [node for path in ROOT.glob("hpcjobs/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]


def test_every_private_name_that_is_not_ours_is_listed():
    def is_self(node):
        return isinstance(node, ast.Name) and node.id == "self"

    ours = {node.name for node in nodes() if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for node in nodes() if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes() if isinstance(node, ast.Attribute)]
    ours |= {node.attr for node in attributes if is_self(node.value) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes}
    for node in nodes():  # getattr(x, "_name"), and tuples of such names
        if isinstance(node, ast.Tuple | ast.Call):
            items = node.elts if isinstance(node, ast.Tuple) else node.args
            used |= {item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)}
    listed = {
        name for rows in internals.TABLE.values() for row in rows for name in re.findall(r"\w+", " ".join(row[:4]))
    }
    private = {name for name in used if re.fullmatch(r"_[A-Za-z]\w+", name)}
    assert len(private & listed) > 50 and private - ours - listed - OF_PYTHON - KEYS_IN_DATA == set()


def test_an_unlisted_patch_is_refused():
    import lightning

    with pytest.raises(AssertionError, match="does not list it"):
        assign(lightning.Trainer, "print", None)


# Of the source in Lightning 2.2 and 2.6. On a new one, compare the method with `reenter`, and then add it here.
COPIED_LOOPS = {
    "Trainer._run_stage": ("b30d2895", "159abdfc"),
    "loops.fit_loop._FitLoop.run": ("c997d919", "93956bf2"),
    "loops.training_epoch_loop._TrainingEpochLoop.run": ("8860444e", "f225cc90"),
}


@pytest.mark.parametrize("method", COPIED_LOOPS)
def test_the_loops_that_a_resume_copies_are_unchanged(method):
    source = textwrap.dedent(inspect.getsource(internals.resolve("lightning.pytorch", method)))
    code = ast.unparse(ast.parse(source))
    assert hashlib.sha256(code.encode()).hexdigest()[:8] in COPIED_LOOPS[method]

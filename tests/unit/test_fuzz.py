"""Whatever our parsers are given, they answer or refuse; and inputs past a limit are refused quickly."""

import contextlib
import io
import json
import resource
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcjobs import files
from hpcjobs.control.plan import plan
from hpcjobs.data.tar_index import index_of
from hpcjobs.errors import InputError
from hpcjobs.runs.event_types import REQUIRED
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.logs.reading import LogFile
from hpcjobs.schedulers.slurm import _ACCOUNTED, parse_accounting, parse_jobs
from hpcjobs.schedulers.slurm_commands import parse_allocated, parse_duration, parse_node_kinds
from hpcjobs.spec.options import OPTIONS
from hpcjobs.spec.resources import NodeKind
from hpcjobs.status.run_status import Summary

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def soup(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=25).map("".join)


@given(
    soup(
        "|", "|", "\n", "7", "9" * 30, "²", "RUNNING", "gpu:", "a100:", "*", "+", ":", "-", ",", "TRES=", "node=0", " "
    )
)
def test_noise_in_slurms_output_hides_no_good_line(text):
    assert all(job_id.isdecimal() for _, job_id in parse_jobs(text))
    kinds = parse_node_kinds(f"{text}\nbatch*|3|32|64000|1-00:00:00|gpu:a100:4(S:0)")
    assert kinds[-1] == NodeKind(32, 64000, 4, ("a100",), 86400, 3, "batch", True)
    row = dict.fromkeys(_ACCOUNTED, "") | {"JobIDRaw": "41", "WorkDir": "/runs/ours"}
    assert parse_accounting(f"{text}\n{'|'.join(row.values())}", {("ours", "41")}) == [row]
    assert parse_allocated(f"TRES=cpu=8,node=2 {text}").count == 2
    assert parse_duration(text) is None or ":" in text


_NAMES = sorted({name for fields in REQUIRED.values() for name in fields} | {"attempt", "format"})
_VALUES = st.sampled_from([None, 0, 3, -1, 1e300, True, "", "preempted", "failed", [], ["n1"], {}])
_EVENTS = st.fixed_dictionaries(
    {"event": st.sampled_from([*REQUIRED, 5]), "time": _VALUES}, optional=dict.fromkeys(_NAMES, _VALUES)
)


@given(st.lists(_EVENTS.map(json.dumps) | st.text(max_size=9), max_size=8), st.integers(0, 200))
def test_events(lines, cut):
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        files.write_text(run.events / "torn.jsonl", "\n".join(lines)[: -cut or None])
        whole = {"event": "ended", "time": 0, "life": 0, "state": "completed", "reason": "whole"}
        files.write_text(run.events / "whole.jsonl", json.dumps(whole))
        history = History.of(run)
        assert Summary.of(history).attempts == len(history.attempts) and history.ending and whole in history.events


@in_one_folder
@given(
    soup(
        *(f"\n{key}: " for key in (*OPTIONS, "stages", "variants")),
        "[",
        "]",
        "{a: 1}",
        "- ",
        "\n  ",
        "a",
        "1",
        "&x ",
        "*x",
        "'",
        "\t",
        "{{ a }}",
        "\0",
        "<<: ",
    )
)
def test_job_files(text):
    Path("job.yaml").write_text(f"script: train.py\n{text}")
    try:
        plans = plan("job.yaml", {}, [], [], local=True)
    except InputError as error:
        assert len(str(error).split()) > 3 and "Traceback" not in str(error)
    else:
        assert plans and all(planned.script.count("#SBATCH --nodes") == 1 for planned in plans)


@given(st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), max_size=3), st.integers(0, 4000), st.booleans())
def test_shards_and_their_indexes(damage, length, of_the_index):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in ("a.cls", "a.txt", "b.cls"):
            (member := tarfile.TarInfo(name)).size = 2
            archive.addfile(member, io.BytesIO(b"42"))
    with tempfile.TemporaryDirectory() as folder:
        (shard := Path(folder, "shard.tar")).write_bytes(packed.getvalue())
        cache = Path(folder, "cache")
        if of_the_index:
            index_of(str(shard), cache)
        target = next(cache.iterdir()) if of_the_index else shard
        content = bytearray(target.read_bytes())
        for place, value in damage:
            content[place % len(content)] = value
        target.write_bytes(content if damage else content[:length])
        with contextlib.suppress(*[] if of_the_index else [InputError]):
            keys = list(index_of(str(shard), cache).keys)
            assert keys == ["a", "b"] or (not of_the_index and not shard.read_bytes()[2048:2560].strip(b"\0"))


@given(st.lists(st.text("ab é", max_size=20), max_size=12), st.integers(1, 9), st.text("ab", max_size=3))
def test_a_log_reads_the_same_from_either_end(lines, block, unfinished):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text("".join(f"{line}\n" for line in lines) + unfinished)
        forwards, backwards = LogFile(Path(file.name), block), LogFile(Path(file.name), block)
        backwards.skip_to_end()
        assert [line.text for line in forwards.new_lines()] == lines
        assert [line.text for line in backwards.lines_passed()] == lines[::-1] and not list(backwards.new_lines())


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "hpcjobs", "submit", "--local", *arguments]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("#" * 2_000_000, "over 1 MiB"),
        ("args: " + "[" * 100_000, "nested too deeply"),
        ("variants:\n- &a {args: [" + "x, " * 5000 + "]}\n" + "- *a\n" * 900, "with its aliases expanded"),
        (
            "variants:\n- &a0 {gpus: 1}\n" + "".join(f"- &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(19)),
            "aliases",
        ),
        (
            "params:\n  p0: xx\n" + "".join(f"  p{n + 1}: '{{{{ p{n} }}}}{{{{ p{n} }}}}'\n" for n in range(60)),
            "grows to over",
        ),
        ("variants: [" + "{}, " * 1001 + "]", "1001 runs, and one submit takes 1000"),
    ],
    ids=["size", "nesting", "aliases", "merges", "placeholders", "runs"],
)
def test_limits(job, words):
    Path("job.yaml").write_text(f"script: train.py\n{job}")
    result = capped("job.yaml")
    assert result.returncode == 2 and words in result.stderr and result.stderr.count("\n") == 1


def test_too_much_code_is_refused_before_it_is_read():
    with open("generated.py", "w") as file:
        file.truncate(1 << 40)
    assert "too much for a snapshot" in capped("train.py").stderr and not list(Path("home/runs").iterdir())

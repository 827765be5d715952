import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcjobs import words
from hpcjobs.spec import values


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (values.walltime, "12:00:00", 43200),
        (values.walltime, "2-00:00:00", 172800),
        (values.walltime, "1-12", 129600),
        (values.walltime, "0-03:00", 10800),
        (values.walltime, "90m", 5400),
        (values.walltime, "1h 30min", 5400),
        (values.walltime, "1.5h", 5400),
        (values.walltime, "30", 1800),
        (values.megabytes, "64 GB", 65536),
        (values.megabytes, "500M", 500),
        (values.megabytes, "4000", 4000),
        (values.megabytes, "0", 0),
        (values.gpus, "4", (4, None)),
        (values.gpus, "a100:2", (2, "a100")),
        (values.interval, "50steps", (50, None)),
        (values.interval, "10m", (None, 600)),
        (values.interval, "auto", (None, None)),
    ],
)
def test_values_mean_what_they_look_like(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (values.walltime, "12:00", "write 12:00:00"),
        (values.walltime, "30s", "at least one minute"),
        (values.walltime, "soon", "90m"),
        (values.megabytes, "64", "give a unit"),
        (values.gpus, "four", "like 4"),
        (values.interval, "50", "50steps"),
        (values.interval, "0steps", "50steps"),
        (values.path, "$NOT_SET_ANYWHERE/x", "export it"),
    ],
)
def test_doubtful_values_are_refused_with_the_fix(parse, text, advice):
    with pytest.raises(ValueError, match=advice):
        parse(text)


def test_a_size_has_no_exponent():
    assert [words.size(count) for count in (999, 1023700, 1 << 30)] == ["999 B", "0.976 MiB", "1 GiB"]


@given(st.integers(60, 9999 * 86400))
def test_a_time_limit_survives_formatting(seconds):
    assert values.walltime(values.format_walltime(seconds)) == seconds


@given(st.text("0123456789:-. hmsdGMBtep²٣", max_size=14))
def test_parsers_give_a_value_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert values.walltime(text) >= 60
    with contextlib.suppress(ValueError):
        assert values.megabytes(text) >= 0
    with contextlib.suppress(ValueError):
        assert any(values.interval(text))

"""Parsers from the text that people write to the values that they mean.

Each raises ValueError with the rest of a sentence that begins with the setting's name.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from hpcjobs.debug import ignoring
from hpcjobs.spec import expansion

T = TypeVar("T")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNIT = r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"


class Gpus(NamedTuple):
    number: int
    model: str | None


class Interval(NamedTuple):
    """How often to checkpoint. With neither field set, the run chooses."""

    steps: int | None = None
    seconds: float | None = None


def line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"must be one line of text without control characters, not {text!r}")
    return text


def prose(text: str) -> str:
    """A line that only people read may hold what `isprintable` refuses, such as a joined emoji or a no-break space."""
    line("".join(" " if unicodedata.category(char) == "Zs" or char in "\u200c\u200d" else char for char in text))
    return text


def whole_number(least: int, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or not least <= int(text) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return text.lower()

    return parse


def boolean(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise ValueError(f"must be true or false, not {text!r}")


def path(text: str) -> str:
    return expansion.in_a_path(line(text))


def gpus(text: str) -> Gpus:
    match = re.fullmatch(r"(?:([\w.-]+):)?([0-9]{1,3})", text.strip())
    if match is None:
        raise ValueError(f"must be a count for each node, like 4 or a100:4, not {text!r}")
    return Gpus(int(match[2]), match[1])


def megabytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*(?:([MGT])(?:i?B)?)?", text.strip(), re.IGNORECASE)
    if match is None:
        raise ValueError(f"must be a size like 64G or 500M, not {text!r}")
    size = float(match[1]) * 1024 ** "MGT".index((match[2] or "M").upper())
    # To Slurm 0 is all of a node's memory, and a bare 64 is megabytes where people mean gigabytes.
    if 0 < size < (1 if match[2] else 1024):
        raise ValueError(f"{text!r} is only {size:g} MB; give a unit, like 64G")
    return round(size)


def _with_units(text: str) -> float | None:
    if len(text) > 40 or not re.fullmatch(f"(?:{_UNIT})+", text, re.ASCII):
        return None
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_UNIT, text))


def walltime(text: str) -> int:
    """Return the length of one allocation in seconds."""
    text = text.strip().lower()
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise ValueError(
            f"{text!r} is ambiguous, as Slurm reads it as minutes and seconds; "
            f"write {text}:00 for hours and minutes, or use a unit like 90m"
        )
    # After days, Slurm reads hours, and then minutes and seconds if there are any.
    whole = text + ":00" * (2 - text.count(":")) if "-" in text else text
    if clock := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5]?[0-9]):([0-5]?[0-9])", whole):
        days, hours, minutes, rest = (int(part) for part in clock.groups(default="0"))
        seconds: float | None = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        seconds = _with_units(f"{text}m" if text.isdecimal() else text)
    if seconds is None:
        raise ValueError(f"must look like 12:00:00, 2-00:00:00, 90m or 12h, not {text!r}")
    if seconds < 60:
        raise ValueError(f"must be at least one minute, Slurm's shortest limit, not {text!r}")
    return round(seconds)


def duration(text: str) -> float:
    """Return the seconds in a time with a unit, or on a clock."""
    with ignoring(ValueError):
        if seconds := walltime(text) if ":" in text or "-" in text else _with_units(text.strip().lower()):
            return seconds
    raise ValueError(f"must be a time like 90s, 10m, 12h or 30d, not {text!r}")


def positive_number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}(e-?[0-9])?", text.strip()) or not float(text):
        raise ValueError(f"must be a number above 0, not {text!r}")
    return float(text)


def hang_timeout(text: str) -> str:
    word = text.strip().lower()
    if word not in ("auto", "off") and not _with_units(word):
        raise ValueError(f"must be auto, off, or a time like 90s or 10m, not {text!r}")
    return word


def format_walltime(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def interval(text: str) -> Interval:
    text = text.strip().lower()
    if text == "auto":
        return Interval()
    if steps := re.fullmatch(r"([1-9][0-9]{0,11})\s*steps?", text):
        return Interval(steps=int(steps[1]))
    if seconds := _with_units(text):
        return Interval(seconds=seconds)
    raise ValueError(f"must be auto, a time like 10m, or a count like 50steps, not {text!r}")


def interval_or_off(text: str) -> str:
    try:
        return or_off(interval_text)(text) or "off"
    except ValueError:
        raise ValueError(f"must be auto, off, a time like 30s, or a count like 10steps, not {text!r}") from None


def or_off(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if text.strip().lower() in ("off", "false", "no") else parse(text)


def objective(text: str) -> str:
    metric, _, direction = line(text).strip().rpartition(":")
    metric, direction = metric.strip(), direction.strip().lower()
    if not metric or direction not in ("min", "max"):
        raise ValueError(f"needs a metric and a direction, like val/loss:min or val/acc:max, not {text!r}")
    return f"{metric}:{direction}"


def rungs(text: str) -> list[float]:
    """Return steps, or shares of a run's length, which are below 1."""
    parts = [part.strip() for part in text.split(",")]
    found: list[float] = []
    if all(re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?\s*%", part) for part in parts):
        found = [float(part[:-1]) / 100 for part in parts]
    elif all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts):
        found = list(map(int, parts))
    if not found or found[0] == 0 or found != sorted(set(found)):
        raise ValueError(f"must be rising steps like 500,1500, or rising shares like 10%,30%, not {text!r}")
    return found


def rungs_text(written: str | list[str]) -> str:
    rungs(text := written if isinstance(written, str) else ",".join(written))
    return text


def interval_text(text: str) -> str:
    interval(text)
    return text

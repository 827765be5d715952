"""The debug log. With HPCJOBS_DEBUG=1 it goes to stderr, through the logger `hpcjobs`."""

import contextlib
import functools
import os
from types import TracebackType
from typing import Any

from hpcjobs.redaction import Redactor


@functools.cache
def _logger() -> Any:
    import logging  # every command would otherwise pay for the import

    logger, handler = logging.getLogger("hpcjobs"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s hpcjobs[%(process)d] debug: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    return logger


def debug(message: str, *arguments: object) -> None:
    if os.environ.get("HPCJOBS_DEBUG", "0") not in ("", "0"):
        _logger().debug("%s", Redactor().known(message % arguments))


class ignoring(contextlib.suppress):
    """`contextlib.suppress`, with a line in the debug log for what it swallows."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if is_ignored := bool(super().__exit__(kind, error, trace)):
            assert trace is not None
            debug("ignored at %s:%d: %r", trace.tb_frame.f_code.co_filename, trace.tb_lineno, error)
        return is_ignored

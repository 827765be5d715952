"""Imported last by the process that attempts are forked from. A launcher does the same, and it saves each a second."""

import gc

from hpcjobs.training.script_files import wrappers

wrappers.install()
gc.freeze()

"""The entry point of a rank that is spawned afresh rather than forked."""

import sys

from hpcjobs.training.assignment import Assignment
from hpcjobs.training.script import run_rank

sys.exit(run_rank(Assignment.from_json(sys.argv[1])))

"""The entry point of a rank that is spawned afresh rather than forked."""

import sys

from hpcjobs.node.rank_config import RankConfig
from hpcjobs.training.run_script import run_rank

sys.exit(run_rank(RankConfig.from_json(sys.argv[1])))

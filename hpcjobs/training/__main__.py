"""The entry point of a rank that is spawned afresh rather than forked."""

import importlib
import json
import sys

from hpcjobs.node.rank_config import RankConfig
from hpcjobs.training.run_script import run_rank

if "board" in json.loads(sys.argv[1]):  # from a launcher of the first release
    importlib.import_module("hpcjobs.training.torch_setup")
sys.exit(run_rank(RankConfig.from_json(sys.argv[1])))

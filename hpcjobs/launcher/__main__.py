import sys
from pathlib import Path

from hpcjobs.launcher.launcher import Launcher
from hpcjobs.runs.folder import RunFolder
from hpcjobs.training.run_script import run_rank

# Only a forked rank returns from `serve`. It runs from here, with nothing of the launcher's left on
# its stack, and then shuts down as any interpreter does.
config = Launcher(RunFolder(Path(sys.argv[1])), nodes=int(sys.argv[2]), ranks_per_node=int(sys.argv[3])).serve()
sys.exit(run_rank(config))

import sys
from pathlib import Path

from hpcjobs.launcher.launcher import Launcher
from hpcjobs.runs.folder import RunFolder
from hpcjobs.training.run_script import run_rank

if sys.argv[1] == "--serve":
    from hpcjobs.launcher.fork_server import await_request

    known_devices = await_request(RunFolder(Path(sys.argv[2])), int(sys.argv[3]))
else:
    known_devices = None
launcher = Launcher(RunFolder(Path(sys.argv[1])), nodes=int(sys.argv[2]), ranks_per_node=int(sys.argv[3]))
# Only a forked rank returns from `serve`. It runs from here, with nothing of the launcher's left on
# its stack, and then shuts down as any interpreter does.
sys.exit(run_rank(launcher.serve(known_devices)))

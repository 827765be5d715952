import sys
from pathlib import Path

from hpcjobs.supervisor.signals import Signals

# Before the slower imports: a signal's default action would end us without a word.
signals = Signals()

from hpcjobs.runs.folder import RunFolder  # noqa: E402
from hpcjobs.supervisor.nodes.watchdog import watch_over  # noqa: E402
from hpcjobs.supervisor.supervisor import Supervisor  # noqa: E402

if "--watchdog" in sys.argv[2:]:
    sys.exit(watch_over(RunFolder(Path(sys.argv[1])), signals))
supervisor = Supervisor(RunFolder(Path(sys.argv[1])), signals)
sys.exit(supervisor.before_setup() if "--before-setup" in sys.argv[2:] else supervisor.supervise())

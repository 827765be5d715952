import sys
from pathlib import Path

from hpcjobs.supervisor.signals import Signals

# Before the slower imports: a signal's default action would end us without a word.
signals = Signals()

from hpcjobs import package  # noqa: E402
from hpcjobs.runs.folder import RunFolder  # noqa: E402

run = RunFolder(Path(sys.argv[1]))
run.look_again()
if run.spec_file.exists() and "--before-setup" not in sys.argv[2:]:
    package.import_from_copy(run.package_copies, run.path / run.package_copies.name)

from hpcjobs.supervisor.own_job import OwnJobSupervisor  # noqa: E402
from hpcjobs.supervisor.watchdog import watch_over  # noqa: E402

if "--watchdog" in sys.argv[2:]:
    sys.exit(watch_over(run, signals))
if run.is_a_worker and "--before-setup" not in sys.argv[2:]:
    from hpcjobs.supervisor.shared_job import SharedJob

    sys.exit(SharedJob(run, signals).work())
supervisor = OwnJobSupervisor(run, signals)
sys.exit(supervisor.before_setup() if "--before-setup" in sys.argv[2:] else supervisor.supervise())

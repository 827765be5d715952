"""Only a rank that was started by a launcher of the first release imports this, after an upgrade in mid-job.

That launcher's modules do not fit the installed ones. Once it is gone, its supervisor starts a current one.
"""

import os
import signal

os.kill(os.getppid(), signal.SIGKILL)
os._exit(1)

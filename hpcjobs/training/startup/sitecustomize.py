"""Python runs this as it starts, in each process that a rank's script starts. See `../children.py`."""

import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
try:
    from hpcjobs.training.child_hooks import watch_this_child
except Exception:  # another environment's Python, of any version
    pass
else:
    watch_this_child()

# This file hides the environment's own. If there is none, `site` takes the ImportError as it does without us.
del sys.modules["sitecustomize"]
__import__("sitecustomize")

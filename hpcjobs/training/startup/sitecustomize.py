"""Python runs this as it starts, in each process that a job's shell or script starts. See `../at_start.py`.

It may be another environment's Python, of any version, which has no hpcjobs or another.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

# This file hides the environment's own, which runs first.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this
finally:
    sys.path.insert(0, _ROOT)
    try:
        __import__("hpcjobs")
        from hpcjobs.training.at_start import at_start
    except Exception:
        pass
    else:
        del sys.path[0]
        _ROOT = ""
        at_start()
    if _ROOT:
        sys.path.remove(_ROOT)

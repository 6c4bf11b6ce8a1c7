"""Starts elbowroom's in-job hooks, then runs the sitecustomize that this one hides, if there is one.

The library puts this folder on PYTHONPATH as each Python starts. Any Python may import this file, even Python 2.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_first, _, _own = os.environ.get("PYTHONPATH", "").partition(":")
if _first == os.environ.get("ELBOWROOM_BOOT"):  # the job must find the variable as it left it
    del os.environ["PYTHONPATH"]
    if _own:
        os.environ["PYTHONPATH"] = _own

try:
    if sys.hexversion >= 0x03060000 and "_elbowroom_injob" not in sys.modules:
        _package = type(sys)("_elbowroom_injob")
        _package.__path__ = [os.path.dirname(_here)]
        sys.modules[_package.__name__] = _package
        __import__("_elbowroom_injob.startup", fromlist=["start"]).start()
except Exception:
    pass

sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry or ".") != _here]
if __name__ == "sitecustomize":
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this)

"""Keeps training jobs alive when a disk, /dev/shm or RAM fills up, and says what really happened.

Importing this package changes nothing and loads nothing else: the public names are fetched on first use.
"""

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of this import

__version__ = "0.3.0"
__all__ = ["ElbowroomError", "Guard", "Verdict", "explain", "guard"]

if TYPE_CHECKING:
    from elbowroom.diagnosis.logs import explain
    from elbowroom.diagnosis.verdict import Verdict
    from elbowroom.errors import ElbowroomError
    from elbowroom.inprocess import Guard, guard
else:
    _HOMES = {
        "ElbowroomError": "errors",
        "Verdict": "diagnosis.verdict",
        "explain": "diagnosis.logs",
        **dict.fromkeys(["Guard", "guard", "load_ipython_extension", "unload_ipython_extension"], "inprocess"),
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'elbowroom' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"elbowroom.{_HOMES[name]}"), name)

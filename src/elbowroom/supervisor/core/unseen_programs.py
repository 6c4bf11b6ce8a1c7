"""The job's programs that the library cannot see into. To them a spilled or lifted file is a link to copy."""

import os
import threading

from elbowroom.protocol.events import Event

_HARMLESS = {"wandb-core"}  # runs beside the whole job, and reads what it uploads through the links
_LEAST_PRUNED = 256


class UnseenPrograms:
    """Keeps the unseen programs that may still be running. Any thread may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: dict[int, str] = {}  # by pid
        self._prune_at = _LEAST_PRUNED

    def start(self, event: Event) -> str | None:
        """The program's name, if it may copy links."""
        name = os.path.basename(event.path)
        if name in _HARMLESS:
            return None
        with self._lock:
            if event.other.isdecimal() and (pid := int(event.other)):
                self._started[pid] = name
            if len(self._started) > self._prune_at:
                self._started = {pid: other for pid, other in self._started.items() if _parent(pid) is not None}
                self._prune_at = _LEAST_PRUNED + 2 * len(self._started)
        return name

    def running_beside(self, writer: int) -> str | None:
        """The name of one that is still running. A launcher above the process `writer`, such as uv, only waits."""
        with self._lock:
            ancestor = writer
            while self._started and ancestor:
                self._started.pop(ancestor, None)
                ancestor = _parent(ancestor) or 0
            for pid, name in list(self._started.items()):
                if _parent(pid) is not None:
                    return name
                del self._started[pid]
        return None


def _parent(pid: int) -> int | None:
    """None once the process has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else int(parent)

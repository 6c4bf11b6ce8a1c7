"""Whether a remedy would act if its flag were given, by its own objections. Advice asks this before it names a flag."""

import contextlib
import heapq
import os

from elbowroom.limits.procfs import DELETED
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.objections import Objections

_MOST_ASKED = 50


def would_spill(run: Run, objections: Objections, mount: str, need_bytes: float, held_path: str = "") -> bool:
    """Whether it would move the held file, or `need_bytes` of others."""
    largest = heapq.nlargest(_MOST_ASKED, run.files.all(mount), key=lambda file: file.disk_bytes)

    def may_move(path: str) -> bool:
        with contextlib.suppress(OSError):
            status, is_held = os.lstat(path), path == held_path
            is_pinned = is_held and run.processes.mappers(status.st_dev, status.st_ino)
            return not (is_pinned or objections.against_moving(path, status, is_held=is_held))
        return False

    def look() -> bool:
        if held_path.endswith(DELETED):
            if not run.has_other_paths:
                return True
        elif held_path and may_move(held_path):
            return True
        freed_bytes = 0
        for file in largest:
            freed_bytes += file.disk_bytes if may_move(file.path) else 0
            if freed_bytes >= max(1, need_bytes):
                return True
        return False

    with contextlib.suppress(OSError):
        return run.loop.on_mount(mount, look)
    return False

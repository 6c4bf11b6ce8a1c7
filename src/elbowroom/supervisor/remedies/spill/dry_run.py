"""A dry run of `--spill`, so that it is advised only where it would help."""

import heapq
import os

from elbowroom.limits.procfs import DELETED
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.objections import Objections

_MOST_TRIED = 50  # if none of so many files may move, it is the same with the rest


def would_spill(run: Run, objections: Objections, mount: str, need_bytes: float, held_path: str = "") -> bool:
    """Whether it would move the held file, or `need_bytes` of others."""
    largest = heapq.nlargest(_MOST_TRIED, run.files.all(mount), key=lambda file: file.disk_bytes)

    def may_move(path: str) -> bool:
        is_held = path == held_path
        try:
            status = os.lstat(path)
            is_mapped = is_held and run.processes.mappers(status.st_dev, status.st_ino)
            return not (is_mapped or objections.against_moving(path, status, is_held=is_held))
        except OSError:
            return False

    def would_free_enough() -> bool:
        if held_path.endswith(DELETED):
            if not run.has_other_paths:
                return True
        elif held_path and may_move(held_path):
            return True
        freed_bytes = 0
        for file in largest:
            if may_move(file.path):
                freed_bytes += file.disk_bytes
            if freed_bytes >= max(1, need_bytes):
                return True
        return False

    try:
        return run.loop.on_mount(mount, would_free_enough)
    except OSError:
        return False

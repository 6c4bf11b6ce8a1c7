"""How much of /dev/shm the job's segments were sized for and have not touched. native/shm/promises.c counts on it."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from functools import partial

from elbowroom.limits.mounts import SHM, room_at
from elbowroom.limits.procfs import DELETED, mapped_files, open_files


def untouched_bytes(paths: Iterable[str], pids: Iterable[int]) -> int:
    """The sum over what has one of these names, and what one of these processes has open or mapped."""
    device, free_bytes = os.stat(SHM).st_dev, room_at(SHM).free_bytes
    by_inode: dict[int, int] = {}
    # No link is followed, and no descriptor that leads elsewhere, since a stat there could hang.
    stat_calls: list[Callable[[], os.stat_result]] = [partial(os.lstat, path) for path in paths]
    for pid in pids:
        for mapped in mapped_files(pid, f" {SHM}/"):
            if mapped.path.endswith(DELETED):  # all of it counts, unless a name or a descriptor tells better
                by_inode[mapped.inode] = mapped.length_bytes
        stat_calls += [file.stat for file in open_files(pid) if file.target.startswith(f"{SHM}/")]
    for stat_call in stat_calls:
        with contextlib.suppress(OSError):
            status = stat_call()
            if status.st_dev == device and stat.S_ISREG(status.st_mode):
                by_inode[status.st_ino] = max(0, status.st_size - status.st_blocks * 512)
    # What is sized beyond all the room, as LMDB's file can be, was promised nothing.
    return sum(size_bytes for size_bytes in by_inode.values() if size_bytes <= free_bytes)

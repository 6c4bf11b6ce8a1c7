"""Decides when a new shared segment goes to a disk, where the kernel can page it out, rather than to RAM.

Shared memory cannot be moved later, and a shared mapping of a disk file cannot be pinned, as NCCL and torch's
checkpoint staging pin theirs. So only a loader's batch goes there early, since that is pinned by copying it. Any other
segment goes there only if it fits neither /dev/shm nor RAM."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.limits.mounts import room_at
from elbowroom.protocol.shared_state import UNLIMITED
from elbowroom.units import GIB, MIB

if TYPE_CHECKING:
    from elbowroom.limits.memory import MemoryReading
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.memory.overflow import Overflow

# A segment stays in RAM if this many more of its size would fit: other workers are making such batches at the same
# time, and each holds the samples and a private copy before it asks for a segment.
_SPARE_SEGMENTS = 4
_SMALLEST_BYTES = MIB // 4  # not worth a file, and most likely a lock or a counter
_SHARED_SHARE = 0.75  # of the limit: what segments may take, once all private memory that is not in use has made way
_LEFT_ON_DISK = 0.05
_DISK_CHECK_S = 2.0
_WASTED_SHARE = 1 / 64  # of the memory that is left: the most that segments may take before they are touched


class SegmentSpill:
    """Keeps the job's budget for segments up to date, and chooses the folder for one that exceeds it."""

    def __init__(
        self, run: Run, read: Callable[[], MemoryReading], is_worker: Callable[[int], bool], overflow: Overflow
    ) -> None:
        self._overflow = overflow
        self._run, self._read, self._is_worker = run, read, is_worker
        self._usable: dict[str, int] = {}  # bytes by folder, the best first
        self._checked = -math.inf

    def refresh(self, reading: MemoryReading, now: float) -> None:
        run = self._run
        run.shared.shm_commit_bytes = min(GIB, int(reading.headroom_bytes * _WASTED_SHARE))
        if run.options.spill and not run.options.observe and now - self._checked >= _DISK_CHECK_S:
            self._checked, self._usable = now, self._find_disks()
        self._set_budget(reading)

    def stop(self) -> None:
        self._usable = {}
        self._run.shared.shm_budget = UNLIMITED

    def _set_budget(self, reading: MemoryReading) -> None:
        """Sets how many bytes of tensors the job may make before it has to ask."""
        budget_bytes = UNLIMITED
        if self._usable:
            budget_bytes = reading.headroom_bytes // (_SPARE_SEGMENTS + 1)
        elif self._overflow.has_moved:
            budget_bytes = max(0, _room_for_segments(reading)) // (_SPARE_SEGMENTS + 1)
        self._run.shared.shm_budget = budget_bytes

    def _find_disks(self) -> dict[str, int]:
        found = []
        for folder in self._run.options.spill:
            with contextlib.suppress(OSError):
                if place := self._run.loop.on_mount(folder, partial(self._examine, folder)):
                    found.append(place)
        return {folder: size for _, folder, size in sorted(found, key=lambda entry: entry[0])}

    def _examine(self, folder: str) -> tuple[bool, str, int] | None:
        """Whether it is remote, its name and its room; None if it cannot hold a mapped file. Blocks if its mount
        does."""
        from elbowroom.fileops.bucket import is_bucket

        mount, room = self._run.mounts.holding(os.path.realpath(folder), os.stat(folder).st_dev), room_at(folder)
        if mount.is_memory or is_bucket(folder) or not os.access(folder, os.W_OK):
            return None
        return mount.is_remote, folder, room.free_bytes - min(10 * GIB, int(room.total_bytes * _LEFT_ON_DISK))

    def folder_for(self, pid: int, size_bytes: int) -> str | None:
        """The folder for a new segment, or None for RAM. It runs on the server's thread, so it touches no disk."""
        if size_bytes < _SMALLEST_BYTES or not (self._usable or self._overflow.folder):
            return None
        try:
            reading = self._read()
        except OSError:
            return None
        self._set_budget(reading)
        if pid:
            is_short = self._is_worker(pid) and self._is_short_for_batch(size_bytes, reading)
        else:
            is_short = size_bytes > _room_for_segments(reading)
        folder = self._take_room(size_bytes) if is_short else None
        if folder:
            self._run.loop.post(lambda: self._tell(folder))
        return folder

    def _is_short_for_batch(self, size_bytes: int, reading: MemoryReading) -> bool:
        """With no `--spill` folder, a batch goes to disk only once RAM has really run out."""
        wanted_bytes = size_bytes + min(_SPARE_SEGMENTS * size_bytes, reading.limit_bytes // 2)
        if self._usable:
            return reading.headroom_bytes < wanted_bytes
        return self._overflow.has_moved and _room_for_segments(reading) < wanted_bytes

    def _take_room(self, size_bytes: int) -> str | None:
        usable = self._usable
        folder = next((folder for folder, free_bytes in usable.items() if free_bytes >= size_bytes), None)
        if not folder:
            return self._overflow.take_room(size_bytes)
        usable[folder] -= size_bytes
        return folder

    def _tell(self, folder: str) -> None:
        self._run.say_once("segments on disk", f"memory is short, so new shared memory is kept on disk in {folder}")
        self._checked = -math.inf  # segments come and go quickly, and their room with them


def _room_for_segments(reading: MemoryReading) -> int:
    return int(_SHARED_SHARE * reading.limit_bytes) - reading.shmem_bytes

"""Keeps the supervisor's lines out of a log on a full network mount.

The mount would accept them and lose them, and the job, which shares the descriptor, would get the error for that.
"""

import contextlib
import os

from elbowroom.limits.mounts import usable_bytes
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.units import KIB

_ENOUGH_BYTES = 256 * KIB


class OutputRoom(Part):
    """Tells the notices when the network mount of stderr is short of room."""

    def __init__(self, run: Run, disks: Disks) -> None:
        self.run = run
        self._disks = disks
        with contextlib.suppress(OSError):
            path = os.readlink("/proc/self/fd/2")
            if path.startswith(os.sep) and (mount := run.mounts.holding(path)).is_remote:
                self._point = mount.point
                run.notices.is_room_short = self._is_room_short

    def _is_room_short(self) -> bool:
        with contextlib.suppress(OSError):
            sample = self._disks.sample(self._point)
            return sample["total_bytes"] > 0 and usable_bytes(sample) < _ENOUGH_BYTES
        return False

    def finish(self, end: JobEnd) -> None:
        self.run.notices.is_room_short = None

    def on_switched_off(self) -> None:
        self.run.notices.is_room_short = None

"""How much host RAM may stand in for full GPUs. No cgroup counts it, so the job's processes count it on a board."""

import mmap
import os

from elbowroom import libc
from elbowroom.injob.gpu_library import BOARD_WORDS
from elbowroom.limits.memory import MemoryReading
from elbowroom.units import GIB


def default_share_bytes(reading: MemoryReading, held_bytes: int, *, has_limit: bool) -> int:
    """What the job's limit leaves, less some for the job to grow into. The RAM is pinned, so swap is no room for it."""
    left_bytes = reading.host_free_bytes + held_bytes  # the machine does count it
    if has_limit:
        left_bytes = min(left_bytes, reading.limit_bytes - reading.used_bytes - reading.unlisted_bytes)
    return max(0, left_bytes - min(8 * GIB, reading.limit_bytes // 10))


class HostShare:
    """The shared page on which the job's processes count the host RAM that they use."""

    def __init__(self, name: str) -> None:
        fd = libc.memory_file(name)
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, 8 * BOARD_WORDS)
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
        self._words = memoryview(mmap.mmap(fd, 0)).cast("q")
        self._pids: dict[int, int] = {}  # by slot

    @property
    def held_bytes(self) -> int:
        return sum(self._words[slot] for slot in self._pids)

    @property
    def share_bytes(self) -> int:
        return self._words[0]

    def allow(self, share_bytes: int) -> None:
        self._words[0] = min(share_bytes, 1 << 62)

    def join(self, pid: int) -> int | None:
        """The process's slot; None when all are taken."""
        slot = next((slot for slot in range(1, BOARD_WORDS) if slot not in self._pids), None)
        if slot:
            self._pids[slot] = pid
        return slot

    def forget_ended(self) -> None:
        for slot, pid in list(self._pids.items()):
            if not os.path.exists(f"/proc/{pid}"):
                self._words[slot] = 0
                del self._pids[slot]

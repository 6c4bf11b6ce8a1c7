"""The files that hold moved memory. Each is written once and has no name, so the kernel frees it with its last mapping.

The name that a file had still shows in /proc/PID/maps, and tells native/paging/moved.c what the memory was before:
`.elbowroom-memory-PID-FD-INODE-RANDOM`, where the mover PID holds the job's own file as FD, or 0-0-0 for anonymous
memory.
"""

import os
import stat
from collections.abc import Collection

from elbowroom import libc
from elbowroom.limits.overflow_disk import NAME_PREFIX
from elbowroom.supervisor.mover.memory import Mapping

ANONYMOUS = -1
_BLOCK_BYTES = 1 << 16
_ZEROS = memoryview(bytearray(_BLOCK_BYTES))


class Origins:
    """Keeps open the files whose written pages have been moved, since a page that is dropped has to show its file
    again."""

    def __init__(self) -> None:
        self._fds: dict[tuple[int, int], int] = {}

    def open(self, tid: int, mapping: Mapping) -> int | None:
        """Opens the job's own file behind a mapping. Returns None for a device, or a file that is gone."""
        try:
            fd = os.open(b"/proc/%d/root%s" % (tid, mapping.path), libc.O_PATH)
        except OSError:
            return None
        status = os.fstat(fd)
        identity = (status.st_dev, status.st_ino)
        is_right = stat.S_ISREG(status.st_mode) and status.st_ino == mapping.inode
        if not is_right or self._fds.setdefault(identity, fd) != fd:
            os.close(fd)
        return self._fds[identity] if is_right else None

    def named_in(self, moved_name: bytes) -> int | None:
        """The job's own file that a moved mapping names; None where another mover holds it."""
        pid, fd, inode, _ = moved_name.split(b"-")
        if not int(pid):
            return ANONYMOUS
        is_held = any(held == int(fd) and held_inode == int(inode) for (_, held_inode), held in self._fds.items())
        return int(fd) if is_held and int(pid) == os.getpid() else None

    def keep_only(self, moved_names: Collection[bytes]) -> None:
        """Closes the files that no mapping needs, or a file that the job deletes would keep its room."""
        in_use = {self.named_in(name) for name in moved_names} if self._fds else set()
        for identity, fd in list(self._fds.items()):
            if fd not in in_use:
                os.close(self._fds.pop(identity))


class MemoryFile:
    """Raises OSError where the disk will not take it."""

    def __init__(self, folder: str, data: memoryview, offset: int, origin: int) -> None:
        holder = (0, 0, 0) if origin == ANONYMOUS else (os.getpid(), origin, os.fstat(origin).st_ino)
        self.name = b"%d-%d-%d-%s" % (*holder, os.urandom(6).hex().encode())
        self.size_bytes = 0
        path = os.path.join(folder, NAME_PREFIX + self.name.decode())
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(path)
            os.ftruncate(self.fd, offset + len(data))
            for start, end in _runs_of_data(data):
                self._write(data[start:end], offset + start)
            libc.start_writing_out(self.fd)
        except OSError:
            self.close()
            raise

    def _write(self, data: memoryview, offset: int) -> None:
        self.size_bytes += len(data)
        while data:
            count = os.pwrite(self.fd, data, offset)
            data, offset = data[count:], offset + count

    def sync(self) -> None:
        """Waits until the file is on the disk.

        Comes before the file is mapped: a write that failed later would show only as wrong bytes.
        """
        os.fdatasync(self.fd)

    def close(self) -> None:
        os.close(self.fd)


def _runs_of_data(data: memoryview) -> list[tuple[int, int]]:
    """The ranges that are not all zeros. Blocks of zeros stay holes."""
    runs: list[tuple[int, int]] = []
    address, zeros = libc.address_of(data), libc.address_of(_ZEROS)
    for start in range(0, len(data), _BLOCK_BYTES):
        end = min(start + _BLOCK_BYTES, len(data))
        if not libc.is_same_memory(address + start, zeros, end - start):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    return runs

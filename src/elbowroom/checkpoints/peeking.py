"""Opens a job's file for reading so that the job cannot tell."""

import contextlib
import errno
import os
import re
import stat
import time
from functools import lru_cache
from typing import BinaryIO

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)
_SEEK_HOLE = getattr(os, "SEEK_HOLE", 4)  # as in `libc`, which `elbowroom plan` must not load
_BLOCK_BYTES = 4096
_WRITE_LEASE = re.compile(rb"LEASE +\w+ +WRITE +-?\d+ (\w+):(\w+):(\d+)")
_POLLS_PER_S = 50  # of the kernel's list of locks, which can be long


class PeekedFile:
    """A regular file, open for reading within a `with`. It has no buffer to set up, which would double the cost."""

    def __init__(self, path: str) -> None:
        """Raises OSError, also for a leased file: to open it would signal the holder."""
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        if status.st_ino in _leased_lately(int(time.monotonic() * _POLLS_PER_S)) and _is_leased(path, status.st_ino):
            raise OSError(errno.EAGAIN, "another program has locked it")
        no_access_time = _NO_ACCESS_TIME if _NO_ACCESS_TIME and status.st_uid == os.geteuid() else 0
        self._fd = os.open(path, _READ_FLAGS | no_access_time)
        try:
            status = os.fstat(self._fd)
            self.size, self.written_at = status.st_size, status.st_mtime
            self._first_block = os.read(self._fd, _BLOCK_BYTES)
        except BaseException:
            os.close(self._fd)
            raise

    def __enter__(self) -> "PeekedFile":
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self._fd)

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or as many as the file has. An offset before its start counts as 0."""
        start = max(0, offset)
        end = min(start + count, self.size)
        if end <= len(self._first_block) or end <= start:
            return self._first_block[start:end]
        os.lseek(self._fd, start, os.SEEK_SET)
        data = b""
        while start + len(data) < end and (more := os.read(self._fd, end - start - len(data))):
            data += more
        return data

    def stream(self) -> BinaryIO:
        """The file from its start, for many small reads. It must not be used after another method has been."""
        os.lseek(self._fd, 0, os.SEEK_SET)
        return open(self._fd, "rb", buffering=_BLOCK_BYTES, closefd=False)

    def has_holes(self) -> bool:
        """Whether a part of it was never written, as far as the filesystem tells."""
        try:
            return self.size > 0 and os.lseek(self._fd, 0, _SEEK_HOLE) < self.size
        except OSError:
            return False


def start_of(path: str, most_bytes: int) -> bytes:
    """The first bytes of a file, or none if it cannot be read."""
    with contextlib.suppress(OSError), PeekedFile(path) as file:
        return file.read(0, most_bytes)
    return b""


def _leases() -> set[tuple[str, int]]:
    """The device, as the mount table gives it, and the inode of each file on which a process holds a write lease."""
    with contextlib.suppress(OSError), open("/proc/locks", "rb") as locks:
        found = _WRITE_LEASE.findall(locks.read())
        return {(f"{int(major, 16)}:{int(minor, 16)}", int(inode)) for major, minor, inode in found}
    return set()


def _is_leased(path: str, inode: int) -> bool:
    """Goes by the mount's device, since `stat` gives another on btrfs. An overlay's files are on two devices."""
    from elbowroom.limits.mounts import mount_of, read_mounts

    mount = mount_of(os.path.realpath(path), read_mounts())
    devices = {device for device, leased_inode in _leases() if leased_inode == inode}
    return bool(devices) if mount.fstype in ("overlay", "unknown") else mount.device in devices


@lru_cache(maxsize=1)
def _leased_lately(period: int) -> set[int]:
    return {inode for _, inode in _leases()}

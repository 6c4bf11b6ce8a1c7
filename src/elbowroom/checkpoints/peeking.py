"""Opens a job's file for reading so that the job cannot tell."""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

_NO_WAIT, _NO_ACCESS_TIME = getattr(os, "O_NONBLOCK", 0), getattr(os, "O_NOATIME", 0)
_WRITE_LEASE = re.compile(rb"LEASE +\w+ +WRITE +-?\d+ \w+:\w+:(\d+)")
_LOOKS_PER_S = 50  # at the kernel's list of locks, which can be long


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file and its size. Raises OSError, also for a leased file: to open it would signal the holder."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    if status.st_ino in _leased_lately(int(time.monotonic() * _LOOKS_PER_S)) and status.st_ino in _leased():
        raise OSError(errno.EAGAIN, "another program has locked it")
    flags = _NO_WAIT | (_NO_ACCESS_TIME if _NO_ACCESS_TIME and status.st_uid == os.geteuid() else 0)
    with open(path, "rb", buffering=4096, opener=lambda name, usual: os.open(name, usual | flags)) as file:
        yield file, os.fstat(file.fileno()).st_size


def start_of(path: str, most_bytes: int) -> bytes:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError), opened(path) as (file, size):
        return file.read(min(size, most_bytes))
    return b""


def _leased() -> set[int]:
    with contextlib.suppress(OSError), open("/proc/locks", "rb") as locks:
        return set(map(int, _WRITE_LEASE.findall(locks.read())))
    return set()


@lru_cache(maxsize=1)
def _leased_lately(period: int) -> set[int]:
    return _leased()

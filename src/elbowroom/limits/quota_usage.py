"""What every quota system reports, and whose quota a new file counts against."""

import os
import stat
import struct
from typing import NamedTuple

_FS_IOC_FSGETXATTR = 0x801C581F


class QuotaUnknown(Exception):
    """A quota may apply, but it cannot be read. The message says why."""


class QuotaUnanswered(QuotaUnknown):
    """Its server did not answer in time."""


class Allowance(NamedTuple):
    """One owner's blocks or inodes, as every quota system reports them. A limit of 0 is no limit."""

    used: int
    soft: int
    hard: int
    grace_over: bool

    @property
    def limit(self) -> int:
        """The limit that refuses a write now: a soft one only once its grace has run out."""
        return self.soft if self.grace_over and 0 < self.soft <= self.used else self.hard


Usage = tuple[Allowance, Allowance]  # bytes, inodes


def group_of_new_files(folder: str) -> int:
    status = os.stat(folder)
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def project_of(folder: str) -> int:
    """The project id that files made in `folder` inherit; 0 for none."""
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return int(struct.unpack_from("4I", fcntl.ioctl(descriptor, _FS_IOC_FSGETXATTR, bytes(28)))[3])
        finally:
            os.close(descriptor)
    except OSError:
        return 0

"""Which mount a path is on, and how much room it has."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from elbowroom.limits.filesystems import is_remote_type
from elbowroom.text import is_within

SHM = "/dev/shm"


class Mount(NamedTuple):
    """A line of the mount table."""

    point: str
    fstype: str
    source: str
    root: str = "/"  # the folder of the filesystem that is mounted here; not "/" for a bind mount
    read_only: bool = False
    options: str = ""  # the filesystem's own options, such as "usrquota"
    device: str = ""  # "8:1"

    @property
    def is_remote(self) -> bool:
        return is_remote_type(self.fstype)

    @property
    def is_memory(self) -> bool:
        return self.fstype in ("tmpfs", "ramfs", "devtmpfs")


class Capacity(NamedTuple):
    """What an unprivileged user can still write. The inode counts are None where a filesystem has no such limit."""

    total_bytes: int
    free_bytes: int
    total_inodes: int | None
    free_inodes: int | None


def read_mounts(mountinfo: str = "/proc/self/mountinfo") -> list[Mount]:
    """The mounts in the order in which they were made."""
    if sys.platform != "linux":
        return _mounts_off_linux()
    with open(mountinfo, "rb") as file:
        return list(_parse_table(file.read()))


@lru_cache(maxsize=2)  # the table is read often, seldom changes, and has thousands of lines on some machines
def _parse_table(mountinfo: bytes) -> tuple[Mount, ...]:
    return tuple(_parse(line) for line in mountinfo.split(b"\n") if b" - " in line)


def _mounts_off_linux() -> list[Mount]:
    import psutil

    return [
        Mount(part.mountpoint, part.fstype, part.device, read_only="ro" in part.opts.split(","))
        for part in psutil.disk_partitions(all=True)
    ]


def _parse(line: bytes) -> Mount:
    before, after = (half.split(b" ") for half in line.split(b" - ", 1))
    return Mount(
        point=_unescape(before[4]),
        fstype=_unescape(after[0]),
        source=_unescape(after[1]),
        root=_unescape(before[3]),
        read_only=b"ro" in before[5].split(b","),
        options=_unescape(after[2]),
        device=before[2].decode(),
    )


def _unescape(word: bytes) -> str:
    if b"\\" in word:
        word = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), word)
    return os.fsdecode(word)


def mount_of(real_path: str, mounts: list[Mount]) -> Mount:
    """The mount that holds `real_path`, which has no symlinks in it. Touches no filesystem, so it cannot hang."""
    holding = [mount for mount in reversed(mounts) if is_within(real_path, mount.point)]
    return max(holding, key=lambda mount: len(mount.point), default=Mount(os.sep, "unknown", "unknown"))


def bare_mount_point(path: str) -> str | None:
    """The empty folder above `path` on which /etc/fstab expects a disk."""
    with contextlib.suppress(OSError), open("/etc/fstab", "rb") as file:
        real_path = os.path.realpath(path)
        rows = [line.split() for line in file if not line.lstrip().startswith(b"#")]
        for point in (os.path.realpath(_unescape(row[1])) for row in rows if row[1:] and row[1].startswith(b"/")):
            # The listing comes first, since it starts an automount.
            if is_within(real_path, point) and not os.listdir(point) and mount_of(point, read_mounts()).point != point:
                return point
    return None


def room_at(path: str) -> Capacity:
    """The room at an existing path. Raises OSError, and blocks for as long as its mount hangs."""
    if not hasattr(os, "statvfs"):
        import shutil

        usage = shutil.disk_usage(path)
        return Capacity(usage.total, usage.free, None, None)
    stats = os.statvfs(path)
    counts_inodes = stats.f_files > 0
    return Capacity(
        total_bytes=stats.f_blocks * stats.f_frsize,
        free_bytes=stats.f_bavail * stats.f_frsize,
        total_inodes=stats.f_files if counts_inodes else None,
        free_inodes=stats.f_favail if counts_inodes else None,
    )


def usable_bytes(sample: Mapping[str, Any]) -> int:
    """What can still be written, by a `disk` sample: the lesser of the free space and the quota."""
    return int(min(value for value in (sample["free_bytes"], sample["quota_free_bytes"]) if value is not None))


def usable_inodes(sample: Mapping[str, Any]) -> int | None:
    return min((n for n in (sample["free_inodes"], sample["quota_free_inodes"]) if n is not None), default=None)

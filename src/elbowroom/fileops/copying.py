"""Durable copies, in constant memory."""

import contextlib
import errno
import math
import os
import re
import stat
from collections.abc import Callable, Iterator

from elbowroom.libc import SEEK_DATA, SEEK_HOLE, set_aside, sync_filesystem
from elbowroom.limits.mounts import mount_of, read_mounts
from elbowroom.units import MIB

Progress = Callable[[int], None]  # told how many more bytes are done; may raise to stop the work

_CHUNK_BYTES = 8 * MIB
_CACHED_BYTES = 4 * _CHUNK_BYTES
_MANY_FILES = 16
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_SYNCFS_SINCE = {"ext4": (5, 8), "btrfs": (5, 8), "xfs": (5, 17), "tmpfs": (0,)}
_SYNC_BYTES = 512 * MIB  # bounds the dirty pages, and so the time that the last sync takes without any progress


def copy_file(
    source: int, destination: int, progress: Progress, *, sync: bool = True, keeps_holes: bool = True
) -> None:
    """Copies data, holes and attributes into an empty file. Only inside `syncing_together` may it go unsynced."""
    status = os.fstat(source)
    extents = _extents(source, status) if keeps_holes else [(0, status.st_size)]
    position = unsynced_bytes = 0
    for start, end in extents:
        progress(start - position)
        for count in _copy_extent(source, destination, start, end, writes_behind=sync or status.st_size >= MIB):
            unsynced_bytes += count
            if unsynced_bytes >= _SYNC_BYTES:
                os.fdatasync(destination)
                os.posix_fadvise(destination, 0, 0, os.POSIX_FADV_DONTNEED)
                unsynced_bytes = 0
            progress(count)
        position = end
    if position < status.st_size:
        os.ftruncate(destination, status.st_size)
        progress(status.st_size - position)
    _copy_attributes(source, destination, status)
    if sync:
        os.fsync(destination)
    if os.fstat(destination).st_size != status.st_size:
        raise OSError(errno.EIO, "the copy has the wrong size")


def _copy_extent(source: int, destination: int, start: int, end: int, *, writes_behind: bool) -> Iterator[int]:
    """Yields the size of each chunk once it is copied."""
    position = os.lseek(destination, start, os.SEEK_SET)
    if end - start >= _CHUNK_BYTES:
        set_aside(destination, start, end - start)  # where it works, ext4 and xfs then copy a fifth faster
    while position < end:
        count = _send(source, destination, position, min(_CHUNK_BYTES, end - position))
        if not count:
            yield 0  # the caller may have been told to stop
            raise OSError(errno.EIO, "the file ended early")
        if writes_behind:
            # The advice starts this chunk's writeback, which overlaps with the copying, and drops what is written.
            behind = max(0, position - _CACHED_BYTES)
            os.posix_fadvise(destination, behind, position + count - behind, os.POSIX_FADV_DONTNEED)
        position += count
        yield count


def _extents(fd: int, status: os.stat_result) -> Iterator[tuple[int, int]]:
    position = 0
    while status.st_blocks * 512 < status.st_size and position < status.st_size:
        try:
            start = os.lseek(fd, position, SEEK_DATA)
            end = min(os.lseek(fd, start, SEEK_HOLE), status.st_size)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            break
        if end <= start:
            break
        yield start, end
        position = end
    if position < status.st_size:
        yield position, status.st_size


def _send(source: int, destination: int, offset: int, count: int) -> int:
    try:
        return os.sendfile(destination, source, offset, count)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    return os.write(destination, os.pread(source, min(count, MIB), offset))


def _copy_attributes(source: int, destination: int, status: os.stat_result) -> None:
    """Copies as many attributes as the destination can keep: object stores and FAT have few."""
    with contextlib.suppress(OSError):
        for name in os.listxattr(source):
            with contextlib.suppress(OSError):
                os.setxattr(destination, name, os.getxattr(source, name))
    with contextlib.suppress(OSError):
        os.fchown(destination, status.st_uid, status.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(destination, stat.S_IMODE(status.st_mode))
    with contextlib.suppress(OSError):
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))


def are_identical(one: str, other: str) -> bool:
    """Whether these are two separate regular files with the same bytes."""
    try:
        first, second = os.lstat(one), os.lstat(other)
        regular = stat.S_ISREG(first.st_mode) and stat.S_ISREG(second.st_mode)
        if not regular or first.st_size != second.st_size or os.path.samestat(first, second):
            return False
        with open(one, "rb") as left, open(other, "rb") as right:
            while chunk := left.read(MIB):
                if chunk != right.read(MIB):
                    return False
    except OSError:
        return False
    return True


def sync_path(path: str) -> None:
    """Writes a file's data, or a folder's names, to the disk. A folder that cannot be synced is no error."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not stat.S_ISDIR(os.fstat(fd).st_mode):
            raise
    finally:
        os.close(fd)


@contextlib.contextmanager
def syncing_together(folder: str, count: int) -> Iterator[bool]:
    """Whether one sync at the end covers `count` files written in the meantime, with their names.

    That waits for all that anyone has written to the filesystem, so a few files are better off alone.
    """
    if count < _MANY_FILES or not _reports_failed_syncs(folder):
        yield False
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # first, since it learns only of errors that come later
    try:
        yield True
        sync_filesystem(fd)
    finally:
        os.close(fd)


def _reports_failed_syncs(folder: str) -> bool:
    """syncfs tells of lost writes since Linux 5.8, and on xfs of a failed log since 5.17. FUSE may ignore it."""
    version = tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])
    return version >= _SYNCFS_SINCE.get(mount_of(folder, read_mounts()).fstype, (math.inf,))


def data_bytes(status: os.stat_result) -> int:
    """About the room that a copy needs. Some network filesystems count no blocks at all."""
    return min(status.st_size, status.st_blocks * 512) if status.st_blocks else status.st_size

"""Knowing that nobody else uses a file, from before it is copied until after its name is given away."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import TypeVar

from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.limits.procfs import DELETED, all_pids, mapped_files, open_files
from elbowroom.units import MIB

T = TypeVar("T")

TRIES, AGAIN_S = 3, 0.03  # for a file that is in use: a passing reader, such as the supervisor, is soon done
BATCH_BYTES = 32 * MIB  # of files that are copied together, since whoever opens one waits

_MOST_LEASES = 1000
_FINE_CLOCK_S, _COARSE_CLOCK_S = 0.02, 2.0  # the longest that two writes can share one timestamp


class InUse(Exception):
    """Someone has the file open or has just changed it. It was left as it was."""


class FileLease:
    """An open file that no other process has open or mapped. Raises InUse.

    A write lease proves that, and makes any later opener wait until it is closed, so check it often. Where
    there are no leases (NFS, some FUSE), /proc is searched, and timestamps tell of what happened in between.
    """

    def __init__(self, path: str, mount: Mount | None = None) -> None:
        """`mount` is for `lease_all`, which then does the waiting and the searching for all."""
        self.path = path
        self.has_users = False
        is_alone = mount is None
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except BlockingIOError:
            raise InUse("another program has a lease on it") from None
        try:
            if not stat.S_ISREG(os.fstat(self.fd).st_mode):
                raise InUse("it is no longer a regular file")
            mount = mount or mount_of(path, read_mounts())
            self.is_leased = self._take(may_lack_leases=mount.is_remote)
            # A mapping holds only the file underneath an overlay, which a lease on the overlay does not notice.
            self.must_search = not self.is_leased or mount.fstype == "overlay"
            self.status = os.fstat(self.fd)
            if is_alone:
                _outwait_clock([self])
                look_for_users([self])
                self.check()
        except BaseException:
            self.close()
            raise

    def _take(self, *, may_lack_leases: bool) -> bool:
        try:
            fcntl.fcntl(self.fd, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, whereas SIGIO kills
            fcntl.fcntl(self.fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            if error.errno == errno.EAGAIN and not may_lack_leases:  # NFS 4 says this whenever it has no delegation
                raise InUse("it is open") from None
            return False
        return True

    @property
    def is_awaited(self) -> bool:
        return self.is_leased and fcntl.fcntl(self.fd, fcntl.F_GETLEASE) != fcntl.F_WRLCK

    @property
    def is_awaited_by_writer(self) -> bool:
        return self.is_leased and fcntl.fcntl(self.fd, fcntl.F_GETLEASE) == fcntl.F_UNLCK

    def check(self, *, renamed: bool = False, allows_readers: bool = False) -> None:
        """Raises InUse if the file has been opened or changed. `renamed` is by us, which changes its ctime."""
        if self.has_users:
            raise InUse("it is open")
        if self.is_awaited_by_writer if allows_readers else self.is_awaited:
            raise InUse("it was opened meanwhile")
        now, then = os.fstat(self.fd), self.status
        same = (now.st_size, now.st_mtime_ns, now.st_mode) == (then.st_size, then.st_mtime_ns, then.st_mode)
        if not same or (not renamed and (now.st_ctime_ns, now.st_nlink) != (then.st_ctime_ns, then.st_nlink)):
            raise InUse("it was changed meanwhile")

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a forked child would keep it alive
            with contextlib.suppress(OSError):
                os.close(fd)

    def __enter__(self) -> "FileLease":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def lease_all(paths: list[str], mount: Mount | None = None) -> list[FileLease | InUse | OSError]:
    """For each real path its lease, or why there is none. `mount` holds them all, if it is given."""
    mounts = [] if mount else read_mounts()
    mount_at = cache(lambda folder: mount_of(folder, mounts))
    outcomes: list[FileLease | InUse | OSError] = []
    for path in paths:
        try:
            outcomes.append(FileLease(path, mount or mount_at(os.path.dirname(path))))
        except (InUse, OSError) as error:
            outcomes.append(error)
    taken = {index: lease for index, lease in enumerate(outcomes) if isinstance(lease, FileLease)}
    _outwait_clock(list(taken.values()))
    look_for_users(list(taken.values()))
    for index, lease in taken.items():
        try:
            lease.check()
        except (InUse, OSError) as error:
            outcomes[index] = error
            lease.close()
    return outcomes


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Cuts files into lots that can be leased together."""
    batch: list[T] = []
    batch_bytes, most_files = 0, most_leases()
    for item in items:
        size_bytes = size_of(item)
        if batch and (len(batch) >= most_files or batch_bytes + size_bytes > BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size_bytes
    if batch:
        yield batch


def most_leases() -> int:
    """How many to hold at once. Each takes a descriptor, and its folder may take another."""
    return min(_MOST_LEASES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


def _outwait_clock(leases: list[FileLease]) -> None:
    """Waits until a write would get a new timestamp, since without a lease nothing else tells of one."""
    if times_ns := [lease.status.st_mtime_ns for lease in leases if not lease.is_leased]:
        time.sleep(_FINE_CLOCK_S if all(time_ns % 10**9 for time_ns in times_ns) else _COARSE_CLOCK_S)


def look_for_users(leases: list[FileLease]) -> None:
    """One search for the users that no lease would reveal. `check` then raises for the files that have any."""
    if doubtful := [lease for lease in leases if lease.must_search]:
        try:
            used = {inode for _, inode in _uses({lease.path: lease.status for lease in doubtful}, ())}
        except OSError:  # nothing is known, then
            used = {lease.status.st_ino for lease in doubtful}
        for lease in doubtful:
            lease.has_users |= lease.status.st_ino in used


def is_untouched(path: str, made: os.stat_result) -> bool:
    """Whether a copy is provably closed, and as it was made."""
    with contextlib.suppress(InUse, OSError), FileLease(path) as lease:
        return (lease.status.st_size, lease.status.st_mtime_ns) == (made.st_size, made.st_mtime_ns)
    return False


def is_open_elsewhere(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def users_of(path: str, status: os.stat_result, besides: Collection[int] = ()) -> list[int]:
    """The other visible processes on this node that have the file open or mapped."""
    return sorted({pid for pid, _ in _uses({path: status}, besides)})


def _uses(files: dict[str, os.stat_result], besides: Collection[int]) -> Iterator[tuple[int, int]]:
    """Each process that has one of the files open or mapped, with that file's inode."""
    folders, names = ({os.path.split(path)[part] for path in files} for part in (0, 1))
    identities = {(status.st_dev, status.st_ino) for status in files.values()}
    inodes = {inode for _, inode in identities}

    def is_near(seen: str) -> bool:
        """A swap changes the file's name and a container changes its folder's, but one of the two stays."""
        folder, _, name = seen.removesuffix(DELETED).rpartition(os.sep)
        return (folder or os.sep) in folders or name in names

    for pid in all_pids():
        if pid == os.getpid() or pid in besides:
            continue
        for file in open_files(pid):
            if is_near(file.target):  # by name first, because a stat would hang on any file of a dead mount
                with contextlib.suppress(OSError):
                    if ((status := file.stat()).st_dev, status.st_ino) in identities:
                        yield pid, status.st_ino
        # The device is not compared: an overlay shows that of the layer underneath.
        yield from ((pid, each.inode) for each in mapped_files(pid, inodes=inodes) if is_near(each.path))

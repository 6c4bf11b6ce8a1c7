"""Giving a name to another file in one step, without the job noticing and without undoing what the job does."""

import contextlib
import errno
import os
import signal
import stat
import time
from collections.abc import Callable, Iterator
from itertools import islice

from elbowroom import libc
from elbowroom.fileops.lease import InUse, is_untouched

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
SPARE_PREFIX = ".elbowroom-"

GRACE_S = 0.005  # an open that had already looked the name up reaches the file, and the lease, within this time

_DIGESTED_ENTRIES = 200


class SwapConflict(Exception):
    """Another program changed the name in mid-swap, so the swap could be neither finished nor undone.

    Every version of the file is still there, and none may be deleted.
    """


def spare_name(suffix: str = "") -> str:
    """A new hidden name for something that is there only in passing."""
    return f"{SPARE_PREFIX}{os.urandom(4).hex()}{suffix}"


def reason_of(error: Exception) -> str:
    """What users are told of a failed step: an OSError's text has no number and no path."""
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off a Ctrl-C until swaps that have begun are finished, since others may be using the new files by then."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class OpenFolder:
    """An open folder, so that what is done in it lands there even if it is renamed meanwhile."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._times: tuple[int, int] | None = None
        self._is_crowded = self._was_changed = False

    def __enter__(self) -> "OpenFolder":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(name, dir_fd=self.fd)

    def holds(self, name: str, status: os.stat_result) -> bool:
        try:
            found = self.status(name)
        except OSError:
            return False
        if stat.S_ISLNK(status.st_mode) and found.st_mtime_ns != status.st_mtime_ns:
            return False  # nothing pins a link's inode, so its number may have been used again
        return os.path.samestat(found, status) and stat.S_IFMT(found.st_mode) == stat.S_IFMT(status.st_mode)

    @contextlib.contextmanager
    def unnoticed(self, *names: str) -> Iterator[None]:
        """Keeps the folder's mtime, by which the HF Trainer rotates checkpoints, unless others change it meanwhile.

        It is put back after each step, since the process may be killed before the last. `names` are ours to change.
        """
        entries = self._entries(names)
        self._is_crowded, self._was_changed = entries is None, False
        status = os.fstat(self.fd)
        self._times = (status.st_atime_ns, status.st_mtime_ns)
        try:
            yield
        finally:
            self.put_time_back()
            self._times = None
            with contextlib.suppress(OSError):
                if self._was_changed or (entries is not None and self._entries(names) != entries):
                    os.utime(self.fd)

    def _entries(self, ours: tuple[str, ...]) -> int | None:
        """A digest of the other entries. None if there are so many that reading them would cost more than the swap."""
        with os.scandir(self.fd) as entries:
            others = (entry for entry in entries if not entry.name.startswith((SPARE_PREFIX, ".nfs", ".fuse_hidden")))
            first = list(islice(others, _DIGESTED_ENTRIES + 1))
            if len(first) > _DIGESTED_ENTRIES:
                return None
            return sum(hash((entry.name, entry.inode())) for entry in first if entry.name not in ours)

    def _notice_others(self) -> None:
        """Notes that someone else has changed a crowded folder, whose time is then not the one put back."""
        if self._times and self._is_crowded and os.fstat(self.fd).st_mtime_ns != self._times[1]:
            self._was_changed = True

    def put_time_back(self) -> None:
        if self._times:
            with contextlib.suppress(OSError):
                os.utime(self.fd, ns=self._times)

    def symlink(self, target: str, name: str, *, is_patient: bool = True) -> None:
        self._notice_others()
        for timeout_s in (0.02, 0.1, 0.4, 0):  # xfs and ext4 hand a freed reserve back a moment later
            try:
                os.symlink(target, name, dir_fd=self.fd)
                return self.put_time_back()
            except OSError as error:
                if error.errno not in NO_ROOM or not (timeout_s and is_patient):
                    raise
            time.sleep(timeout_s)

    def create(self, name: str) -> int:
        """Makes a private file, and returns its descriptor."""
        self._notice_others()
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
        self.put_time_back()
        return fd

    def rename(self, old: str, new: str) -> None:
        self._notice_others()
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        self.put_time_back()

    def remove(self, name: str, only_if: os.stat_result | None = None) -> None:
        if only_if is None or self.holds(name, only_if):
            with contextlib.suppress(OSError):
                self._notice_others()
                os.unlink(name, dir_fd=self.fd)
                self.put_time_back()

    def swap(self, name: str, spare: str, old: os.stat_result, confirm: Callable[..., None]) -> None:
        """Puts `spare` in the place of `old`, which has `name`. Afterwards `drop_old` removes what was displaced.

        `confirm(renamed=...)` raises InUse if the old file is wanted after all. After any error but SwapConflict,
        `name` is as the job left it and `spare` is gone.
        """
        with self.swapping(name, spare, old, confirm):
            time.sleep(GRACE_S)

    @contextlib.contextmanager
    def swapping(self, name: str, spare: str, old: os.stat_result, confirm: Callable[..., None]) -> Iterator[None]:
        """`swap` in two halves, so that many can share one wait. GRACE_S has to pass in between."""
        new = self.status(spare)
        try:
            confirm(renamed=False)
            self._require(name, old)
            if self._exchange(name, spare):
                yield from self._commit_or_undo(name, spare, old, new, confirm)
            else:
                yield from self._swap_by_rename(name, spare, old, new, confirm)
        except SwapConflict:
            raise
        except BaseException:
            self.remove(spare, only_if=new)
            raise

    def drop_old(self, spare: str) -> None:
        self.remove(spare)
        self.remove(spare + ".old")

    def _require(self, name: str, old: os.stat_result) -> None:
        if not self.holds(name, old):
            raise InUse("it was renamed, replaced or deleted meanwhile")

    def _commit_or_undo(
        self, name: str, spare: str, old: os.stat_result, new: os.stat_result, confirm: Callable[..., None]
    ) -> Iterator[None]:
        try:
            self._require(spare, old)
            yield
            confirm(renamed=True)
        except BaseException as error:
            with contextlib.suppress(OSError, InUse):
                if self.holds(name, new):
                    self._exchange(name, spare)
            if not self.holds(spare, new) or self._may_have_been_written(spare, new):
                raise self._conflict(name, spare) from error
            raise

    def _swap_by_rename(
        self, name: str, spare: str, old: os.stat_result, new: os.stat_result, confirm: Callable[..., None]
    ) -> Iterator[None]:
        """Swaps where there is no exchange. A hard link is the way back, and the name is never absent."""
        way_back = spare + ".old"
        try:
            os.link(name, way_back, src_dir_fd=self.fd, dst_dir_fd=self.fd, follow_symlinks=False)
        except OSError:
            self._require(name, old)
            self.rename(spare, name)
            yield
            return
        try:
            self.put_time_back()
            self._require(name, old)
            self.rename(spare, name)
        except OSError:
            if not self.holds(name, new):  # NFS can report the failure of a rename that took place
                self.remove(way_back)
                raise
        except InUse:
            self.remove(way_back)
            raise
        try:
            yield
            confirm(renamed=True)
        except BaseException as error:
            try:
                self._require(name, new)
                if stat.S_ISREG(new.st_mode):  # the rename would take its only name
                    os.link(name, spare, src_dir_fd=self.fd, dst_dir_fd=self.fd)
                self.rename(way_back, name)
            except (OSError, InUse):
                raise self._conflict(name, way_back) from error
            if self._may_have_been_written(spare, new):
                raise self._conflict(name, spare) from error
            raise

    def _may_have_been_written(self, spare: str, new: os.stat_result) -> bool:
        """Whether a file that had the name until its swap was undone may hold the only copy of a write."""
        if not stat.S_ISREG(new.st_mode) or new.st_nlink > 1:
            return False
        time.sleep(GRACE_S)
        return not is_untouched(os.path.join(self.path, spare), new)

    def _conflict(self, name: str, spare: str) -> SwapConflict:
        path = os.path.join(self.path, name)
        return SwapConflict(f"{path} changed while it was being moved; another version is kept beside it as {spare}")

    def _exchange(self, one: str, other: str) -> bool:
        """Exchanges two names in one step. False where the filesystem cannot."""
        try:
            libc.exchange_names(self.fd, one, other)
        except FileNotFoundError:
            raise InUse("it was renamed or deleted meanwhile") from None
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM):  # EPERM: old seccomp filters
                return False
            raise
        self.put_time_back()
        return True

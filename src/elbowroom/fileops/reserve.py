"""A little room kept back on a filesystem, because on a full one even a symlink does not fit."""

import contextlib
import errno
import os
from collections.abc import Callable
from functools import partial

from elbowroom import libc
from elbowroom.units import KIB, MIB

# xfs wants room for the largest that a transaction could become, and a server may be running it.
_SMALL_BYTES, _LARGE_BYTES = 64 * KIB, MIB
_BLOCK_BYTES = 4 * KIB
_FRUGAL_TYPES = ("tmpfs", "ext2", "ext3", "ext4")
_XFS_LOANS = 2  # another program may take a loan, and with nothing left xfs makes no link at all


class Reserve:
    """One inode and a few blocks. Where the filesystem allows, it has no name, so not even a kill leaves it behind."""

    def __init__(self, fstype: str) -> None:
        self._loan_bytes = _SMALL_BYTES if fstype in _FRUGAL_TYPES else _LARGE_BYTES
        self.size_bytes = self._loan_bytes * (_XFS_LOANS if fstype == "xfs" else 1)
        self.held_bytes = 0
        self._fd = -1
        self._path: str | None = None
        self._named_in: str | None = None
        self._is_impossible = False

    @property
    def is_taken(self) -> bool:
        return self._fd >= 0 or self._path is not None

    @property
    def missing_bytes(self) -> int:
        """What more room would add to it."""
        return 0 if self._is_impossible else self.size_bytes - self.held_bytes

    def take(self, folder: str, named_in: str | None = None) -> None:
        """Takes what there is room for of the rest. `named_in` is for a named file, if there can be no nameless one."""
        self._named_in = named_in or self._named_in
        if self.held_bytes == self.size_bytes:
            return
        self._is_impossible = False
        try:
            if self._path or not self._take_nameless(folder):
                self._take_named()
        except OSError as error:
            self._is_impossible = error.errno not in (errno.ENOSPC, errno.EDQUOT)
        if not self.held_bytes:
            self.release()

    def _take_nameless(self, folder: str) -> bool:
        try:
            if self._fd < 0:
                self._fd = os.open(folder, libc.O_TMPFILE | os.O_WRONLY, 0o600)
            self._grow(partial(os.posix_fallocate, self._fd))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR) or not self._named_in:
                raise
            self.release()
            return False
        return True

    def _take_named(self) -> None:
        from elbowroom.fileops.swap import OpenFolder, spare_name

        path = self._path or os.path.join(self._named_in or "", spare_name(".reserve"))

        def write(offset: int, size_bytes: int) -> None:
            with open(path, "r+b") as file:  # NFS tells of a lack of room when it is closed
                file.seek(offset)
                file.write(os.urandom(size_bytes))  # zeros would be compressed away

        with OpenFolder(os.path.dirname(path)) as folder, folder.unnoticed():
            if not self._path:
                open(path, "xb").close()
                self._path = path
        self._grow(write)

    def _grow(self, add: Callable[[int, int], None]) -> None:
        """Takes the missing room, in steps if need be: room that is left free goes to the job, and never returns."""
        step_bytes = self.size_bytes
        while step_bytes := min(step_bytes, self.size_bytes - self.held_bytes):
            try:
                add(self.held_bytes, step_bytes)
                self.held_bytes += step_bytes
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or step_bytes <= _BLOCK_BYTES:
                    raise
                step_bytes = max(_BLOCK_BYTES, step_bytes // 4 // _BLOCK_BYTES * _BLOCK_BYTES)

    def lend(self) -> None:
        """Frees the room for a link, and keeps any more than that."""
        kept_bytes = self.held_bytes - self._loan_bytes
        if self._fd >= 0 and kept_bytes > 0:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, kept_bytes)
                self.held_bytes = kept_bytes
                return
        self.release()

    def release(self) -> None:
        fd, path, self._fd, self._path = self._fd, self._path, -1, None
        self.held_bytes = 0
        if fd >= 0:
            with contextlib.suppress(OSError):
                os.ftruncate(fd, 0)  # frees at once what a close would free in the background
            with contextlib.suppress(OSError):
                os.close(fd)
        if path:
            from elbowroom.fileops.swap import OpenFolder

            with contextlib.suppress(OSError), OpenFolder(os.path.dirname(path)) as folder, folder.unnoticed():
                folder.remove(os.path.basename(path))

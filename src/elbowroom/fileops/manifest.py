"""The file in which a store lists its targets. It is locked while open."""

import contextlib
import errno
import fcntl
import os

from elbowroom.errors import ElbowroomError
from elbowroom.fileops.swap import SPARE_PREFIX
from elbowroom.libc import set_aside

MANIFEST = "manifest.jsonl"

_RESERVE_BYTES = 64 << 10  # so that renames and deletions can still be noted once the folder is full


class Manifest:
    """The open manifest of a store. Raises ElbowroomError while it is in use, and OSError."""

    def __init__(self, store_path: str, *, may_create: bool) -> None:
        self._path = os.path.join(store_path, MANIFEST)
        flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | (os.O_CREAT if may_create else 0)
        self._fd = _locked(os.open(self._path, flags, 0o600), store_path)

    def read(self) -> bytes:
        with open(self._fd, "rb", closefd=False) as file:
            return file.read()

    def append(self, lines: bytes, *, durable: bool) -> None:
        size_bytes = os.fstat(self._fd).st_size
        if size_bytes and os.pread(self._fd, 1, size_bytes - 1) != b"\n":  # a line was cut short
            lines = b"\n" + lines
        while lines:
            lines = lines[os.write(self._fd, lines) :]
        set_aside(self._fd, size_bytes, _RESERVE_BYTES)
        if durable:
            os.fsync(self._fd)

    def flush(self) -> None:
        """Makes the lines so far outlast this process."""

    def is_there(self) -> bool:
        """Whether the open file still has its name. Raises OSError."""
        return os.path.samestat(os.stat(self._path), os.fstat(self._fd))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, os.fstat(self._fd).st_size)  # gives back the reserve
        with contextlib.suppress(OSError):
            os.close(self._fd)


class BucketManifest(Manifest):
    """A manifest in a bucket, which cannot append. Lines gather in memory, and the folder is locked instead."""

    def __init__(self, store_path: str, *, may_create: bool) -> None:
        self._path = os.path.join(store_path, MANIFEST)
        self._fd = _locked(os.open(store_path, os.O_RDONLY | os.O_DIRECTORY), store_path)
        self._lines = bytearray()
        self._is_changed = False
        try:
            if not may_create or os.path.exists(self._path):
                with open(self._path, "rb") as file:
                    self._lines += file.read().rstrip(b"\n") + b"\n"
        except OSError:
            os.close(self._fd)
            raise

    def read(self) -> bytes:
        return bytes(self._lines)

    def append(self, lines: bytes, *, durable: bool) -> None:
        self._lines += lines
        self._is_changed = True
        if durable:
            self.flush()

    def flush(self) -> None:
        if self._is_changed:
            # Under another name first, since rclone uploads even the half that a killed writer leaves.
            draft = os.path.join(os.path.dirname(self._path), SPARE_PREFIX + MANIFEST)
            with open(draft, "wb") as file:
                file.write(self._lines)
            os.rename(draft, self._path)
            self._is_changed = False

    def is_there(self) -> bool:
        return bool(os.stat(self._path))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()
        with contextlib.suppress(OSError):
            os.close(self._fd)


def _locked(fd: int, store_path: str) -> int:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EAGAIN:  # any other error: this filesystem has no locks
            os.close(fd)
            raise ElbowroomError(f"{store_path} is in use by a running job or by another restore") from None
    return fd

"""The symlinks in /dev/shm that name what has been lifted.

One reads `/proc/<supervisor>/task/<thread>/fd/<key>/<slot>`, where the slot is a descriptor of the supervisor's. A
process id alone means someone else in another container, and here too once the supervisor has died. So the path first
leads through the key: several descriptors with random numbers, each open on that same `fd` folder. Any other process
lacks them, so there the kernel finds nothing, whichever program asks."""

import contextlib
import errno
import fcntl
import os
import re
import resource
from collections.abc import Iterator

from elbowroom.libc import O_PATH
from elbowroom.limits.mounts import SHM

_LINK_TEXT = r"/proc/\d+/task/\d+/fd(/\d+)+"
_KEY_LENGTH = 6  # two supervisors have the same key once in 10^15 times
_FIRST_SLOT, _KEY_END, _SLOT_END = 128, 1000, 1 << 16


class Slots:
    """Hands out the descriptors that links lead to. Not for use by two threads at once."""

    def __init__(self) -> None:
        self.prefix = ""
        self._used = 0

    def take(self, fd: int) -> int:
        """Duplicates `fd`. Numbers are reused late, so that a copy of an old link does not open a new segment."""
        self.prefix = self.prefix or _make_key()
        self._used += 1
        return _duplicate(fd, self._used, _SLOT_END)


def _duplicate(fd: int, position: int, end: int) -> int:
    spread = max(1, min(end, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - _FIRST_SLOT)
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_SLOT + position % spread)
    except OSError:  # none is free from there on
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_SLOT)


def _make_key() -> str:
    folder = f"/proc/{os.readlink('/proc/thread-self')}/fd"
    fd = os.open(folder, O_PATH | os.O_DIRECTORY)
    try:
        key = [_duplicate(fd, int.from_bytes(os.urandom(4), "little"), _KEY_END) for _ in range(_KEY_LENGTH)]
    finally:
        os.close(fd)
    return "/".join([folder, *map(str, key), ""])


def link_at(path: str) -> str | None:
    """The link's text, or None where there is no link. Raises OSError if that cannot be told."""
    try:
        return os.readlink(path)
    except OSError as error:
        _raise_unless_absent(error)
        return None


def _raise_unless_absent(error: OSError) -> None:
    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.EACCES, errno.ENAMETOOLONG):
        raise error


def lifted_links(folder: str = SHM) -> Iterator[tuple[str, str]]:
    """The path and text of every such link, whichever supervisor made it. Raises OSError rather than miss one."""
    try:
        entries = list(os.scandir(folder))  # os.walk would stat what each link leads to, on a disk that may hang
    except OSError as error:
        _raise_unless_absent(error)
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from lifted_links(entry.path)
        elif (text := link_at(entry.path)) and re.fullmatch(_LINK_TEXT, text):
            yield entry.path, text


def remove_stale_links() -> None:
    """Removes the links of a supervisor that was killed. native/shm/lifted_links.c explains the mark."""
    mark = os.stat("/proc/self/ns/pid").st_ino % 10**9
    for path, text in lifted_links():
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if (status.st_uid, status.st_mtime_ns % 10**9) == (os.geteuid(), mark) and link_at(text) is None:
                os.unlink(path)

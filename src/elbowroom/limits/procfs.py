"""What /proc tells of a process. One that has ended, or is someone else's, has no files and no fields."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

DELETED = " (deleted)"  # what the kernel puts after the path of a file that has lost its name
# Positions in `stat_fields`.
STATE, PARENT, FLAGS, MAJOR_FAULTS, USER_TICKS, START_TIME, RESIDENT_PAGES, START_OF_STACK = 0, 1, 6, 9, 11, 19, 21, 25


class OpenFile(NamedTuple):
    """One descriptor of a process."""

    fd: int
    link: str  # /proc/PID/fd/N
    target: str  # the link's text

    def stat(self) -> os.stat_result:
        """Hangs if the file's mount does, so go by `target` first. Raises OSError."""
        return os.stat(self.link)

    def is_still_open(self) -> bool:
        try:
            return os.readlink(self.link) == self.target and self.is_for_writing()
        except OSError:
            return False

    def is_for_writing(self) -> bool:
        """The link's own mode is the descriptor's, so this asks no mount. False once it is closed."""
        try:
            return bool(os.lstat(self.link).st_mode & 0o200)
        except OSError:
            return False


class MappedFile(NamedTuple):
    """One mapping of a file in a process."""

    path: str
    device: int  # on an overlay, that of the layer underneath
    inode: int
    length_bytes: int


def why_no_proc() -> str | None:
    """None where /proc knows this process by its own id. Elsewhere, strangers would be taken for the job."""
    try:
        return None if os.readlink("/proc/self") == str(os.getpid()) else "/proc is that of another pid namespace"
    except OSError:
        return "this process has no /proc"


def all_pids() -> list[int]:
    """The ids of all processes. Raises OSError."""
    return sorted(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def open_files(pid: int) -> Iterator[OpenFile]:
    """A process's descriptors. It touches none of the files, so it cannot hang on a mount."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{name}"
            try:
                target = os.readlink(link)
            except OSError:
                continue
            yield OpenFile(int(name), link, target)


def mapped_files(pid: int, containing: str = "/", inodes: Collection[int] | None = None) -> Iterator[MappedFile]:
    """One for each mapping whose line has that text. A process with torch has thousands, so the rest go unparsed."""
    numbers = None if inodes is None else {b"%d" % inode for inode in inodes}
    wanted = os.fsencode(containing).replace(b"\n", b"\\012")
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            if wanted in line and b" /" in line and (numbers is None or line.split(None, 5)[4] in numbers):
                span, _, _, device, inode, path = line.removesuffix(b"\n").split(maxsplit=5)
                start, end = (int(address, 16) for address in span.split(b"-"))
                major, minor = (int(number, 16) for number in device.split(b":"))
                name = os.fsdecode(path.replace(b"\\012", b"\n"))
                yield MappedFile(name, os.makedev(major, minor), int(inode), end - start)


def status_fields(pid: int) -> dict[str, str]:
    """The lines of /proc/PID/status by name; none for a process that has ended."""
    try:
        with open(f"/proc/{pid}/status", errors="replace") as file:
            return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    except OSError:
        return {}


def stat_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat after the program's name, which may itself hold spaces and brackets."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []

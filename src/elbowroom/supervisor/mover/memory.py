"""Another process's memory as /proc shows it: its bytes, its mappings, the state of each page, and its port."""

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom import libc
from elbowroom.limits.overflow_disk import NAME_PREFIX
from elbowroom.protocol.paging import PORT_MAGIC, Port

PAGE = mmap.PAGESIZE
MOVED = f"/{NAME_PREFIX}".encode()

# What `ProcessMemory.pages` gives for a page.
ABSENT, OF_A_FILE, SHARED, OWN, SWAPPED = b"-fsow"
_PRESENT_BIT, _SWAPPED_BIT, _FILE_BIT, _EXCLUSIVE_BIT = 0x80, 0x40, 0x20, 0x01  # of an entry's last byte in pagemap
_BLOCK_BYTES = 1 << 17


def _state_of(bits: int) -> int:
    if not bits & _PRESENT_BIT:
        return SWAPPED if bits & _SWAPPED_BIT else ABSENT
    if bits & _FILE_BIT:
        return OF_A_FILE
    return OWN if bits & _EXCLUSIVE_BIT else SHARED


_STATES = bytes(map(_state_of, range(256)))


class Mapping(NamedTuple):
    """One line of /proc/PID/maps, with what smaps adds to it."""

    start: int
    end: int
    access: bytes  # such as b"rw-p"
    offset: int
    inode: int
    path: bytes
    anonymous_bytes: int = 0  # this and the rest only from `detailed_mappings`; both sizes include swapped pages
    resident_bytes: int = 0
    flags: bytes = b""

    @property
    def moved_name(self) -> bytes | None:
        """What follows the prefix in the name of the mover's file, if this maps one."""
        _, prefix, name = self.path.rpartition(MOVED)
        return name.partition(b" ")[0] if prefix and self.access.endswith(b"p") else None


def _parse(line: bytes, *details: int | bytes) -> Mapping:
    span, access, offset, _, inode, *path = line.split(maxsplit=5)
    start, _, end = span.partition(b"-")
    return Mapping._make((int(start, 16), int(end, 16), access, int(offset, 16), int(inode), b"".join(path), *details))


def mappings(tid: int, containing: bytes) -> list[Mapping]:
    """The mappings of a process whose line has that text."""
    with open(f"/proc/{tid}/maps", "rb", buffering=_BLOCK_BYTES) as lines:
        return [_parse(line[:-1], 0, 0, b"") for line in lines if containing in line]


def detailed_mappings(tid: int) -> Iterator[Mapping]:
    """The mappings with their sizes and flags.

    The kernel walks every page for these, at about 6 ms a gigabyte. A protection key shows as the flag "pk".
    """
    with open(f"/proc/{tid}/smaps", "rb") as file:
        text = b""
        while block := file.read(_BLOCK_BYTES):
            text += block
            start = 0
            while (flags_at := text.find(b"\nVmFlags: ", start)) >= 0 and (end := text.find(b"\n", flags_at + 1)) >= 0:
                entry, flags = text[start:flags_at], text[flags_at + len(b"\nVmFlags: ") : end]
                swapped_kib = _number(entry, b"\nSwap:")
                sizes = [(_number(entry, name) + swapped_kib) << 10 for name in (b"\nAnonymous:", b"\nRss:")]
                key = b" pk" if _number(entry, b"\nProtectionKey:") else b""
                yield _parse(entry[: entry.index(b"\n")], *sizes, flags + key)
                start = end + 1
            text = text[start:]


def _number(entry: bytes, name: bytes) -> int:
    at = entry.find(name)
    return int(entry[at + len(name) : at + len(name) + 24].split()[0]) if at >= 0 else 0


def read_port(tid: int, address: int) -> Port | None:
    port = Port()
    with contextlib.suppress(OSError):
        libc.read_process(tid, address, ctypes.addressof(port), ctypes.sizeof(port))
    return port if port.magic == PORT_MAGIC else None


def port_field(name: str) -> int:
    """Where a field lies in the port."""
    return int(getattr(Port, name).offset)


def find_port(tid: int) -> int | None:
    """The address of the port of a process that has not announced itself."""
    with contextlib.suppress(OSError):
        for mapping in mappings(tid, b"/libelbowroom.so"):
            if mapping.access == b"rw-p":
                data = ctypes.create_string_buffer(mapping.end - mapping.start)
                libc.read_process(tid, mapping.start, ctypes.addressof(data), len(data))
                at = data.raw.find(PORT_MAGIC.to_bytes(8, "little"))
                if at >= 0:
                    return mapping.start + at
    return None


class ProcessMemory:
    """Takes the right to trace the process. Methods raise OSError unless they did all that was asked."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        self._fd = os.open(f"/proc/{tid}/mem", os.O_RDWR)

    def close(self) -> None:
        os.close(self._fd)

    def read(self, address: int, size_bytes: int) -> bytes:
        data = os.pread(self._fd, size_bytes, address)
        _expect(len(data), size_bytes)
        return data

    def read_into(self, buffer: memoryview, address: int, *, is_shared: bool) -> None:
        """Copies the process's memory into a buffer.

        The faster way pins each page, which gives the process its own copy of one that it shares with a fork.
        """
        if is_shared:
            _expect(os.preadv(self._fd, [buffer], address), len(buffer))
        else:
            _expect(libc.read_process(self.tid, address, libc.address_of(buffer), len(buffer)), len(buffer))

    def write(self, address: int, data: bytes) -> None:
        _expect(os.pwrite(self._fd, data, address), len(data))

    def pages(self, start: int, end: int) -> bytes:
        """A byte for each page: ABSENT, OF_A_FILE, or for a private page SHARED with a fork, its OWN or SWAPPED."""
        with open(f"/proc/{self.tid}/pagemap", "rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), (end - start) // PAGE * 8, start // PAGE * 8)
        _expect(len(entries), (end - start) // PAGE * 8)
        return entries[7::8].translate(_STATES)


def _expect(done_bytes: int, wanted_bytes: int) -> None:
    if done_bytes != wanted_bytes:
        raise OSError(errno.EFAULT, "part of its memory cannot be reached")

"""How much memory is left for a worker, after what other workers under the same limit are about to take.

A worker announces its need as a read lock on the file that reports the limit's usage. Every process under that limit
can see it, whichever supervisor it has, and the kernel removes it when the worker dies. The lock's offset holds its
place in the line, and its length the resident size that the worker expects to reach.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct

from .loader_board import GAUGE_VERSION, ROOM_BASE, LoaderBoard

_C_LIBRARY = ctypes.CDLL(None)
_FLOCK = struct.Struct("hhqqi0q")
_PLACE_SHIFT, _PID_SHIFT, _LAST_PLACE = 52, 30, 1023
_UNIT_BYTES = 1 << 16


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 16384)
    finally:
        os.close(fd)


def _field(text: bytes, name: bytes) -> int:
    at = (b"\n" + text).find(b"\n" + name)
    return 0 if at < 0 else int(text[at : at + 80].split(None, 2)[1])


def resident_bytes(pid: "int | str" = "self") -> int:
    return int(_read("/proc/%s/statm" % pid).split()[1]) * mmap.PAGESIZE


def peak_resident_bytes() -> int:
    # Not getrusage, whose peak in a spawned process starts at its parent's.
    return _field(_read("/proc/self/status"), b"VmHWM:") * 1024


def give_back_freed_memory() -> None:
    """Trims the heap. glibc keeps what was freed, and often cannot reuse it for aligned tensors."""
    trim = getattr(_C_LIBRARY, "malloc_trim", None)
    if trim:
        trim(ctypes.c_size_t(0))


class Headroom:
    """One worker's reading of the limit, and its claim on what is left."""

    def __init__(self, board: LoaderBoard) -> None:
        self._board = board
        self._version = self._fd = -1
        self._weights = []  # type: list[tuple[bytes, int]]
        self._has_claim = False

    def free_bytes(self) -> int:
        header = self._board.header
        if self._version != header[GAUGE_VERSION]:
            self._version = header[GAUGE_VERSION]
            path, weights = self._board.gauge()
            if self._fd >= 0:
                os.close(self._fd)
            self._fd = os.open(path, os.O_RDONLY)
            self._weights = [(name.encode(), weight) for name, weight in weights.items()]
        text = os.pread(self._fd, 16384, 0)
        return header[ROOM_BASE] + sum(_field(text, name) * weight for name, weight in self._weights)

    def claim(self, place: int, target_bytes: int) -> None:
        """Place 0 is for a batch that is being made; a waiting one's is how far ahead of the trainer it is."""
        start = min(place, _LAST_PLACE) << _PLACE_SHIFT | os.getpid() << _PID_SHIFT
        self.release()
        with contextlib.suppress(OSError):  # where locks are not supported, the margin has to do
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB, target_bytes // _UNIT_BYTES + 1, start)
            self._has_claim = True

    def release(self) -> None:
        if self._has_claim:
            self._has_claim = False
            with contextlib.suppress(OSError):
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def claimed_before(self, place: int) -> int:
        """What the workers with an earlier place have claimed and not yet taken."""
        total, spans = 0, [(0, min(place, _LAST_PLACE) << _PLACE_SHIFT)]
        while spans:
            low, high = spans.pop()
            if low >= high:
                continue
            with contextlib.suppress(OSError):  # the holder has just ended, or is in another container
                question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, low, high - low, 0)
                kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, question))
                if kind != fcntl.F_UNLCK and length > 0:
                    spans += [(low, start), (start + length, high)]
                    total += max(0, (length - 1) * _UNIT_BYTES - resident_bytes(pid))
        return total

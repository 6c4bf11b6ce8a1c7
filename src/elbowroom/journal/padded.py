"""A journal on a network mount, which cannot set blocks aside and reports a lost write only later.

Its reserve is spaces at the end of the file, which records then overwrite. Bytes stay in memory until a flush has
confirmed them, and are written to the same place again if it fails, so a full mount leaves no hole.
"""

import errno
import os
import time
from typing import BinaryIO

_PIECE_BYTES = 32 << 10  # see attempt_in_pieces in native/write/remote.c
_MOST_PADDING_BYTES = 256 << 10
_UNCONFIRMED_BYTES = 16 << 10
_PAD_AGAIN_S = 5.0


class PaddedFile:
    """Writes records over the spaces at a file's end, and adds more spaces in time."""

    def __init__(self, fd: int, size_bytes: int, reserve_bytes: int) -> None:
        self.confirmed_bytes = size_bytes
        self._fd = fd
        self._reserve_bytes = reserve_bytes
        self._sent_bytes = 0  # of what is pending
        self._padded_to = size_bytes
        self._pad_at = 0.0

    @property
    def is_running_out(self) -> bool:
        """The mount has refused more padding, and little is left."""
        is_refusing = time.monotonic() < self._pad_at
        return is_refusing and self._padded_to - self.confirmed_bytes < self._reserve_bytes // 2

    def put(self, pending: bytearray, *, confirm: bool) -> bool:
        """Takes from `pending` what has been confirmed. False if the mount has refused any of it."""
        is_low = self._padded_to < self.confirmed_bytes + len(pending) + self._reserve_bytes * 3 // 4
        must_pad = is_low and self._reserve_bytes > 0 and time.monotonic() >= self._pad_at
        try:
            self._write(pending[self._sent_bytes :], self.confirmed_bytes + self._sent_bytes)
            self._sent_bytes = len(pending)
            if pending and (confirm or must_pad or len(pending) > _UNCONFIRMED_BYTES):
                confirm_writes(self._fd)
                self.confirmed_bytes, self._sent_bytes = self.confirmed_bytes + len(pending), 0
                pending.clear()
        except OSError:
            self._sent_bytes = 0
            return False
        if must_pad:
            self._pad()
        return True

    def _pad(self) -> None:
        """Adds spaces a piece at a time, so that a nearly full mount gives what it has."""
        self._padded_to = max(self._padded_to, self.confirmed_bytes)
        try:
            while self._padded_to < self.confirmed_bytes + self._reserve_bytes:
                self._write(b" " * _PIECE_BYTES, self._padded_to)
                confirm_writes(self._fd)
                self._padded_to += _PIECE_BYTES
        except OSError:
            self._pad_at = time.monotonic() + _PAD_AGAIN_S

    def stop_padding(self) -> None:
        self._reserve_bytes = 0

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, data[done : done + _PIECE_BYTES], offset + done)


def confirm_writes(fd: int) -> None:
    """Raises OSError if the mount has refused something that it had accepted."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


def records_end(file: BinaryIO) -> int:
    """The size of a journal without its padding. Leaves the file's position as it is."""
    position, size = file.tell(), os.fstat(file.fileno()).st_size
    file.seek(max(0, size - 1))
    if file.read(1) == b" ":
        start = file.seek(max(0, size - _MOST_PADDING_BYTES))
        size = start + len(file.read().rstrip(b" "))
    file.seek(position)
    return size

"""Appends records. Never raises and never grows without bound, whatever happens to the disk under it."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from elbowroom.journal import runs
from elbowroom.journal.padded import PaddedFile, confirm_writes
from elbowroom.journal.reader import Journal, parse_line
from elbowroom.limits.mounts import mount_of, read_mounts

_MB = 1_000_000
_BUDGET_PERIOD_S = 30 * 86400
# Bytes for 30 days. Kinds not named here share _OTHER_BUDGET, and the sum stays under 20 MB.
_BUDGETS = {"disk": 3.5 * _MB, "memory": 3 * _MB, "save": 3 * _MB, "files": 2 * _MB, "processes": 1.5 * _MB}
_BUDGETS |= {"shm": _MB, "notice": _MB, "failure": _MB / 2, "checkpoint": _MB, "progress": _MB / 2}
_BUDGETS |= {"gpu": 0.3 * _MB, "gpu_job": 0.5 * _MB, "gpu_error": 0.1 * _MB}
_OTHER_BUDGET = 2 * _MB
_RESERVE_BYTES = 128 << 10  # set aside in advance, so that a full disk can still be recorded
_PENDING_LIMIT = 4 * _MB
# On a network mount these are not worth a flush of their own, nor the last of the reserve.
_SAMPLES = frozenset({"disk", "memory", "files", "processes", "shm", "progress", "loader", "gpu", "gpu_job"})


class JournalWriter:
    """One journal, for any thread. Records wait in memory for as long as there is nowhere to put them."""

    def __init__(self, run_id: str, file_name: str, clock: Callable[[], float] = time.time) -> None:
        self.path: Path | None = None
        self._relative = Path("runs", run_id, file_name)
        self._clock = clock
        self._began = clock()
        self._lock = threading.Lock()
        self._fd = -1
        self._padded: PaddedFile | None = None  # in place of appending to `_fd`, on a network mount
        self._pending = bytearray()
        self._spent: dict[str, int] = {}
        self._written = self._reserved = 0

    def write(self, kind: str, fields: Mapping[str, object], *, essential: bool = False, durable: bool = False) -> bool:
        """Whether the record reached the file. An essential one has no budget; a durable one is also synced."""
        now = self._clock()
        line = json.dumps({"t": round(now, 3), "k": kind, **fields}, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            is_sample = kind in _SAMPLES and not (essential or durable)
            if is_sample and self._padded and self._padded.is_running_out:
                return False
            if not (essential or durable or self._afford(kind, len(line), now)):
                return False
            self._pending += line
            written = self._flush(confirm=not is_sample) or (
                self.path is None and self._move([runs.home(), *runs.spare_homes()])
            )
            if written and durable:
                with contextlib.suppress(OSError):
                    os.fsync(self._fd)
            return written

    def _afford(self, kind: str, size_bytes: int, now: float) -> bool:
        account = kind if kind in _BUDGETS else ""
        allowed = _BUDGETS.get(kind, _OTHER_BUDGET) * (0.25 + 0.75 * max(0, now - self._began) / _BUDGET_PERIOD_S)
        spent = self._spent.get(account, 0) + size_bytes
        if spent > allowed or len(self._pending) > _PENDING_LIMIT:
            return False
        self._spent[account] = spent
        return True

    def _flush(self, *, confirm: bool = True) -> bool:
        if self._fd < 0:
            return False
        if self._padded:
            is_written = self._padded.put(self._pending, confirm=confirm)
            self._written = self._padded.confirmed_bytes
            return is_written
        try:
            while self._pending:
                count = os.write(self._fd, self._pending)
                self._written += count
                del self._pending[:count]
        except OSError:
            return False
        if sys.platform == "linux" and self._reserved < self._written + _RESERVE_BYTES // 2:
            from elbowroom.libc import set_aside

            if set_aside(self._fd, self._written, _RESERVE_BYTES):
                self._reserved = self._written + _RESERVE_BYTES
        return True

    def _contents(self) -> bytes:
        with contextlib.suppress(OSError):
            if self.path:
                return self.path.read_bytes()[: self._written] + self._pending
        return bytes(self._pending)

    def _move(self, homes: list[Path]) -> bool:
        """Starts the journal afresh in the first home that can take all of it."""
        contents = self._contents()
        for home in homes:
            path = home / self._relative
            if path != self.path and (fd := _create(home, path, contents)) is not None:
                if self._fd >= 0:
                    with contextlib.suppress(OSError):
                        os.close(self._fd)
                self.path, self._fd, self._written, self._reserved = path, fd, len(contents), 0
                self._padded = PaddedFile(fd, len(contents), _RESERVE_BYTES) if _is_remote(path) else None
                self._pending.clear()
                return self._flush()
        return False

    def heartbeat(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._flush() and self.path:
                os.utime(self.path)

    def read_back(self) -> Journal:
        with self._lock:
            return Journal([record for record in map(parse_line, self._contents().split(b"\n")) if record], self.path)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._flush() or self._move(runs.spare_homes()):
                os.ftruncate(self._fd, self._written)  # gives back the reserve
                if self._padded:
                    self._padded.stop_padding()


def _is_remote(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and mount_of(os.path.realpath(path), read_mounts()).is_remote
    return False


def _create(home: Path, path: Path, contents: bytes) -> int | None:
    fd = None
    try:
        if home in runs.spare_homes():
            home.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not runs.is_private(home.parent):
                return None
        home.mkdir(0o700, parents=True, exist_ok=True)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, exist_ok=True)
        is_remote = _is_remote(path.parent)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        fd = os.open(path, flags if is_remote else flags | os.O_APPEND, 0o600)
        if os.write(fd, contents) == len(contents):
            if is_remote:
                confirm_writes(fd)
            return fd
    except OSError:
        pass
    with contextlib.suppress(OSError):
        if fd is not None:
            os.close(fd)
            path.unlink()
        path.parent.rmdir()
    return None

"""Recognises a process that reads its own growing output, such as an archive that is being added to itself."""

from __future__ import annotations

import contextlib
import math
import os
import stat
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.limits.procfs import open_files
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import Part
from elbowroom.units import KIB, MIB, format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import Record
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.run import Run

_SAMPLE_S = 0.25
_MOST_SUSPECTS = 32
_FEW_CALLS = 8
_STEPS = 3  # samples in a row in which the reader and the file have both moved on
_HEADER_BYTES = 128 * KIB  # a buffered look at a file's start gets no further
_WARN_BYTES = 64 * MIB  # below this, a process that follows its own log is nobody's business
_ECHO_BYTES, _ECHO_WINDOW_BYTES = 48, 4 * MIB
_DATABASE_STARTS = (b"SQLite format 3", b"\x89HDF\r\n", b"\x37\x7f\x06", b"\xd9\xd5\x05\xf9", b"CDF\x01", b"CDF\x02")
_DATABASE_SUFFIXES = (".h5", ".hdf5", ".nc", ".db", ".sqlite", ".sqlite3", ".mdb", ".duckdb", "-wal", "-journal")


class _Look(NamedTuple):
    """How far a process has read in a file that it also writes."""

    reader: int  # its descriptor
    read_bytes: int
    size_bytes: int


class _Suspect:
    """What successive looks have shown of one process and one file."""

    def __init__(self, mount: str) -> None:
        self.mount = mount
        self.first: _Look | None = None
        self.last: _Look | None = None
        self.steps = 0
        self.stood_still = False  # the file grew and the reader did not follow
        self.is_named = False


class Runaways(Part):
    """Names the files that grow because their writer reads them, so that no room is made for those."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._suspects: dict[tuple[int, str], _Suspect] = {}  # by process and path
        self._named: set[tuple[int, str]] = set()
        self._ending: set[tuple[int, str]] = set()  # runaways whose reader is closed, and whose writer may yet flush
        self._descriptors: dict[int, Counter[str]] = {}  # by process, then by path
        self._counted_at = 0.0

    def on_event(self, event: Event) -> None:
        if self._ending and event.kind == EventKind.WRITE:
            self._ending.discard((event.pid, event.path))
        file = self.run.files.get(event.path)
        if not file or not file.read_back or file.pid != event.pid:
            return
        if event.kind in (EventKind.READ, EventKind.WRITE) and len(self._suspects) < _MOST_SUSPECTS:
            path = file.stand_in.data_path if file.stand_in else event.path
            mount = self.run.mounts.holding(path).point if file.stand_in else file.mount
            self._suspects.setdefault((event.pid, path), _Suspect(mount))
            self.run.loop.tick_soon(self, _SAMPLE_S)

    def tick(self, now: float) -> float:
        for key in list(self._suspects):
            self._examine(*key, is_stopped=False)
        return _SAMPLE_S if self._suspects else math.inf

    def on_hold(self, hold: HeldCall) -> bool:
        self.is_fed_by_room_for(hold)
        return False

    def on_record(self, record: Record) -> None:
        if record["k"] == "failure" and record.get("pid"):
            self._suspects.setdefault((record["pid"], record["path"]), _Suspect(record["mount"]))
            self._examine(record["pid"], record["path"], is_stopped=True)

    def is_fed_by_room_for(self, hold: HeldCall) -> bool:
        """Whether room made for this call would go to a runaway, which may be another process on the same mount."""
        self.run.loop.assert_here()
        if hold.fd >= 0 and (self.run.shared.held_calls <= _FEW_CALLS or self._is_open_twice(hold)):
            self._suspects.setdefault((hold.pid, hold.path), _Suspect(hold.mount))
        on_mount = [key for key, suspect in self._suspects.items() if suspect.mount == hold.mount]
        are_named = [self._examine(*key, is_stopped=True) for key in on_mount]
        return any(are_named) or (hold.pid, hold.path) in self._ending

    def _is_open_twice(self, hold: HeldCall) -> bool:
        """A crowd of held calls shares one look at their process, or each would read the descriptors of all."""
        if time.monotonic() > self._counted_at + _SAMPLE_S:
            self._descriptors.clear()
        if hold.pid not in self._descriptors:
            self._descriptors[hold.pid] = Counter(each.target for each in open_files(hold.pid))
            self._counted_at = time.monotonic()
        return self._descriptors[hold.pid][hold.path] > 1

    def advice(self, hold: HeldCall) -> list[str]:
        if not any(suspect.is_named and suspect.mount == hold.mount for suspect in self._suspects.values()):
            return []
        stop = f"elbowroom room {self.run.id} --give-up"
        return [f"the runaway file would take any room that is made, so nothing is moved or deleted; stop it: {stop}"]

    def _examine(self, pid: int, path: str, *, is_stopped: bool) -> bool:
        """`is_stopped`: the disk is full, so there will be no further sample to wait for."""
        suspect = self._suspects[pid, path]
        try:
            look = self.run.loop.on_mount(suspect.mount, partial(_look, pid, path))
        except OSError:
            return suspect.is_named
        if look is None:
            if self._suspects.pop((pid, path)).is_named:
                self._ending.add((pid, path))
            return False
        _follow(suspect, look)
        if suspect.is_named or not self._is_runaway(pid, suspect, look, is_stopped=is_stopped):
            return suspect.is_named
        if not self.run.loop.on_mount(suspect.mount, partial(_is_database, pid, path, look)):
            suspect.is_named = True
            self._name(pid, path, suspect.mount, look)
        return suspect.is_named

    def _is_runaway(self, pid: int, suspect: _Suspect, look: _Look, *, is_stopped: bool) -> bool:
        # A chasing reader has read what was written after it was first seen reading, and keeps going.
        is_chasing = suspect.steps >= _STEPS and look.read_bytes > (suspect.first or look).size_bytes
        if not is_stopped:
            return is_chasing and look.size_bytes >= _WARN_BYTES
        if is_chasing:
            return True
        if suspect.stood_still or look.read_bytes <= _HEADER_BYTES:
            return False
        is_close_behind = look.read_bytes >= look.size_bytes * 2 / 3 and look.size_bytes >= MIB
        return is_close_behind or self.run.loop.on_mount(suspect.mount, partial(_echoes, pid, look))

    def _name(self, pid: int, path: str, mount: str, look: _Look) -> None:
        if (pid, path) not in self._named:
            self._named.add((pid, path))
            self.run.record(
                {"k": "runaway", "path": path, "mount": mount, "pid": pid, "size_bytes": look.size_bytes},
                essential=len(self._named) <= _MOST_SUSPECTS,
            )
            self.run.say(
                f"{self.run.short(path)} ({format_size(look.size_bytes)}) looks like a runaway: process {pid} reads it "
                "while writing it, so it may grow without end. Write it outside the folder that it is made from"
            )


def _follow(suspect: _Suspect, look: _Look) -> None:
    last, suspect.last = suspect.last, look
    if last is None or last.reader != look.reader or look.read_bytes < last.read_bytes:
        suspect.first, suspect.steps = look, 0
        suspect.stood_still = last is not None  # it jumps about, so it does not read in sequence
    elif look.read_bytes > last.read_bytes and look.size_bytes > last.size_bytes:
        suspect.steps, suspect.stood_still = suspect.steps + 1, False
    elif look.read_bytes == last.read_bytes and look.size_bytes > last.size_bytes + MIB:
        suspect.first, suspect.steps, suspect.stood_still, suspect.is_named = look, 0, True, False


def _look(pid: int, path: str) -> _Look | None:
    """None unless the process writes at the file's end, and has a second descriptor that only reads it."""
    readers, writers, size_bytes = [], [], 0
    for each in open_files(pid):
        if each.target != path:
            continue
        with contextlib.suppress(OSError), open(f"/proc/{pid}/fdinfo/{each.fd}", "rb") as info:
            position, flags = int(info.readline().split()[1]), int(info.readline().split()[1], 8)
            status = each.stat()
            size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if flags & os.O_ACCMODE == os.O_RDONLY:
                readers.append((position, each.fd))
            else:
                writers.append(bool(flags & os.O_APPEND) or position >= size_bytes * 0.9)
    if not (readers and any(writers) and size_bytes):
        return None
    position, reader = max(readers)
    return _Look(reader, position, size_bytes)


def _read(pid: int, look: _Look, start: int, end: int) -> bytes:
    try:
        with open(f"/proc/{pid}/fd/{look.reader}", "rb", buffering=0) as file:  # with an offset of its own
            return os.pread(file.fileno(), max(0, end - max(0, start)), max(0, start))
    except OSError:
        return b""


def _echoes(pid: int, look: _Look) -> bool:
    """Whether what was written last is what was read last. Compressing compressed data leaves it as it is."""
    tail = _read(pid, look, look.size_bytes - 4 * _ECHO_BYTES, look.size_bytes)
    behind = _read(pid, look, look.read_bytes - _ECHO_WINDOW_BYTES, min(look.read_bytes, look.size_bytes - len(tail)))
    pieces = (tail[start : start + _ECHO_BYTES] for start in range(0, len(tail), _ECHO_BYTES))
    return any(len(set(piece)) >= 8 and piece in behind for piece in pieces)


def _is_database(pid: int, path: str, look: _Look) -> bool:
    return path.endswith(_DATABASE_SUFFIXES) or _read(pid, look, 0, 16).startswith(_DATABASE_STARTS)

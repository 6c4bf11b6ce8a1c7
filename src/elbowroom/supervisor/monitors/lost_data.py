"""Finds the files that lost data on a network or FUSE mount, which accepts a write and may refuse it later.

The library reports such an error when a call gets it. When none does (a mapping, an exit without close), the kernel
keeps it for the next flush of the file, and this part makes that flush. It waits until the job has let go of the file,
since a flush on another descriptor would take the error from the job's own close.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from elbowroom.diagnosis.damage import damage_lines
from elbowroom.limits.deferred_errors import take_deferred_error
from elbowroom.limits.procfs import OpenFile, mapped_files, open_files
from elbowroom.protocol.events import EMPTY, MAPPABLE, Event, EventKind
from elbowroom.supervisor.core.files import WrittenFile
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.text import counted

if TYPE_CHECKING:
    from elbowroom.journal.records import DamagedFile, ErrnoName, Record
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.run import Run

_SOON_S, _SLOWEST_S = 0.2, 5.0
_REST_PER_CPU, _REST_PER_WAIT = 100, 10
_TURN_S, _TURN_IN_HOLD_S, _LAST_TURN_S = 0.2, 1.0, 10.0
_LAST_FLUSH_S = 120.0  # one file may have gigabytes still to be written
_LISTED_MEANWHILE = 100
_NAMED = 50


class _Unconfirmed:
    """What is known of a file whose last writes the server may still refuse."""

    def __init__(self) -> None:
        self.may_be_mapped = False
        self.holder: OpenFile | None = None  # the descriptor by which the job was last seen to have it
        self.held_at = 0.0  # when a call on it was last held, which the library mends by itself


class _Loss(NamedTuple):
    """The error with which a file lost data."""

    errno: ErrnoName
    is_certain: bool  # a write's error may be its own, and then the job was told which bytes are missing


class LostData(Part):
    """Flushes files that the job has let go of. It comes before the parts that judge, move or delete files."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._types: dict[str, str | None] = {}  # by mount point; None for a local one
        self._unconfirmed: dict[WrittenFile, _Unconfirmed] = {}
        self._losses: dict[WrittenFile, _Loss] = {}
        self._strangers: dict[str, WrittenFile] = {}  # not opened by the job, such as its redirected output
        self._recorded: list[DamagedFile] = []
        self._outputs = {each.target for each in open_files(os.getpid()) if each.fd in (1, 2) and each.target[0] == "/"}
        self._has_ended = False
        self._unchecked = 0
        self._rest_until = 0.0

    def _remote_type(self, file: WrittenFile) -> str | None:
        if file.mount not in self._types:
            mount = self.run.mounts.holding(file.path, file.device)
            self._types[file.mount] = mount.fstype if mount.is_remote else None
        return self._types[file.mount]

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.WRITE and (file := self.run.files.get(event.path)) and self._remote_type(file):
            if event.flags & EMPTY and file in self._losses:
                del self._losses[file]
                file.lost_data = False
            file.is_unconfirmed = True
            self._unconfirmed.setdefault(file, _Unconfirmed()).may_be_mapped |= bool(event.flags & MAPPABLE)
        if self._unconfirmed or self._losses:
            self.run.loop.tick_soon(self, max(_SOON_S / 2, self._rest_until - time.monotonic()))

    def on_record(self, record: Record) -> None:
        if record["k"] == "failure" and record["late"]:
            file = self.run.files.get(record["path"]) or self._stranger(record["path"], record["mount"])
            if self._remote_type(file):
                self._note_loss(
                    file, _Loss(record["errno"], record["call"] in ("close", "fsync", "fdatasync", "msync"))
                )

    def _stranger(self, path: str, mount: str) -> WrittenFile:
        return self._strangers.setdefault(path, WrittenFile(path, mount, 0, 0, 0, 0, False, 0.0, 0.0))

    def _note_loss(self, file: WrittenFile, loss: _Loss) -> None:
        if loss.is_certain or file not in self._losses:
            self._losses[file] = loss
        file.lost_data = True
        self.run.files.look_again(file)
        self.run.files.mark_changed()
        self.run.loop.tick_soon(self, _SOON_S)

    def on_hold(self, hold: HeldCall) -> bool:
        if (file := self.run.files.get(hold.path)) and file in self._unconfirmed:
            self._unconfirmed[file].held_at = time.monotonic()
        if self._unconfirmed:
            self._confirm(self._let_go(), _TURN_IN_HOLD_S)
        return False

    def tick(self, now: float) -> float:
        began = time.thread_time()
        files = self._let_go()
        scanned = time.monotonic()
        self._confirm(files, _TURN_S)
        self._record(self._damaged()[:_LISTED_MEANWHILE])
        rest_s = max((time.thread_time() - began) * _REST_PER_CPU, (time.monotonic() - scanned) * _REST_PER_WAIT)
        rest_s = min(_SLOWEST_S, rest_s)
        self._rest_until = time.monotonic() + rest_s
        if not self._unconfirmed:
            return math.inf
        is_fresh = any(file.changed_at > time.time() - _SLOWEST_S for file in self._unconfirmed)
        return max(rest_s, _SOON_S if is_fresh else 1.0)

    def _let_go(self) -> list[WrittenFile]:
        """The unconfirmed files that no process of the job can still write to."""
        loose = {
            file
            for file, state in self._unconfirmed.items()
            if not (file.missing_since or (state.holder and state.holder.is_still_open()))
            or self.run.files.get(file.path) is not file
        }
        if not loose:
            return []
        pids = self.run.processes.pids()
        by_path = {file.path: file for file in loose if self.run.files.get(file.path) in (None, file)}
        for opened in (each for pid in pids for each in open_files(pid)):
            if (file := by_path.get(opened.target)) and opened.is_for_writing():
                self._unconfirmed[file].holder = opened
                loose.discard(file)
        if any(self._unconfirmed[file].may_be_mapped for file in loose):
            mapped = {each.inode for pid in pids for each in mapped_files(pid, containing=" rw-s ")}
            loose = {file for file in loose if file.inode not in mapped}
        return list(loose)

    def _confirm(self, files: list[WrittenFile], turn_s: float, timeout_s: float = 0.0) -> None:
        """Flushes the files, the largest first, for as long as the turn lasts."""
        by_mount: dict[str, list[WrittenFile]] = {}
        for file in sorted(files, key=lambda file: -file.size):
            by_mount.setdefault(file.mount, []).append(file)
        for point, some in by_mount.items():
            flush = partial(self._flush, [(file, file.opened_at) for file in some], self._types[point] or "", turn_s)
            deadline = time.monotonic() + timeout_s
            while True:
                try:
                    for note in self.run.loop.on_mount(f"the flushes on {point}", flush):
                        note()
                    break
                except TimeoutError:
                    if time.monotonic() >= deadline:
                        break
                    time.sleep(_SOON_S)

    def _flush(self, files: list[tuple[WrittenFile, float]], fstype: str, turn_s: float) -> list[partial[None]]:
        """Flushes on the mount's thread. An error shows only once, so it is also posted, in case nobody still waits."""
        notes, began = [], time.monotonic()
        for file, opened_at in files:
            try:
                error = 0 if file.stand_in else take_deferred_error(file.path, file.inode, fstype)
            except FileNotFoundError:
                notes.append(partial(self._note_missing, file))
                continue
            notes.append(partial(self._note_flush, file, opened_at, began, error))
            if error:
                self.run.loop.post(notes[-1])
            if time.monotonic() > began + turn_s:
                break
        return notes

    def _note_missing(self, file: WrittenFile) -> None:
        """Forgets a missing file once the table has; until then it may turn up under another name."""
        if self.run.files.get(file.path) is not file:
            self._unconfirmed.pop(file, None)

    def _note_flush(self, file: WrittenFile, opened_at: float, began: float, error: int) -> None:
        state = self._unconfirmed.get(file)
        if state and error and state.held_at < began:
            self._note_loss(file, _Loss(cast("ErrnoName", errno.errorcode[error]), is_certain=True))
            if not self._has_ended:
                self.run.say_once(f"lost on {file.mount}", *damage_lines([self._describe(file)], self.run.cwd, 1))
        if state and file.opened_at == opened_at:
            del self._unconfirmed[file]
            file.is_unconfirmed = False
            self.run.files.mark_changed()

    def _describe(self, file: WrittenFile) -> DamagedFile:
        loss = self._losses[file]
        return {
            "path": file.path,
            "mount": file.mount,
            "errno": loss.errno,
            "certain": loss.is_certain,
            "inode": file.inode,
            "mtime_ns": file.mtime_ns,
        }

    def _damaged(self) -> list[DamagedFile]:
        """The damaged files that still exist. One that has left the table may just have been too small to track."""
        for file in list(self._losses):
            now_there = self.run.files.get(file.path)
            if now_there is not file and (now_there or self._is_gone(file)):
                del self._losses[file]
        return sorted(map(self._describe, self._losses), key=lambda each: each["path"])

    def _is_gone(self, file: WrittenFile) -> bool:
        with contextlib.suppress(OSError):
            return not self.run.loop.on_mount(file.mount, partial(os.path.lexists, file.path))
        return False

    def _record(self, damaged: list[DamagedFile], *, last: bool = False) -> None:
        if damaged != self._recorded or (last and damaged):
            self.run.record({"k": "damaged", "files": damaged}, essential=last or not self._recorded)
            self._recorded = damaged

    def finish(self, end: JobEnd) -> None:
        self._has_ended = True
        for path in self._outputs:
            if not self.run.files.get(path):
                file = self._stranger(path, self.run.mounts.holding(path).point)
                if self._remote_type(file):
                    self._unconfirmed[file] = _Unconfirmed()
        self._confirm(list(self._unconfirmed), _LAST_TURN_S, _LAST_FLUSH_S)
        self.run.loop.run_tasks()
        self._unchecked = sum(not file.missing_since for file in self._unconfirmed)
        if self._losses:
            self.run.files.refresh(everything=True)
        self._record(self._damaged(), last=True)

    def close(self) -> None:
        lines = damage_lines(self._recorded, self.run.cwd, _NAMED, self.run.id)
        if self._unchecked:
            lines.append(
                f"there was no time to check {counted(self._unchecked, 'file')} for data that a server refused"
            )
        if lines:
            self.run.say(*lines)

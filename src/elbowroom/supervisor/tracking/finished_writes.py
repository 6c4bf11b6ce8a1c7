"""Finds out whether the job has finished writing a file. Closes are not reported, so it looks at the writer."""

from __future__ import annotations

import contextlib
import math
import os
import time
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from elbowroom.checkpoints import SeenFile
from elbowroom.checkpoints.contents import contents_of
from elbowroom.checkpoints.formats import is_intact, read_file
from elbowroom.checkpoints.model import Contents
from elbowroom.limits.procfs import OpenFile, open_files
from elbowroom.supervisor.core.batches import look_in_batches
from elbowroom.text import is_within

if TYPE_CHECKING:
    from elbowroom.supervisor.core.files import WrittenFile
    from elbowroom.supervisor.core.mounts import Mounts

_OUTLIVED_S = 60.0  # a launcher ends the job within 30 s of losing a rank
_MOST_OPEN_AT_EXIT = 1000  # in a job that succeeded, a writer's earlier files were closed by the writer itself
_NO_CONTENTS = Contents()


class _Closing:
    """A file as it was when it was first found closed."""

    is_doubtful = False
    is_broken = False
    contents: Contents | None = None  # once they were looked at

    def __init__(self, file: WrittenFile, status: os.stat_result, now: float) -> None:
        self.opened_at = file.opened_at
        self.size = status.st_size
        self.mtime_ns = status.st_mtime_ns
        self.seen_at = now
        # A file server has a clock of its own, and a copy may keep the time of its original.
        is_plausible = file.opened_at - 2 <= status.st_mtime <= now + 1
        self.written_at = status.st_mtime if is_plausible else file.changed_at


class FinishedWrites:
    """Remembers which files were found closed, and whether they seemed whole."""

    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts
        self.is_waiting = False  # for something that no event will announce
        self._closed: dict[WrittenFile, _Closing] = {}
        self._whole_sizes: dict[str, int] = {}  # by path: what a file that is overwritten came to last time

    def describe(self, files: list[WrittenFile]) -> list[SeenFile]:
        self.update(files)
        now = time.time()
        seen = [self._describe(file, now) for file in files]
        self.is_waiting = len(self._closed) < len(files) or any(file.is_doubtful for file in seen)
        return seen

    def update(self, files: list[WrittenFile], *, has_succeeded: bool = False) -> None:
        """Looks at the files that are new or have changed, and forgets all that are not among `files`."""
        earlier, self._closed = self._closed, {}
        changed: dict[tuple[str, int], list[WrittenFile]] = {}  # by mount and writer
        for file in files:
            closing = earlier.get(file)
            if closing and closing.opened_at == file.opened_at and file.mtime_ns <= closing.mtime_ns:
                self._closed[file] = closing
                continue
            if closing and not closing.is_doubtful and not closing.is_broken:
                self._whole_sizes[file.path] = closing.size
            changed.setdefault((file.mount, file.pid), []).append(file)
        for (mount, pid), group in changed.items():
            writing = _open_for_writing(pid)
            if has_succeeded and len(group) > _MOST_OPEN_AT_EXIT:
                group.sort(key=attrgetter("opened_at"))
                self._find_closed(mount, group[:-_MOST_OPEN_AT_EXIT], writing or [])
                del group[:-_MOST_OPEN_AT_EXIT]
            self._find_closed(mount, group, writing)

    def _describe(self, file: WrittenFile, now: float) -> SeenFile:
        closing = self._closed.get(file)
        if not closing:
            return SeenFile(file.path, file.size, file.changed_at, is_finished=False, writer=file.pid)
        closing.is_doubtful &= now - closing.seen_at < _OUTLIVED_S
        is_finished = not (file.cut_short or file.lost_data or file.is_unconfirmed or closing.is_broken)
        contents = closing.contents or _NO_CONTENTS
        return SeenFile(
            file.path, closing.size, closing.written_at, is_finished, closing.is_doubtful, file.pid, contents
        )

    def look_inside(self, file: WrittenFile) -> bool:
        """Reads the contents of a save whose name leaves a doubt. Returns whether that has shown something new."""
        closing = self._closed.get(file)
        if not closing or closing.contents is not None:
            return False
        closing.contents = Contents()
        with contextlib.suppress(OSError):
            closing.contents = self._mounts.call(file.mount, lambda: contents_of(read_file(file.path).pickled))
        return any(closing.contents)

    def _find_closed(self, mount: str, files: list[WrittenFile], writing: list[OpenFile] | None) -> None:
        """`writing` is None when the writer has ended, which may have cut any of its files short."""
        now = time.time()
        sized = [(file, math.inf if writing is None else self._whole_sizes.get(file.path, 0)) for file in files]
        looks = look_in_batches(self._mounts, mount, partial(_look, writing or []), sized)
        for (file, whole_size), (status, intact) in zip(sized, looks, strict=False):
            if status:
                closing = self._closed[file] = _Closing(file, status, now)
                if status.st_size < whole_size:
                    self._judge(file, closing, intact, trust_format=True)

    def _doubt(self, file: WrittenFile, closing: _Closing, *, trust_format: bool) -> None:
        intact = None
        with contextlib.suppress(OSError):
            intact = self._mounts.call(file.mount, partial(is_intact, file.path))
        self._judge(file, closing, intact, trust_format=trust_format)

    def _judge(self, file: WrittenFile, closing: _Closing, intact: bool | None, *, trust_format: bool) -> None:
        last_size = self._whole_sizes.get(file.path)
        closing.is_broken = intact is False
        closing.is_doubtful = closing.size < last_size * 0.9999 if last_size else not (intact and trust_format)

    def job_succeeded(self) -> None:
        for closing in self._closed.values():
            closing.is_doubtful = False

    def job_failed(self, since: float, *, was_interrupted: bool) -> None:
        """Doubts each writer's last file, since an exception closes it and torch.save even ends it like a whole one."""
        if self._closed:
            last_opened_at = {file.pid: file.opened_at for file in sorted(self._closed, key=lambda f: f.opened_at)}
            for file, closing in self._closed.items():
                if file.opened_at == last_opened_at[file.pid] and closing.written_at >= since:
                    closing.seen_at = time.time()
                    self._doubt(file, closing, trust_format=not was_interrupted)


def _open_for_writing(pid: int) -> list[OpenFile] | None:
    """The files that the process has open for writing; None when it has ended."""
    found = [each for each in open_files(pid) if each.is_for_writing()]
    # A dying process loses its memory, and with it its command line, before its descriptors.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return found if command.read(1) else None
    return None


def _look(writing: list[OpenFile], sized: tuple[WrittenFile, float]) -> tuple[os.stat_result | None, bool | None]:
    """The file's status if it is closed, and whether it is intact if it is under its whole size."""
    file, whole_size = sized
    status = None
    try:
        status = _status_if_closed(file, writing)
        return status, is_intact(file.path) if status and status.st_size < whole_size else None
    except OSError:
        return status, None


def _status_if_closed(file: WrittenFile, writing: list[OpenFile]) -> os.stat_result | None:
    """The status is taken last. An earlier one could be from just before the job's final write and its close."""
    still_open = set()
    for each in writing:
        with contextlib.suppress(OSError):
            if is_within(each.target, file.mount) or each.target == os.path.realpath(file.path):
                held = each.stat()
                still_open.add((held.st_dev, held.st_ino))
    status = os.stat(file.path)
    identities = {(file.device, file.inode), (status.st_dev, status.st_ino)}  # two, if it was spilled in mid-write
    return None if identities & still_open else status


def others_end_marks(seen: list[SeenFile]) -> tuple[list[SeenFile], bool]:
    """torch.distributed.checkpoint has one rank write `.metadata`, once every rank has finished its shards.

    Returns those that are there, and whether the latest save still lacks its own.
    """
    shards = sorted((file for file in seen if file.path.endswith(".distcp")), key=lambda file: file.written_at)
    last_shards = {os.path.join(os.path.dirname(shard.path), ".metadata"): shard for shard in shards}
    own = {file.path for file in seen}
    marks, is_awaited = [], False
    for path, shard in sorted(last_shards.items(), key=lambda item: item[1].written_at):
        is_awaited = path not in own
        with contextlib.suppress(OSError):
            # An older one is from an earlier save into the same folder. Both times are the file server's.
            if is_awaited and os.stat(path).st_mtime_ns >= os.stat(shard.path).st_mtime_ns:
                marks.append(SeenFile(path, 0, shard.written_at, writer=shard.writer))
                is_awaited = False
    return marks, is_awaited

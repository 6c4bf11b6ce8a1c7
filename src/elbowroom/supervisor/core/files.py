"""The files that the job has written, kept up to date from its events and from stat."""

import contextlib
import errno
import os
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from elbowroom.libc import born_ns
from elbowroom.limits.procfs import open_files
from elbowroom.protocol.events import EXCHANGE, FOLDER, NEW_NAME, Event, EventKind
from elbowroom.supervisor.core.fingerprints import Fingerprints
from elbowroom.supervisor.core.mounts import Mounts
from elbowroom.supervisor.core.renames import PathMap, renamed_paths
from elbowroom.units import KIB, MIB

TRACKED_FILES = 20_000  # beyond it, crowds of files that are too small to be worth moving are only counted
MOST_FILES = 500_000  # about 250 MB; beyond it, so is the smaller half of the rest
_TINY_BYTES = 4 * KIB  # a symlink can take as much
_CROWD = 100  # files in one folder; fewer may be the parts of a checkpoint
_FEW_FILES = 2000  # so few can all be looked at whenever that is asked for
_ACTIVE_S = 10.0  # a file that changed this recently is looked at on every refresh
_IDLE_PER_REFRESH = 100
_MISSING_S = 1.0  # the event that says where a missing file went may still be on its way
_LOOK_S, _LOOKS_AT_ONCE = 0.5, 1000
_SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")
_SPILL_FOLDERS = "the spill folders"  # one that hangs must not be blamed on the mount that holds the link

# A file's status and the room that it takes at home; or only whether it may still be there.
_Look = tuple[os.stat_result, int] | bool


def database_partners(path: str) -> list[str]:
    """The database of which `path` would be a journal, or else the journals that it would have as a database."""
    if path.endswith(_SQLITE_SUFFIXES):
        return [path.rpartition("-")[0]]
    return [path + suffix for suffix in _SQLITE_SUFFIXES]


class StandIn(NamedTuple):
    """What has a file's name while its data is elsewhere."""

    kind: Literal["link"]
    data_path: str


@dataclass(slots=True, eq=False)
class WrittenFile:
    """One object follows a file through its renames, and leaves the table when the file is deleted."""

    path: str
    mount: str
    device: int
    inode: int
    born_ns: int
    pid: int  # the last process that opened it for writing
    created: bool  # this run made the file, as opposed to opening one that was there
    opened_at: float  # Unix time at which it was last opened for writing
    changed_at: float  # Unix time of that, or of the last change seen since
    replaced: bool = False  # its name was that of a file from before the run
    size: int = 0
    disk_bytes: int = 0  # 0 once spilled
    mtime_ns: int = 0
    read_back: bool = False  # the job has opened it for reading
    read_at: float = 0.0  # Unix time at which it last did; infinite if an earlier attempt went back to it
    is_foreign: bool = False  # the user named it, and this run has not written to it
    cut_short: bool = False  # a write to it failed, and it has not been opened for writing since
    rolls_back: bool = False  # it was part of a database with a journal then, which undoes a failed transaction
    is_unconfirmed: bool = False  # on a remote mount, which may yet turn out to have refused some of it
    lost_data: bool = False  # it did, and the file has not been emptied since
    stand_in: StandIn | None = None  # a remedy sets this before it puts a link in the file's place
    linked_as: str | None = None  # a second name that the job gave it, and that it takes on losing the first
    missing_since: float = 0.0
    counted_bytes: int | None = None  # its share of `FileTable.totals`, while it has one

    def is_same(self, status: os.stat_result, path: str) -> bool:
        """Whether `status`, an lstat of `path`, is this very file and not a later one with its inode number."""
        same_inode = (status.st_dev, status.st_ino) == (self.device, self.inode) and stat.S_ISREG(status.st_mode)
        return same_inode and (not self.born_ns or born_ns(path) in (0, self.born_ns))


@dataclass(slots=True)
class _Totals:
    count: int = 0
    disk_bytes: int = 0


class FileTable:
    """Changed only on the service thread. Other threads may read it, after `Loop.catch_up`.

    An event costs the same however many files there are. A folder's rename costs in proportion to what is in it.
    """

    def __init__(
        self, mounts: Mounts, watch_name: Callable[[str], None], job_pids: Callable[[], Iterable[int]]
    ) -> None:
        self._mounts = mounts
        self._watch_name = watch_name
        self._job_pids = job_pids
        self._files: PathMap[WrittenFile] = PathMap()
        self._active: set[WrittenFile] = set()
        self._to_look_at: deque[WrittenFile] = deque()
        self._round: deque[WrittenFile] = deque()
        self._folders: PathMap[None] = PathMap()
        self._totals: dict[str, _Totals] = {}
        self._shed_at = TRACKED_FILES
        self._shed_files = Fingerprints()
        self._last_place = ("", 0, "")  # folder, device and mount point: a burst of files mostly shares them
        self.version = 0  # goes up with every change, so that readers can skip their work

    def all(self, mount: str | None = None) -> list[WrittenFile]:
        files = list(self._files.values())
        return [file for file in files if not file.missing_since and mount in (None, file.mount)]

    def own(self, mount: str | None = None) -> list[WrittenFile]:
        """Without those that `--checkpoints` has only named."""
        return [file for file in self.all(mount) if not file.is_foreign]

    def written_since(self, started: float, mount: str) -> list[WrittenFile]:
        """Without those that were only opened for writing, as a data set in mode `r+` is."""
        return [file for file in self.own(mount) if file.created or file.mtime_ns >= started * 1e9]

    def get(self, path: str) -> WrittenFile | None:
        return self._files.get(path)

    def made_folder(self, path: str) -> bool:
        return path in self._folders

    def totals(self, mount: str) -> tuple[int, int]:
        """The count and bytes of the run's files on a mount, with those that are no longer followed by name."""
        totals = self._totals.get(mount, _Totals())
        return totals.count, totals.disk_bytes

    def add(self, file: WrittenFile) -> None:
        if earlier := self._files.get(file.path):
            self._uncount(earlier)
        self._files[file.path] = file
        self._count(file)
        self._active.add(file)
        self.version += 1

    def look_again(self, file: WrittenFile) -> None:
        """For any thread that has changed a file, so that the next refresh takes its size."""
        self._to_look_at.append(file)

    def _count(self, file: WrittenFile) -> None:
        if file.is_foreign:
            return
        totals = self._totals.get(file.mount) or self._totals.setdefault(file.mount, _Totals())
        totals.count += file.counted_bytes is None
        totals.disk_bytes += file.disk_bytes - (file.counted_bytes or 0)
        file.counted_bytes = file.disk_bytes

    def _uncount(self, file: WrittenFile) -> None:
        if file.counted_bytes is not None:
            self._totals[file.mount].count -= 1
            self._totals[file.mount].disk_bytes -= file.counted_bytes
            file.counted_bytes = None

    def adopt(self, file: WrittenFile) -> None:
        """Adds a file that no event of this run has named, such as one from an earlier attempt."""
        self._watch_name(file.path)
        self.add(file)

    def adopt_folder(self, path: str) -> None:
        if len(self._folders) < MOST_FILES // 5:
            self._folders[path] = None

    def forget(self, path: str) -> None:
        if file := self._files.get(path):
            del self._files[path]
            self._uncount(file)
            self._active.discard(file)
        if path in self._folders:
            del self._folders[path]
        self.version += 1

    def mark_read(self, file: WrittenFile) -> None:
        file.read_back, file.read_at = True, max(file.read_at, time.time())
        self.version += 1

    def mark_changed(self) -> None:
        self.version += 1

    def mark_cut_short(self, file: WrittenFile) -> None:
        file.cut_short = True
        file.rolls_back = file.rolls_back or any(map(self.get, database_partners(file.path)))
        self.version += 1

    def unfit_to_load(self) -> list[str]:
        return [file.path for file in self.all() if file.cut_short and not file.rolls_back]

    def apply(self, event: Event) -> None:
        if event.kind == EventKind.WRITE:
            self._opened(event)
        elif event.kind == EventKind.READ and (file := self._files.get(event.path)):
            self.mark_read(file)
        elif event.kind == EventKind.MKDIR:
            self.adopt_folder(event.path)
        elif event.kind == EventKind.LINK and (file := self._files.get(event.path)):
            file.linked_as = event.other
        elif event.kind == EventKind.UNLINK:
            self._unlinked(event.path)
        elif event.kind == EventKind.RENAME:
            self._renamed(event)

    def _opened(self, event: Event) -> None:
        _, flags, pid, device, inode, born, path, _ = event
        now, is_new = time.time(), bool(flags & NEW_NAME)
        file = None if is_new else self._files.get(path)
        if file and (file.device, file.inode, file.born_ns) == (device, inode, born):
            file.pid, file.opened_at, file.changed_at, file.cut_short = pid, now, now, False
            if file.is_foreign:
                file.is_foreign = False
                self._count(file)
            self._active.add(file)
            self.version += 1
            return
        if len(self._files) >= self._shed_at:
            self._shed()
        if (folder := path.rpartition(os.sep)[0]) != self._last_place[0] or device != self._last_place[1]:
            self._last_place = (folder, device, self._mounts.holding(path, device).point)
        file = WrittenFile(path, self._last_place[2], device, inode, born, pid, is_new, now, now)
        if not is_new and self._shed_files.has(device, inode, born):
            # What befell it meanwhile is not known, so it may be moved but never deleted.
            file.created = file.replaced = file.read_back = True
            file.counted_bytes = 0
        self.add(file)

    def _unlinked(self, path: str) -> None:
        """A link and an unlink are a rename that replaces nothing, which is how git publishes each of its objects."""
        file = self._files.get(path)
        if not file or not file.linked_as or file.stand_in or self._files.get(file.linked_as):
            self.forget(path)
            return
        other, file.linked_as = file.linked_as, None
        self._watch_name(other)
        self._move(file, other, over_stranger=True)  # it is counted, but what befell that name meanwhile is not known

    def _renamed(self, event: Event) -> None:
        old, new = event.path, event.other
        if event.flags & (FOLDER | EXCHANGE):
            files = [(self._files.pop(path), to) for path, to in renamed_paths(event, self._files).items()]
            for file, path in files:
                self.forget(path)
                file.path, self._files[path] = path, file
            folders = renamed_paths(event, self._folders)
            for path in folders:
                del self._folders[path]
            self._folders.update(dict.fromkeys(folders.values()))
            self.version += 1
        elif source := self._files.get(old):
            self._move(source, new, over_stranger=not event.flags & NEW_NAME)
        elif overwritten := self._files.get(new):
            # It may be the renamed file itself, which a look has found there without knowing what it replaced.
            overwritten.replaced |= not event.flags & NEW_NAME
            self._active.add(overwritten)
            self.version += 1

    def _move(self, file: WrittenFile, path: str, *, over_stranger: bool) -> None:
        earlier = self._files.get(path)
        self.forget(file.path)
        self.forget(path)
        file.replaced = earlier.replaced or not earlier.created if earlier else over_stranger
        file.path, file.missing_since = path, 0.0
        self.add(file)

    def refresh(self, *, everything: bool = False) -> None:
        """Takes the sizes of the files that may be changing, and of a few others in turn.

        Among many files, `everything` adds only a longer turn, since those that the job has open are then known.
        """
        is_crowded = len(self._files) > _FEW_FILES
        self._refresh(self._open_files() if is_crowded else None, _FEW_FILES if everything else _IDLE_PER_REFRESH)

    def _open_files(self) -> set[WrittenFile]:
        targets = (each.target for pid in self._job_pids() for each in open_files(pid))
        return {file for target in targets if (file := self._files.get(target))}

    def _next_in_turn(self, count: int) -> list[WrittenFile]:
        if count >= len(self._files):
            return list(self._files.values())
        if not self._round:
            self._round.extend(self._files.values())
        return [self._round.popleft() for _ in range(min(count, len(self._round)))]

    def _refresh(self, still_open: set[WrittenFile] | None, idle_count: int) -> None:
        """`still_open` was found before this look, so the size that it takes of any other file is final."""
        now = time.time()
        while self._to_look_at:
            self._active.add(self._to_look_at.popleft())
        by_mount: dict[str, list[WrittenFile]] = {}
        for file in self._active.union(self._next_in_turn(idle_count), still_open or ()):
            if self._files.get(file.path) is file:
                by_mount.setdefault(_SPILL_FOLDERS if file.stand_in else file.mount, []).append(file)
            else:
                self._active.discard(file)
        lost: list[WrittenFile] = []
        for point, files in by_mount.items():
            with contextlib.suppress(OSError):  # out of reach is not gone
                done = 0
                while some := files[done : done + _LOOKS_AT_ONCE]:
                    looks = self._mounts.call(point, partial(_look_at, some))
                    done += len(looks)
                    for file, look in zip(some, looks, strict=False):
                        if not self._note(file, look, now):
                            lost.append(file)
                        elif still_open is not None and file.size < MIB:  # a large one may be mapped, or staged
                            self._active.discard(file)
        self._active |= still_open or set()
        self._look_for(lost, now)

    def _note(self, file: WrittenFile, look: _Look, now: float) -> bool:
        """Whether the file is still under its name."""
        if isinstance(look, bool):
            return look
        status, disk_bytes = look
        seen = (status.st_size, disk_bytes, status.st_mtime_ns, 0.0)
        if seen != (file.size, file.disk_bytes, file.mtime_ns, file.missing_since):
            if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
                file.changed_at = now
                self._active.add(file)
            file.size, file.disk_bytes, file.mtime_ns, file.missing_since = seen
            self._count(file)
            self.version += 1
        elif now - file.changed_at > (_ACTIVE_S if len(self._active) < 1000 else 1):
            self._active.discard(file)
        return True

    def _look_for(self, lost: list[WrittenFile], now: float) -> None:
        """Follows renames within a folder that bypass libc, as safetensors' does."""
        by_folder: dict[tuple[str, str], list[WrittenFile]] = {}
        for file in lost:
            if not file.missing_since:
                file.missing_since = now
                self._uncount(file)
                self._active.add(file)
                self.version += 1
                by_folder.setdefault((file.mount, os.path.dirname(file.path)), []).append(file)
            elif now - file.missing_since > _MISSING_S:
                self.forget(file.path)
        for (point, folder), files in by_folder.items():
            with contextlib.suppress(OSError):
                for file, path, status in self._mounts.call(point, partial(_find_in, folder, files)):
                    self._watch_name(path)
                    self._move(file, path, over_stranger=False)
                    self._note(file, (status, status.st_blocks * 512), now)

    def _shed(self) -> None:
        """Comes only after as many new files as it left, so its cost for each stays the same. Open files stay."""
        still_open = self._open_files()
        self._refresh(still_open, 0)
        closed = [file for file in self._files.values() if file not in still_open]
        tiny = [file for file in closed if file.size <= _TINY_BYTES and not file.stand_in]
        folders = [file.path.rpartition(os.sep)[0] for file in tiny]
        crowds = Counter(folders)
        leaving = [file for file, folder in zip(tiny, folders, strict=True) if crowds[folder] > _CROWD]
        if len(self._files) - len(leaving) > MOST_FILES * 0.9:
            closed.sort(key=lambda file: (file.stand_in is not None, file.size))
            leaving = closed[: len(self._files) - MOST_FILES // 2]
        for file in leaving:
            if file.created:
                self._shed_files.add(file.device, file.inode, file.born_ns)
            del self._files[file.path]
        self._active.difference_update(leaving)
        self._round.clear()
        self._shed_at = max(min(2 * len(self._files), MOST_FILES), len(self._files) + TRACKED_FILES)
        self.version += 1


def _look_at(files: list[WrittenFile]) -> list[_Look]:
    """As many as a slow mount allows in a short while."""
    looks: list[_Look] = []
    deadline = time.monotonic() + _LOOK_S
    for file in files:
        try:
            status = os.lstat(file.path)
            if file.stand_in and stat.S_ISLNK(status.st_mode):
                looks.append((os.stat(file.path), 0))
            elif (status.st_dev, status.st_ino) == (file.device, file.inode):
                looks.append((status, status.st_blocks * 512))
            else:
                looks.append(False)
        except OSError as error:
            looks.append(error.errno not in (errno.ENOENT, errno.ENOTDIR))
        if time.monotonic() > deadline:
            break
    return looks


def _find_in(folder: str, files: list[WrittenFile]) -> list[tuple[WrittenFile, str, os.stat_result]]:
    by_inode: dict[int, list[WrittenFile]] = {}
    for file in files:
        by_inode.setdefault(file.inode, []).append(file)
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            for file in by_inode.get(entry.inode(), ()):
                if file.is_same(status := entry.stat(follow_symlinks=False), entry.path):
                    found.append((file, entry.path, status))
    return found

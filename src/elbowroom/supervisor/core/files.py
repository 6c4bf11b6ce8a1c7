"""The files that the job has written, kept up to date from its events and from stat."""

import contextlib
import errno
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import Literal, NamedTuple

from elbowroom.fileops.companions import database_partners
from elbowroom.libc import born_ns
from elbowroom.limits.mounts import SHM, Mount
from elbowroom.limits.procfs import open_files
from elbowroom.protocol.events import EXCHANGE, FOLDER, NEW_NAME, Event, EventKind
from elbowroom.supervisor.core.batches import look_in_batches
from elbowroom.supervisor.core.fingerprints import Fingerprints
from elbowroom.supervisor.core.mounts import Mounts
from elbowroom.supervisor.core.renames import PathMap, renamed_paths
from elbowroom.units import KIB, MIB

TRACKED_FILES = 20_000  # beyond it, crowds of files that are too small to be worth moving are only counted
MOST_FILES = 500_000  # about 250 MB; beyond it, so is the smaller half of the rest
_TINY_BYTES = 4 * KIB  # a symlink can take as much
_CROWD = 100  # files in one folder; fewer may be the parts of a checkpoint
_MOST_DEFERRED = 4000
_FEW_FILES = 2000  # so few can all be looked at whenever that is asked for
_ACTIVE_S = 10.0  # a file that changed this recently is looked at on every refresh
_MANY_ACTIVE, _ACTIVE_AMONG_MANY_S = 1000, 1.0
_IDLE_PER_REFRESH = 100
_MISSING_S = 1.0  # the event that says where a missing file went may still be on its way
_SPILL_FOLDERS = "the spill folders"  # one that hangs must not be blamed on the mount that holds the link

# A file's status and the room that it takes at home; or only whether it may still be there.
_Look = tuple[os.stat_result, int] | bool
_Arrival = tuple[Event, float]  # the opening of a new file, and the Unix time at which it was heard of


class StandIn(NamedTuple):
    """What has a file's name while its data is elsewhere."""

    kind: Literal["link"]
    data_path: str


class WrittenFile:
    """One object follows a file through its renames, and leaves the table when the file is deleted."""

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

    def __init__(
        self,
        path: str,
        mount: str,
        device: int,
        inode: int,
        born_ns: int,
        pid: int,
        created: bool,
        opened_at: float,
        changed_at: float,
    ) -> None:
        self.path = path
        self.mount = mount
        self.device = device
        self.inode = inode
        self.born_ns = born_ns
        self.pid = pid  # the last process that opened it for writing
        self.created = created  # this run made the file, as opposed to opening one that was there
        self.opened_at = opened_at  # Unix time at which it was last opened for writing
        self.changed_at = changed_at  # Unix time of that, or of the last change seen since

    def is_same(self, status: os.stat_result, path: str) -> bool:
        """Whether `status`, an lstat of `path`, is this very file and not a later one with its inode number."""
        same_inode = (status.st_dev, status.st_ino) == (self.device, self.inode) and stat.S_ISREG(status.st_mode)
        return same_inode and (not self.born_ns or born_ns(path) in (0, self.born_ns))


class _Totals:
    """The number of some files on one mount, and the room that they take."""

    def __init__(self, mount: str) -> None:
        self.mount = mount
        self.count = self.disk_bytes = 0

    def add(self, count: int, disk_bytes: int) -> None:
        self.count += count
        self.disk_bytes += disk_bytes


class FileTable:
    """The run's files by name. Only the service thread changes it; others may read it after `Loop.catch_up`.

    An event costs the same however many files there are. A folder's rename costs in proportion to what is in it.

    Once the table has had to shed files, new ones in a crowded folder are deferred: they enter it only if a look finds
    them open or not tiny. That look comes with the next refresh. Any event that could concern them lets them all in.
    """

    def __init__(
        self, mounts: Mounts, watch_name: Callable[[str], None], job_pids: Callable[[], Iterable[int]]
    ) -> None:
        self._mounts = mounts
        self._watch_name = watch_name
        self._job_pids = job_pids
        self._files: PathMap[WrittenFile] = PathMap()
        self.get: Callable[[str], WrittenFile | None] = self._files.get  # several parts ask for each event
        self._active: set[WrittenFile] = set()
        self._to_look_at: deque[WrittenFile] = deque()
        self._round: deque[WrittenFile] = deque()
        self._folders: PathMap[None] = PathMap()
        self._totals: dict[str, _Totals] = {}
        self._shed_at = TRACKED_FILES
        self._shed_files = Fingerprints()
        self._crowds: dict[str, _Totals] = {}  # the files that are only counted, by folder
        self._arrivals: dict[str, int] | None = None  # new files by folder, since the table last shed some
        self._deferred: dict[str, list[_Arrival]] = {}  # by folder
        self._deferred_count = 0
        self._last_place: tuple[str, int, Mount] | None = None  # a burst of files mostly shares folder and device
        self.version = 0  # goes up with every change, so that readers can skip their work

    def all(self, mount: str | None = None) -> list[WrittenFile]:
        files = list(self._files.values())
        return [file for file in files if not file.missing_since and mount in (None, file.mount)]

    def own(self, mount: str | None = None) -> list[WrittenFile]:
        """The files, without those that `--checkpoints` has only named."""
        return [file for file in self.all(mount) if not file.is_foreign]

    def written_since(self, started: float, mount: str) -> list[WrittenFile]:
        """The run's files, without those that were only opened for writing, as a data set in mode `r+` is."""
        return [file for file in self.own(mount) if file.created or file.mtime_ns >= started * 1e9]

    def made_folder(self, path: str) -> bool:
        return path in self._folders

    def totals(self, mount: str) -> tuple[int, int]:
        """The count and bytes of the run's files on a mount, with those that are no longer followed by name."""
        totals = self._totals.get(mount) or _Totals(mount)
        return totals.count, totals.disk_bytes

    def add(self, file: WrittenFile) -> None:
        if earlier := self._files.get(file.path):
            self._uncount(earlier)
        self._files[file.path] = file
        self._count(file)
        self._active.add(file)
        self.version += 1

    def add_second_name(self, file: WrittenFile, path: str) -> None:
        """Follows a hard link as a file of its own, which takes over the first name's share of the totals."""
        from copy import copy

        self._uncount(file)
        twin = copy(file)
        twin.path, twin.replaced = path, False
        self.add(twin)

    def look_again(self, file: WrittenFile) -> None:
        """Has the next refresh take the size of a file that was changed. Any thread may call it."""
        self._to_look_at.append(file)

    def _totals_of(self, mount: str) -> _Totals:
        return self._totals.get(mount) or self._totals.setdefault(mount, _Totals(mount))

    def _count(self, file: WrittenFile) -> None:
        if not file.is_foreign:
            totals = self._totals.get(file.mount) or self._totals_of(file.mount)
            totals.count += file.counted_bytes is None
            totals.disk_bytes += file.disk_bytes - (file.counted_bytes or 0)
            file.counted_bytes = file.disk_bytes

    def _uncount(self, file: WrittenFile) -> None:
        if file.counted_bytes is not None:
            self._totals[file.mount].add(-1, -file.counted_bytes)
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

    def apply(self, event: Event) -> bool:
        """False if the event tells of a new file that was deferred."""
        kind = event.kind
        if kind == EventKind.WRITE and event.flags & NEW_NAME:
            if self._arrivals is not None and self._defer(event, self._arrivals):
                return False
            self._shed_if_full()
            self.add(self._file_of(event, time.time()))
        elif kind == EventKind.MKDIR:
            self.adopt_folder(event.path)
        else:
            self._admit_deferred()
            self._apply_to_known(event, self._files.get(event.path))
        return True

    def _apply_to_known(self, event: Event, file: WrittenFile | None) -> None:
        if event.kind == EventKind.WRITE:
            self._reopened(event, file)
        elif event.kind == EventKind.READ and file:
            self.mark_read(file)
        elif event.kind == EventKind.LINK and file:
            file.linked_as = event.other
        elif event.kind == EventKind.UNLINK:
            self._unlinked(event.path, file)
        elif event.kind == EventKind.RENAME:
            self._renamed(event)

    def _defer(self, event: Event, arrivals: dict[str, int]) -> bool:
        """Defers a new file of a crowd, unless it is hidden, in /dev/shm or remote: parts follow those at once."""
        folder, _, name = event.path.rpartition(os.sep)
        if name.startswith(".") or self.get(event.path):
            return False
        if folder not in self._deferred:
            if len(arrivals) > TRACKED_FILES:
                arrivals.clear()
            arrivals[folder] = arrivals.get(folder, 0) + 1
            mount = self._mount_of(event, folder)
            if arrivals[folder] <= _CROWD or mount.point == SHM or mount.is_remote:
                return False
            self._deferred[folder] = []
        self._deferred[folder].append((event, time.time()))
        self._deferred_count += 1
        if self._deferred_count >= _MOST_DEFERRED:
            self._sift_deferred(self._open_paths())
            self._shed_if_full()
        return True

    def _mount_of(self, event: Event, folder: str) -> Mount:
        place = self._last_place
        if not place or place[0] != folder or place[1] != event.device:
            place = self._last_place = (folder, event.device, self._mounts.holding(event.path, event.device))
        return place[2]

    def _file_of(self, event: Event, now: float) -> WrittenFile:
        _, flags, pid, device, inode, born, path, _ = event
        mount = self._mount_of(event, path.rpartition(os.sep)[0])
        return WrittenFile(path, mount.point, device, inode, born, pid, bool(flags & NEW_NAME), now, now)

    def _reopened(self, event: Event, file: WrittenFile | None) -> None:
        now, identity = time.time(), (event.device, event.inode, event.born_ns)
        if file and (file.device, file.inode, file.born_ns) == identity:
            file.pid, file.opened_at, file.changed_at, file.cut_short = event.pid, now, now, False
            if file.is_foreign:
                file.is_foreign = False
                self._count(file)
            self._active.add(file)
            self.version += 1
            return
        self._shed_if_full()
        file = self._file_of(event, now)
        if self._shed_files.has(*identity):
            # What befell it meanwhile is not known, so it may be moved but never deleted.
            file.created = file.replaced = file.read_back = True
            if not self._leave_crowd(file.path):
                file.counted_bytes = 0
        self.add(file)

    def _unlinked(self, path: str, file: WrittenFile | None) -> None:
        """A link and an unlink are a rename that replaces nothing, which is how git publishes each of its objects."""
        if not file:
            self._leave_crowd(path)
        if not file or not file.linked_as or file.stand_in or self._files.get(file.linked_as):
            self.forget(path)
            return
        other, file.linked_as = file.linked_as, None
        self._watch_name(other)
        self._move(file, other, over_stranger=True)  # it is counted, but what befell that name meanwhile is not known

    def _renamed(self, event: Event) -> None:
        old, new = event.path, event.other
        if event.flags & (FOLDER | EXCHANGE):
            self._follow_folders(event)
        elif source := self._files.get(old):
            self._move(source, new, over_stranger=not event.flags & NEW_NAME)
        elif overwritten := self._files.get(new):
            # It may be the renamed file itself, which a look has found there without knowing what it replaced.
            overwritten.replaced |= not event.flags & NEW_NAME
            self._active.add(overwritten)
            self.version += 1

    def _follow_folders(self, event: Event) -> None:
        files = [(self._files.pop(path), to) for path, to in renamed_paths(event, self._files).items()]
        for file, path in files:
            self.forget(path)
            file.path, self._files[path] = path, file
        folders = renamed_paths(event, self._folders)
        for path in folders:
            del self._folders[path]
        self._folders.update(dict.fromkeys(folders.values()))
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
        is_crowded = len(self._files) > _FEW_FILES or self._deferred
        still_open = self._sift_and_find_open() if is_crowded else None
        self._refresh(still_open, _FEW_FILES if everything else _IDLE_PER_REFRESH)

    def _open_paths(self) -> set[str]:
        return {each.target for pid in self._job_pids() for each in open_files(pid)}

    def _sift_and_find_open(self) -> set[WrittenFile]:
        open_paths = self._open_paths()
        self._sift_deferred(open_paths)
        return set(filter(None, map(self._files.get, open_paths)))

    def _next_in_turn(self, count: int) -> list[WrittenFile]:
        if count >= len(self._files):
            return list(self._files.values())
        if not self._round:
            self._round.extend(self._files.values())
        return [self._round.popleft() for _ in range(min(count, len(self._round)))]

    def _refresh(self, still_open: set[WrittenFile] | None, idle_count: int) -> None:
        """Takes sizes. `still_open` was found beforehand, so the size of any other file is final."""
        now = time.time()
        lost: list[WrittenFile] = []
        for point, files in self._due_by_mount(still_open or set(), idle_count).items():
            for file, look in zip(files, look_in_batches(self._mounts, point, _look_at, files), strict=False):
                if not self._note(file, look, now):
                    lost.append(file)
                elif still_open is not None and file.size < MIB:  # a large one may be mapped, or staged
                    self._active.discard(file)
        self._active |= still_open or set()
        self._look_for(lost, now)

    def _due_by_mount(self, still_open: set[WrittenFile], idle_count: int) -> dict[str, list[WrittenFile]]:
        while self._to_look_at:
            self._active.add(self._to_look_at.popleft())
        by_mount: dict[str, list[WrittenFile]] = {}
        for file in self._active.union(self._next_in_turn(idle_count), still_open):
            if self._files.get(file.path) is file:
                by_mount.setdefault(_SPILL_FOLDERS if file.stand_in else file.mount, []).append(file)
            else:
                self._active.discard(file)
        return by_mount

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
        elif now - file.changed_at > (_ACTIVE_S if len(self._active) < _MANY_ACTIVE else _ACTIVE_AMONG_MANY_S):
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

    def _take_deferred(self) -> dict[str, list[_Arrival]]:
        deferred, self._deferred, self._deferred_count = self._deferred, {}, 0
        return deferred

    def _admit_deferred(self) -> None:
        if not self._deferred:
            return
        for arrivals in self._take_deferred().values():
            for event, heard_at in arrivals:
                self.add(self._file_of(event, heard_at))

    def _sift_deferred(self, open_paths: set[str]) -> None:
        """Counts the deferred files that are closed and tiny, and lets the others in."""
        for folder, arrivals in self._take_deferred().items():
            events = [event for event, _ in arrivals]
            point = self._mount_of(events[0], folder).point
            sizes = look_in_batches(self._mounts, point, _disk_bytes_if_tiny, events)
            count = crowd_bytes = 0
            for (event, heard_at), disk_bytes in zip_longest(arrivals, sizes):
                if disk_bytes is None or event.path in open_paths:
                    self.add(self._file_of(event, heard_at))
                else:
                    self._shed_files.add(event.device, event.inode, event.born_ns)
                    count += 1
                    crowd_bytes += disk_bytes
            self._totals_of(point).add(count, crowd_bytes)
            self._crowd_in(folder, point).add(count, crowd_bytes)
            if count < len(arrivals) / 2 and self._arrivals:  # deferring does not pay here
                self._arrivals[folder] = -TRACKED_FILES

    def _crowd_in(self, folder: str, mount: str) -> _Totals:
        return self._crowds.get(folder) or self._crowds.setdefault(folder, _Totals(mount))

    def _leave_crowd(self, path: str) -> bool:
        """Takes a file of average size off the totals, if the path's folder has any that are only counted."""
        crowd = self._crowds.get(path.rpartition(os.sep)[0])
        if not crowd or not crowd.count:
            return False
        disk_bytes = crowd.disk_bytes // crowd.count
        crowd.add(-1, -disk_bytes)
        self._totals[crowd.mount].add(-1, -disk_bytes)
        return True

    def _shed_if_full(self) -> None:
        """Lets go of closed files. That comes only after as many new ones as it left, so its cost for each is flat."""
        if len(self._files) < self._shed_at:
            return
        still_open = self._sift_and_find_open()
        self._refresh(still_open, 0)
        closed = [file for file in self._files.values() if file not in still_open]
        crowds = _crowds_among(closed)
        leaving = [file for crowd in crowds.values() for file in crowd]
        if len(self._files) - len(leaving) > MOST_FILES * 0.9:
            closed.sort(key=lambda file: (file.stand_in is not None, file.size))
            leaving = closed[: len(self._files) - MOST_FILES // 2]
        else:
            for folder, crowd in crowds.items():
                sizes = [file.counted_bytes for file in crowd if file.counted_bytes is not None]
                self._crowd_in(folder, crowd[0].mount).add(len(sizes), sum(sizes))
        for file in leaving:
            if file.created:
                self._shed_files.add(file.device, file.inode, file.born_ns)
            del self._files[file.path]
        self._active.difference_update(leaving)
        self._round.clear()
        self._arrivals = {}
        self._shed_at = max(min(2 * len(self._files), MOST_FILES), len(self._files) + TRACKED_FILES)
        self.version += 1


def _crowds_among(files: list[WrittenFile]) -> dict[str, list[WrittenFile]]:
    """The tiny files of each folder that has too many of them to be a checkpoint."""
    by_folder: dict[str, list[WrittenFile]] = {}
    for file in files:
        if file.size <= _TINY_BYTES and not file.stand_in:
            by_folder.setdefault(file.path.rpartition(os.sep)[0], []).append(file)
    return {folder: tiny for folder, tiny in by_folder.items() if len(tiny) > _CROWD}


def _look_at(file: WrittenFile) -> _Look:
    try:
        status = os.lstat(file.path)
        if file.stand_in and stat.S_ISLNK(status.st_mode):
            return os.stat(file.path), 0
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR)
    if status.st_ino != file.inode or status.st_dev != file.device:
        return False
    return status, status.st_blocks * 512


def _disk_bytes_if_tiny(created: Event) -> int | None:
    try:
        status = os.lstat(created.path)
    except OSError:
        return None
    is_same = status.st_ino == created.inode and status.st_dev == created.device
    return status.st_blocks * 512 if is_same and status.st_size <= _TINY_BYTES else None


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

"""Keeps a reserve on each mount that the job writes to, and lends it while the job's hands are off."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.fileops.reserve import Reserve
from elbowroom.limits.caches import known_caches
from elbowroom.limits.mounts import SHM, Mount, room_at, usable_bytes
from elbowroom.units import GIB

if TYPE_CHECKING:
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.remedies.worker import Worker
    from elbowroom.supervisor.tracking.disks import Disks

_PAUSE_S, _RENEW_S = 1.0, 0.1  # short and renewed, since a supervisor that is killed in mid-swap cannot end it
_LONGEST_PAUSE_S = 10.0  # for a swap that hangs
_WRITES_S = 2.0  # for writes under way to end; their process may have been stopped or killed
_NAMES_S = 0.01  # an open can block for good, so calls on names are not counted; this is for those under way
_FREEING_S = (0.005, 0.02, 0.1)  # xfs, btrfs and ext4 hand freed room back a moment later
_SPARE_RESERVES = 4  # without a flag, a reserve is taken only where this many would fit
_BLOCK_BYTES = 8192  # the end of a file may have room in a block that it already has
_RETRY_S = 1.0
_RETAKE_S = 0.05  # a lost reserve has to be back before the job has used the next room that comes
_NEARLY_FULL = 0.1  # of a disk is free
_MOST_WORDS = 50


class Reserves:
    """The reserve of each mount. The service thread decides where one is wanted, and only the worker takes it.

    Without `--spill`, a disk gets one once it is nearly full: by the time of `room --spill` there is no room for it.
    """

    def __init__(self, run: Run, disks: Disks, worker: Worker) -> None:
        self._run = run
        self._disks = disks
        self._worker = worker
        self._reserves: dict[str, Reserve] = {}
        self._folders: dict[str, str] = {}  # by mount point: where the job wrote last
        self._remote: set[str] = set()  # the mount points on which each try costs a round trip
        self._due = 0.0

    def wrote(self, path: str) -> None:
        self._run.loop.assert_here()
        if (file := self._run.files.get(path)) and file.mount != SHM:
            if file.mount not in self._folders:
                self._due = 0.0
            self._folders[file.mount] = os.path.dirname(path)
            if not self._due:
                self.top_up()

    @property
    def retry_s(self) -> float:
        """How soon `top_up` should be called again."""
        is_lost = any(self.missing_bytes(point) for point in self._folders if point not in self._remote)
        return _RETAKE_S if self._run.options.spill and is_lost else _RETRY_S

    def top_up(self) -> None:
        self._run.loop.assert_here()
        options = self._run.options
        if options.observe or (options.wait_s == 0 and not options.spill) or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self.retry_s
        for point, folder in self._folders.items():
            reserve = self._reserves.get(point)
            if not reserve or reserve.held_bytes < reserve.size_bytes:
                self._worker.submit(partial(self.take, folder, may_name=True))

    def missing_bytes(self, point: str) -> int:
        """What a spill has to free besides, so that the next one is possible too."""
        return self._reserves[point].missing_bytes if point in self._reserves else 0

    def take_early(self, command: list[str]) -> None:
        """Takes reserves where the job is likely to write, since it can fill a mount before an event is read."""
        words = [word.rpartition("=")[2] for word in command[1:_MOST_WORDS] if "\n" not in word and "\0" not in word]
        caches = [cache.path for cache in known_caches()]
        for path in dict.fromkeys([os.curdir, *words, os.environ.get("TMPDIR", "/tmp"), *caches]):
            with contextlib.suppress(OSError):
                self.take(os.path.realpath(path))

    def take(self, folder: str, *, may_name: bool = False) -> None:
        mount = self._run.mounts.holding(folder)
        while len(folder) > len(mount.point) and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        if mount.point == SHM:
            return
        reserve = self._on(mount)
        if self._run.options.spill:
            older = folder
            while self._run.files.made_folder(older):  # the job may remove its own folders, and expect them empty
                older = os.path.dirname(older)
            reserve.take(folder, older if may_name else None)
        elif not mount.is_remote:
            with contextlib.suppress(OSError):
                if self._is_nearly_full(mount, folder, reserve):
                    reserve.take(folder)

    def _is_nearly_full(self, mount: Mount, folder: str, reserve: Reserve) -> bool:
        """Whether it is time for a reserve. An open file keeps the job from unmounting the disk, and shows in `df`."""
        from elbowroom.limits.suggest import writable_bytes

        room, free_bytes = room_at(folder), writable_bytes(folder)
        free_inodes = _SPARE_RESERVES if room.free_inodes is None else room.free_inodes
        if min(free_bytes // reserve.size_bytes, free_inodes) < _SPARE_RESERVES:
            return False
        _, run_bytes = self._run.files.totals(mount.point)
        return free_bytes < min(room.total_bytes * _NEARLY_FULL, max(GIB, run_bytes))

    def give_back(self, hold: HeldCall) -> bool:
        """Hands a reserve that nobody asked for to a call that might fit with it. Returns whether it does."""
        self._run.loop.assert_here()
        reserve = self._reserves.get(hold.mount)
        if self._run.options.spill or hold.errno == errno.EFBIG or not (reserve and reserve.is_taken):
            return False
        with contextlib.suppress(OSError):
            if hold.need_bytes > usable_bytes(self._disks.sample(hold.mount)) + reserve.size_bytes + _BLOCK_BYTES:
                return False
        self._worker.submit(reserve.release)
        self._worker.submit(partial(hold.remedy_finished, freed_room=True))
        return True

    def _on(self, mount: Mount) -> Reserve:
        self._worker.assert_here()
        if mount.is_remote:
            self._remote.add(mount.point)
        return self._reserves.setdefault(mount.point, Reserve(mount.fstype))

    @contextlib.contextmanager
    def pause_writers(self, folder: str) -> Iterator[None]:
        """Stops the job's writes and its calls on names, and lends the room of the folder's reserve."""
        mount = self._run.mounts.holding(folder)
        page, reserve = self._run.shared, self._on(mount)
        is_wanted = reserve.is_taken or self._run.options.spill
        was_whole = not reserve.missing_bytes
        done = threading.Event()
        page.pause_writers(_PAUSE_S)
        renewer = threading.Thread(target=self._keep_paused, args=(done,), name="pause", daemon=True)
        renewer.start()
        try:
            time.sleep(_NAMES_S)
            page.await_writes(_WRITES_S)
            reserve.lend()
            yield
        finally:
            if is_wanted:
                reserve.take(folder)
                for timeout_s in _FREEING_S if was_whole else ():
                    if reserve.missing_bytes:
                        time.sleep(timeout_s)
                        reserve.take(folder)
            done.set()
            renewer.join()
            page.pause_writers(0)

    def _keep_paused(self, done: threading.Event) -> None:
        deadline = time.monotonic() + _LONGEST_PAUSE_S
        while not done.wait(_RENEW_S) and time.monotonic() < deadline:
            self._run.shared.pause_writers(_PAUSE_S)

    def release(self) -> None:
        self._worker.assert_here()
        for reserve in self._reserves.values():
            reserve.release()

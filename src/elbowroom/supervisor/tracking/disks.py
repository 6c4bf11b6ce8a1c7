"""Samples every mount that the job writes to."""

from __future__ import annotations

import contextlib
import heapq
import os
import time
from functools import partial
from typing import TYPE_CHECKING, cast

from elbowroom.limits.mounts import SHM, Capacity, Mount, room_at
from elbowroom.limits.procfs import OpenFile, open_files
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.tracking.file_groups import group_files
from elbowroom.supervisor.tracking.quotas import Quotas
from elbowroom.text import is_within

if TYPE_CHECKING:
    from elbowroom.journal.records import DiskRecord, DiskSample, SizedFile
    from elbowroom.limits.quota import Quota

_SAMPLE_S, _SLOWEST_SAMPLE_S = 1.0, 5.0
_REST_FACTOR = 400  # with thousands of files a look is costly; rest this many times as long as it took
_RECORD_ANYWAY_S = 300.0


class Disks(Part):
    """Records the room on each mount, and the run's share of it. Any thread may call `sample`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.latest: dict[str, DiskSample] = {}  # by mount point
        self._watched: dict[str, Mount] = {}
        self._probes: dict[str, str] = {}  # a file written to, since project quotas differ within a mount
        self._recorded: dict[str, tuple[float, DiskSample]] = {}
        self._short: set[str] = set()  # the mounts on which a call has lacked room
        self._quotas = Quotas(run)
        self._is_prompted = False  # an event has brought the next tick forward
        self._listed = (0.0, -1)

    def mount_of(self, real_path: str, device: int = 0) -> Mount:
        return self.run.mounts.holding(real_path, device)

    def watch(self, real_path: str, device: int = 0) -> str:
        """Starts sampling the mount that holds the path, and returns its mount point."""
        mount = self.mount_of(real_path, device)
        if mount.point not in self._watched and mount.point != SHM:
            self._watched[mount.point] = mount
            self.run.loop.tick_soon(self)
        self._probes[mount.point] = real_path
        return mount.point

    def ran_short(self, real_path: str, device: int) -> str:
        """As `watch`. From now on all that the job has open to write there counts, which takes a search of /proc."""
        self._short.add(point := self.watch(real_path, device))
        return point

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.WRITE and (file := self.run.files.get(event.path)):
            if file.mount not in self._watched:
                self.watch(file.path, file.device)
            self._probes[file.mount] = file.path
        if not self._is_prompted:
            self._is_prompted = True
            self.run.loop.tick_soon(self, 0.25)

    def sample(self, point: str, *, fresh_quota: bool = False) -> DiskSample:
        """The mount as of now. Raises OSError."""
        return self.run.loop.ask(lambda: self._sample(point, fresh_quota))

    def _sample(self, point: str, fresh_quota: bool) -> DiskSample:
        mount = self._watched.get(point) or self.run.mounts.holding(point)
        probe = os.path.dirname(self._probes.get(point, point))
        folder, capacity = self.run.loop.on_mount(point, partial(_look, probe, point))
        quota = self._quotas.read(folder, mount, fresh=fresh_quota)
        self.latest[point] = self._describe(point, mount.fstype, capacity, quota)
        return self.latest[point]

    def best_sample(self, point: str, *, fresh_quota: bool = False) -> DiskSample:
        """As `sample`, for what has to be said even if the mount does not answer; its size is then given as 0."""
        for _ in range(2):  # NFS renews a stale handle at the first error
            with contextlib.suppress(OSError):
                return self.sample(point, fresh_quota=fresh_quota)
        return self._describe(point, "unknown", Capacity(0, 0, None, None), None)

    def _describe(self, point: str, fstype: str, capacity: Capacity, quota: Quota | None) -> DiskSample:
        run_files, run_bytes = self.run.files.totals(point)
        run_bytes += self._unlisted_bytes(point) if point in self._short and point != SHM else 0
        sample: DiskSample = {
            "mount": point,
            "fstype": fstype,
            "total_bytes": capacity.total_bytes,
            "free_bytes": capacity.free_bytes,
            "total_inodes": capacity.total_inodes,
            "free_inodes": capacity.free_inodes,
            "quota_bytes": quota.limit_bytes if quota else None,
            "quota_free_bytes": quota.free_bytes if quota else None,
            "quota_inodes": quota.limit_inodes if quota else None,
            "quota_free_inodes": quota.free_inodes if quota else None,
            "run_bytes": run_bytes,
            "run_files": run_files,
        }
        if self.run.has_other_paths:
            sample["is_partial"] = True
        return sample

    def _unlisted_bytes(self, point: str) -> int:
        """The bytes in open files that no event has named: nameless ones, an inherited stdout, an unseen program's."""
        files = [
            file
            for pid in self.run.processes.pids()
            for file in open_files(pid)
            if is_within(file.target, point) and not self.run.files.get(file.target) and file.is_for_writing()
        ]
        folders = {os.path.dirname(file.target) for file in files} - {os.sep}  # where a memfd seems to be
        here = {folder for folder in folders if self.mount_of(folder).point == point}
        if files := [file for file in files if os.path.dirname(file.target) in here]:
            with contextlib.suppress(OSError):
                return self.run.loop.on_mount(point, partial(_disk_bytes, files))
        return 0

    def tick(self, now: float) -> float:
        began, self._is_prompted = time.thread_time(), False
        self._watched |= {mount.point: mount for mount in self._quotas.newly_asked()}
        self.run.files.refresh()
        self._sample_all(now)
        cost_s = time.thread_time() - began
        next_listing, listed_version = self._listed
        if listed_version != self.run.files.version and now >= next_listing:
            self._list_files(now)
        return min(_SLOWEST_SAMPLE_S, max(_SAMPLE_S, cost_s * _REST_FACTOR))

    def _spacing_s(self) -> float:
        """Records thin out as the run ages, which spreads the journal's budget evenly."""
        return min(_RECORD_ANYWAY_S, max(0.2, self.run.age_s / 300))

    def _sample_all(self, now: float, *, last: bool = False) -> None:
        for point in list(self._watched):
            with contextlib.suppress(OSError):
                sample = self.sample(point)
                if self._quotas.is_awaited(point) and not last:  # the quota would later look like a neighbour
                    continue
                recorded_at, recorded = self._recorded.get(point, (0.0, None))
                due_s = self._spacing_s() if sample != recorded else _RECORD_ANYWAY_S
                if last or recorded is None or now - recorded_at >= due_s:
                    self._recorded[point] = (now, sample)
                    self.run.record(cast("DiskRecord", {"k": "disk", **sample}), essential=last)
        self._quotas.answer_unread()

    def _list_files(self, now: float, *, last: bool = False) -> None:
        began, version = time.thread_time(), self.run.files.version
        if files := self.run.files.own():
            largest = heapq.nlargest(10, files, key=lambda file: file.size)
            listing: list[SizedFile] = [{"path": file.path, "bytes": file.size} for file in largest]
            self.run.record({"k": "files", "groups": group_files(files, 8), "largest": listing}, essential=last)
        self._listed = (now + max(5 * self._spacing_s(), (time.thread_time() - began) * _REST_FACTOR), version)

    def finish(self, end: JobEnd) -> None:
        self._sample_all(time.monotonic(), last=True)
        self._list_files(time.monotonic(), last=True)
        if paths := self.run.files.unfit_to_load():
            self.run.record({"k": "cut_short", "paths": paths[:100]}, essential=True)


def _disk_bytes(files: list[OpenFile]) -> int:
    by_inode = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            by_inode[status.st_ino] = status.st_blocks * 512
    return sum(by_inode.values())


def _look(folder: str, point: str) -> tuple[str, Capacity]:
    """The nearest folder that is still there, and the room in it."""
    while len(folder) > len(point) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    folder = max(folder, point, key=len)
    return folder, room_at(folder)

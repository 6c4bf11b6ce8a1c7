"""Watches the job's memory: samples it, keeps the loaders' gates informed, and notices kills."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING

from elbowroom.limits.memory import MemoryReading, find_memory
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.memory.breakdown_thread import Splitter
from elbowroom.supervisor.memory.kills import Kills
from elbowroom.supervisor.memory.loaders import Loaders
from elbowroom.supervisor.memory.overflow import Overflow
from elbowroom.supervisor.memory.segments_on_disk import SegmentSpill
from elbowroom.supervisor.memory.warnings import MemoryWarnings
from elbowroom.units import GIB

if TYPE_CHECKING:
    from elbowroom.journal.records import AddressSpaceRecord, MemoryRecord, ProcessesRecord, Record
    from elbowroom.protocol.messages import Message, Reply
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.disks import Disks

_FASTEST_FILL = 4 * GIB  # bytes a second; one thread touches new pages at about half of that
_SHORTEST_S, _LONGEST_S = 0.05, 1.0
_MOVED_S = 0.5
_RECORD_ANYWAY_S = 300.0


class MemoryMonitor(Part):
    """Takes each reading of the limit, and hands it to the parts of this folder."""

    def __init__(self, run: Run, disks: Disks) -> None:
        self.run = run
        self._source = self._last_found = find_memory()
        self._reading = self._source.read()
        self._loaders = Loaders(run, self._source, self._reading)
        self._kills = Kills(run, self._source, self._reading)
        self._overflow = Overflow(run, disks)
        self._warnings = MemoryWarnings(run, self._overflow)
        self._splitter = Splitter(run, disks, self._loaders, self._on_split)
        self._spill = SegmentSpill(run, lambda: self._source.read(), self._loaders.is_worker, self._overflow)
        self._peak_bytes = 0
        self._next_search = 0.0
        self._moved = (time.monotonic(), self._reading.used_bytes)
        self._recorded = (-math.inf, 0)
        self._is_first_crash = True

    def before_job(self) -> None:
        self._overflow.start(self._source, self._reading)

    def job_environment(self) -> dict[str, str]:
        return self._loaders.environment

    def advice(self, hold: HeldCall) -> list[str]:
        return self._overflow.advice(hold.mount)

    def disk_folder_for(self, pid: int, size_bytes: int) -> str | None:
        """Where a new segment goes when RAM is short. `pid` is 0 unless it is a tensor. Any thread may ask."""
        return self._spill.folder_for(pid, size_bytes)

    def tick(self, now: float) -> float:
        reading = self._read(now)
        self._loaders.refresh(reading, now)
        self._spill.refresh(reading, now)
        self._overflow.poll(self._source, reading, now)
        killed = self._kills.poll(reading, self._loaders.worker_pids)
        self._record(reading, now, essential=killed and self._kills.is_news)
        self._splitter.consider(self._source, reading, now)
        self._warnings.poll(reading, self._loaders, now)
        return min(self._pause_s(reading, now), _MOVED_S if self._overflow.has_moved else math.inf)

    def _read(self, now: float) -> MemoryReading:
        with contextlib.suppress(OSError):  # the job's own cgroup ends with it; the last reading stands
            # A launcher may move the job into a cgroup of its own, and a limit may be changed.
            if now >= self._next_search:
                self._next_search = now + min(60.0, max(0.2, self.run.age_s))
                self._search()
            self._reading = self._source.read()
        self._peak_bytes = max(self._peak_bytes, self._reading.used_bytes)
        return self._reading

    def _search(self) -> None:
        source = find_memory(self.run.job_pid or "self")
        # A process that is ending shows the root cgroup, so a job that seems to have lost its limit is checked twice.
        is_confirmed = source.folder is not None or source == self._last_found
        self._last_found = source
        if source != self._source and is_confirmed and self._kills.job_is_alive():
            reading = source.read()
            if source.folder != self._source.folder:
                self._peak_bytes = 0
            self._source = source
            self._loaders.follow(source, reading)
            self._kills.follow(source, reading)

    def _pause_s(self, reading: MemoryReading, now: float) -> float:
        """The time that the headroom lasts at worst, but longer the longer that usage has stayed below its peak."""
        moved_at, highest = self._moved
        if reading.used_bytes - highest > reading.headroom_bytes / 20:
            moved_at, _ = self._moved = (now, reading.used_bytes)
        return min(_LONGEST_S, max(_SHORTEST_S, reading.headroom_bytes / _FASTEST_FILL, (now - moved_at) / 10))

    def _record(self, reading: MemoryReading, now: float, *, essential: bool = False) -> None:
        recorded_at, recorded_bytes = self._recorded
        change = reading.used_bytes - recorded_bytes
        # A new high near the limit may be the last thing that this journal gets to say.
        is_urgent = reading.used_bytes == self._peak_bytes and change > max(reading.headroom_bytes / 4, 1 << 20)
        due_s = max(0.2, self.run.age_s / 300) if abs(change) > reading.limit_bytes / 1000 else _RECORD_ANYWAY_S
        if essential or is_urgent or now - recorded_at >= min(due_s, _RECORD_ANYWAY_S):
            self._recorded = (now, reading.used_bytes)
            sample: MemoryRecord = {
                "k": "memory",
                "kind": self._source.kind,
                "limit_bytes": reading.limit_bytes,
                "used_bytes": reading.used_bytes,
                "anon_bytes": reading.anon_bytes,
                "shmem_bytes": reading.shmem_bytes,
                "headroom_bytes": reading.headroom_bytes,
                "peak_bytes": self._peak_bytes,
                "oom_kills": self._kills.count,
            }
            self.run.record(sample, essential=essential)

    def _on_split(self, split: ProcessesRecord, address_space: AddressSpaceRecord | None) -> None:
        self.run.record(split)
        if address_space:
            self._warnings.near_address_limit(address_space)

    def on_record(self, record: Record) -> None:
        self._warnings.on_record(record)
        self._overflow.on_record(record)

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "loader":
            self._loaders.watch_only(message.get("loader"))
        elif message["type"] == "resident_limit":
            self._overflow.limits.add_worker(pid, message["kill_bytes"], message["pause_bytes"])
            self.tick(time.monotonic())
        elif message["type"] == "exception":  # the process waits for the reply, so it can still be measured
            from elbowroom.supervisor.memory.breakdown import address_space_of

            if address_space := address_space_of(pid):
                self.run.record(address_space, essential=self._is_first_crash)
                self._is_first_crash = False
            self.tick(time.monotonic())
        return None

    def finish(self, end: JobEnd) -> None:
        now = time.monotonic()
        self._splitter.stop()
        self._next_search = math.inf
        reading = self._read(now)
        self._loaders.finish(now)
        self._spill.stop()
        self._kills.poll(reading, self._loaders.worker_pids, end)
        self._overflow.finish(now, has_failed=end.failed or bool(self._kills.count))
        self._record(reading, now, essential=True)

    def on_switched_off(self) -> None:
        self._overflow.stop()  # nobody would tell of it, or keep its disk in bounds

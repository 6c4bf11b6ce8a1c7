"""Warns when memory is nearly used up, and earlier if it grows so that it would run out before the training ends."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from elbowroom.supervisor.memory.trend import steady_rise
from elbowroom.units import GIB, format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import AddressSpaceRecord, ProcessesRecord, Record
    from elbowroom.limits.memory import MemoryReading
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.memory.loaders import Loaders
    from elbowroom.supervisor.memory.overflow import Overflow

_CLOSE_SHARE, _CLOSE_BYTES = 0.05, 2 * GIB
_KEPT_POINTS = 240
_AGAIN_S = 1800.0
_LONGEST_LOADING_S = 1800.0


class MemoryWarnings:
    """Keeps a thinned series of the usage, and which warnings were given."""

    def __init__(self, run: Run, overflow: Overflow) -> None:
        self._overflow = overflow
        self._run = run
        self._points: list[tuple[float, int]] = []
        self._spacing_s = 0.25
        self._warned: dict[str, float] = {}
        self._checkpoint: str | None = None
        self._split: ProcessesRecord | None = None
        self._training_since = math.inf  # by the monotonic clock
        self._ends_at: float | None = None  # by the trainer's own estimate

    def on_record(self, record: Record) -> None:
        if record["k"] == "checkpoint":
            self._checkpoint = record["path"]
        elif record["k"] == "processes":
            self._split = record
        elif record["k"] == "progress":
            self._ends_at = record.get("ends_at")
        if record["k"] in ("progress", "save", "loader"):
            self._training_since = min(self._training_since, time.monotonic())

    def poll(self, reading: MemoryReading, loaders: Loaders, now: float) -> None:
        self._warn_if_close(reading, loaders, now)
        if self._points and now - self._points[-1][0] < self._spacing_s:
            return
        # Queued batches fill what room there is and give it back, so they are no part of the trend.
        backlog = loaders.backlog_bytes() if loaders.can_back_off else 0
        self._add_point(now, reading.used_bytes - backlog)
        # Once it overflows, what runs out is the room on disk, and `Strain` warns of that.
        is_on_disk = self._overflow.has_moved and self._overflow.is_catching(reading)
        was_warned = "trend" in self._warned or "close" in self._warned
        if reading.headroom_bytes < reading.limit_bytes / 2 and not is_on_disk and not was_warned:
            self._warn_of_trend(reading, reading.headroom_bytes + backlog, now)

    def _warn_if_close(self, reading: MemoryReading, loaders: Loaders, now: float) -> None:
        close_bytes = min(_CLOSE_BYTES, _CLOSE_SHARE * reading.limit_bytes)
        has_relief = loaders.can_back_off or self._overflow.is_catching(reading)
        if reading.headroom_bytes < close_bytes and not has_relief and "close" not in self._warned:
            fate = "slow the job to a crawl" if reading.is_throttled else "kill the job"
            headline = f"memory is nearly used up ({_used(reading)}); if this continues, the kernel will {fate}"
            self._warn("close", now, headline)
        elif reading.headroom_bytes > 4 * close_bytes and now - self._warned.get("close", math.inf) > _AGAIN_S:
            del self._warned["close"]

    def _add_point(self, now: float, used_bytes: int) -> None:
        self._points.append((now, used_bytes))
        if len(self._points) > _KEPT_POINTS:
            self._points, self._spacing_s = self._points[::2], 2 * self._spacing_s

    def _warn_of_trend(self, reading: MemoryReading, room_bytes: int, now: float) -> None:
        rate, seen_s = steady_rise(self._points), now - self._points[0][0]
        # Loading climbs steadily too, and stops by itself. The trend is that of the later half.
        if not rate or (self._training_since > now - seen_s / 2 and seen_s < 2 * _LONGEST_LOADING_S):
            return
        eta_s = room_bytes / rate
        ends_first = self._ends_at is not None and self._ends_at < time.time() + eta_s
        if eta_s < seen_s and not ends_first:  # no further ahead than it has looked back
            pace = f"{format_size(rate * 3600)} an hour" if eta_s > 3600 else f"{format_size(rate * 60)} a minute"
            headline = f"memory grows by {pace} ({_used(reading)}); if this continues, it runs out in about"
            self._warn("trend", now, f"{headline} {format_duration(eta_s)}", eta_s)

    def near_address_limit(self, address_space: AddressSpaceRecord) -> None:
        if "address-space" not in self._warned:
            from elbowroom.diagnosis.memory.allocations import describe_address_space

            self._run.record(address_space)
            reached = describe_address_space(address_space)
            headline = f"{reached}; if this continues, allocations will fail"
            self._warn("address-space", 0.0, headline)

    def _warn(self, level: str, now: float, headline: str, eta_s: float | None = None) -> None:
        from elbowroom.diagnosis.memory.fixes import COPY_ON_WRITE_FIX
        from elbowroom.diagnosis.memory.patterns import describe_copies, describe_split, has_copies

        self._warned[level] = now
        lines = [headline]
        if self._split and level != "address-space":
            # Splits are slow and so rare, and the headline has a newer total.
            age = format_duration(max(0.1, time.time() - self._split["t"]))
            lines.append(f"  {age} earlier, {describe_split(self._split)}")
            if has_copies(self._split):
                lines += [f"  {describe_copies(self._split)}", f"  to avoid that, {COPY_ON_WRITE_FIX}"]
        if level in ("close", "trend"):
            lines.append(f"  {self._overflow.what_happens_next()}")
        if self._checkpoint:
            lines.append(f"  the newest whole checkpoint is {self._run.short(self._checkpoint)}")
        self._run.say(*lines)
        self._run.record(
            {
                "k": "memory_warning",
                "text": "\n".join(lines),
                "level": level,
                "eta_s": eta_s,
                "checkpoint": self._checkpoint,
            },
            essential=True,
        )


def _used(reading: MemoryReading) -> str:
    return f"{format_size(reading.used_bytes)} of {format_size(reading.limit_bytes)} is in use"

"""Measures the time that moved memory costs the job. Warns when that is much, or when the disk only puts the end
off."""

from __future__ import annotations

import math
import os
from collections import deque
from typing import TYPE_CHECKING

from elbowroom.limits.procfs import MAJOR_FAULTS, USER_TICKS, stat_fields
from elbowroom.supervisor.memory.overflow_tuning import Stretch
from elbowroom.supervisor.memory.trend import steady_rise
from elbowroom.units import format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.mover.ledger import Ledger

_SPACING_S = 0.5
_KEPT_POINTS = 240
_JUDGED_S = 12.0
_SLOWED_SHARE = 0.5
_SLOWEST_FAULT_S = 0.005  # a fault reads ahead, and has to make room first


class Strain:
    """Keeps account of the time that the job loses to paging and to stops."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._points: list[tuple[float, int]] = []
        self._spacing_s = _SPACING_S
        self._told_left_s = math.inf
        self._counts: dict[int, tuple[int, int]] = {}  # each process's major faults and ticks in its own code
        self._paging_s = 0.0
        self._costs: deque[tuple[float, float]] = deque()  # when, and the cost until then
        self._stopped_ms = 0
        self._has_told_slow = False

    def cost_s(self, ledger: Ledger) -> float:
        return self._paging_s + ledger.stopped_ms / 1000

    def poll(self, ledger: Ledger, room_bytes: int, enough_bytes: int, now: float) -> Stretch | None:
        """How the job has spent the time since the last poll, once that is long enough to tell."""
        since_s = now - self._costs[-1][0] if self._costs else _SPACING_S
        if since_s < _SPACING_S:
            return None
        if not self._points or now - self._points[-1][0] >= self._spacing_s:
            self._points.append((now, ledger.disk_bytes))
            if len(self._points) > _KEPT_POINTS:
                self._points, self._spacing_s = self._points[::2], 2 * self._spacing_s
            self._warn_of_growth(ledger.disk_bytes, room_bytes)
        running_s = max(0.0, since_s - (ledger.stopped_ms - self._stopped_ms) / 1000)
        self._stopped_ms = ledger.stopped_ms
        stretch = self._measure(running_s)
        self._paging_s += stretch.paging_s
        self._costs.append((now, self.cost_s(ledger)))
        self._judge_speed(enough_bytes, now)
        return stretch

    def _measure(self, running_s: float) -> Stretch:
        """What the worst process lost: the time outside its own code, as far as its major faults can account for that.

        A process that thrashes is mostly running, in the kernel, so its state does not tell."""
        all_fields = {pid: stat_fields(pid) for pid in self._run.processes.pids()}
        counts = {pid: (int(each[MAJOR_FAULTS]), int(each[USER_TICKS])) for pid, each in all_fields.items() if each}
        lost_s = working_s = 0.0
        for pid, (faults, ticks) in counts.items():
            earlier_faults, earlier_ticks = self._counts.get(pid, (faults, ticks))
            own_s = (ticks - earlier_ticks) / os.sysconf("SC_CLK_TCK")
            working_s += own_s
            lost_s = max(lost_s, min(running_s - own_s, (faults - earlier_faults) * _SLOWEST_FAULT_S))
        self._counts = counts
        return Stretch(running_s, lost_s, working_s)

    def _judge_speed(self, enough_bytes: int, now: float) -> None:
        while len(self._costs) > 1 and now - self._costs[1][0] >= _JUDGED_S:
            self._costs.popleft()
        (then, earlier_s), (_, cost_s) = self._costs[0], self._costs[-1]
        if not self._has_told_slow and now - then >= _JUDGED_S and cost_s - earlier_s > _SLOWED_SHARE * (now - then):
            self._has_told_slow = True
            share = min(0.99, (cost_s - earlier_s) / (now - then))
            self._warn(
                "waiting",
                f"the job is slow: it spends {share:.0%} of its time waiting for the disk that holds its memory. "
                f"With {format_size(enough_bytes)} of RAM it would run at full speed.",
            )

    def _warn_of_growth(self, on_disk_bytes: int, room_bytes: int) -> None:
        """Warns of when the disk will be full, and again each time that the time left has halved."""
        rate = steady_rise(self._points)
        if rate and 1 < (left_s := room_bytes / rate) < self._told_left_s / 2:
            self._told_left_s = left_s
            self._warn(
                "overflow",
                f"memory keeps growing, by {format_size(rate * 60)} a minute, and {format_size(on_disk_bytes)} is on "
                f"disk. If this continues, the disk has no room for more in about {format_duration(left_s)}.",
                left_s,
            )

    def _warn(self, level: str, text: str, eta_s: float | None = None) -> None:
        self._run.say(text)
        self._run.record(
            {"k": "memory_warning", "text": text, "level": level, "eta_s": eta_s, "checkpoint": None}, essential=True
        )

"""Decides when to split the job's memory among its processes, which is costly, and does it on a thread of its own."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.journal.records import AddressSpaceRecord, ProcessesRecord
    from elbowroom.limits.memory import MemoryReading, MemorySource
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.memory.breakdown import Split
    from elbowroom.supervisor.memory.loaders import Loaders
    from elbowroom.supervisor.tracking.disks import Disks

_FIRST_S, _ANYWAY_S = 0.3, 300.0


class _Budget:
    """A share of one core, of which some may be saved up."""

    def __init__(self, share: float, saved_s: float) -> None:
        self._share, self._saved_s = share, saved_s
        self._paid_until = -math.inf

    def allows(self, now: float) -> bool:
        return now >= self._paid_until

    def spend(self, cpu_s: float, now: float) -> None:
        self._paid_until = max(self._paid_until, now - self._saved_s / self._share) + cpu_s / self._share


class Splitter:
    """Starts a split when the usage has changed enough, and its budget of CPU time allows."""

    def __init__(
        self,
        run: Run,
        disks: Disks,
        loaders: Loaders,
        deliver: Callable[[ProcessesRecord, AddressSpaceRecord | None], None],
    ) -> None:
        self._run, self._disks, self._loaders, self._deliver = run, disks, loaders, deliver
        self._split: Split | None = None
        self._thread: threading.Thread | None = None
        self._began = self._last_at = time.monotonic()
        self._last_bytes = self._highest_bytes = 0
        self._routine, self._urgent = _Budget(0.002, saved_s=0.05), _Budget(0.001, saved_s=0.3)
        self._is_stopped = False

    def consider(self, source: MemorySource, reading: MemoryReading, now: float) -> None:
        if now - self._began < _FIRST_S or (self._thread and self._thread.is_alive()):
            return
        if self._is_urgent(reading) and self._urgent.allows(now):
            self._highest_bytes = reading.used_bytes
            self._start(source, self._urgent, reading, now)
        elif self._is_due(reading, now) and self._routine.allows(now):
            self._start(source, self._routine, reading, now)

    def _is_urgent(self, reading: MemoryReading) -> bool:
        """Whether a good share of what was left has gone, which happens only a dozen times on the way to a kill."""
        return reading.used_bytes - self._highest_bytes > max(reading.headroom_bytes / 3, reading.limit_bytes / 100)

    def _is_due(self, reading: MemoryReading, now: float) -> bool:
        age_s = now - self._began
        has_changed = abs(reading.used_bytes - self._last_bytes) > reading.used_bytes / 50
        interval_s = max(0.5, age_s / 100) if has_changed else max(2.0, age_s / 2)
        return now - self._last_at >= min(_ANYWAY_S, interval_s)

    def _start(self, source: MemorySource, budget: _Budget, reading: MemoryReading, now: float) -> None:
        self._last_at, self._last_bytes = now, reading.used_bytes
        self._thread = threading.Thread(target=self._measure, args=(source, budget), name="split", daemon=True)
        with contextlib.suppress(RuntimeError):  # the job may have taken every thread that its limits allow
            self._thread.start()

    def _measure(self, source: MemorySource, budget: _Budget) -> None:
        try:
            if self._split is None:
                from elbowroom.supervisor.memory.breakdown import Split

                self._split = Split(self._run, self._disks, self._loaders)
            pids = self._run.processes.pids()
            result = self._split.measure(source, pids, allowance_s=0.05 if budget is self._urgent else 0.02)
        except OSError:  # the cgroup has gone
            return
        except Exception as error:
            self._began = math.inf
            self._run.report_bug(error, "memory is no longer measured for each process")
            return
        finally:
            budget.spend(time.thread_time(), time.monotonic())
        if result and not self._is_stopped:
            self._run.loop.post(lambda: self._deliver(*result))

    def stop(self) -> None:
        self._is_stopped = True

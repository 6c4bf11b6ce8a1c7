"""Calls native/brake/brake.c, which reads the limits and stops the job quickly enough."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from functools import cache

from elbowroom.protocol.paging import GAUGE_SLOTS, Gauge, Seized, Watch
from elbowroom.protocol.shared_state import SharedState
from elbowroom.supervisor.core.preload import BRAKE_LIBRARY
from elbowroom.supervisor.mover.ledger import Limit, ahead_bytes, margin_bytes

_CORE_FILL_BYTES = 10**10  # a second, in huge pages
_MOST_FILLING_CORES = 12  # more are held back by the memory itself


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(BRAKE_LIBRARY)
    library.read_gauge.restype = ctypes.c_int64
    library.seize.restype = ctypes.c_bool
    return library


def seize(tid: int) -> Seized | None:
    """Asks one thread to stop, and makes the calling thread its tracer. None if it cannot be traced, or is gone."""
    seized = Seized()
    return seized if _library().seize(tid, ctypes.byref(seized)) else None


class Brake:
    """The C loop that reads the gauges, and stops the job when one passes its line."""

    def __init__(self, shared: SharedState, wake_fd: int) -> None:
        self._shared = shared
        self._watch = Watch.from_buffer(mmap.mmap(-1, ctypes.sizeof(Watch), mmap.MAP_PRIVATE))  # mostly never touched
        self._watch.wake_fd = wake_fd
        self._watch.fastest_bytes = _CORE_FILL_BYTES * min(len(os.sched_getaffinity(0)), _MOST_FILLING_CORES)

    @property
    def gauges(self) -> list[Gauge]:
        return list(self._watch.gauges[: self._watch.gauge_count])

    def set_limits(self, limits: Sequence[Limit]) -> None:
        """Sets the limits to watch, except one whose file has gone. It must not be called while `wait` runs."""
        for gauge in self.gauges:
            if gauge.fd >= 0:
                os.close(gauge.fd)
        self._watch.gauge_count = 0
        for limit in limits[:GAUGE_SLOTS]:
            try:
                fd = os.open(limit.path, os.O_RDONLY) if limit.path else -1
            except OSError:
                continue
            gauge = Gauge(fd, limit.pid, limit.base_bytes, limit.member_bytes, limit_bytes=limit.limit_bytes)
            gauge.line_bytes = limit.limit_bytes - margin_bytes(limit.limit_bytes) - limit.cache_bytes
            gauge.ahead_bytes = ahead_bytes(limit.limit_bytes)
            for field, (name, weight) in zip(gauge.fields, limit.weights, strict=False):
                field.name, field.weight = f"\n{name}".encode(), weight
            self._watch.gauges[self._watch.gauge_count] = gauge
            self._watch.gauge_count += 1

    def read(self, gauge: Gauge) -> int:
        """The use that the gauge shows now."""
        return int(_library().read_gauge(ctypes.byref(gauge), ctypes.byref(self._shared.paging)))

    def wait(self) -> Gauge | None:
        """Returns once it has begun to stop the job for a gauge, or with None once the wake descriptor can be read."""
        index = _library().watch_memory(ctypes.byref(self._watch), ctypes.byref(self._shared))
        return None if index < 0 else self.gauges[index]

    def pull(self) -> None:
        """Begins to stop the job, whatever the gauges show."""
        _library().brake(ctypes.byref(self._watch), ctypes.byref(self._shared.paging))

    def seized(self) -> list[Seized]:
        """The threads that `wait` or `pull` has asked to stop."""
        return [Seized.from_buffer_copy(entry) for entry in self._watch.seized[: self._watch.seized_count]]

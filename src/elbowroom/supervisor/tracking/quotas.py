"""Reads the quota of each mount, asking a server no more often than the figure needs, and tells the library."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.limits.mounts import Mount, read_mounts
from elbowroom.protocol.shared_state import UNLIMITED
from elbowroom.units import MIB

if TYPE_CHECKING:
    from elbowroom.limits.quota import Quota
    from elbowroom.supervisor.core.run import Run

_SELDOM_S, _OFTEN_S = 60.0, 0.05
_FIRST_SILENCE_S, _LONGEST_SILENCE_S = 10.0, 600.0
_OTHERS_BYTES_PER_S = 100 * MIB  # what the user's other jobs are taken to write at most
_DRIFT = 64  # this run's files may change by this part of what is left


class _Reading(NamedTuple):
    """A mount's quota at one time, and what the run had written there by then."""

    quota: Quota | None
    at: float
    run_bytes: int
    silent_s: float = 0.0  # the server did not answer, and is left alone for this long


class Quotas:
    """The latest reading of each mount's quota. Service thread only."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._readings: dict[str, _Reading] = {}  # by mount point
        self._asking: set[str] = set()
        self._slots: dict[int, str | None] = {}  # the mount point of each slot of `shared.quotas` that is in use

    def read(self, folder: str, mount: Mount, *, fresh: bool) -> Quota | None:
        from elbowroom.limits.quota import is_cheap, is_nfs

        point, known = mount.point, self._readings.get(mount.point)
        run_bytes = self._run.files.totals(point)[1]
        is_due = not known or is_cheap(mount) or _is_due(known, run_bytes, fresh=fresh, is_nfs=is_nfs(mount))
        if is_due and point not in self._asking:
            self._asking.add(point)
            ask = partial(self._ask, folder, mount, known, run_bytes)
            if known and known.silent_s:  # not worth waiting for
                threading.Thread(target=ask, name="quota", daemon=True).start()
            else:
                with contextlib.suppress(TimeoutError):
                    self._learn(point, self._run.loop.on_mount(f"the quota of {point}", ask))
        return self._readings[point].quota if point in self._readings else None

    def _ask(self, folder: str, mount: Mount, known: _Reading | None, run_bytes: int) -> _Reading:
        """On another thread. The answer counts even if it comes too late for the sample that wanted it."""
        from elbowroom.limits.quota import QuotaUnanswered, QuotaUnknown, read_quota

        began = time.monotonic()
        try:
            reading = _Reading(read_quota(folder, mount), began, run_bytes)
        except QuotaUnanswered:
            silent_s = min(_LONGEST_SILENCE_S, 2 * known.silent_s if known and known.silent_s else _FIRST_SILENCE_S)
            reading = _Reading(known.quota if known else None, began, run_bytes, silent_s)
        except QuotaUnknown:
            reading = _Reading(None, began, run_bytes)
        self._run.loop.post(partial(self._learn, mount.point, reading))
        return reading

    def _learn(self, point: str, reading: _Reading) -> None:
        if point not in self._readings or self._readings[point].at < reading.at:
            self._asking.discard(point)
            self._readings[point] = reading
            for slot in (slot for slot, its_point in self._slots.items() if its_point == point):
                self._tell(slot)

    def _tell(self, slot: int) -> None:
        """Between readings, the library counts down what it writes."""
        reading = self._readings.get(self._slots[slot] or "")
        left = reading.quota.free_bytes if reading and reading.quota else None
        self._run.shared.quotas[slot].left_bytes = UNLIMITED if left is None else min(left, UNLIMITED)

    def newly_asked(self) -> list[Mount]:
        """The mounts that the library has begun to write to. It takes them to be full until it is told otherwise."""
        asked = {slot: each.device for slot, each in enumerate(self._run.shared.quotas) if each.device}
        mounts = []
        for slot in asked.keys() - self._slots.keys():
            device = f"{os.major(asked[slot])}:{os.minor(asked[slot])}"
            mount = next((mount for mount in read_mounts() if mount.device == device), None)
            self._slots[slot] = mount.point if mount else None
            if mount and mount.point not in self._readings:
                mounts.append(mount)
            else:
                self._tell(slot)
        return mounts

    def is_awaited(self, point: str) -> bool:
        """Whether the first reading is still on its way."""
        return point in self._asking and point not in self._readings

    def answer_unread(self) -> None:
        """A mount that cannot be read must not keep the library slow."""
        for slot, point in self._slots.items():
            if point not in self._readings and point not in self._asking:
                self._tell(slot)


def _is_due(known: _Reading, run_bytes: int, *, fresh: bool, is_nfs: bool) -> bool:
    age_s = time.monotonic() - known.at
    if known.silent_s:
        return age_s >= known.silent_s
    if fresh or age_s >= _SELDOM_S:
        return True
    if not is_nfs or not known.quota or age_s < _OFTEN_S:  # `lfs quota` and `mmlsquota` are costly programs
        return False
    left = math.inf if known.quota.free_bytes is None else known.quota.free_bytes
    has_drifted = abs(run_bytes - known.run_bytes) > left / _DRIFT
    return has_drifted or age_s >= left / _OTHERS_BYTES_PER_S or known.quota.free_inodes == 0

"""Notices when files have left a disk and it has no more room for that, so that the rest do not follow them."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from elbowroom.limits.mounts import usable_bytes
from elbowroom.units import MIB, format_size

if TYPE_CHECKING:
    from elbowroom.fileops.copying import Progress
    from elbowroom.journal.records import DiskSample
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.remedies.worker import Worker
    from elbowroom.supervisor.tracking.disks import Disks

_TELLING_BYTES = MIB  # less can be lost in a filesystem's rounding
_NOISE_BYTES = MIB  # the reserve, which a move may have let go of
_SETTLE_S, _LOOK_S = 2.0, 0.1  # many filesystems free blocks in the background
_REST_S = 60.0  # not for good, since the next file may be newer than the snapshot that kept the last


@dataclass
class _Try:
    """A round that ended as if it had made room."""

    before: DiskSample
    gained_bytes: int  # right after it, before anyone could take them


class Backoff:
    """The mounts on which rounds have freed nothing. It belongs to the worker's thread.

    A call that has written anything is held anew, so only a call that asks again shows a round to be in vain.
    """

    def __init__(self, disks: Disks, worker: Worker) -> None:
        self._disks = disks
        self._worker = worker
        self._tries: WeakKeyDictionary[HeldCall, _Try] = WeakKeyDictionary()
        self._rests_until: dict[str, float] = {}  # by mount

    def note_round(self, hold: HeldCall, before: DiskSample) -> None:
        """Notes what a round gained, unless the disk showed room before it: a hidden limit shows no gain."""
        if usable_bytes(before) <= hold.need_bytes + MIB:
            with contextlib.suppress(OSError):
                self._tries[hold] = _Try(before, self._gain(hold, before))

    def is_due(self, hold: HeldCall, now: DiskSample, progress: Progress) -> bool:
        """Whether the mount's closed files are to be left alone for now."""
        last = self._tries.pop(hold, None)
        if last and (gone_bytes := self._gone_in_vain(hold, last, now, progress)):
            self._rests_until[hold.mount] = time.monotonic() + _REST_S
            self._worker.complain(
                f"taking {format_size(gone_bytes)} off {hold.mount} freed nothing (a snapshot or another writer"
                " may have the room), so other files stay for now",
                key=f"in vain on {hold.mount}",
            )
        return time.monotonic() < self._rests_until.get(hold.mount, 0.0)

    def _gone_in_vain(self, hold: HeldCall, last: _Try, now: DiskSample, progress: Progress) -> int:
        gone_bytes = last.before["run_bytes"] - now["run_bytes"]  # less by what the job's other calls have written
        if gone_bytes < _TELLING_BYTES:
            return 0
        deadline = time.monotonic() + _SETTLE_S
        least_bytes = min(gone_bytes * 0.6, gone_bytes * 0.1 + _NOISE_BYTES)
        while hold.active and max(last.gained_bytes, self._gain(hold, last.before)) < least_bytes:
            if time.monotonic() > deadline:
                return gone_bytes
            progress(0)
            time.sleep(_LOOK_S)
        return 0

    def _gain(self, hold: HeldCall, before: DiskSample) -> int:
        is_quota = before["quota_free_bytes"] is not None
        return usable_bytes(self._disks.sample(hold.mount, fresh_quota=is_quota)) - usable_bytes(before)

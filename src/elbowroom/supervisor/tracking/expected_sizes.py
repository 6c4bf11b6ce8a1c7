"""Tells the library how large the files of the next save will be; see native/write/early_hold.h."""

from __future__ import annotations

import heapq
import os
from collections import OrderedDict
from typing import TYPE_CHECKING

from elbowroom.protocol.events import Event, EventKind
from elbowroom.protocol.shared_state import hash_text
from elbowroom.supervisor.core.part import Part
from elbowroom.units import KIB, MIB

if TYPE_CHECKING:
    from elbowroom.journal.records import Record
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.saves import Saves

_REMEMBERED_NAMES, _REMEMBERED_SAVES = 512, 3
_DRIFT_BYTES = 4 * KIB  # a header may get shorter


class ExpectedSizes(Part):
    """Keeps the sizes of the latest saves' files, by the names under which they were opened."""

    def __init__(self, run: Run, saves: Saves) -> None:
        self._run = run
        self._saves = saves
        self._opened_as: OrderedDict[int, str] = OrderedDict()  # by inode, since a save is often renamed
        self._sizes: dict[int, list[int]] = {}  # by the digest of that name

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.WRITE and self._run.files.get(event.path):
            self._opened_as[event.inode] = event.path
            if len(self._opened_as) > _REMEMBERED_NAMES:
                self._opened_as.popitem(last=False)

    def on_record(self, record: Record) -> None:
        if record["k"] != "save" or not (checkpoint := self._saves.recorded_checkpoint(record)):
            return
        smallest: dict[int, int] = {}  # shards differ only in their digits
        for file in filter(None, (self._run.files.get(seen.path) for seen in checkpoint.files)):
            digest = shape_digest(self._opened_as.get(file.inode, file.path))
            size = min(file.size, file.disk_bytes or file.size)
            smallest[digest] = min(size, smallest.get(digest, size))
        for digest, size in smallest.items():
            self._sizes[digest] = [*self._sizes.pop(digest, []), size][-_REMEMBERED_SAVES:]
        self._sizes = dict(list(self._sizes.items())[-_REMEMBERED_NAMES:])
        # Sizes that have varied may do so again, by as much.
        least = ((2 * min(sizes) - max(sizes) - _DRIFT_BYTES, digest) for digest, sizes in self._sizes.items())
        slots = self._run.shared.expected_files
        largest = [pair for pair in heapq.nlargest(len(slots), least) if pair[0] >= MIB]
        for slot, (size, digest) in zip(slots, largest + [(0, 0)] * len(slots), strict=False):
            slot.bytes = 0
            slot.digest = digest
            slot.bytes = size


def shape_digest(path: str) -> int:
    """Of all but the digits, as in the library."""
    return hash_text(os.fsencode(path).translate(None, b"0123456789"))

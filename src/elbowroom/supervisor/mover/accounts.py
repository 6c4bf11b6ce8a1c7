"""Counts how much of the job's memory is on disk, and how much RAM the job would be using without that."""

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from elbowroom.protocol.paging import Gauge, Paging
from elbowroom.supervisor.mover.brake import Brake
from elbowroom.supervisor.mover.ledger import Ledger
from elbowroom.supervisor.mover.memory import Mapping, detailed_mappings
from elbowroom.supervisor.mover.store import Origins

_SHORTEST_S = 0.5
_CPU_SHARE = 0.01


class Stored(NamedTuple):
    """What one of the mover's files holds."""

    disk_bytes: int
    span_bytes: int
    ram_bytes: int  # what it replaced: more than its span, where forks had each made a copy


class Accounts:
    """`lock` is held for a whole move, so that no count sees half of one."""

    def __init__(self, paging: Paging, ledger: Ledger, brake: Brake, origins: Origins) -> None:
        self.lock = threading.Lock()
        self.pids: set[int] = set()  # the processes of the last stop; some never announced themselves
        self._paging, self._ledger, self._brake, self._origins = paging, ledger, brake, origins
        self._files: dict[bytes, Stored] = {}
        self._gauge_pid = 0
        self._changes = 0
        self._due = 0.0

    def add(self, name: bytes, stored: Stored, freed_bytes: int) -> None:
        ledger = self._ledger
        self._files[name] = stored
        self._changes += 1
        ledger.disk_bytes += stored.disk_bytes
        ledger.moved_bytes += freed_bytes
        ledger.peak_disk_bytes = max(ledger.peak_disk_bytes, ledger.disk_bytes)

    def count_at_stop(self, mappings: Iterable[Mapping], gauge: Gauge) -> None:
        self._gauge_pid = gauge.pid
        self._count(mappings, self._gauge() or gauge)

    def count_if_due(self) -> None:
        """Counts the moved memory again, if it is time to.

        Reads /proc without the lock, since a move must not wait for that, and drops the result if one came between.
        """
        began, changes = time.monotonic(), self._changes
        if began < self._due or not self._files:
            return
        mappings: list[Mapping] = []
        for pid in self.pids | {pid for pid, _ in self._paging.ports()}:
            with contextlib.suppress(OSError):
                mappings += [mapping for mapping in detailed_mappings(pid) if mapping.moved_name]
        self._due = began + max(_SHORTEST_S, (time.monotonic() - began) / _CPU_SHARE)
        with self.lock:
            gauge = self._gauge()
            if gauge and changes == self._changes:
                self._count(mappings, gauge)
                self._origins.keep_only(self._files)

    def _gauge(self) -> Gauge | None:
        return next((gauge for gauge in self._brake.gauges if gauge.pid == self._gauge_pid), None)

    def _count(self, mappings: Iterable[Mapping], gauge: Gauge) -> None:
        clean_bytes: dict[bytes, list[int]] = {}  # of each mapping of a file: what the job has not written since
        resident_bytes = 0
        for mapping in mappings:
            if (name := mapping.moved_name) and name in self._files:
                clean_bytes.setdefault(name, []).append(mapping.end - mapping.start - mapping.anonymous_bytes)
                resident_bytes += mapping.resident_bytes - mapping.anonymous_bytes
        self._files = {name: self._files[name] for name in clean_bytes}
        moved_bytes = sum(_saved_bytes(self._files[name], sizes) for name, sizes in clean_bytes.items())
        if gauge.pid:  # a resident size already counts the pages that were read back
            moved_bytes = max(0, moved_bytes - resident_bytes)
        ledger = self._ledger
        used_bytes = self._brake.read(gauge)
        meanwhile_bytes = gauge.highest_bytes + min(moved_bytes, ledger.moved_bytes)
        ledger.needed_bytes = max(ledger.needed_bytes, used_bytes + moved_bytes, meanwhile_bytes)
        ledger.moved_bytes = moved_bytes
        ledger.disk_bytes = sum(stored.disk_bytes for stored in self._files.values())
        gauge.highest_bytes = 0

    def finish(self) -> None:
        """Makes the last count.

        The job's processes are gone, so its highest use since the last count is all that there is to go by.
        """
        gauge = self._gauge()
        if gauge and not gauge.pid:
            self._ledger.needed_bytes = max(self._ledger.needed_bytes, gauge.highest_bytes + self._ledger.moved_bytes)


def _saved_bytes(stored: Stored, clean_bytes: list[int]) -> int:
    """The RAM that the moves have saved.

    A later fork shares the file as it would have shared the RAM, so more mappings do not mean more saved.
    """
    copies = stored.ram_bytes / stored.span_bytes
    return int(min(sum(clean_bytes), copies * min(stored.span_bytes, sum(clean_bytes))))

"""Copies windows to files, and has the job map those in their place."""

import contextlib
import mmap
import os
import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from elbowroom import libc
from elbowroom.protocol.paging import ORDER_RANGES, Order, OrderKind
from elbowroom.supervisor.mover.accounts import Accounts, Stored
from elbowroom.supervisor.mover.agent import Agent, Range
from elbowroom.supervisor.mover.ledger import Ledger
from elbowroom.supervisor.mover.memory import PAGE, SHARED
from elbowroom.supervisor.mover.stop import Process
from elbowroom.supervisor.mover.store import MemoryFile
from elbowroom.supervisor.mover.windows import Window

_SAMPLES = 8
_IS_SHARED = bytes(state == SHARED for state in range(256))


class DiskIsFull(Exception):
    """The disk has no more room to spare, or has failed a write."""


class _Copy(NamedTuple):
    """A file that is being written, and the windows that it will replace."""

    file: MemoryFile
    users: list[tuple[Window, list[Range]]]  # each with the pages in which it differs from the file

    @property
    def freed_bytes(self) -> int:
        own_bytes = sum(window.own_bytes - sum(size for _, size in kept) for window, kept in self.users)
        return own_bytes + max(window.shared_bytes for window, _ in self.users)


class Transfer:
    """The disk writes some files while the next are being filled. A process that fails gets an obstacle, and is left
    out."""

    def __init__(
        self,
        folder: str,
        size_bytes: int,
        read_ahead: int,
        ledger: Ledger,
        accounts: Accounts,
        agent_of: Callable[[Process], Agent | None],
    ) -> None:
        self._folder, self._ledger, self._accounts, self._agent_of = folder, ledger, accounts, agent_of
        self._data, self._other_data = (memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)) for _ in range(2))
        self._read_ahead = read_ahead
        self.has_placed = False
        self._copies: deque[_Copy] = deque()

    @property
    def unfinished_bytes(self) -> int:
        """What the page cache holds that it cannot drop yet."""
        return sum(copy.file.size_bytes for copy in self._copies)

    @property
    def promised_bytes(self) -> int:
        """What finishing would free."""
        return sum(copy.freed_bytes for copy in self._copies)

    def begin(self, group: list[Window], *, must_share: bool) -> list[Window]:
        """Copies the first window, and any that are like it. Forks thus share one file, which also undoes the copies
        that they made by merely reading Python objects. Returns the others. With `must_share`, a window that is like no
        other stays."""
        first, *others = group
        data = self._data[: first.size_bytes]
        if not self._read(first, data):
            return others
        kept = self._differences(first, data) if _take_shared_pages(first, others, data) else []
        if kept is None and not self._read(
            first, data
        ):  # the others were of no kin, so the file is the first one's own
            return others
        users = [(first, kept or [])]
        unlike = []
        for window in others:
            differences = self._differences(window, data)
            if differences is None:
                unlike.append(window)
            else:
                users.append((window, differences))
        if len(users) > 1 or not must_share:
            self._copies.append(_Copy(self._store(first, data), users))
        return unlike

    def _read(self, window: Window, data: memoryview) -> bool:
        assert window.process.memory
        try:
            window.process.memory.read_into(data, window.start, is_shared=SHARED in window.pages)
        except OSError:
            return False
        return True

    def _differences(self, window: Window, data: memoryview) -> list[Range] | None:
        """The pages in which a window differs from the file.

        None where it would keep more than half of its pages, or take more RAM than it has to itself now.
        """
        if not _looks_like(window, data) or not self._read(window, self._other_data[: len(data)]):
            return None
        one, other = libc.address_of(data), libc.address_of(self._other_data)
        if libc.is_same_memory(one, other, len(data)):
            return []
        offsets = [at for at in range(0, len(data), PAGE) if not libc.is_same_memory(one + at, other + at, PAGE)]
        own_pages = window.own_bytes // PAGE
        most_pages = min(ORDER_RANGES, own_pages, (own_pages + window.shared_bytes // PAGE) // 2)
        is_alike = len(offsets) <= most_pages
        return [(window.start + at, PAGE) for at in offsets] if is_alike else None

    def _store(self, window: Window, data: memoryview) -> MemoryFile:
        ledger = self._ledger
        try:
            room = os.statvfs(self._folder)
            spare_bytes = room.f_bavail * room.f_frsize - ledger.floor_bytes
            if window.data_bytes <= min(spare_bytes, ledger.most_bytes - ledger.disk_bytes - self.unfinished_bytes):
                return MemoryFile(self._folder, data, window.offset, window.origin)
        except OSError as error:
            raise DiskIsFull from error
        raise DiskIsFull

    def finish_oldest(self) -> bool:
        """Syncs the oldest file and maps it in place. Returns False when there is none."""
        if not self._copies:
            return False
        copy = self._copies.popleft()
        with contextlib.closing(copy.file) as file:
            try:
                file.sync()
            except OSError as error:
                raise DiskIsFull from error
            placed = [(window, kept) for window, kept in copy.users if self._place(window, file, kept)]
        if placed:
            self.has_placed = True
            freed_bytes, first = _Copy(file, placed).freed_bytes, placed[0][0]
            earlier_bytes = max(0, file.size_bytes - first.own_bytes - first.shared_bytes) if first.was_moved else 0
            stored = Stored(file.size_bytes, first.size_bytes, freed_bytes + earlier_bytes)
            self._accounts.add(file.name, stored, freed_bytes)
        return True

    def _place(self, window: Window, file: MemoryFile, kept: list[Range]) -> bool:
        agent = self._agent_of(window.process)
        if not agent:
            return False
        order = Order(
            OrderKind.PLACE, window.start, window.size_bytes, window.offset, window.is_writable, self._read_ahead
        )
        order.marks = window.marks
        try:
            agent.place(order, file.fd, kept)
        except OSError as error:
            window.process.obstacle = f"it could not map a file ({error.strerror or 'it has ended'})"
            return False
        return True

    def close(self) -> None:
        while self._copies:
            self._copies.popleft().file.close()


def _take_shared_pages(first: Window, others: list[Window], data: memoryview) -> bool:
    """Prefers the pages that forks share.

    Where the first has a page of its own and others still share the original, puts that in the file. Otherwise each of
    them would have to keep a copy. Returns whether there was any.
    """
    lacking = unshared = ~_bits_of_shared(first)
    for window in others:
        assert window.process.memory
        found = lacking & _bits_of_shared(window)
        lacking &= ~found
        for run in re.finditer(b"\1+", found.to_bytes(len(window.pages), "little")):
            start, end = run.start() * PAGE, run.end() * PAGE
            with contextlib.suppress(OSError):  # whatever is there then, each window is compared with it
                window.process.memory.read_into(data[start:end], window.start + start, is_shared=True)
    return lacking != unshared


def _bits_of_shared(window: Window) -> int:
    """A byte for each page, which is 1 if that is shared."""
    return int.from_bytes(window.pages.translate(_IS_SHARED), "little")


def _looks_like(window: Window, data: memoryview) -> bool:
    """Whether a window may hold the same data.

    Compares a few pages, since fifty workers with different data would otherwise each be read fifty times.
    """
    assert window.process.memory
    pages = len(data) // PAGE
    offsets = {(2 * sample + 1) * pages // (2 * _SAMPLES) * PAGE for sample in range(_SAMPLES)}
    try:
        alike = sum(
            window.process.memory.read(window.start + at, PAGE) == bytes(data[at : at + PAGE]) for at in offsets
        )
    except OSError:
        return False
    return 2 * alike >= len(offsets)

"""The memory that the supervisor shares with the job: settings, and a ring of events. See native/protocol.h."""

import ctypes
import math
import mmap
import os
import struct
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated

from elbowroom import libc
from elbowroom.protocol.c_struct import PATH_MAX, Int64, Struct, UInt64, c_struct
from elbowroom.protocol.events import Event, RawEvent
from elbowroom.protocol.paging import Paging

PROTOCOL_VERSION = 8
UNLIMITED = (1 << 63) - 1

_NAME_SLOTS = 1 << 18
_CELL_BYTES, _RING_CELLS = 128, 1 << 14
_FLUSH_LOCKS, _SEGMENT_SLOTS, _LINK_TEXT_BYTES = 64, 512, 80
_EXPECTED_SLOTS, _PRUNED_SLOTS = 16, 1024
_QUOTA_SLOTS, _SPARED_SLOTS, _RAISED_SLOTS = 16, 8, 32
_EVENT_BYTES = ctypes.sizeof(RawEvent)
_EVENT = struct.Struct("=8xBBHH2xqQQq")  # RawEvent past its stamp, read several times as fast as by ctypes
_ENCODING, _ERRORS = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # as os.fsdecode, without a copy
_ABANDONED_S = 2.0  # an event that is still unfinished after this long was begun by a process that got killed


@c_struct
class Segment(Struct):
    pid: Int64
    inode: UInt64
    name: Annotated[bytes, ctypes.c_char * 112]


@c_struct
class ExpectedFile(Struct):
    digest: Int64
    bytes: Int64


@c_struct
class RaisedLimit(Struct):
    raised: Int64
    original: Int64


@c_struct
class QuotaSlot(Struct):
    device: UInt64
    left_bytes: Int64


@c_struct
class Page(Struct):
    """`struct shared_state`, with the fields of its inner structs laid side by side. The header says what each means.

    ctypes cuts off a number that does not fit, and raises nothing.
    """

    version: Int64
    socket_name: Annotated[bytes, ctypes.c_char * 64]
    closed: Int64
    observe: Int64
    remedies: Int64
    can_move: Int64
    silent: Int64

    wait_ms: Int64
    holds_all: Int64
    started_ms: Int64
    latest_end_ms: Int64
    given_up: Int64
    rearmed_ms: Int64
    answered_ms: Int64
    held_calls: Int64
    working_until_ms: Int64

    paused_until_ms: Int64
    writes_under_way: Int64

    spared_devices: Annotated["ctypes.Array[ctypes.c_uint64]", ctypes.c_uint64 * _SPARED_SLOTS]
    expected_files: Annotated["ctypes.Array[ExpectedFile]", ExpectedFile * _EXPECTED_SLOTS]

    quotas: Annotated["ctypes.Array[QuotaSlot]", QuotaSlot * _QUOTA_SLOTS]
    flush_locks: Annotated[Sequence[int], ctypes.c_int32 * _FLUSH_LOCKS]

    shm_device: Int64
    shm_budget: Int64
    shm_commit_bytes: Int64
    lift_limit_bytes: Int64
    keep_free_bytes: Int64
    shm_left_bytes: Int64
    shm_left_until_ms: Int64
    shm_promised_bytes: Int64
    shm_settled_bytes: Int64
    link_prefix: Annotated[bytes, ctypes.c_char * _LINK_TEXT_BYTES]

    raised_limits: Annotated["ctypes.Array[RaisedLimit]", RaisedLimit * _RAISED_SLOTS]
    paging: Annotated[Paging, Paging]
    segment_slots: Annotated["ctypes.Array[Segment]", Segment * _SEGMENT_SLOTS]

    pruned_count: Int64
    pruned_keys: Annotated["ctypes.Array[ctypes.c_uint64]", ctypes.c_uint64 * _PRUNED_SLOTS]

    head: Int64
    tail: Int64
    lost_events: Int64
    lost_writes: Int64
    name_changes: Int64
    names: Annotated["ctypes.Array[ctypes.c_uint8]", ctypes.c_uint8 * _NAME_SLOTS]
    ring: Annotated["ctypes.Array[ctypes.c_uint8]", ctypes.c_uint8 * (_RING_CELLS * _CELL_BYTES + 3 * PATH_MAX)]


def hash_text(text: bytes) -> int:
    """FNV-1a, as in the library."""
    digest = 2166136261
    for byte in text:
        digest = ((digest ^ byte) * 16777619) & 0xFFFFFFFF
    return digest


def _share(name: str, size_bytes: int) -> tuple[str, int | None, memoryview]:
    """New shared memory, and what the job finds it by: a name, and a descriptor for those whom the name fails."""
    try:
        fd = libc.memory_file(name)
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, size_bytes)
        return f"/proc/{os.readlink('/proc/self')}/fd/{fd}", fd, memoryview(mmap.mmap(fd, size_bytes))
    except OSError:  # a small `ulimit -f`, or a kernel without memfd
        segment, memory = libc.system_v_memory(size_bytes)
        return str(segment), None, memory


GIVEN_UP_ON_SIGNAL = 2  # in `given_up`, which the library only tests for zero, and sets to 1


class SharedState(Page):
    """The supervisor's side of the shared memory, which it makes."""

    path: str
    fd: int | None

    def __new__(cls, name: str) -> "SharedState":
        path, fd, memory = _share(name, ctypes.sizeof(cls))
        shared = cls.from_buffer(memory)
        shared.path, shared.fd = path, fd
        return shared

    def __init__(self, name: str) -> None:
        self.socket_name = name.encode()
        self._ring = memoryview(self.ring).cast("B")
        self._stamps = self._ring.cast("q")
        self._stuck: tuple[int, float] | None = None
        self.version = PROTOCOL_VERSION
        self.started_ms = round(time.monotonic() * 1000)
        self.shm_budget = UNLIMITED
        self.shm_commit_bytes = 16 << 20

    def set_wait(self, seconds: float) -> None:
        self.wait_ms = -1 if math.isinf(seconds) else min(round(seconds * 1000), UNLIMITED // 2)

    def spare_room_on(self, devices: Collection[int]) -> None:
        """On these alone, a file that is known not to fit waits before the disk is quite full."""
        padded = sorted(devices) + [0] * _SPARED_SLOTS
        for slot in range(_SPARED_SLOTS):
            self.spared_devices[slot] = padded[slot]

    def set_link_prefix(self, prefix: str) -> None:
        self.link_prefix = prefix.encode()

    def pause_writers(self, seconds: float) -> None:
        """Stops writes and all calls on names, while a remedy uses freed room or swaps a file. 0 ends it."""
        self.paused_until_ms = round((time.monotonic() + seconds) * 1000) if seconds else 0

    def await_writes(self, timeout_s: float) -> None:
        """During a pause: returns once the writes that began before it have ended."""
        deadline = time.monotonic() + timeout_s
        while (state := self.writes_under_way) & 0xFFFFFFFF:
            if time.monotonic() > deadline:  # their process was stopped or killed, and must not delay every pause
                self.writes_under_way = (state | 0xFFFFFFFF) + 1
                return
            time.sleep(0.0005)

    def keep_waiting(self, seconds: float) -> None:
        """Lets holds outlast their deadline for this long. A remedy renews it as it makes progress."""
        self.working_until_ms = round((time.monotonic() + seconds) * 1000) if seconds else 0

    def watch_name(self, path: str) -> None:
        """Asks for events about files with this base name, as if the job had written one."""
        self.names[hash_text(os.fsencode(os.path.basename(path))) % _NAME_SLOTS] = 1

    def note_pruned(self, path: str) -> None:
        """The job's own removal of it will succeed; see native/core/pruned.h. For one thread at a time."""
        text = os.fsencode(path)
        self.pruned_keys[self.pruned_count % _PRUNED_SLOTS] = len(text) << 32 | hash_text(text)
        self.pruned_count += 1

    def segments(self) -> Iterator[tuple[str, int, int]]:
        """The name, maker and inode of the job's segments in the real /dev/shm, except those that came as events."""
        slots = self.segment_slots
        for slot in type(slots).from_buffer_copy(slots):  # a copy, since the job reuses slots meanwhile
            if slot.pid > 0:
                yield os.fsdecode(slot.name), slot.pid, slot.inode

    def events(self) -> Iterator[Event]:
        """The events reported so far, in the order in which they happened."""
        head, ring, position = self.head, self._ring, self.tail
        while position < head:
            at = position % _RING_CELLS * _CELL_BYTES
            if self._stamps[at // 8] != position + 1:  # read first, since the job stores it last
                if not self._skip_abandoned(position, head):
                    return
                position = self.tail
                continue
            kind, flags, path_bytes, other_bytes, pid, device, inode, born_ns = _EVENT.unpack_from(ring, at)
            start = at + _EVENT_BYTES
            split = start + path_bytes
            path = str(ring[start:split], _ENCODING, _ERRORS)
            other = str(ring[split : split + other_bytes], _ENCODING, _ERRORS) if other_bytes else ""
            position += (split + other_bytes - at + _CELL_BYTES - 1) // _CELL_BYTES
            self.tail = position  # the job may now write over the event
            yield tuple.__new__(Event, (kind, flags, pid, device, inode, born_ns, path, other))  # twice as fast

    def _stamp_at(self, position: int) -> int:
        return self._stamps[position % _RING_CELLS * _CELL_BYTES // 8]

    def _skip_abandoned(self, position: int, head: int) -> bool:
        if not self._stuck or self._stuck[0] != position:
            self._stuck = (position, time.monotonic())
        if time.monotonic() - self._stuck[1] < _ABANDONED_S:
            return False
        while position < head and self._stamp_at(position) != position + 1:
            position += 1
        self.tail = position
        self.lost_events += 1
        return True

"""What the mover shares with the job and with its own watcher. native/protocol.h says what each field means."""

import ctypes
from enum import IntEnum
from typing import Annotated

from elbowroom.protocol.c_struct import Int64, Struct, UInt64, c_struct

MEMBER_SLOTS, MEMBER_PID_BITS = 4096, 22
PORT_ALIGNMENT, PORT_THREADS, REMAP_SLOTS = 64, 2048, 32
PORT_MAGIC = 0x3174726F706D7265
FILTER_PASS = 0x5E1B09A55C0DE517
FINISHING = 0x4F1B15E1B0A11ED0
ORDER_RANGES = 4096
GAUGE_FIELDS, GAUGE_SLOTS, SEIZED_SLOTS = 8, 256, 4096
ALL_MEMBERS = -1


@c_struct
class Paging(Struct):
    mover_pid: Int64
    room_bytes: Int64
    overshoot_ms: Int64
    members: Annotated["ctypes.Array[ctypes.c_uint64]", ctypes.c_uint64 * MEMBER_SLOTS]

    def ports(self) -> list[tuple[int, int]]:
        """The id of each process that has announced itself, and where its port was. It may have ended since."""
        entries = [divmod(member, 1 << MEMBER_PID_BITS) for member in self.members[:] if member]
        return [(pid, place * PORT_ALIGNMENT) for place, pid in entries]


@c_struct
class Port(Struct):
    magic: UInt64
    mover_pid: Int64
    is_busy: Int64
    generation: Int64
    holes_left: Int64
    detour: UInt64
    park: UInt64
    parked: UInt64
    stubs_end: UInt64
    serve: UInt64
    redo: UInt64
    finish: UInt64
    frames: UInt64
    stack_top: UInt64
    scratch_end: UInt64
    remapping: Annotated["ctypes.Array[ctypes.c_int32]", ctypes.c_int32 * REMAP_SLOTS]
    socket_name: Annotated[bytes, ctypes.c_char * 32]


@c_struct
class Call(Struct):
    number: Int64
    arguments: Annotated["ctypes.Array[ctypes.c_int64]", ctypes.c_int64 * 6]
    result: Int64


class OrderKind(IntEnum):
    FILTER = 1
    PLACE = 2
    FORK = 3
    ADVISE = 4


@c_struct
class Order(Struct):
    kind: Int64
    start: UInt64
    bytes: UInt64
    offset: Int64
    is_writable: Int64
    advice: Int64
    marks: Int64
    count: Int64
    ranges: Annotated["ctypes.Array[ctypes.c_uint64]", ctypes.c_uint64 * (2 * ORDER_RANGES)]


@c_struct
class GaugeField(Struct):
    name: Annotated[bytes, ctypes.c_char * 40]
    weight: Int64


@c_struct
class Gauge(Struct):
    fd: Int64
    pid: Int64
    base_bytes: Int64
    member_bytes: Int64
    fields: Annotated["ctypes.Array[GaugeField]", GaugeField * GAUGE_FIELDS]
    limit_bytes: Int64
    line_bytes: Int64
    ahead_bytes: Int64
    raised_line_bytes: Int64
    used_bytes: Int64
    highest_bytes: Int64
    pace_bytes: Int64


@c_struct
class Seized(Struct):
    tid: Int64
    call: Annotated[bytes, ctypes.c_char * 184]


@c_struct
class Watch(Struct):
    wake_fd: Int64
    fastest_bytes: Int64
    gauge_count: Int64
    seized_count: Int64
    gauges: Annotated["ctypes.Array[Gauge]", Gauge * GAUGE_SLOTS]
    seized: Annotated["ctypes.Array[Seized]", Seized * SEIZED_SLOTS]

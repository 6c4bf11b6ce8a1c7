"""What the supervisor and the mover share: the limits, how near to them the job may come, and the figures."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, NamedTuple

from elbowroom.protocol.c_struct import Int64, Struct, c_struct
from elbowroom.units import GIB, MIB

MESSAGE_BYTES = 1 << 17

_PROMISED_FROM_BYTES = 2 * 10**9  # under a limit of this size, a job that stays below 95% is never stopped
_OWN_BYTES = 26 * MIB  # the supervisor and the mover, which count against the limit too


class Limit(NamedTuple):
    """One limit on the job's memory. See `struct gauge` in native/protocol.h for how the use is read."""

    limit_bytes: int
    base_bytes: int = 0
    path: str = ""
    weights: Sequence[tuple[str, int]] = ()
    pid: int = 0
    member_bytes: int = 0
    cache_bytes: int = 0  # room that is wanted for the page cache, if memory that is not in use can make it


class ReadAhead(IntEnum):
    """How much the kernel reads when the job touches a moved page. The values are those of madvise."""

    HUGE = 14  # 4 MB, in huge pages where the filesystem has them: by far the fastest for a sweep in either direction
    USUAL = 0  # what the disk's setting says, often 128 kB
    NONE = 1


def margin_bytes(limit_bytes: int) -> int:
    """How far below a limit the job is stopped. The move itself and the page cache need that room."""
    if limit_bytes >= _PROMISED_FROM_BYTES:
        return min(int(0.047 * limit_bytes) - _OWN_BYTES, 4 * GIB)
    return max(int(0.034 * limit_bytes), min(24 * MIB, limit_bytes // 12))


def ahead_bytes(limit_bytes: int) -> int:
    """How much sooner a job that fills memory at full speed is stopped. A small limit's margin is gone in a
    millisecond."""
    return 0 if limit_bytes >= _PROMISED_FROM_BYTES else min(limit_bytes // 12, 24 * MIB)


@c_struct
class Ledger(Struct):
    """Memory that the two processes share. The supervisor writes the first three fields, and the mover the rest."""

    floor_bytes: Int64  # stay free on the disk
    most_bytes: Int64  # may be on it
    read_ahead: Int64
    disk_bytes: Int64
    peak_disk_bytes: Int64
    needed_bytes: Int64  # the most that the job would have used with nothing moved
    moved_bytes: Int64  # how much more it would use now
    highest_bytes: Int64  # its highest use since that was counted
    limit_bytes: Int64  # the limit for which it was first moved, and its use then
    used_bytes: Int64
    stops: Int64
    stopped_ms: Int64
    longest_stop_ms: Int64
    refusals: Int64  # how often the disk would take no more
    obstacle: Annotated[bytes, ctypes.c_char * 200]  # why the last move left memory in RAM that it needed
    bug: Annotated[bytes, ctypes.c_char * 2000]

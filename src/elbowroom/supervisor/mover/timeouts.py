"""Calls that begin their whole timeout again when they are restarted. With frequent stops, they would never time
out."""

import contextlib
import ctypes
import errno
import os
import socket
import struct
import time
from typing import NamedTuple

from elbowroom import libc
from elbowroom.limits.procfs import status_fields
from elbowroom.protocol.paging import Call

_MOST_WAITS = 1 << 15


class _Timeout(NamedTuple):
    """Where a system call keeps its timeout."""

    argument: int
    is_timespec: bool  # or else milliseconds
    result: int


_EPOLL, _EPOLL_2, _AIO = _Timeout(3, False, 0), _Timeout(3, True, 0), _Timeout(4, True, 0)
_SIGNAL_WAIT, _SEMAPHORE = _Timeout(2, True, -errno.EAGAIN), _Timeout(3, True, -errno.EAGAIN)
# By the call's number. Any other that a stop makes fail is taken for a call on a socket with a timeout.
if os.uname().machine == "x86_64":
    _TIMEOUTS = {232: _EPOLL, 281: _EPOLL, 441: _EPOLL_2, 208: _AIO, 128: _SIGNAL_WAIT, 220: _SEMAPHORE}
    _CONNECT = 42
else:
    _TIMEOUTS = {22: _EPOLL, 441: _EPOLL_2, 4: _AIO, 137: _SIGNAL_WAIT, 192: _SEMAPHORE}
    _CONNECT = 203


class _Wait(NamedTuple):
    """A waiting call that a stop has interrupted."""

    identity: list[int]
    deadline: float
    sleeps: int  # how often its thread had slept when it was let go


_waits: dict[int, _Wait] = {}  # by thread


def result_if_over(tid: int, sp: int, call: Call) -> int | None:
    """What the interrupted call has to return, if it has lasted its timeout since the first stop that met it."""
    now, identity = time.monotonic(), [sp, call.number, *call.arguments]
    wait = _waits.pop(tid, None)
    # It has slept twice since, in the call and in this stop, unless it has returned meanwhile.
    if not wait or wait.identity != identity or _sleeps(tid) - wait.sleeps > 2:
        timeout_s = _timeout_s(tid, call)
        if timeout_s <= 0:
            return None
        wait = _Wait(identity, now + timeout_s, 0)
    if now < wait.deadline:
        if len(_waits) > _MOST_WAITS:  # nearly all of threads that have ended
            _waits.clear()
        _waits[tid] = wait
        return None
    if call.number in _TIMEOUTS:
        return _TIMEOUTS[call.number].result
    return -errno.EINPROGRESS if call.number == _CONNECT else -errno.EAGAIN


def note_release(tid: int) -> None:
    if wait := _waits.get(tid):
        _waits[tid] = wait._replace(sleeps=_sleeps(tid))


def _sleeps(tid: int) -> int:
    return int(status_fields(tid).get("voluntary_ctxt_switches", 0))


def _timeout_s(tid: int, call: Call) -> float:
    """The call's timeout; 0 or less where there is none, or it cannot be learned."""
    timeout = _TIMEOUTS.get(call.number)
    with contextlib.suppress(OSError, KeyError):
        if not timeout:
            return _socket_timeout_s(int(status_fields(tid)["Tgid"]), call.arguments[0])
        if not timeout.is_timespec:
            return ctypes.c_int(call.arguments[timeout.argument]).value / 1000
        parts = (ctypes.c_int64 * 2)()
        libc.read_process(tid, call.arguments[timeout.argument], ctypes.addressof(parts), ctypes.sizeof(parts))
        return float(parts[0] + parts[1] / 1e9)
    return 0


def _socket_timeout_s(pid: int, fd: int) -> float:
    """The longer of a socket's two timeouts, so that neither ends early. Docker's profile hides them."""
    copy = libc.copy_descriptor(pid, fd)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with connection:
        options = (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
        timeouts = [struct.unpack("=qq", connection.getsockopt(socket.SOL_SOCKET, option, 16)) for option in options]
    return float(max(seconds + microseconds / 1e6 for seconds, microseconds in timeouts))

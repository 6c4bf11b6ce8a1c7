"""The requests that the preload library sends over the socket, and their answers. See native/protocol.h."""

import ctypes
import os
import socket
import time
from enum import IntEnum
from typing import Annotated, NamedTuple

from elbowroom.protocol.c_struct import PATH_MAX, Int32, Int64, Struct, UInt64, c_struct

_TRIES = 3


class RequestType(IntEnum):
    HOLD = 1
    FAILED = 2
    RESUMED = 3
    DONE = 4
    REFUSED = 5
    LIFT = 6
    RELEASE = 7
    RECOUNT = 8
    ATTACH = 9


LATE, MAPPED, UNCHECKED, OPTIONAL, SPARSE, INTERRUPTED, KEEPS_GIL, SEGMENT = (1 << bit for bit in range(8))
RETRY, FAIL, WAIT, FREEZE, THAW, SWITCH, NOTED, SHOW, PLACE = (bytes([letter]) for letter in b"RFWZTSNVP")
APPENDS, EARLY, NO_LINKS, OTHER_PATHS = 256, 512, 1024, 2048
TRYING, WELCOME, HOLDS_ONLY = b"K", b"A", b"H"


@c_struct
class RawRequest(Struct):
    type: Int32
    flags: Int32
    error: Int32
    fd: Int32
    need_bytes: Int64
    size_bytes: Int64
    size_limit: Int64
    held_ms: Int64
    device: UInt64
    inode: UInt64
    call: Annotated[bytes, ctypes.c_char * 24]
    path: Annotated[bytes, ctypes.c_char * PATH_MAX]


REQUEST_BYTES = ctypes.sizeof(RawRequest) - PATH_MAX  # the least: a packet ends where its path does


class Request(NamedTuple):
    """A packet from the library, with its names decoded."""

    type: int
    flags: int
    errno: int
    fd: int
    need_bytes: int
    size_bytes: int
    size_limit: int
    held_ms: int
    device: int
    inode: int
    call: str
    path: str


def parse_request(packet: bytes) -> Request:
    raw = RawRequest.from_buffer_copy(packet.ljust(ctypes.sizeof(RawRequest), b"\0"))
    sizes = raw.need_bytes, raw.size_bytes, raw.size_limit
    names = raw.call.decode(), os.fsdecode(raw.path)
    return Request(raw.type, raw.flags, raw.error, raw.fd, *sizes, raw.held_ms, raw.device, raw.inode, *names)


def answer(connection: socket.socket, packet: bytes) -> None:
    for _ in range(_TRIES):
        try:
            connection.send(packet, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            return
        except (ConnectionError, BlockingIOError):  # the asker has ended, or stopped listening
            return
        except OSError:  # the kernel is short of buffers
            time.sleep(0.01)

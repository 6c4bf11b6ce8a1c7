"""Has one thread of a stopped process carry out orders. Its side of this is native/paging/agent.c."""

import contextlib
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

from elbowroom.protocol.paging import ORDER_RANGES, Order, OrderKind
from elbowroom.supervisor.mover.memory import port_field, read_port
from elbowroom.supervisor.mover.stop import Process

Range = tuple[int, int]  # a start and a length

_TIMEOUT_S = 60.0
_LOOK_S = 0.005


class Agent:
    """Raises OSError when the process cannot go along. After `close` it is whole, whatever has been raised."""

    def __init__(self, process: Process) -> None:
        assert process.memory and not process.obstacle
        self._process, self._memory = process, process.memory
        self._thread = process.borrowed
        self._channel: socket.socket | None = None

    def start(self) -> None:
        """Sets the borrowed thread to wait for orders.

        The other threads are parked first. If the mover dies in mid-order, they then wait until that is done.
        """
        process, name = self._process, os.urandom(16).hex().encode()
        for slot, thread in enumerate(process.threads):
            thread.take_over(self._memory, process.port, slot, process.port.serve if thread is self._thread else 0)
        self._write("socket_name", name)
        self._write("is_busy", struct.pack("=q", 1))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            server.bind(b"\0" + name)
            server.listen()
            self._thread.run()
            while not self._channel:
                self._await(server)
                channel = server.accept()[0]
                if (
                    struct.unpack("=i8x", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                    == process.pid
                ):
                    self._channel = channel

    def install_filter(self, holes_left: int) -> int | None:
        """Installs the seccomp filter, which has to come before any `place`. Returns its listener, if it is new."""
        listeners = self._order(Order(OrderKind.FILTER))
        self._write("holes_left", struct.pack("=q", holes_left))
        self._write("generation", struct.pack("=q", time.monotonic_ns()))
        return listeners[0] if listeners else None

    def place(self, order: Order, fd: int, kept: Sequence[Range]) -> None:
        self._order(order, kept, fd)

    def fork_without(self, ranges: Sequence[Range]) -> None:
        self._order(Order(OrderKind.FORK), ranges)

    def advise(self, ranges: Sequence[Range], advice: int) -> None:
        for at in range(0, len(ranges), ORDER_RANGES):
            self._order(Order(OrderKind.ADVISE, advice=advice), ranges[at : at + ORDER_RANGES])

    def _order(self, order: Order, ranges: Sequence[Range] = (), fd: int | None = None) -> list[int]:
        assert self._channel and len(ranges) <= ORDER_RANGES
        order.count = len(ranges)
        order.ranges[: 2 * len(ranges)] = [number for pair in ranges for number in pair]
        message = memoryview(order).cast("B")[: -16 * (ORDER_RANGES - len(ranges)) or None]
        passed = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("=i", fd))]
        self._channel.sendmsg([message], passed, socket.MSG_NOSIGNAL)
        self._await(self._channel)
        reply, fds, _, _ = socket.recv_fds(self._channel, 8, 1)
        (result,) = struct.unpack("=q", reply) if reply else (-errno.ESRCH,)
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return fds

    def _await(self, source: socket.socket) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        readable = select.poll()
        readable.register(source, select.POLLIN)
        while not readable.poll(1000 * _LOOK_S):
            self._thread.keep_running()
            if not self._is_serving():
                raise OSError(errno.ECONNREFUSED, "it cannot reach elbowroom's socket")
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, "it did not answer")

    def _is_serving(self) -> bool:
        port = read_port(self._thread.tid, self._process.port_address)
        return bool(port and port.is_busy)

    def _write(self, field: str, data: bytes) -> None:
        self._memory.write(self._process.port_address + port_field(field), data)

    def close(self) -> None:
        """Gives every thread its own registers back. Where that fails, they find their own way once released."""
        if not self._channel:
            return
        deadline = time.monotonic() + 5
        with contextlib.suppress(OSError):
            with self._channel:
                self._thread.halt(deadline)
                if not self._is_serving():
                    return
            self._thread.run_to(self._process.port.parked, deadline)
            self._thread.give_back()
            for thread in self._process.threads:
                if thread.is_at_stub:
                    thread.give_back()

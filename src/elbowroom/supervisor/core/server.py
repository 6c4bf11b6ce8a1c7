"""The supervisor's socket. It has an abstract name, so it needs no room on any disk and leaves nothing behind."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable

_PACKET_BYTES = 1 << 17


class Client:
    """One connection to the socket, and the process that made it."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.connection = connection
        self.pid = pid


class Server:
    """Reads packets from this user's processes and hands them on. An empty packet means that the caller hung up."""

    def __init__(self, name: str, on_other_user: Callable[[int], None]) -> None:
        self._on_other_user = on_other_user
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._address = f"\0{name}"
        self._listener.bind(self._address)
        self._listener.listen(1024)
        self._clients: dict[int, Client] = {}
        self._poll = select.poll()

    def serve(self, on_packet: Callable[[Client, bytes], None]) -> None:
        """Returns after `shut`. However it ends, the job finds the door closed and goes on unguarded."""
        self._poll.register(self._listener, select.POLLIN)
        try:
            while self._serve_ready(on_packet):
                pass
        finally:
            self._listener.close()
            for client in self._clients.values():
                client.connection.close()

    def _serve_ready(self, on_packet: Callable[[Client, bytes], None]) -> bool:
        try:
            for fd, state in self._poll.poll():
                if fd != self._listener.fileno():
                    self._read(self._clients[fd], on_packet)
                elif state & select.POLLHUP:
                    return False
                else:
                    self._admit()
        except OSError:  # out of descriptors or of memory, for now
            time.sleep(0.01)
        return True

    def _admit(self) -> None:
        connection, _ = self._listener.accept()
        pid, uid, _ = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            with connection:  # the caller waits for this, so it can still be looked at
                self._on_other_user(pid)
            return
        self._clients[connection.fileno()] = Client(connection, pid)
        self._poll.register(connection, select.POLLIN)

    def _read(self, client: Client, on_packet: Callable[[Client, bytes], None]) -> None:
        try:
            packet = client.connection.recv(_PACKET_BYTES, socket.MSG_DONTWAIT)
        except OSError:  # such as a reset, when it left an answer unread; what it sent last is still there to be read
            return
        if not packet:
            # The descriptor closes with its last reference, so no other thread can answer on a reused number.
            self._poll.unregister(client.connection)
            del self._clients[client.connection.fileno()]
        on_packet(client, packet)

    def drain(self) -> None:
        """Returns once everything sent so far has been handed on: callers are read in the order of their arrival."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as last:
            last.settimeout(2)
            last.connect(self._address)
            last.shutdown(socket.SHUT_WR)
            last.recv(1)

    def shut(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

"""The supervisor's end of the mover: starting it, telling it the limits, and reading what it has done."""

import contextlib
import ctypes
import json
import mmap
import os
import socket
from collections.abc import Sequence

from elbowroom.protocol.shared_state import UNLIMITED, SharedState
from elbowroom.supervisor.mover.ledger import Ledger, Limit, ReadAhead
from elbowroom.supervisor.mover.process import serve


class Mover:
    """Made while the supervisor has no threads yet, since the mover is a fork of it."""

    def __init__(
        self, shared: SharedState, folder: str, limits: Sequence[Limit], floor_bytes: int, most_bytes: int | None
    ) -> None:
        self.ledger = Ledger.from_buffer(mmap.mmap(-1, ctypes.sizeof(Ledger)))
        self.ledger.floor_bytes, self.ledger.most_bytes = floor_bytes, most_bytes or UNLIMITED
        self.ledger.read_ahead = ReadAhead.HUGE
        self._limits = limits
        self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shared.paging.room_bytes = limits[0].limit_bytes
        self.pid = os.fork()
        if not self.pid:
            try:
                serve(far_end, shared, self.ledger, folder, limits)
            finally:
                os._exit(0)
        far_end.close()
        shared.paging.mover_pid = self.pid

    def set_limits(self, limits: Sequence[Limit]) -> None:
        """Sends the mover the limits to watch.

        The first is the one on which `needed_bytes` is counted, unless another has stopped the job.
        """
        if limits != self._limits and self._send({"limits": limits}):
            self._limits = limits

    def set_read_ahead(self, read_ahead: ReadAhead) -> None:
        """Sets how far the kernel reads ahead in moved memory. A change stops the job for a moment."""
        if read_ahead != self.ledger.read_ahead:
            self.ledger.read_ahead = read_ahead
            if self.ledger.peak_disk_bytes:
                self._send({"stop": True})

    def finish(self) -> None:
        """Ends the watching, and waits a moment for the last figures."""
        if self._send({"finish": True}) and self.ledger.stops:
            self._socket.settimeout(1)
            with contextlib.suppress(OSError):
                self._socket.recv(1)

    def _send(self, message: dict[str, object]) -> bool:
        try:
            self._socket.send(json.dumps(message).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

"""The mover's process. It has no signals, terminal or files of the supervisor's, and outlives it if need be."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from elbowroom.supervisor.mover.brake import Brake
from elbowroom.supervisor.mover.ledger import MESSAGE_BYTES, Ledger, Limit

if TYPE_CHECKING:
    from elbowroom.protocol.paging import Gauge
    from elbowroom.protocol.shared_state import SharedState
    from elbowroom.supervisor.mover.moves import Moves

_POLL_S = 0.5


def serve(supervisor: socket.socket, shared: SharedState, ledger: Ledger, folder: str, limits: Sequence[Limit]) -> None:
    """Returns once the job has ended, and no process that it left behind can need an answer to a raw call."""
    _leave_supervisor(supervisor.fileno())
    watcher = _Watcher(shared, ledger, folder, limits)
    watcher.start()
    while message := _receive(supervisor, watcher):
        if "finish" in message:
            break
        watcher.tell(message)
    else:  # the supervisor was killed, and the job may go on for days
        while shared.paging.ports():
            watcher.poll()
            time.sleep(_POLL_S)
    watcher.finish()
    supervisor.close()
    if watcher.moves:
        watcher.moves.raw_calls.wait_until_unused()


def _leave_supervisor(kept_fd: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.freeze()  # a collection would copy the supervisor's pages, and close descriptors by their old numbers
    os.setsid()  # where sessions share the CPU equally, the job's many processes then do not crowd this one out
    os.chdir("/")
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd != kept_fd:
            with contextlib.suppress(OSError):
                os.close(fd)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    sys.setswitchinterval(0.0005)


def _receive(supervisor: socket.socket, watcher: _Watcher) -> dict[str, object]:
    """The supervisor's next message; empty once the supervisor is gone."""
    while True:
        watcher.poll()
        if select.select([supervisor], [], [], _POLL_S if watcher.moves else 4 * _POLL_S)[0]:
            return dict(json.loads(supervisor.recv(MESSAGE_BYTES) or "{}"))


class _Watcher:
    """Watches and moves on a thread that ends after each move. Whatever goes wrong in one, the kernel then lets go of
    every thread that it traced, just as if the mover had been killed."""

    def __init__(self, shared: SharedState, ledger: Ledger, folder: str, limits: Sequence[Limit]) -> None:
        self.moves: Moves | None = None  # until the first, none of that code is loaded
        self._shared, self._ledger, self._folder = shared, ledger, folder
        self._wake_fd, self._waker_fd = os.pipe()
        self._messages: list[dict[str, object]] = []
        self._lock = threading.Lock()  # held for a move
        self._is_finished = False
        self._brake = Brake(shared, self._wake_fd)
        self._brake.set_limits(limits)

    def start(self) -> None:
        threading.Thread(target=self._watch_and_move, daemon=True).start()

    def tell(self, message: dict[str, object]) -> None:
        self._messages.append(message)
        os.write(self._waker_fd, b"!")

    def poll(self) -> None:
        if self.moves:
            self.moves.accounts.count_if_due()

    def finish(self) -> None:
        with self._lock:
            self._is_finished = True
        self.tell({"finish": True})
        if self.moves:
            self.moves.accounts.finish()

    def _watch_and_move(self) -> None:
        gauge, is_short = self._await_reason()
        if not gauge:
            return
        has_successor = False

        def hand_over() -> None:
            nonlocal has_successor
            has_successor = True
            self.start()

        try:
            with self._lock:
                if self._is_finished:
                    return
                self._load().move(gauge, is_short, before_release=hand_over)
        except Exception as error:
            import traceback

            self._ledger.bug = "".join(traceback.format_exception(error))[-1500:].encode(errors="replace")[:1999]
            gauge.raised_line_bytes = (gauge.used_bytes + gauge.limit_bytes) // 2 + (1 << 20)
        finally:
            if not has_successor and not self._is_finished:
                self.start()

    def _await_reason(self) -> tuple[Gauge | None, bool]:
        """The gauge for which the job is being stopped, and whether that is short. If not, the supervisor has asked."""
        while not (gauge := self._brake.wait()):
            os.read(self._wake_fd, 1)
            message = self._messages.pop(0)
            if "finish" in message:
                return None, False
            if isinstance(limits := message.get("limits"), list):
                self._brake.set_limits([Limit(*limit) for limit in limits])
            elif self._brake.gauges and not self._shared.observe:
                self._brake.pull()
                return self._brake.gauges[0], False
        return gauge, True

    def _load(self) -> Moves:
        from elbowroom.supervisor.mover.moves import Moves

        self.moves = self.moves or Moves(self._shared.paging, self._ledger, self._brake, self._folder)
        return self.moves

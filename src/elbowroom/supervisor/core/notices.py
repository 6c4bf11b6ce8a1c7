"""Prints the supervisor's lines from a thread of their own, since stderr may be blocked or on the full disk."""

import contextlib
import errno
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from elbowroom.supervisor.core.server import Client
from elbowroom.text import folded

_KEPT_NOTICES = 500


class Notices:
    """The queue of lines for the user."""

    def __init__(self, fd: int = 2) -> None:
        self._fd = fd
        self._listeners: dict[Client, Callable[[int, str], bool] | None] = {}
        self._waiting: deque[tuple[str, ...]] = deque()
        self._is_printing = self._is_withheld = False
        self._changed = threading.Condition()
        self.is_room_short: Callable[[], bool] | None = None  # for a mount whose write would not say so

    def start(self) -> None:
        threading.Thread(target=self._print_forever, name="notices", daemon=True).start()

    def add_listener(self, client: Client, relay: Callable[[int, str], bool] | None) -> None:
        """A notebook kernel that shows the lines in its running cell, unless `relay` gets them there another way."""
        with self._changed:
            self._listeners[client] = relay

    def say(self, lines: tuple[str, ...]) -> None:
        with self._changed:
            self._tell_listeners(_as_text(lines))
            if len(self._waiting) < _KEPT_NOTICES:
                self._waiting.append(lines)
                self._changed.notify_all()

    def _tell_listeners(self, text: str) -> None:
        for listener, relay in list(self._listeners.items()):
            if relay and relay(listener.pid, text):
                continue
            try:
                listener.connection.send(text.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            except BlockingIOError:
                continue
            except OSError:
                del self._listeners[listener]

    def withhold(self) -> None:
        """From now on, lines wait to be taken."""
        self._is_withheld = True

    def take(self) -> list[str]:
        with self._changed:
            lines = [line for notice in self._waiting for line in notice]
            self._waiting.clear()
            return lines

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_withheld or not (self._waiting or self._is_printing), timeout_s)

    def _print_forever(self) -> None:
        while True:
            with self._changed:
                self._is_printing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting and not self._is_withheld)
                self._is_printing, lines = True, self._waiting.popleft()
            self._print(_as_text(lines).encode())

    def _print(self, text: bytes) -> None:
        while (is_room_short := self.is_room_short) and is_room_short():
            if _print_on_terminal(text):
                return
            time.sleep(0.25)
        while text:
            try:
                text = text[os.write(self._fd, text) :]
            except OSError as error:
                disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if (disk_is_full and _print_on_terminal(text)) or not (disk_is_full or error.errno == errno.EAGAIN):
                    return
                time.sleep(0.05)


def _as_text(lines: tuple[str, ...]) -> str:
    return "".join(f"elbowroom: {piece}\n" for line in lines for piece in folded(line))


def _print_on_terminal(text: bytes) -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "wb", buffering=0) as terminal:
        return bool(terminal.write(text))
    return False

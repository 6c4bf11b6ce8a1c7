"""In IPython and Jupyter: notices in the running cell, and a verdict under a cell's traceback."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from elbowroom.injob import channel, crash
from elbowroom.inprocess import library

if TYPE_CHECKING:
    from elbowroom.protocol.messages import CellMessage, LinesReply


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Cells:
    """Follows the cells of the IPython shell that this process runs."""

    @staticmethod
    def in_kernel() -> bool:
        return hasattr(getattr(_shell(), "kernel", None), "iopub_socket")

    @classmethod
    def attach(cls, socket_name: str, say: Callable[..., None]) -> Cells | None:
        return cls(_shell(), socket_name, say) if _shell() else None

    def __init__(self, shell: Any, socket_name: str, say: Callable[..., None]) -> None:
        self._shell = shell
        self._socket_name = socket_name
        self._say = say
        self._parent: dict[str, Any] = {}
        self._can_relay = False
        self._listener: socket.socket | None = None
        if self.in_kernel():
            with contextlib.suppress(OSError, AttributeError):
                library.set_relay(shell.kernel.iopub_thread.socket.underlying)
                self._can_relay = True
            with contextlib.suppress(OSError):
                self._listener = channel.connect(socket_name, None)
                self._listener.send(json.dumps({"type": "listen"}).encode())
                threading.Thread(target=self._listen, args=(self._listener,), name="elbowroom", daemon=True).start()
        self._before_cell()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def detach(self) -> None:
        for event, callback in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
            with contextlib.suppress(ValueError):
                self._shell.events.unregister(event, callback)
        if self._can_relay:
            library.set_relay(None)
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _listen(self, connection: socket.socket) -> None:
        # Not through sys.stderr, which gives a thread's output to the cell that started the thread.
        kernel = self._shell.kernel
        with connection, contextlib.suppress(OSError):
            while text := connection.recv(1 << 17).decode(errors="replace"):
                kernel.session.send(kernel.iopub_socket, "stream", {"name": "stderr", "text": text}, self._parent)

    def _before_cell(self, _info: object = None) -> None:
        message: CellMessage = {"type": "cell"}
        if self._listener:
            session = self._shell.kernel.session
            self._parent = dict(self._shell.parent_header or {}).get("header", {})
            if self._can_relay:
                message["header"] = json.loads(session.pack(session.msg_header("stream")))
                message["parent"] = session.pack(self._parent).decode()
                message["key"], message["scheme"] = session.key.hex(), session.signature_scheme
        channel.ask(message, name=self._socket_name)

    def _after_cell(self, result: Any) -> None:
        if error := getattr(result, "error_in_exec", None):
            if isinstance(error, Exception):
                crash.report(error)
            reply = cast("LinesReply", channel.ask({"type": "cell_failed"}, 30, self._socket_name) or {})
            self._say(*reply.get("lines", ()))

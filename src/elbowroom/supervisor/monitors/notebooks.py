"""Serves processes that call `guard()`, and the cells of notebooks."""

from __future__ import annotations

import json
import os
import time
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.journal.reader import Journal
from elbowroom.protocol import requests
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.run import JOURNAL, Run

if TYPE_CHECKING:
    from elbowroom.protocol.messages import Envelope, Message, Reply
    from elbowroom.supervisor.holds.holds import Holds

_ABOUT_ONE_CELL = ("failure", "hold", "resume", "hold_end", "exception", "oom_kill", "missed", "runaway")
_RELAYED_CHARACTERS = 1000  # the library's buffer has room for this many, however they are escaped


class _Cell(NamedTuple):
    """The cell that a kernel is running."""

    began: float
    envelope: Envelope


class Notebooks(Part):
    """Answers `guard()` in a process that is guarded already, and explains a cell that failed."""

    def __init__(self, run: Run, holds: Holds) -> None:
        self.run = run
        self._holds = holds
        self._cells: dict[int, _Cell] = {}
        self._was_observing = run.options.observe

    def on_message(self, message: Message, pid: int) -> Reply | None:
        run, options = self.run, self.run.options
        if message["type"] == "join":
            run.set_observing(self._was_observing)
            if message["wait_s"] is not None:
                options.wait_s = message["wait_s"]
                self._holds.set_wait(message["wait_s"])
            defaults = vars(type(options)())
            chosen = [name for name, value in vars(options).items() if value != defaults[name]]
            return {"run": run.id, "observe": options.observe, "chosen": chosen}
        if message["type"] == "cell":
            self._cells[pid] = _Cell(time.time(), message)
            self._holds.rearm()
        elif message["type"] == "cell_failed" and pid in self._cells:
            return {"lines": self._explain_cell(self._cells[pid].began)}
        return None

    def _explain_cell(self, began: float) -> list[str]:
        """The verdict that a job would get if it had been this cell alone."""
        from elbowroom.diagnosis.runs import explain_run

        self.run.loop.catch_up()
        now = time.time()
        journal = self.run.loop.on_mount(JOURNAL, self.run.journal.read_back)
        kept = [r for r in journal.records if r["t"] >= began or r["k"] not in _ABOUT_ONE_CELL]
        if paths := self.run.files.unfit_to_load():
            kept.append({"t": now, "k": "cut_short", "paths": paths})
        kept.append({"t": now, "k": "exit", "code": 1, "signal": None, "signals": []})
        verdict = explain_run([Journal(kept)], live=False)
        if verdict.cause == "none":
            return []
        self.run.record(verdict.to_record())
        return verdict.lines()

    def relay(self, pid: int, text: str) -> bool:
        """Has a kernel's held thread show the text, if it keeps the GIL; see native/core/relay.h. For any thread."""
        cell = self._cells.get(pid)
        for hold in list(self._holds.waiting.values()):
            if hold.pid == pid and hold.keeps_gil and hold.active and cell and "key" in cell.envelope:
                for start in range(0, len(text), _RELAYED_CHARACTERS):
                    hold.send(requests.SHOW + _stream_message(cell.envelope, text[start : start + _RELAYED_CHARACTERS]))
                return True
        return False

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.WRITE and event.path.startswith("/Workspace/"):
            from elbowroom.checkpoints.names import may_hold_state
            from elbowroom.limits.platform import is_databricks_workspace

            if may_hold_state(os.path.basename(event.path)) and is_databricks_workspace(event.path):
                self.run.say_once(
                    "workspace",
                    f"{event.path} is in the Databricks workspace, which takes no file over 500 MB (200 MB on older "
                    "releases), whatever df shows, and no link that leads out of it, so spilling cannot help",
                    "  use another output folder, such as one under /Volumes",
                )


def _stream_message(envelope: Envelope, text: str) -> bytes:
    """The frames of a Jupyter `stream` message, each ended by a NUL."""
    import hmac

    header = envelope["header"] | {"msg_id": os.urandom(16).hex()}
    content = json.dumps({"name": "stderr", "text": text}, ensure_ascii=False)
    parts = [part.encode(errors="replace") for part in (json.dumps(header), envelope["parent"], "{}", content)]
    key, digest = bytes.fromhex(envelope["key"]), envelope["scheme"].removeprefix("hmac-")
    signature = hmac.new(key, b"".join(parts), digest).hexdigest().encode() if key else b""
    return b"".join(frame + b"\0" for frame in (b"stream.stderr", b"<IDS|MSG>", signature, *parts))

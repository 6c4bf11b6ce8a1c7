"""Takes what the in-job hooks have to say: lines for the user, and the exceptions that processes die of."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

from elbowroom.journal.secrets import redact
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.run import Run

if TYPE_CHECKING:
    from elbowroom.journal.records import StoredVerdict
    from elbowroom.protocol.messages import Message, Reply


class Exceptions(Part):
    """Prints the hooks' lines, and records a verdict on each exception."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._seen_shortage = False

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "say" and (key := message.get("once")):
            self.run.say_once(key, message["text"])
        elif message["type"] == "say":
            self.run.say(message["text"])
        elif message["type"] == "exception":
            from elbowroom.diagnosis.logs import explain_text
            from elbowroom.supervisor.monitors.raised_limits import with_own_limits

            # Only what the text shows about a shortage is kept: the rest of it may hold the user's data.
            verdict = with_own_limits(explain_text(redact(message["text"]), guarded=True), pid)
            # The numbers of a traceback's lines lead nowhere, since it is in no file.
            verdict.evidence[:] = [re.sub(r"^line \d+: ", "the error says: ", each) for each in verdict.evidence]
            shortage = None if verdict.cause == "none" else cast("StoredVerdict", verdict.to_dict())
            self.run.record(
                {
                    "k": "exception",
                    "pid": pid,
                    "rank": message.get("rank"),
                    "name": message["name"],
                    "verdict": shortage,
                },
                essential=shortage is not None and not self._seen_shortage,
            )
            self._seen_shortage |= shortage is not None
        return None

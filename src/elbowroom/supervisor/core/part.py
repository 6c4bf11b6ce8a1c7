"""A supervisor is a set of parts, each with one job. One that raises is switched off; the others go on."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from elbowroom.journal.records import FailureRecord, HoldRecord, Record
    from elbowroom.protocol.events import Event
    from elbowroom.protocol.messages import Message, Reply
    from elbowroom.supervisor.core.held_call import HeldCall


class JobEnd(NamedTuple):
    """How the job ended. Both are None where that cannot be known: for a process that called `guard()`."""

    code: int | None = None
    signal: int | None = None

    @property
    def failed(self) -> bool:
        return bool(self.code or self.signal)


class Part:
    """One piece of a supervisor. Made before the job starts, when it may refuse the options by raising UsageError.

    From `tick` on, every method runs on the service thread and must return promptly. An OSError from one is taken for
    a mount's passing trouble, and costs only that call.
    """

    is_on = True

    def before_job(self) -> None:
        """The last moment before the job can touch a file, and the first with a journal."""

    def job_environment(self) -> dict[str, str]:
        """Variables to add to the job's environment."""
        return {}

    def tick(self, now: float) -> float:
        """Periodic work at monotonic time `now`. Returns the seconds until the next call; see `Loop.tick_soon`."""
        return math.inf

    def on_event(self, event: Event) -> None:
        """The job did something to a file. `run.files` already reflects it."""

    def on_message(self, message: Message, pid: int) -> Reply | None:
        """Every part sees every message; the first reply goes back to the sender."""
        return None

    def on_record(self, record: Record) -> None:
        """A record went into the journal (or would have, had its budget allowed)."""

    def on_hold(self, hold: HeldCall) -> bool:
        """A call is short of room. True means: a remedy is at work, and will call `hold.remedy_finished`."""
        return False

    def advice(self, hold: HeldCall) -> list[str]:
        """Lines for the notice about a hold that no remedy has ended."""
        return []

    def can_spill(self, short: HoldRecord | FailureRecord) -> bool:
        """Whether this part would make room for the call, given a spill folder."""
        return False

    def finish(self, end: JobEnd) -> None:
        """The job has ended and all its events were delivered. Runs before the verdict, and may take its time."""

    def close(self) -> None:
        """The verdict has been recorded, and the supervisor is about to exit."""

    def on_switched_off(self) -> None:
        """It has raised, and gets no further calls."""

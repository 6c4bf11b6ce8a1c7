"""Pairs each hold in a journal with the record that ended it, so that all readers agree on which are open."""

from dataclasses import dataclass

from elbowroom.journal.reader import Journal
from elbowroom.journal.records import HoldRecord, Record

KINDS = ("hold", "resume", "hold_end", "failure", "give_up", "exit")


@dataclass
class Wait:
    """A hold, and the record that ended it."""

    hold: HoldRecord
    end: Record | None = None  # None while it is open, as far as the journal goes

    @property
    def was_resumed(self) -> bool:
        return self.end is not None and self.end["k"] == "resume"

    def note_end(self, record: Record) -> None:
        """The first end counts, unless the call has resumed after all."""
        if self.end is None or record["k"] == "resume":
            self.end = record

    def was_open_at(self, at: float) -> bool:
        return self.hold["t"] <= at and (self.end is None or at <= self.end["t"])


def read_waits(journal: Journal) -> list[Wait]:
    """The journal's waits, in the order in which they began."""
    waits: list[Wait] = []
    latest: dict[str, Wait] = {}  # by mount, until a record about that mount ends it
    for record in journal.records:
        if record["k"] in ("give_up", "exit"):
            # These stay in `latest`: a call that is told to give up tries once more, and may go on after all.
            for wait in latest.values():
                wait.note_end(record)
        mount = _mount_of_ended_wait(record)
        if mount is not None and mount in latest:
            latest.pop(mount).note_end(record)
        if record["k"] == "hold":
            waits.append(Wait(record))
            latest[record["mount"]] = waits[-1]
    return waits


def _mount_of_ended_wait(record: Record) -> str | None:
    if record["k"] in ("hold", "resume", "hold_end") or (record["k"] == "failure" and record["held_s"]):
        return record["mount"]
    return None

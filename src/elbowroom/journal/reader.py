"""Reads journals: whole, cut off at any byte, or damaged. Every record that it returns is as `records.py` declares."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elbowroom.errors import ElbowroomError

if TYPE_CHECKING:
    from elbowroom.journal import records as declared

FORMAT = 1


class Journal:
    """What one supervisor recorded."""

    def __init__(self, records: list[declared.Record], path: Path | None = None, has_gaps: bool = False) -> None:
        self.records = records
        self.path = path
        self.has_gaps = has_gaps  # `read_journal` had to skip a whole line

    @cached_property
    def _by_kind(self) -> dict[str, list[declared.Record]]:
        kinds: dict[str, list[declared.Record]] = {}
        for record in self.records:
            kinds.setdefault(record["k"], []).append(record)
        return kinds

    def all(self, kind: str, **fields: object) -> list[declared.Record]:
        """The records of one kind whose `fields` have the given values, oldest first.

        scripts/mypy_journal.py narrows the type of the result to that kind, here and in `last`.
        """
        wanted = fields.items()
        return [r for r in self._by_kind.get(kind, ()) if all(r.get(name) == value for name, value in wanted)]

    def last(self, kind: str, **fields: object) -> declared.Record | None:
        matching = self.all(kind, **fields)
        return matching[-1] if matching else None

    @property
    def start(self) -> declared.Start:
        """The `start` record; empty when that line is cut off or unreadable."""
        return self.last("start") or {}

    @property
    def exit(self) -> declared.ExitRecord | None:
        """None while the job runs, and when the supervisor was killed."""
        return self.last("exit")

    @property
    def checkpoint(self) -> str | None:
        """The newest whole one."""
        newest = self.last("checkpoint")
        return newest["path"] if newest else None

    @property
    def damaged(self) -> list[declared.DamagedFile]:
        """The files that have lost data."""
        latest = self.last("damaged")
        return latest["files"] if latest else []

    @property
    def may_hang(self) -> bool:
        """A process of the job was killed for memory, and the job has shown no progress since."""
        killed = self.last("memory_warning", level="killed")
        steps = filter(None, (self.last("save"), self.last("progress")))
        return killed is not None and all(step["t"] < killed["t"] for step in steps)

    @property
    def platform(self) -> str:
        limits = self.last("limits")
        return limits["platform"] if limits else "linux"


@cache
def _record_check() -> Callable[[Any], declared.Record | None]:
    from elbowroom.journal.checking import checked_record  # a run that reads no journal starts without it

    return checked_record


def parse_line(line: bytes) -> declared.Record | None:
    """None for a line that is cut short or damaged beyond use, and for a kind from a later release."""
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return _record_check()(parsed)


def read_journal(path: Path) -> Journal:
    records, has_gaps = [], False
    with path.open("rb") as file:
        for line in file:
            if record := parse_line(line):
                records.append(record)
            elif line.endswith(b"\n"):
                has_gaps = True
    journal = Journal(records, path, has_gaps)
    if journal.start.get("format", FORMAT) > FORMAT:
        raise ElbowroomError(f"{path} was written by a newer elbowroom; upgrade to read it")
    return journal


def read_start(path: Path) -> declared.Start:
    """Only the `start` record, for listing many runs; empty when it cannot be read."""
    try:
        with path.open("rb") as file:
            record = parse_line(file.readline())
    except OSError:
        return {}
    return record if record and record["k"] == "start" else {}

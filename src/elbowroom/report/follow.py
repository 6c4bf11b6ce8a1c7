"""Reads a run's journals again and again, parsing only what was added."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from elbowroom.journal.reader import Journal, parse_line


class Follower:
    """Remembers how far it has read each journal."""

    def __init__(self) -> None:
        self._read: dict[Path, tuple[int, Journal]] = {}

    def journals(self, paths: Iterable[Path]) -> list[Journal]:
        """The journals, in the order in which they started. One that has been deleted stays as it was last seen."""
        wanted = list(paths)
        for path in wanted:
            with contextlib.suppress(FileNotFoundError):
                self._catch_up(path)
        journals = [self._read[path][1] for path in wanted if path in self._read]
        return sorted(journals, key=lambda journal: journal.start.get("t", 0))

    def _catch_up(self, path: Path) -> None:
        position, journal = self._read.get(path) or (0, Journal([], path))
        added = []
        with path.open("rb") as file:
            file.seek(position)
            for line in file:
                record = parse_line(line)
                if record is None and not line.endswith(b"\n"):
                    break  # still being written
                position += len(line) if line.endswith(b"\n") else len(line.rstrip())
                if record:
                    added.append(record)
        if added:
            journal = Journal(journal.records + added, path)
        self._read[path] = (position, journal)

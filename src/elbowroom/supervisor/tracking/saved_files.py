"""Sums up the files of all series, as those of recorded saves and those that are still ahead of the journal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint
    from elbowroom.supervisor.core.files import WrittenFile


class SavedFiles:
    """Keeps running totals by mount, since a burst of records would otherwise each go through all files."""

    def __init__(self, files: Iterable[WrittenFile]) -> None:
        self._files = {file.path: file for file in files if not file.is_foreign}
        self._recorded: dict[int, Checkpoint] = {}  # by identity
        self._uses: dict[str, int] = {}  # how many recorded saves have each path
        self._counts: Counter[str] = Counter(file.mount for file in self._files.values())
        self._bytes: Counter[str] = Counter()
        for file in self._files.values():
            self._bytes[file.mount] += file.disk_bytes
        self._saved_counts: Counter[str] = Counter()
        self._saved_bytes: Counter[str] = Counter()

    def set_recorded(self, saves: Iterable[Checkpoint]) -> None:
        earlier, self._recorded = self._recorded, {id(save): save for save in saves}
        for key in self._recorded.keys() - earlier.keys():
            self._use(self._recorded[key], 1)
        for key in earlier.keys() - self._recorded.keys():
            self._use(earlier[key], -1)

    def _use(self, save: Checkpoint, change: int) -> None:
        for seen in save.files:
            before = self._uses.get(seen.path, 0)
            after = self._uses[seen.path] = before + change
            file = self._files.get(seen.path)
            if file and 0 in (before, after):
                self._saved_counts[file.mount] += change
                self._saved_bytes[file.mount] += change * file.disk_bytes

    def saved(self, mount: str) -> tuple[int, int]:
        """The count and bytes of the files that recorded saves have."""
        return self._saved_counts[mount], self._saved_bytes[mount]

    def ahead(self, mount: str) -> tuple[int, int]:
        """The count and bytes of the others."""
        return self._counts[mount] - self._saved_counts[mount], self._bytes[mount] - self._saved_bytes[mount]

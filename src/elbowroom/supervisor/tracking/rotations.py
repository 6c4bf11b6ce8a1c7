"""Notices a job that deletes its own saves out of order, which means that it ranks them."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from elbowroom.checkpoints import may_be_checkpoint
from elbowroom.checkpoints.names import read_name

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint, Series
    from elbowroom.checkpoints.globs import Globs

_MOST_SERIES = 1000


class Rotations:
    """Remembers the job's latest deletions from its events, since a save may come and go between two polls."""

    def __init__(self) -> None:
        self._removed: dict[tuple[str, str], dict[tuple[int, ...], float]] = {}  # when, by folder, key and step
        self._ranked: set[str] = set()

    def removed(self, path: str, named: Globs) -> None:
        if not (may_be_checkpoint(os.path.join(path, "any")) or may_be_checkpoint(path) or named.save_holding(path)):
            return
        folder, base = os.path.split(path)
        if step := (name := read_name(base)).step:
            times = self._removed.pop((folder, name.key), {})
            self._removed[folder, name.key] = dict(sorted((times | {step: time.time()}).items())[-2:])
            if len(self._removed) > _MOST_SERIES:
                del self._removed[next(iter(self._removed))]

    def is_out_of_order(self, series: Series, own: list[Checkpoint]) -> bool:
        """`own` are the members that the job wrote, since it may not know of the others."""
        if series.pattern in self._ranked:
            return True
        if not self._removed:
            return False
        names = {checkpoint.path: read_name(os.path.basename(checkpoint.path)) for checkpoint in series.members}
        present = {name.step for name in names.values()}
        times = [
            removed_at
            for checkpoint in own
            for step, removed_at in self._removed.get(
                (os.path.dirname(checkpoint.path), names[checkpoint.path].key), {}
            ).items()
            if step not in present and step > names[checkpoint.path].step and checkpoint.written_at <= removed_at
        ]
        # Until the next save, it may be in the middle of deleting several.
        if times and own[-1].written_at > min(times):
            self._ranked.add(series.pattern)
        return bool(times)

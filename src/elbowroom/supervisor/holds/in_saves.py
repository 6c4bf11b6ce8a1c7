"""A hold in the user's terms: checkpoints, and not the files that they are made of."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.supervisor.core.files import WrittenFile
from elbowroom.supervisor.tracking.file_groups import group_files
from elbowroom.text import counted, is_within

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint, Series


class Share(NamedTuple):
    """A series or a group of files, as its share of what a run has written."""

    size_bytes: int
    pattern: str
    amount: str  # "3 checkpoints"


def shares(files: Sequence[WrittenFile], all_series: Sequence[Series], limit: int) -> list[Share]:
    """The largest first. Saves of one file each are counted as the files that the user sees."""
    left = {file.path: file for file in files if file.disk_bytes}
    found = []
    for series in all_series:
        if any(save.roots != (save.files[0].path,) for save in series.members if save.files):
            saves = [[left.pop(seen.path) for seen in save.files if seen.path in left] for save in series.members]
            if here := [sum(file.disk_bytes for file in save) for save in saves if save]:
                found.append(Share(sum(here), series.pattern, counted(len(here), "checkpoint")))
    groups = group_files(left.values(), limit)
    found += [Share(group["bytes"], group["pattern"], counted(group["count"], "file")) for group in groups]
    return sorted(found, reverse=True)[:limit]


def rest_of_save_bytes(path: str, all_series: Sequence[Series], saved_bytes: Mapping[str, int]) -> int:
    """What the save that `path` is part of has yet to write, going by the one before. 0 when that is not known.

    `saved_bytes` has each series' latest save, which may since have been overwritten or deleted.
    """
    for series in all_series:
        current = next((save for save in series.members if _is_part_of(path, save)), None)
        if current or _would_join(path, series):
            earlier = [save.size_bytes for save in series.members if save.is_whole and save is not current]
            whole_bytes = earlier[-1] if earlier else saved_bytes.get(series.pattern, 0)
            return max(0, whole_bytes - (current.size_bytes if current else 0))
    return 0


def _is_part_of(path: str, save: Checkpoint) -> bool:
    return any(is_within(path, root) for root in save.roots)


def _would_join(path: str, series: Series) -> bool:
    """A save that is held at its mkdir, or at a small first file, is in no series yet."""
    pattern = "[^/]+".join(map(re.escape, series.pattern.split("*")))
    return re.match(f"{pattern}(/|$)", path) is not None

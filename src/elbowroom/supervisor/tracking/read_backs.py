"""Tells a job that goes back to its old saves, and so may want any of them, from one that only reads its newest."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint, Series
    from elbowroom.supervisor.core.files import FileTable, WrittenFile


def files_of(checkpoint: Checkpoint, table: FileTable) -> list[WrittenFile]:
    return [file for seen in checkpoint.files if (file := table.get(seen.path))]


def gone_back_to(series: Series, table: FileTable) -> list[Checkpoint]:
    """The saves that the job has read although a newer one was whole by then.

    That leaves out a saver's own reads, a check of what was just written, and a copy to a `last` name. Before its first
    save a job may also look into all that are there, and load one of them: that is a resume.
    """
    files = [files_of(checkpoint, table) for checkpoint in series.members]
    first_save_at = min((file.opened_at for inside in files for file in inside if file.pid), default=math.inf)
    later, loaded = [], []
    outdated_at = math.inf
    for checkpoint, inside in reversed(list(zip(series.members, files, strict=True))):
        if reads := [file for file in inside if file.read_at > outdated_at]:
            if any(file.read_at > first_save_at for file in reads):
                later.append(checkpoint)
            elif any(file.size * 10 >= checkpoint.size_bytes for file in reads):
                loaded.append(checkpoint)
        if checkpoint.is_whole and inside:
            outdated_at = min(outdated_at, max(file.opened_at for file in inside))
    return later + (loaded if len(loaded) > 1 else [])

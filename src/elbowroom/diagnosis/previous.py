"""Names the copies of overwritten checkpoints that the journal of a run by release 0.2 records."""

import os
import shlex
from collections.abc import Sequence

from elbowroom.journal.reader import Journal
from elbowroom.text import short_path

_NAMED = 3


def kept_copy_lines(journals: Sequence[Journal]) -> list[str]:
    """Lines on the copies that are there now: a killed supervisor could not record whether an overwrite finished."""
    places = {
        (record["path"], record["kept_as"]): journal.start.get("cwd")
        for journal in journals
        for record in journal.all("previous")
    }
    kept = [(path, kept_as, cwd) for (path, kept_as), cwd in places.items() if _has_bytes(kept_as)]
    lines = []
    for path, kept_as, cwd in kept[:_NAMED]:
        name, copy = short_path(path, cwd), short_path(kept_as, cwd)
        lines.append(f"{name} was being overwritten and may be cut short; what it held before is kept as {copy}")
        lines.append(f"to go back to that: {shlex.join(['mv', kept_as, path])}")
    if len(kept) > _NAMED:
        lines.append(f"and so for {len(kept) - _NAMED:,} more, whose copies' names end the same way")
    return lines


def _has_bytes(path: str) -> bool:
    try:
        return os.stat(path).st_size > 0
    except (OSError, ValueError):
        return False

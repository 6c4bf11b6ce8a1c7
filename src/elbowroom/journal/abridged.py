"""Reads a run of very many nodes in bounded time: in full only the journals that matter, and of the rest their ends."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from elbowroom.journal.padded import records_end
from elbowroom.journal.reader import Journal, parse_line, read_journal
from elbowroom.journal.records import Record
from elbowroom.journal.runs import TROUBLE, names_in

MOST_IN_FULL = 8
_BUDGET_BYTES = 24 << 20
_LEAST_BYTES = 16 << 10
_BURST_S = 120.0
_SETTING_KINDS = ("start", "limits", "slurm", "collectives", "disk")


def read_abridged(paths: Sequence[Path]) -> list[Journal]:
    """The journals in the order in which they started. Not for what needs every record, such as a restore or a plan."""
    if len(paths) <= MOST_IN_FULL:
        journals = list(map(read_journal, paths))
    else:
        in_full = {paths[0], *troubled(paths)}
        share_bytes = max(_LEAST_BYTES, _BUDGET_BYTES // len(paths))
        journals = [read_journal(path) if path in in_full else read_ends(path, share_bytes) for path in paths]
    return sorted(journals, key=lambda journal: journal.start.get("t", 0))


def troubled(paths: Sequence[Path], at: float | None = None) -> list[Path]:
    """The few whose trouble came first in the burst up to `at`, by default the last; then those just before it."""
    by_stem, marks = {path.stem: path for path in paths}, []
    for name in (name for folder in {path.parent for path in paths} for name in names_in(folder)):
        stamp, _, stem = name.removesuffix(TROUBLE).partition("-")
        with contextlib.suppress(ValueError):
            if name.endswith(TROUBLE) and stem in by_stem:
                marks.append((float(stamp), by_stem[stem]))
    began = (at or max((stamp for stamp, _ in marks), default=0)) - _BURST_S
    marks.sort(key=lambda mark: (0, mark[0]) if mark[0] > began else (1, -mark[0]))
    return [path for _, path in marks[:MOST_IN_FULL]]


def read_ends(path: Path, size_bytes: int, containing: bytes = b"") -> Journal:
    """Its first line, and about `size_bytes` more, most of them its last. Empty when it cannot be read."""
    try:
        with path.open("rb") as file:
            head = file.readline() + file.read(size_bytes // 8) + file.readline()
            tail_at = records_end(file) - size_bytes * 7 // 8
            is_cut = tail_at > file.tell()
            file.seek(max(tail_at, file.tell()))
            tail = file.read()
    except OSError:
        return Journal([], path)
    # Not a hold, for one, whose end may be in the part that is left out.
    first = [record for record in _parse(head, containing) if not is_cut or record["k"] in _SETTING_KINDS]
    return Journal(first + _parse(tail, containing), path)


def _parse(text: bytes, containing: bytes) -> list[Record]:
    return [record for line in text.split(b"\n") if containing in line and (record := parse_line(line))]

"""The largest files and folders that a run has closed, and when it last read each: what a person could clear away."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.limits.leftovers import paths_in_use
from elbowroom.supervisor.tracking.file_groups import pattern_of, shape_of
from elbowroom.text import counted
from elbowroom.units import format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.supervisor.core.files import WrittenFile
    from elbowroom.supervisor.core.run import Run

_SEARCH_S = 1.0  # for what the job has open
_LEAST_SHARE = 0.1  # of all closed bytes; what is smaller joins its namesakes, or else its folder
_LEAST_SHOWN_SHARE = 0.01
_FEW = 3  # namesakes that are listed one by one, since each may be another stage's output


class Entry(NamedTuple):
    """One row of the list: a file, or several that belong together."""

    name: str  # a path, a pattern, or a folder with a closing slash
    files: list[WrittenFile]

    @property
    def size_bytes(self) -> int:
        return sum(file.disk_bytes for file in self.files)


def largest_closed_lines(run: Run, mount: str, all_series: Sequence[Series], limit: int) -> list[str]:
    in_use = paths_in_use(run.processes.pids(), _SEARCH_S)
    if in_use is None:
        return []
    written = run.files.written_since(run.started, mount)
    closed = [file for file in written if file.disk_bytes and file.path not in in_use]
    entries = largest_entries(closed, all_series, mount)[:limit]
    if not entries:
        return []
    rows = [f"  {format_size(entry.size_bytes):>7}  {_name(run, entry)}, {_last_read(run, entry)}" for entry in entries]
    return [f"the largest files that this run has closed on {mount}:", *rows]


def largest_entries(files: Sequence[WrittenFile], all_series: Sequence[Series], mount: str) -> list[Entry]:
    """Each file is in one entry at most. The largest comes first."""
    total_bytes = sum(file.disk_bytes for file in files)
    least_bytes = total_bytes * _LEAST_SHARE
    entries, rest = _saves_in_folders(files, all_series)
    small: list[WrittenFile] = []
    for alike in _grouped(rest, lambda file: shape_of(file.path)).values():
        candidates = [Entry(file.path, [file]) for file in alike]
        if len(alike) > _FEW:
            candidates = [Entry(pattern_of(alike), alike)]
        for entry in candidates:
            if entry.size_bytes >= least_bytes:
                entries.append(entry)
            else:
                small += entry.files
    entries += _by_folder(small, mount, least_bytes)
    shown = [entry for entry in entries if entry.size_bytes >= total_bytes * _LEAST_SHOWN_SHARE]
    return sorted(shown, key=lambda entry: (-entry.size_bytes, entry.name))


def _saves_in_folders(
    files: Sequence[WrittenFile], all_series: Sequence[Series]
) -> tuple[list[Entry], list[WrittenFile]]:
    """An entry for each series whose saves have several files, and the files that are in none of them."""
    rest = {file.path: file for file in files}
    entries = []
    for series in all_series:
        if any(len(checkpoint.files) > 1 for checkpoint in series.members):
            paths = [seen.path for checkpoint in series.members for seen in checkpoint.files]
            if here := [rest.pop(path) for path in paths if path in rest]:
                entries.append(Entry(series.pattern, here))
    return entries, list(rest.values())


def _by_folder(files: list[WrittenFile], mount: str, least_bytes: float) -> list[Entry]:
    """From the deepest folders up: one that holds too little passes its files to its parent."""
    by_depth: dict[int, dict[str, list[WrittenFile]]] = defaultdict(lambda: defaultdict(list))
    for folder, inside in _grouped(files, lambda file: os.path.dirname(file.path)).items():
        by_depth[folder.count(os.sep)][folder] = inside
    entries = []
    for depth in range(max(by_depth, default=0), -1, -1):
        for folder, inside in by_depth[depth].items():
            if len(folder) <= len(mount) or not depth or Entry(folder, inside).size_bytes >= least_bytes:
                entries.append(Entry(_common_name(inside), inside))
            else:
                by_depth[depth - 1][os.path.dirname(folder)] += inside
    return entries


def _common_name(files: list[WrittenFile]) -> str:
    paths = [file.path for file in files]
    return paths[0] if len(paths) == 1 else os.path.join(os.path.commonpath(paths), "")


def _grouped(files: Iterable[WrittenFile], key: Callable[[WrittenFile], str]) -> dict[str, list[WrittenFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups


def _name(run: Run, entry: Entry) -> str:
    """A folder is not named as a whole, since it may hold other files too."""
    count = counted(len(entry.files), "file")
    if entry.name.endswith(os.sep):
        return f"{count} in {os.path.join(run.short(os.path.dirname(entry.name)), '')}"
    return run.short(entry.name) + ("" if entry.name == entry.files[0].path else f", {count}")


def _last_read(run: Run, entry: Entry) -> str:
    """Goes by when the job opened each file for reading."""
    times = [file.read_at for file in entry.files if file.read_at]
    if not times:
        is_sure = not run.unseen_writes and not any(file.read_back for file in entry.files)
        return "never read" if is_sure else "not seen to be read"
    latest = max(times)
    when = "by an earlier attempt" if math.isinf(latest) else f"{format_duration(max(0, time.time() - latest))} ago"
    if len(times) < len(entry.files):
        return f"{len(times):,} of them last read {when}"
    return f"last read {when}"

"""Who filled a disk: the run's checkpoints, a cache, its temporary files, its other files, or someone else."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from elbowroom.diagnosis.folders import TEMPORARY, Folder, folder_of
from elbowroom.diagnosis.verdict import Pattern
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskSample, FailureRecord, FileGroup, HoldRecord
from elbowroom.limits.mounts import Mount, usable_bytes
from elbowroom.limits.procfs import DELETED
from elbowroom.text import counted, is_within, short_file
from elbowroom.units import format_size


class Filler(NamedTuple):
    pattern: Pattern | None
    evidence: list[str]
    fix: str | None = None  # where the pattern alone does not give it


def who_filled_it(journal: Journal, record: FailureRecord | HoldRecord, room: DiskSample) -> Filler:
    if room.get("is_partial"):
        return Filler(None, [])
    mount, run_bytes = record["mount"], room["run_bytes"]
    first = next(iter(journal.all("disk", mount=mount)), room)
    had_bytes = usable_bytes(first) + first["run_bytes"]
    others_added = had_bytes - run_bytes - usable_bytes(room)
    used_bytes = (room["quota_bytes"] or room["total_bytes"]) - usable_bytes(room)
    wanted_bytes = run_bytes + record["need_bytes"]
    wrote, doubt = f"this run wrote {format_size(run_bytes)} there", _why_unsure(journal, record, room)
    has_neighbour = others_added > max(run_bytes, had_bytes / 10)
    if has_neighbour and not doubt:
        added = format_size(others_added)
        return Filler("neighbour", [f"something else filled it: {wrote}, while others added {added}"])

    groups, variables = _groups(journal, record), _variables(journal)
    what = _largest_part(groups, run_bytes, journal.start.get("cwd"))
    took = f"with {format_size(run_bytes)} of the {format_size(max(had_bytes, run_bytes))} that were free{what}"
    saves = journal.all("save", mount=mount)
    was_full = 3 * wanted_bytes < used_bytes - run_bytes
    folder_at = partial(_folder_of, variables=variables, mount=mount, cwd=journal.start.get("cwd"))
    path = _path_to_blame(record, groups, run_bytes, folder_at, was_full=was_full)
    if folder := folder_at(path):
        evidence = f"there was no room to grow in {folder.name}; {wrote}" + ("" if path == record["path"] else what)
        return Filler(folder.pattern, [evidence], _moving_fix(folder, path, variables))
    if has_neighbour:
        unknown = f"{wrote}; another {format_size(others_added)} may be its own too, since {doubt}"
        return Filler("checkpoints" if len(saves) >= 2 and not record.get("unseen") else None, [unknown])
    saved_bytes = saves[-1].get("saved_bytes", run_bytes) if saves else 0
    if len(saves) >= 2 and 2 * saved_bytes >= run_bytes:
        return Filler("checkpoints", [f"this run filled it, mostly by saving checkpoints, {took}"])
    if was_full:
        others = f"other files take {format_size(used_bytes - run_bytes)}"
        if doubt:
            return Filler(None, [f"{wrote}, and {others}; some may be its own, since {doubt}"])
        return Filler("neighbour", [f"it was nearly full already: {wrote}, and {others}"])
    pattern: Pattern | None = "checkpoints" if saves and 4 * saved_bytes >= run_bytes else None
    if usable_bytes(room) > had_bytes / 10:  # one large request was refused, and the disk never filled
        return Filler(pattern, [wrote + what] if run_bytes else [])
    return Filler(pattern, [f"this run filled it, {took}"])


def with_overflow(filler: Filler, journal: Journal, record: FailureRecord | HoldRecord) -> Filler:
    """The job's memory may have taken the room, in a file that no listing shows."""
    earlier = [each for each in journal.all("overflow", mount=record["mount"]) if each["t"] <= record["t"]]
    if not earlier or not record["room"] or (size_bytes := earlier[-1]["bytes"]) < record["room"]["run_bytes"] / 10:
        return filler
    evidence = f"{format_size(size_bytes)} there was the job's memory, which had overflowed"
    fix = "give the job more RAM, or let its memory overflow to another local disk: --overflow DIR"
    return Filler(filler.pattern, [*filler.evidence, evidence], filler.fix or fix)


def _why_unsure(journal: Journal, record: FailureRecord | HoldRecord, room: DiskSample) -> str | None:
    """Why what this journal does not count as the run's may be the run's all the same."""
    is_shared = journal.start.get("seat") and Mount(room["mount"], room["fstype"], "").is_remote
    return record.get("unseen") or ("its other nodes can write there" if is_shared else None)


def _groups(journal: Journal, record: FailureRecord | HoldRecord) -> list[FileGroup]:
    """The run's files there, largest first. The last listing may lack the failed one, which jobs often delete."""
    listing, mount = journal.last("files"), record["mount"]
    groups = [group for group in listing["groups"] if group["mount"] == mount] if listing else []
    failed: FileGroup = {"mount": mount, "pattern": record["path"], "count": 1, "bytes": record.get("size_bytes", 0)}
    is_listed = any(fnmatchcase(record["path"], group["pattern"].replace("[", "[[]")) for group in groups)
    return sorted(groups if is_listed else [*groups, failed], key=lambda group: -group["bytes"])


def _largest_part(groups: list[FileGroup], run_bytes: int, cwd: str | None) -> str:
    largest = groups[0]
    if largest["bytes"] <= run_bytes / 10:
        return ""
    size = format_size(min(largest["bytes"], run_bytes))  # the listing is a little older than the total
    files = f" ({counted(largest['count'], 'file')})" if largest["count"] > 1 else ""
    return f"; {size} of that is in {short_file(largest['pattern'], cwd)}{files}"


def _path_to_blame(
    record: FailureRecord | HoldRecord,
    groups: list[FileGroup],
    run_bytes: int,
    folder_at: Callable[[str], Folder | None],
    *,
    was_full: bool,
) -> str:
    """One in the folder that took most. The call that fails is only the next to come, and may be a line of a log."""
    taken: Counter[Folder | None] = Counter()
    for group in groups:
        taken[folder_at(group["pattern"])] += group["bytes"]
    folder, size_bytes = taken.most_common(1)[0]
    if was_full or 2 * size_bytes < run_bytes:  # the rest has been cleared away, as temporary files are
        return record["path"]
    return next(group["pattern"] for group in groups if folder_at(group["pattern"]) == folder)


def _variables(journal: Journal) -> Mapping[str, str]:
    limits = journal.last("limits")
    return limits["folders"] if limits and "folders" in limits else os.environ


def _folder_of(path: str, variables: Mapping[str, str], mount: str, cwd: str | None) -> Folder | None:
    folder = folder_of(path, variables)
    if folder is TEMPORARY:
        # TMPDIR moves neither a disk that is mounted below it, nor a working folder that the user made there.
        places = [
            place
            for place in (variables.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp")
            if place and is_within(path, place)
        ]
        place = places[0] if places else mount
        is_chosen = cwd is not None and is_within(path, cwd) and not is_within(place, cwd)
        folder = folder if is_within(place, mount) and not is_chosen else None
    return folder or (TEMPORARY if path.endswith(DELETED) else None)


def _moving_fix(folder: Folder, path: str, variables: Mapping[str, str]) -> str:
    # The usual variable has no effect where a narrower one is set.
    for name in folder.variables:
        if name not in folder.fix and variables.get(name) and is_within(path, variables[name].rstrip("/")):
            return f"point {name}, which the job has set, at a disk with room"
    return folder.fix[0].lower() + folder.fix[1:].removesuffix(".").replace(" (TEMP on Windows)", "")

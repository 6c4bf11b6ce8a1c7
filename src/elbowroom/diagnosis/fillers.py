"""Who filled a disk: the run's checkpoints, a cache, its temporary files, its other files, or someone else."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from elbowroom.diagnosis.folders import TEMPORARY, KnownFolder, folder_of
from elbowroom.diagnosis.verdict import Pattern
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskSample, FailureRecord, FileGroup, HoldRecord
from elbowroom.limits.mounts import Mount, usable_bytes
from elbowroom.limits.procfs import DELETED
from elbowroom.text import counted, is_within, short_file
from elbowroom.units import format_size


class Filler(NamedTuple):
    """What took the room on a disk."""

    pattern: Pattern | None
    evidence: list[str]
    fix: str | None = None  # where the pattern alone does not give it


class _Shares(NamedTuple):
    """How the room on a disk was divided when a call failed, in bytes."""

    free_at_start: int
    free: int
    own: int  # the run's files
    others: int  # all other files
    asked: int  # by that call

    @property
    def others_added(self) -> int:
        return self.free_at_start - self.own - self.free

    @property
    def has_neighbour(self) -> bool:
        return self.others_added > max(self.own, self.free_at_start / 10)

    @property
    def was_full(self) -> bool:
        return 3 * (self.own + self.asked) < self.others

    @property
    def wrote(self) -> str:
        return f"this run wrote {format_size(self.own)} there"


def who_filled_it(journal: Journal, record: FailureRecord | HoldRecord, room: DiskSample) -> Filler:
    if room.get("is_partial"):
        return Filler(None, [])
    first = next(iter(journal.all("disk", mount=record["mount"])), room)
    free, own = usable_bytes(room), room["run_bytes"]
    others = (room["quota_bytes"] or room["total_bytes"]) - free - own
    shares = _Shares(usable_bytes(first) + first["run_bytes"], free, own, others, record["need_bytes"])
    doubt, added = _why_unsure(journal, record, room), format_size(max(0, shares.others_added))
    if shares.has_neighbour and not doubt:
        return Filler("neighbour", [f"something else filled it: {shares.wrote}, while others added {added}"])
    if filler := _blame_a_known_folder(journal, record, shares):
        return filler
    if shares.has_neighbour:
        has_saved = len(journal.all("save", mount=record["mount"])) >= 2 and not record.get("unseen")
        evidence = f"{shares.wrote}; another {added} may be its own too, since {doubt}"
        return Filler("checkpoints" if has_saved else None, [evidence])
    return _blame_by_shares(journal, record, shares, doubt)


def _blame_a_known_folder(journal: Journal, record: FailureRecord | HoldRecord, shares: _Shares) -> Filler | None:
    variables, cwd = _variables(journal), journal.start.get("cwd")
    folder_at = partial(_folder_of, variables=variables, mount=record["mount"], cwd=cwd)
    path = _path_to_blame(record, _groups(journal, record), shares, folder_at)
    folder = folder_at(path)
    if not folder:
        return None
    largest = "" if path == record["path"] else _largest_part(journal, record, shares.own)
    evidence = f"there was no room to grow in {folder.name}; {shares.wrote}{largest}"
    return Filler(folder.pattern, [evidence], _moving_fix(folder, path, variables))


def _blame_by_shares(
    journal: Journal, record: FailureRecord | HoldRecord, shares: _Shares, doubt: str | None
) -> Filler:
    largest, were_free = _largest_part(journal, record, shares.own), max(shares.free_at_start, shares.own)
    took = f"with {format_size(shares.own)} of the {format_size(were_free)} that were free{largest}"
    saves = journal.all("save", mount=record["mount"])
    saved_bytes = saves[-1].get("saved_bytes", shares.own) if saves else 0
    if len(saves) >= 2 and 2 * saved_bytes >= shares.own:
        return Filler("checkpoints", [f"this run filled it, mostly by saving checkpoints, {took}"])
    if shares.was_full:
        both = f"{shares.wrote}, and other files take {format_size(shares.others)}"
        if doubt:
            return Filler(None, [f"{both}; some may be its own, since {doubt}"])
        return Filler("neighbour", [f"it was nearly full already: {both}"])
    pattern: Pattern | None = "checkpoints" if saves and 4 * saved_bytes >= shares.own else None
    if shares.free > shares.free_at_start / 10:  # one large request was refused, and the disk never filled
        return Filler(pattern, [shares.wrote + largest] if shares.own else [])
    return Filler(pattern, [f"this run filled it, {took}"])


def with_overflow(filler: Filler, journal: Journal, record: FailureRecord | HoldRecord) -> Filler:
    """Adds the job's overflowed memory, which takes room in a file that no listing shows."""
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


def _largest_part(journal: Journal, record: FailureRecord | HoldRecord, run_bytes: int) -> str:
    largest, cwd = _groups(journal, record)[0], journal.start.get("cwd")
    if largest["bytes"] <= run_bytes / 10:
        return ""
    size = format_size(min(largest["bytes"], run_bytes))  # the listing is a little older than the total
    files = f" ({counted(largest['count'], 'file')})" if largest["count"] > 1 else ""
    return f"; {size} of that is in {short_file(largest['pattern'], cwd)}{files}"


def _path_to_blame(
    record: FailureRecord | HoldRecord,
    groups: list[FileGroup],
    shares: _Shares,
    folder_at: Callable[[str], KnownFolder | None],
) -> str:
    """A path in the folder that took most. The call that fails is only the next to come, and may be a log's."""
    taken: Counter[KnownFolder | None] = Counter()
    for group in groups:
        taken[folder_at(group["pattern"])] += group["bytes"]
    folder, size_bytes = taken.most_common(1)[0]
    if shares.was_full or 2 * size_bytes < shares.own:  # the rest has been cleared away, as temporary files are
        return record["path"]
    return next(group["pattern"] for group in groups if folder_at(group["pattern"]) == folder)


def _variables(journal: Journal) -> Mapping[str, str]:
    limits = journal.last("limits")
    return limits["folders"] if limits and "folders" in limits else os.environ


def _folder_of(path: str, variables: Mapping[str, str], mount: str, cwd: str | None) -> KnownFolder | None:
    folder = folder_of(path, variables)
    if folder is TEMPORARY:
        # TMPDIR moves neither a disk that is mounted below it, nor a working folder that the user made there.
        places = (variables.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp")
        place = next((place for place in places if place and is_within(path, place)), mount)
        is_chosen = cwd is not None and is_within(path, cwd) and not is_within(place, cwd)
        folder = folder if is_within(place, mount) and not is_chosen else None
    return folder or (TEMPORARY if path.endswith(DELETED) else None)


def _moving_fix(folder: KnownFolder, path: str, variables: Mapping[str, str]) -> str:
    # The usual variable has no effect where a narrower one is set.
    for name in folder.variables:
        if name not in folder.fix and variables.get(name) and is_within(path, variables[name].rstrip("/")):
            return f"point {name}, which the job has set, at a disk with room"
    return folder.fix[0].lower() + folder.fix[1:].removesuffix(".").replace(" (TEMP on Windows)", "")

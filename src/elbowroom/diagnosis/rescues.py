"""What a run was rescued from, what that cost, and what to ask for next time."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from elbowroom.diagnosis.gpu import describe_rescue
from elbowroom.diagnosis.memory.patterns import loaders_need_bytes
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskRecord, RemedyRecord
from elbowroom.journal.waits import Wait, read_waits
from elbowroom.limits.mounts import SHM, usable_inodes
from elbowroom.limits.platform import memory_fix, shm_fix
from elbowroom.text import is_within
from elbowroom.units import format_duration, format_size

_NOTABLE_HOLDING_S = 1.0  # as for the notice that a loader is held back
_FREES_NOTHING = ("restore", "discard")  # these two actions tidy up after a spill
_SIGNS = re.compile(
    rb'"k":"(?:resume|remedy|lift)"|"k":"overflow".*"peak_bytes":[1-9]|"k":"loader".*"held_s":[1-9]'
    rb'|"peak_host_bytes":[1-9]',
)


@dataclass(frozen=True)
class Rescue:
    """One shortage that a run got over."""

    shortage: str  # fits after "a shortage of"
    how: str  # with its cost
    next_time: str
    size_bytes: int = 0  # of several nodes that were short of one thing, the neediest is told of


def find_rescues(journals: Sequence[Journal]) -> list[Rescue]:
    finders = (_of_ram, _of_gpus, _of_disks, _of_shm)
    found = [rescue for journal in journals for find in finders for rescue in find(journal)]
    neediest = {rescue.shortage: rescue for rescue in sorted(found, key=lambda rescue: rescue.size_bytes)}
    return [neediest[shortage] for shortage in dict.fromkeys(rescue.shortage for rescue in found)]


def may_be_rescued(path: Path) -> bool:
    """A quick look at a journal's bytes, so that a list of runs parses only those that have something to tell."""
    try:
        return bool(_SIGNS.search(path.read_bytes()))
    except OSError:
        return False


def with_rescues(verdict: Verdict, journals: Sequence[Journal]) -> Verdict:
    """Adds the rescues to a verdict. One on a shortage is left as it is: what did not save the job is no rescue."""
    rescues = find_rescues(journals) if verdict.cause == "none" else []
    evidence = [f"it was rescued from a shortage of {rescue.shortage}: {rescue.how}" for rescue in rescues]
    fixes = [f"next time, {rescue.next_time}" for rescue in rescues]
    return replace(verdict, evidence=[*verdict.evidence, *evidence], fixes=[*verdict.fixes, *fixes])


def _of_ram(journal: Journal) -> Iterator[Rescue]:
    overflow, sample = journal.last("overflow"), journal.last("memory")
    if overflow and overflow["peak_bytes"]:
        need_bytes, cost_s = overflow["enough_bytes"], overflow.get("cost_s")
        how = f"up to {format_size(overflow['peak_bytes'])} of its memory was on disk in {overflow['folder']}"
        how += "" if cost_s is None else f", which cost about {format_duration(cost_s)}"
        enough = f"with {format_size(need_bytes)} of RAM, none would go to disk"
        yield Rescue("RAM", how, f"{memory_fix(journal.platform, need_bytes)} ({enough})", need_bytes)
    elif sample and any(loader["held_s"] >= _NOTABLE_HOLDING_S for loader in journal.all("loader")):
        need_bytes = sample["peak_bytes"] + loaders_need_bytes(journal)
        how = "its data loader was made to prefetch less, which can slow the job but does not change its results"
        yield Rescue("RAM", how, f"lower prefetch_factor, or {memory_fix(journal.platform, need_bytes)}", need_bytes)


def _of_gpus(journal: Journal) -> Iterator[Rescue]:
    if rescue := describe_rescue(journal.all("gpu_job")):
        how, size_bytes = rescue
        next_time = f"use smaller batches, or have {format_size(size_bytes)} more free on the card"
        yield Rescue("GPU memory", how, next_time, size_bytes)


def _of_disks(journal: Journal) -> Iterator[Rescue]:
    resumed = [wait for wait in read_waits(journal) if wait.was_resumed]
    remedies = _remedies_by_mount(journal)
    for mount in dict.fromkeys([*(wait.hold["mount"] for wait in resumed), *remedies]):
        waits = [wait for wait in resumed if wait.hold["mount"] == mount]
        yield _of_disk(journal, mount, waits, remedies.get(mount, []))


def _remedies_by_mount(journal: Journal) -> dict[str, list[RemedyRecord]]:
    """The remedies that did not fail. Each is recorded before it is tried."""
    mounts = sorted({sample["mount"] for sample in journal.all("disk")}, key=len, reverse=True)
    failed_at = {(each["action"], each["path"]): each["t"] for each in journal.records if each["k"] == "remedy_failed"}
    done: dict[str, list[RemedyRecord]] = {}
    for remedy in journal.all("remedy"):
        holding = [mount for mount in mounts if is_within(remedy["path"], mount)]
        if holding and failed_at.get((remedy["action"], remedy["path"]), 0) < remedy["t"]:
            done.setdefault(holding[0], []).append(remedy)
    return done


def _of_disk(journal: Journal, mount: str, waits: list[Wait], remedies: list[RemedyRecord]) -> Rescue:
    waited_s = sum(resume.get("held_s", 0) for resume in journal.all("resume", mount=mount))
    deleted = sum(remedy["bytes"] for remedy in remedies if remedy["action"] in ("delete", "thin"))
    moved = sum(remedy["bytes"] for remedy in remedies if remedy["action"].startswith("spill"))
    how = f"it waited {format_duration(waited_s)} in all" if waited_s else "it did not have to wait"
    if deleted:
        how += f"; {format_size(deleted)} was deleted from its older checkpoints"
    if moved:
        how += f"; {format_size(moved)} of its files moved to another disk"
    rooms = [room for wait in waits if (room := wait.hold["room"])]
    if any(usable_inodes(room) == 0 for room in rooms):
        files = max(sample["run_files"] for sample in [*rooms, *journal.all("disk", mount=mount)])
        return Rescue(f"inodes on {mount}", how, f"start with room for at least {files:,} files on {mount}")
    need_bytes = _peak_without_remedies(journal.all("disk", mount=mount), waits, remedies)
    return Rescue(f"room on {mount}", how, f"start with at least {format_size(need_bytes)} free on {mount}", need_bytes)


def _peak_without_remedies(samples: list[DiskRecord], waits: list[Wait], remedies: list[RemedyRecord]) -> int:
    """The most that the run would have had on a disk, if nothing had been moved or deleted for it."""
    used = [(sample["t"], sample["run_bytes"]) for sample in samples]
    # A job may use the room that was made for it and delete its files between two samples, so count that as filled.
    used += [(wait.end["t"], room["run_bytes"]) for wait in waits if wait.end and (room := wait.hold["room"])]
    freeing = [remedy for remedy in remedies if remedy["action"] not in _FREES_NOTHING]
    times = [remedy["t"] for remedy in freeing]
    freed = [0, *accumulate(remedy["bytes"] for remedy in freeing)]
    return max([freed[-1], *(size + freed[bisect_left(times, time)] for time, size in used)])


def _of_shm(journal: Journal) -> Iterator[Rescue]:
    if journal.last("lift"):
        sampled = (sample["run_bytes"] + sample["lifted_bytes"] for sample in journal.all("shm"))
        need_bytes = max([*sampled, *(lift["size_bytes"] for lift in journal.all("lift"))])
        how = "what did not fit was kept elsewhere, so the job did not have to wait"
        next_time = f"keep using elbowroom, or {shm_fix(journal.platform, 2 * need_bytes)}"
        yield Rescue(f"room in {SHM}", how, next_time, need_bytes)

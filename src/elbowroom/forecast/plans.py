"""Sizes a whole run from the journals of a short one."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.forecast.disk_needs import Writer, fit_writer
from elbowroom.forecast.history import History
from elbowroom.forecast.memory_needs import gpu_need, memory_need, shm_need
from elbowroom.forecast.needs import Need, Plan
from elbowroom.forecast.trends import SeriesTrend, fit_series
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskRecord
from elbowroom.limits.mounts import Mount
from elbowroom.text import counted
from elbowroom.units import format_duration, format_size

_SAVES_FOR_A_PLAN = 2
_SAVES_FOR_A_GOOD_PLAN = 4
_SETTLED_SHARE, _RANGE_MARGIN = 0.05, 0.01
_SHORTEST_RUN_S = 60.0  # for a plan from steady growth alone

# Given a mount's last `disk` record, its node, the run's checkpoints there and the bytes of its other files:
# the room now, if it can be measured.
RoomNow = Callable[[DiskRecord, str | None, set[str], int], int | None]


@dataclass
class _Disk:
    """One filesystem, with every node that writes to it."""

    node: str | None  # None when it is shared
    sample: DiskRecord
    writers: list[Writer] = field(default_factory=list)
    run_bytes: int = 0
    other_bytes: int = 0  # the part of that which is not under `paths`
    free_bytes: int = 0
    paths: set[str] = field(default_factory=set)


def make_plan(
    journals: Sequence[Journal],
    *,
    saves: int | None = None,
    duration_s: float | None = None,
    room_now: RoomNow | None = None,
    is_paced: bool = True,
) -> Plan:
    """For a run of `saves` checkpoints in all, or of `duration_s`. Raises when there is too little to go by.

    Without either, for the length that the record knows. Without `is_paced` its times only put the saves in order.
    """
    journals = _best_attempt(journals)
    disks = _gather(journals)
    mains = [main for disk in disks for writer in disk.writers if (main := writer.main)]
    main = max(mains, key=lambda series: (series.done >= _SAVES_FOR_A_PLAN, series.size * series.done), default=None)
    notes = []
    if saves is None and duration_s is None:
        saves, duration_s, source = _recorded_length(journals, main)
        notes.append(f"the run's length is {source}; to plan for another, use --saves or --duration")
    _require_evidence(journals, main, wants_saves=saves is not None)
    if main and main.interval_s:
        duration_s = duration_s if saves is None else main.last_at + saves * main.interval_s
        saves = main.count_by(duration_s or 0.0, 0.0)
    duration_s = duration_s or 0.0
    nodes = {journal.start.get("node") for journal in journals}
    needs = [_disk_need(disk, duration_s, room_now, is_paced=is_paced, has_nodes=len(nodes) > 1) for disk in disks]
    needs = [need for need in needs if need.need_bytes] + _per_node(journals, duration_s, has_nodes=len(nodes) > 1)
    if main and main.done < _SAVES_FOR_A_GOOD_PLAN:
        notes.append(
            f"only {counted(main.done, 'save')} to go by, so this is rough; {_SAVES_FOR_A_GOOD_PLAN} are enough"
        )
    if not main:
        notes.append("no checkpoints were seen, so the disk figures continue the run's steady growth")
    elif main.is_numbered and main.limit is None:
        notes.append("the job was not seen to delete checkpoints, so this assumes that it keeps them all")
    return Plan(saves, duration_s if is_paced else None, needs, notes)


def _recorded_length(journals: Sequence[Journal], main: SeriesTrend | None) -> tuple[int | None, float | None, str]:
    """The saves or the duration of the whole run, and who said so."""
    histories = [History(journal.records) for journal in journals]
    for history in histories:
        all_series = (mount.series.get(main.pattern) for mount in history.mounts.values()) if main else ()
        for series in filter(None, all_series):
            if series.saves and (trend := fit_series(series, history.progress, "disk")).left is not None:
                return trend.done + trend.left, None, "taken from the trainer's settings"
    for history in histories:
        if (ends_at := history.progress.get("ends_at")) and ends_at > history.began:
            return None, ends_at - history.began, "estimated from the trainer's pace"
    for history in histories:
        if history.deadline and history.deadline > history.began:
            return None, history.deadline - history.began, "the job's time limit"
    raise UsageError("--saves or --duration is needed, since no trainer or time limit has told how long the run is")


def _best_attempt(journals: Sequence[Journal]) -> list[Journal]:
    """Journals that overlap in time are the nodes of one attempt; a requeued job has several attempts."""
    attempts: list[list[Journal]] = []
    ended = -math.inf
    for journal in sorted((each for each in journals if each.records), key=lambda each: each.records[0]["t"]):
        if journal.records[0]["t"] > ended:
            attempts.append([])
        attempts[-1].append(journal)
        ended = max(ended, journal.records[-1]["t"])
    return max(reversed(attempts), key=lambda attempt: max(len(each.all("save")) for each in attempt), default=[])


def _gather(journals: Sequence[Journal]) -> list[_Disk]:
    disks: dict[tuple[str | None, str], _Disk] = {}
    for journal in journals:
        history = History(journal.records)
        writers = {}
        for point, mount in history.mounts.items():
            if writer := fit_writer(history, mount, has_ended_well=bool(journal.exit and journal.exit["code"] == 0)):
                writers[point] = writer
        _add_staging(writers, history.progress.get("staging_mount"))
        for point, writer in writers.items():
            sample, latest = journal.last("disk", mount=point), history.mounts[point].levels["disk"].latest
            if sample and latest:
                node = None if Mount(point, sample["fstype"], "").is_remote else journal.start.get("node")
                disk = disks.setdefault((node, point), _Disk(node, sample))
                if sample["t"] >= disk.sample["t"]:
                    disk.sample, disk.free_bytes = sample, latest.free
                disk.writers.append(writer)
                disk.run_bytes += latest.run
                disk.paths |= {
                    p for save in journal.all("save", mount=point) for p in save.get("roots") or [save["path"]]
                }
                changed = history.mounts[point].levels["disk"].at_change
                disk.other_bytes += max(0, latest.run - (changed.saved if changed else 0))
    return list(disks.values())


def _add_staging(writers: dict[str, Writer], point: str | None) -> None:
    """Lightning writes each checkpoint to the temporary folder first, too briefly for a sample to be sure to see it."""
    sizes = [series.size for other, writer in writers.items() if other != point for series in writer.series]
    if point and point in writers and sizes and not writers[point].series:
        writers[point] = Writer((), max(writers[point].other_bytes, *sizes), 0.0, 0.0)


def _require_evidence(journals: Sequence[Journal], main: SeriesTrend | None, *, wants_saves: bool) -> None:
    if main and main.done >= _SAVES_FOR_A_PLAN:
        return
    seen = sum(len(journal.all("save")) for journal in journals)
    ran_s = max((journal.records[-1]["t"] - journal.records[0]["t"] for journal in journals), default=0.0)
    if seen or wants_saves:
        found = "no checkpoint was saved" if not seen else "no checkpoint was saved more than once"
        raise ElbowroomError(
            f"too little evidence: {found}; a plan needs {_SAVES_FOR_A_PLAN} saves, better {_SAVES_FOR_A_GOOD_PLAN}"
        )
    if ran_s < _SHORTEST_RUN_S:
        raise ElbowroomError(
            f"too little evidence: the run saved no checkpoint and lasted only {format_duration(ran_s)}"
        )


def _disk_need(disk: _Disk, duration_s: float, room_now: RoomNow | None, *, is_paced: bool, has_nodes: bool) -> Need:
    def total(change: Callable[[Writer], Writer] = lambda writer: writer) -> int:
        return round(sum(change(writer).need_bytes(duration_s) for writer in disk.writers))

    available = room_now(disk.sample, disk.node, disk.paths, disk.other_bytes) if room_now else None
    notes = (
        [] if available is not None else ["it cannot be measured from here, so this is the room that the run last saw"]
    )
    available = disk.free_bytes + disk.run_bytes if available is None else available
    need, fixes = total(), []
    least, most = total(lambda writer: writer.extreme(0)), total(lambda writer: writer.extreme(1))
    span = None
    if max(need - least, most - need) > _SETTLED_SHARE * need:
        span = round(min(least, need) * (1 - _RANGE_MARGIN)), round(max(most, need) * (1 + _RANGE_MARGIN))
        doubt = "" if not span[0] <= available < span[1] else f", so it may {'not ' * (need <= available)}fit"
        notes.append(f"the saves so far leave the need between {' and '.join(map(format_size, span))}{doubt}")
    main = max(filter(None, (writer.main for writer in disk.writers)), key=lambda series: series.size, default=None)
    if need > available:
        counts = range(1, main.count_by(duration_s, 0.0) + 1) if main else range(0)
        if keep := bisect_left(counts, True, key=lambda count: total(lambda w: w.keeping(count)) > available):
            kept = format_size(total(lambda writer: writer.keeping(keep)))
            fixes.append(
                f"--keep {keep}, or any lower number: the oldest checkpoints are deleted, and the peak is {kept}"
            )
        fixes.append(f"--spill DIR, on another filesystem with {format_size(need - available + _largest(disk))} free")
        fewer = bisect_left(counts, True, key=lambda n: total(lambda w: w.saving_less(len(counts) / n)) > available)
        if fewer and main and main.interval_s:
            every = format_duration(main.interval_s * len(counts) / fewer)
            pace = f": every {every} instead of {format_duration(main.interval_s)}" if is_paced else ""
            fixes.append(f"save {counted(fewer, 'time')} in all{pace}")
        fixes.append(f"free {format_size(need - available)} there")
    node = disk.node if has_nodes else None
    return Need("disk", disk.sample["mount"], node, need, available, need <= available, fixes, notes, span)


def _largest(disk: _Disk) -> float:
    """Files move whole, so a little more than the shortfall has to go."""
    return max((series.size for writer in disk.writers for series in writer.series), default=0.0)


def _per_node(journals: Sequence[Journal], duration_s: float, *, has_nodes: bool) -> list[Need]:
    """The tightest node's need for each kind of memory."""
    needs = []
    for measure in (shm_need, memory_need, gpu_need):
        each = [measure(journal, journal.start.get("node") if has_nodes else None, duration_s) for journal in journals]
        if found := list(filter(None, each)):
            needs.append(min(found, key=lambda need: (need.fits, need.available_bytes - need.need_bytes)))
    return needs

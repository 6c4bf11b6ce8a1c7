"""Sizes a whole run from the journals of a short one."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.forecast.disk_needs import Writer, fit_writer
from elbowroom.forecast.history import History, Levels
from elbowroom.forecast.memory_needs import gpu_need, memory_need, shm_need
from elbowroom.forecast.needs import ResourceNeed, RunPlan
from elbowroom.forecast.trends import SeriesTrend, fit_series
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskRecord, SaveRecord
from elbowroom.limits.mounts import Mount
from elbowroom.text import counted
from elbowroom.units import format_duration, format_size

_SAVES_FOR_A_PLAN = 2
_SAVES_FOR_A_GOOD_PLAN = 4
_CLOSE_SHARE, _RANGE_MARGIN = 0.05, 0.01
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

    def add(self, writer: Writer, sample: DiskRecord, levels: Levels, saves: Sequence[SaveRecord]) -> None:
        """Adds one node's share."""
        assert levels.latest  # or there would be no writer
        if sample["t"] >= self.sample["t"]:
            self.sample, self.free_bytes = sample, levels.latest.free
        self.writers.append(writer)
        self.run_bytes += levels.latest.run
        self.other_bytes += max(0, levels.latest.run - (levels.at_change.saved if levels.at_change else 0))
        for save in saves:
            self.paths.update(save.get("roots") or [save["path"]])

    def main_series(self) -> list[SeriesTrend]:
        return list(filter(None, (writer.main for writer in self.writers)))

    def need_bytes(self, duration_s: float, change: Callable[[Writer], Writer] = lambda writer: writer) -> int:
        """The peak, with `change` made to every writer."""
        return round(sum(change(writer).need_bytes(duration_s) for writer in self.writers))


def make_plan(
    journals: Sequence[Journal],
    *,
    saves: int | None = None,
    duration_s: float | None = None,
    room_now: RoomNow | None = None,
    is_paced: bool = True,
) -> RunPlan:
    """For a run of `saves` checkpoints in all, or of `duration_s`. Raises when there is too little to go by.

    Without either, for the length that the record knows. Without `is_paced` its times only put the saves in order.
    """
    journals = _best_attempt(journals)
    histories = [History(journal.records) for journal in journals]
    disks = _gather(journals, histories)
    mains = [main for disk in disks for main in disk.main_series()]
    main = max(mains, key=lambda series: (series.done >= _SAVES_FOR_A_PLAN, series.size * series.done), default=None)
    notes = []
    if saves is None and duration_s is None:
        saves, duration_s, source = _recorded_length(histories, main)
        notes.append(f"the run's length is {source}; to plan for another, use --saves or --duration")
    _require_evidence(journals, main, wants_saves=saves is not None)
    if main and main.interval_s:
        duration_s = duration_s if saves is None else main.last_at + saves * main.interval_s
        saves = main.count_by(duration_s or 0.0, 0.0)
    duration_s = duration_s or 0.0
    has_nodes = len({journal.start.get("node") for journal in journals}) > 1
    needs = [_disk_need(disk, duration_s, room_now, is_paced=is_paced, has_nodes=has_nodes) for disk in disks]
    needs = [need for need in needs if need.need_bytes] + _per_node(journals, duration_s, has_nodes=has_nodes)
    if main and main.done < _SAVES_FOR_A_GOOD_PLAN:
        notes.append(
            f"only {counted(main.done, 'save')} to go by, so this is rough; {_SAVES_FOR_A_GOOD_PLAN} are enough"
        )
    if not main:
        notes.append("no checkpoints were seen, so the disk figures continue the run's steady growth")
    elif main.is_numbered and main.limit is None:
        notes.append("the job was not seen to delete checkpoints, so this assumes that it keeps them all")
    return RunPlan(saves, duration_s if is_paced else None, needs, notes)


def _recorded_length(histories: Sequence[History], main: SeriesTrend | None) -> tuple[int | None, float | None, str]:
    """The saves or the duration of the whole run, and who said so."""
    for history in histories:
        saves = _trainers_saves(history, main.pattern) if main else None
        if saves is not None:
            return saves, None, "taken from the trainer's settings"
    for history in histories:
        ends_at = history.progress.get("ends_at")
        if ends_at and ends_at > history.began:
            return None, ends_at - history.began, "estimated from the trainer's pace"
    for history in histories:
        if history.deadline and history.deadline > history.began:
            return None, history.deadline - history.began, "the job's time limit"
    raise UsageError("--saves or --duration is needed, since no trainer or time limit has told how long the run is")


def _trainers_saves(history: History, pattern: str) -> int | None:
    """How many saves the series has in all, where the trainer has said."""
    for mount in history.mounts.values():
        series = mount.series.get(pattern)
        trend = fit_series(series, history.progress, "disk") if series and series.saves else None
        if trend and trend.left is not None:
            return trend.done + trend.left
    return None


def _best_attempt(journals: Sequence[Journal]) -> list[Journal]:
    """The attempt of a requeued job that saved most. Journals that overlap in time are the nodes of one attempt."""
    attempts: list[list[Journal]] = []
    ended = -math.inf
    for journal in sorted((each for each in journals if each.records), key=lambda each: each.records[0]["t"]):
        if journal.records[0]["t"] > ended:
            attempts.append([])
        attempts[-1].append(journal)
        ended = max(ended, journal.records[-1]["t"])
    return max(reversed(attempts), key=lambda attempt: max(len(each.all("save")) for each in attempt), default=[])


def _gather(journals: Sequence[Journal], histories: Sequence[History]) -> list[_Disk]:
    disks: dict[tuple[str | None, str], _Disk] = {}
    for journal, history in zip(journals, histories, strict=True):
        for point, writer in _writers(journal, history).items():
            if sample := journal.last("disk", mount=point):
                node = None if Mount(point, sample["fstype"], "").is_remote else journal.start.get("node")
                disk = disks.setdefault((node, point), _Disk(node, sample))
                disk.add(writer, sample, history.mounts[point].levels["disk"], journal.all("save", mount=point))
    return list(disks.values())


def _writers(journal: Journal, history: History) -> dict[str, Writer]:
    """What one node writes, by mount."""
    has_ended_well = bool(journal.exit and journal.exit["code"] == 0)
    writers = {}
    for point, mount in history.mounts.items():
        if writer := fit_writer(history, mount, has_ended_well=has_ended_well):
            writers[point] = writer
    _add_staging(writers, history.progress.get("staging_mount"))
    return writers


def _add_staging(writers: dict[str, Writer], point: str | None) -> None:
    """Adds room for the copy that Lightning first writes to the temporary folder, too briefly for samples to see."""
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


def _disk_need(
    disk: _Disk, duration_s: float, room_now: RoomNow | None, *, is_paced: bool, has_nodes: bool
) -> ResourceNeed:
    need, notes = disk.need_bytes(duration_s), []
    available = room_now(disk.sample, disk.node, disk.paths, disk.other_bytes) if room_now else None
    if available is None:
        available = disk.free_bytes + disk.run_bytes
        notes.append("it cannot be measured from here, so this is the room that the run last saw")
    fits, span = need <= available, _open_range(disk, duration_s, need)
    if span:
        notes.append(f"the saves so far leave the need between {format_size(span[0])} and {format_size(span[1])}")
        if span[0] <= available < span[1]:
            notes[-1] += ", so it may not fit" if fits else ", so it may fit"
    fixes = [] if fits else _disk_fixes(disk, duration_s, need - available, available, is_paced=is_paced)
    node = disk.node if has_nodes else None
    return ResourceNeed("disk", disk.sample["mount"], node, need, available, fits, fixes, notes, span)


def _open_range(disk: _Disk, duration_s: float, need: int) -> tuple[int, int] | None:
    """The least and the most that the saves so far allow, unless both are close to `need`."""
    least = disk.need_bytes(duration_s, lambda writer: writer.extreme(0))
    most = disk.need_bytes(duration_s, lambda writer: writer.extreme(1))
    if max(need - least, most - need) <= _CLOSE_SHARE * need:
        return None
    return round(min(least, need) * (1 - _RANGE_MARGIN)), round(max(most, need) * (1 + _RANGE_MARGIN))


def _disk_fixes(disk: _Disk, duration_s: float, short: int, available: int, *, is_paced: bool) -> list[str]:
    main = max(disk.main_series(), key=lambda series: series.size, default=None)
    counts = range(1, main.count_by(duration_s, 0.0) + 1) if main else range(0)

    def need_keeping(count: int) -> int:
        return disk.need_bytes(duration_s, lambda writer: writer.keeping(count))

    def need_saving(count: int) -> int:
        return disk.need_bytes(duration_s, lambda writer: writer.saving_less(len(counts) / count))

    fixes = []
    if keep := bisect_right(counts, available, key=need_keeping):
        peak = format_size(need_keeping(keep))
        fixes.append(f"--keep {keep}, or any lower number: the oldest checkpoints are deleted, and the peak is {peak}")
    # Files move whole, so a little more than the shortfall has to go.
    largest = max((series.size for writer in disk.writers for series in writer.series), default=0.0)
    fixes.append(f"--spill DIR, on another filesystem with {format_size(short + largest)} free")
    fewer = bisect_right(counts, available, key=need_saving)
    if fewer and main and main.interval_s:
        every = format_duration(main.interval_s * len(counts) / fewer)
        pace = f": every {every} instead of {format_duration(main.interval_s)}" if is_paced else ""
        fixes.append(f"save {counted(fewer, 'time')} in all{pace}")
    return [*fixes, f"free {format_size(short)} there"]


def _per_node(journals: Sequence[Journal], duration_s: float, *, has_nodes: bool) -> list[ResourceNeed]:
    """The tightest node's need for each kind of memory."""
    needs = []
    for measure in (shm_need, memory_need, gpu_need):
        each = [measure(journal, journal.start.get("node") if has_nodes else None, duration_s) for journal in journals]
        if found := list(filter(None, each)):
            needs.append(min(found, key=lambda need: (need.fits, need.available_bytes - need.need_bytes)))
    return needs

"""What a forecast needs from a run's records, gathered one record at a time in bounded memory."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from elbowroom.journal.records import DiskRecord, DropRecord, Progress, Record, SaveRecord

Resource = Literal["disk", "inodes"]

_RECENT_ROTATIONS = 256
_RECENT_SAVES = 24
_KEPT_SAMPLES = 256
_KEPT_SERIES = 64
_NO_TIME_LIMIT_S = 360 * 86400  # Slurm gives a job without a limit a year
_CLEANUPS_THAT_ARE_A_HABIT = 3


class Level(NamedTuple):
    """A mount at one moment, in bytes or in inodes."""

    at: float
    free: int
    run: int  # all that the run has there
    saved: int  # the part of that in checkpoints; 0 where not known


@dataclass
class SeriesHistory:
    """The recent saves and deletions of one series."""

    pattern: str
    saves: deque[SaveRecord] = field(default_factory=lambda: deque(maxlen=_RECENT_SAVES))
    kept: int = 0
    # For each save since the first rotation, how many members were deleted between it and the next.
    dropped: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_ROTATIONS))
    dropped_since_save: int = 0
    first_limit: int | None = None  # how many the first rotation left
    outside_drops: int = 0

    def add_save(self, record: SaveRecord) -> None:
        if self.dropped or self.dropped_since_save:
            self.dropped.append(self.dropped_since_save)
        self.dropped_since_save, self.kept = 0, record["kept"]
        self.saves.append(record)

    def add_drop(self, record: DropRecord) -> None:
        self.kept = max(0, self.kept - record["count"])
        self.outside_drops += record["by"] == "other"
        # `--keep` and a user's clean-up are not the job's rotation, but an uploader that deletes what it sent is one.
        if record["by"] == "job" or (record["by"] == "other" and self.outside_drops >= _CLEANUPS_THAT_ARE_A_HABIT):
            self.dropped_since_save += record["count"]
            self.first_limit = self.kept if self.first_limit is None else self.first_limit


@dataclass
class Levels:
    """One resource of one mount over time."""

    first: Level | None = None
    latest: Level | None = None
    peak_run: int = 0
    samples: list[Level] = field(default_factory=list)
    at_saves: dict[str, deque[Level]] = field(default_factory=dict)  # by series
    at_change: Level | None = None  # at the latest save or drop

    def add(self, level: Level) -> None:
        self.first, self.latest = self.first or level, level
        self.peak_run = max(self.peak_run, level.run)
        if not self.samples or level.at - self.samples[-1].at >= (level.at - self.first.at) / _KEPT_SAMPLES:
            self.samples.append(level)
        if len(self.samples) > _KEPT_SAMPLES:
            del self.samples[1::2]


@dataclass
class MountHistory:
    """One mount's levels, and the series on it."""

    point: str
    total_bytes: int = 0
    has_quota: bool = False  # and it, rather than the disk, is what runs out first
    series: dict[str, SeriesHistory] = field(default_factory=dict)
    levels: dict[Resource, Levels] = field(default_factory=lambda: {"disk": Levels(), "inodes": Levels()})


class History:
    """Every mount's history, and what is known of the run's length."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.mounts: dict[str, MountHistory] = {}
        self.began = self.now = 0.0
        self.progress: Progress = {}
        self.deadline: float | None = None
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.began, self.now = self.began or record["t"], max(self.now, record["t"])
        if record["k"] == "slurm":
            ends_at = record["ends_at"]
            self.deadline = ends_at if ends_at and ends_at - self.now < _NO_TIME_LIMIT_S else None
        elif record["k"] == "progress":
            self.progress = record
        elif record["k"] == "disk":
            _add_sample(self._mount(record["mount"]), record)
        elif record["k"] == "save" or record["k"] == "drop":
            _add_change(self._mount(record["mount"]), record)

    def _mount(self, point: str) -> MountHistory:
        if point not in self.mounts:
            self.mounts[point] = MountHistory(point)
        return self.mounts[point]


def _add_sample(mount: MountHistory, record: DiskRecord) -> None:
    mount.total_bytes = record["total_bytes"]
    quota_free = record.get("quota_free_bytes")
    mount.has_quota = quota_free is not None and quota_free < record["free_bytes"]
    if mount.total_bytes or quota_free is not None:  # some FUSE mounts report no size at all
        for resource, level in _levels(record):
            mount.levels[resource].add(level)


def _add_change(mount: MountHistory, record: SaveRecord | DropRecord) -> None:
    pattern = record["series"]
    series = mount.series[pattern] = mount.series.pop(pattern, SeriesHistory(pattern))  # the freshest comes last
    if record["k"] == "save":
        series.add_save(record)
    else:
        series.add_drop(record)
    for resource, level in _levels(record):
        levels = mount.levels[resource]
        levels.add(level)
        levels.at_change = level
        if record["k"] == "save":
            levels.at_saves.setdefault(pattern, deque(maxlen=_RECENT_SAVES)).append(level)
    if len(mount.series) > _KEPT_SERIES:
        stalest = mount.series.pop(next(iter(mount.series)))
        for levels in mount.levels.values():
            levels.at_saves.pop(stalest.pattern, None)


def _levels(record: DiskRecord | SaveRecord | DropRecord) -> list[tuple[Resource, Level]]:
    free_bytes, free_inodes = [record.get("free_bytes")], [record.get("free_inodes")]
    saved_bytes = saved_files = 0
    if record["k"] == "disk":
        free_bytes.append(record.get("quota_free_bytes"))
        free_inodes.append(record.get("quota_free_inodes"))
    else:
        saved_bytes, saved_files = record.get("saved_bytes", 0), record.get("saved_files", 0)
    levels: list[tuple[Resource, Level]] = []
    if known := [free for free in free_bytes if free is not None]:
        levels.append(("disk", Level(record["t"], min(known), record.get("run_bytes", 0), saved_bytes)))
    if known := [free for free in free_inodes if free is not None]:
        levels.append(("inodes", Level(record["t"], min(known), record.get("run_files", 0), saved_files)))
    return levels

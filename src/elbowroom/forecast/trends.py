"""Fits a model to a mount's history: saves in steps, their rotation, and steady growth around them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from elbowroom.forecast.history import History, Levels, MountHistory, Resource, SeriesHistory
from elbowroom.forecast.rates import sliced, steady_rate
from elbowroom.journal.records import Progress, SaveRecord
from elbowroom.text import is_within

_CONFIDENCE = 3.0
_NEIGHBOUR_CONFIDENCE = 4.0  # judged anew at every sample, so chance has many tries
_SHORTEST_TREND_S = 30.0
_ENDED_AFTER_INTERVALS = 4


@dataclass(frozen=True)
class SeriesTrend:
    """How one series of checkpoints grows and rotates."""

    pattern: str
    done: int
    kept: int
    size: float  # of the latest save
    growth: float  # from one save to the next
    interval_s: float | None
    last_at: float
    limit: int | None  # how many stay when it rotates; None if it does not
    retention: float  # the share of the saves beyond `limit` that stay all the same, as in "keep every tenth"
    phase: float  # how much of the way to the next of those it has come
    is_numbered: bool
    in_place: bool  # overwrites its one file, so it never needs room for a second
    is_certain: bool
    left: int | None  # saves still to come, where the trainer has said

    def is_going(self, newest_save_at: float, now: float) -> bool:
        """False for a series that has ended, such as an earlier fold's, and for one stray numbered file."""
        if self.interval_s is None:
            return not self.is_numbered or (self.is_certain and self.last_at > newest_save_at - _SHORTEST_TREND_S)
        timeout_s = _ENDED_AFTER_INTERVALS * self.interval_s
        return bool(self.left) or self.last_at > max(newest_save_at - timeout_s, now - timeout_s - 60)

    def count_by(self, time: float, now: float) -> int:
        """How many more saves will have begun by `time`."""
        if self.interval_s is None:
            return int(self.left != 0)
        due = max(now, self.last_at + self.interval_s)
        count = max(0, math.floor((time - due) / self.interval_s + 1e-6) + 1)
        return count if self.left is None else min(count, self.left)

    def _room_of(self, members: float, count: int) -> float:
        return members * max(0.0, self.size + self.growth * (count - max(0.0, members - 1) / 2))

    def added(self, count: int) -> float:
        """The change in room taken after `count` more saves, each with its rotation."""
        members: float = self.kept + count
        if self.limit is not None and members > self.limit:
            members = self.limit + math.floor(self.phase + self.retention * (members - self.limit) + 1e-9)
        return self._room_of(members, count) - self._room_of(self.kept, 0)

    def peak(self, count: int) -> float:
        """The change while the last of them is being written, and what it replaces is still there."""
        if self.in_place or not count:
            return self.added(count)
        return self.added(count - 1) + self.size + self.growth * count


@dataclass(frozen=True)
class MountTrend:
    """All that takes room on one mount."""

    now: float
    free: float
    series: tuple[SeriesTrend, ...]
    own_rate: float  # a second: logs, caches and whatever else the run writes
    neighbour_rate: float

    @property
    def main(self) -> SeriesTrend | None:
        return main_series(self.series)

    def demand(self, time: float) -> float:
        """The most room that will have been needed by `time`, beyond what is in use now."""
        steady = (self.own_rate + self.neighbour_rate) * (time - self.now)
        return demand_of_saves(self.series, time, self.now) + steady


def main_series(all_series: Iterable[SeriesTrend]) -> SeriesTrend | None:
    """The series that people mean by "checkpoints"."""
    repeating = [series for series in all_series if series.is_numbered or series.done > 1]
    return max(repeating, key=lambda series: (series.limit is None, series.size * series.done), default=None)


def demand_of_saves(all_series: Iterable[SeriesTrend], time: float, now: float) -> float:
    counts = [(series, series.count_by(time, now)) for series in all_series]
    lasting = sum(series.added(count) for series, count in counts)
    passing = max((series.peak(count) - series.added(count) for series, count in counts), default=0.0)
    return lasting + passing


def fit_mount(history: History, mount: MountHistory, resource: Resource, now: float) -> MountTrend | None:
    levels = mount.levels[resource]
    if not levels.latest or not levels.first:
        return None
    fitted = [fit_series(series, history.progress, resource) for series in mount.series.values() if series.saves]
    newest_at = max((series.last_at for series in fitted), default=now)
    going = tuple(series for series in fitted if series.is_going(newest_at, now))
    main = main_series(going)
    own_rate = max(0.0, own_growth(levels, main, has_saves=bool(fitted)))
    free: float = levels.latest.free
    anchor = levels.at_change
    if anchor and going:
        # A sample may have caught a save halfway, so what the run itself has added since is taken from the model.
        own_since = min(own_rate * (now - anchor.at), max(0, levels.latest.run - anchor.run))
        beyond_one_save = levels.latest.run - anchor.run - sum(series.size + series.growth for series in going)
        given_back = max(0, anchor.run - levels.latest.run) if main and main.limit is None else 0
        free = levels.latest.free + levels.latest.run - anchor.run - max(own_since, beyond_one_save) + given_back
    return MountTrend(now, free, going, own_rate, max(0.0, _neighbour_growth(levels, main)))


def sizes_of(series: SeriesHistory, resource: Resource) -> list[tuple[int, int]]:
    """Each recent save's number and size."""
    sizes = [(save["number"], save["bytes"] if resource == "disk" else save["files"]) for save in series.saves]
    if len(sizes) > 1 and sizes[0][0] == 1 and sizes[0][1] < sizes[1][1] * 0.8:
        del sizes[0]  # saved before the optimizer had any state, or recorded before its last file
    return sizes


def fit_series(series: SeriesHistory, progress: Progress, resource: Resource) -> SeriesTrend:
    saves, last, sizes = list(series.saves), series.saves[-1], sizes_of(series, resource)
    growth = max(0.0, steady_rate(sizes, confidence=_CONFIDENCE))
    recent = sorted(size + growth * (last["number"] - number) for number, size in sizes[-9:])
    middle = recent[1:-1] if len(recent) > 3 else recent
    folder, ends_at = progress.get("folder"), progress.get("ends_at")
    is_trainers = bool(last["step"] and folder and is_within(series.pattern, folder))
    left = _saves_left(saves, progress) if is_trainers else None
    interval_s = _interval_s(saves)
    if interval_s is None and left and ends_at:
        interval_s = max(0.001, (ends_at - last["saved_at"]) / left)
    limit, retention, phase = _rotation(series, int(progress.get("save_limit") or 0) if is_trainers else None)
    if limit and is_trainers and series.first_limit is None:
        # A resumed trainer counts the checkpoints that it found, and deleting those makes room for its own.
        limit = min(limit, max(series.kept, limit - int(progress.get("inherited") or 0)))
    return SeriesTrend(
        pattern=series.pattern,
        done=last["number"],
        kept=series.kept,
        size=sum(middle) / len(middle),
        growth=growth,
        interval_s=interval_s,
        last_at=last["saved_at"],
        limit=limit if last["step"] else 1,
        retention=retention,
        phase=phase,
        is_numbered=bool(last["step"]),
        in_place=not (last["step"] or last["staged"]),
        is_certain=last["certain"],
        left=left,
    )


def _saves_left(saves: list[SaveRecord], progress: Progress) -> int | None:
    left = progress.get("saves_left")
    if left is None or "at" not in progress:
        return None
    return max(0, int(left) - sum(save["saved_at"] > progress["at"] for save in saves))


def _interval_s(saves: list[SaveRecord]) -> float | None:
    gaps = sorted((b["saved_at"] - a["saved_at"]) / max(1, b["number"] - a["number"]) for a, b in pairwise(saves))
    if not gaps:
        return None
    typical = max(0.0, gaps[(len(gaps) - 1) // 2])  # a clock can be set back
    usual = [gap for gap in gaps if gap <= typical * 3]  # not those with a hold or a pause in them
    return max(0.001, float(sum(usual) / len(usual)))


def _rotation(series: SeriesHistory, declared_limit: int | None) -> tuple[int | None, float, float]:
    """The `limit`, `retention` and `phase` of a SeriesTrend."""
    if declared_limit and series.kept <= declared_limit + 1 and series.first_limit is None:
        return declared_limit, 0.0, 0.0
    drops = [*series.dropped, *([series.dropped_since_save] if series.dropped_since_save else [])]
    spared = [index for index, count in enumerate(drops) if not count]
    if not any(drops) or not any(drops[-max(3, max(drops) + 1) :]):
        return None, 0.0, 0.0  # never rotated, or no longer
    limit = max(0, series.kept - (not series.dropped_since_save))  # the newest save's turn may be still to come
    if max(drops) > 1:  # cleans up in batches, so it rises to the top of each
        retention = max(0.0, 1 - sum(drops[1:]) / max(1, len(drops) - 1)) if drops[-1] and len(drops) > 1 else 0.0
        return max(save["kept"] for save in series.saves) - 1, retention, 0.0
    if len(spared) < 2:
        return limit, 0.0, 0.0  # one extra is the best so far
    retention = (len(spared) - 1) / (spared[-1] - spared[0])
    waited = (len(drops) - 1 - spared[-1]) * retention
    return (limit, retention, min(waited, 1 - retention)) if waited < 2 else (limit, 0.0, 0.0)


def own_growth(levels: Levels, main: SeriesTrend | None, *, has_saves: bool) -> float:
    """The rate at which the run's other files grow: from save to save if it saves, so what comes with each counts."""
    if main:
        at_saves = list(levels.at_saves.get(main.pattern, ()))
        return steady_rate([(level.at, level.run - level.saved) for level in at_saves])
    if not levels.latest or not levels.first:
        return 0.0
    since = (levels.first.at + levels.latest.at) / 2
    if has_saves and levels.at_change:
        since = max(since, levels.at_change.at)
    points = sliced([(level.at, level.run) for level in (*levels.samples, levels.latest)], since)
    has_stopped = len(points) > 4 and points[-1][1] <= points[-5][1]
    return 0.0 if has_stopped or levels.latest.at - since < _SHORTEST_TREND_S / 2 else steady_rate(points, confidence=2)


def _neighbour_growth(levels: Levels, main: SeriesTrend | None) -> float:
    if not levels.latest or not levels.first or levels.latest.at - levels.first.at < _SHORTEST_TREND_S:
        return 0.0
    window_s = max(3600.0, 20 * (main.interval_s or 0) if main else 0)
    others = [(level.at, -level.free - level.run) for level in (*levels.samples, levels.latest)]
    points = sliced(others, levels.latest.at - window_s)
    # Where saves pile up anyway, a neighbour can only move the date of a warning, not cause one.
    confidence = 2.0 if main and (main.limit is None or main.retention) else _NEIGHBOUR_CONFIDENCE
    return steady_rate(points, confidence=confidence) if len(points) > 6 else 0.0

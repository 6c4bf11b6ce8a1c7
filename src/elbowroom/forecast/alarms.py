"""Decides when a projection is worth saying: once, and again only when it has got materially worse."""

import math
from dataclasses import dataclass

from elbowroom.forecast.history import History, Resource
from elbowroom.forecast.projection import Projection, project
from elbowroom.forecast.trends import SeriesTrend
from elbowroom.journal.records import Record

_NEAR_SAVES = 20
_NEAR_SAVES_ONCE_LEVEL = 5  # what still grows then is logs and neighbours, which a run usually outlasts
_OWN_SHARE = 0.1
_SAVES_TO_JUDGE = 3
# Until its first deletion, a script that rotates looks like one that keeps all. Most have begun by the sixth save.
_SAVES_TO_SEE_ROTATION = 6
_LEAST_NOTICE_SAVES = 5  # the one that fails included
_LONGEST_ROTATION_S = 30.0


@dataclass(frozen=True)
class _Told:
    """What the user expects of a mount."""

    free: float
    at: float
    saves_left: int
    full_at: float | None
    last_save: tuple[str, int] | None  # a series, and the number of the last of its saves that fits


class Alarms:
    """Follows a run's records, and remembers what the user was told of each mount."""

    def __init__(self) -> None:
        self.history = History()
        self.quiet_until = 0.0  # a job deletes its oldest checkpoint just after a save, so a verdict waits for that
        self._told: dict[tuple[str, Resource], _Told] = {}
        self._held: set[str] = set()
        self._is_waiting = False

    def add(self, record: Record) -> None:
        self.history.add(record)
        if record["k"] == "save" and not self._is_waiting:
            saves = self.history.mounts[record["mount"]].series[record["series"]].saves
            gap_s = saves[-1]["saved_at"] - saves[-2]["saved_at"] if len(saves) > 1 else 3.0
            self.quiet_until = min(record["saved_at"], record["t"]) + min(gap_s / 3, _LONGEST_ROTATION_S)
            self._is_waiting = True
        elif record["k"] == "hold":
            self._held.add(record["mount"])
            full = _Told(free=0, at=record["t"], saves_left=0, full_at=None, last_save=None)
            self._told[record["mount"], "disk"] = self._told[record["mount"], "inodes"] = full
        elif record["k"] in ("resume", "failure"):
            self._held.discard(record["mount"])

    def due(self, now: float) -> list[Projection]:
        """The projections to warn about; pass each one that is said to `told`."""
        if now < self.quiet_until:
            return []
        self._is_waiting = False
        self.history.now = max(self.history.now, now)
        projections = [found for found in project(self.history) if found.mount not in self._held]
        mains = [found.trend.main for found in projections]
        intervals = [main.interval_s for main in mains if main and main.interval_s]
        near_s = _NEAR_SAVES * max(intervals) if intervals else 2 * (now - self.history.began)
        return [found for found in projections if self._is_news(found) and _is_alarming(found, near_s)]

    def told(self, found: Projection) -> None:
        main, now = found.trend.main, found.trend.now
        self._told[found.mount, found.resource] = _Told(
            free=max(0.0, found.trend.free),
            at=now,
            saves_left=found.saves_left or 0,
            full_at=None if found.seconds_left is None else now + found.seconds_left,
            last_save=(main.pattern, main.done + found.saves_left) if main and found.saves_left is not None else None,
        )

    def _is_news(self, found: Projection) -> bool:
        told, main = self._told.get((found.mount, found.resource)), found.trend.main
        if not told:
            return True
        # --spill and --keep free about one save at a time; more than that is someone's clean-up, and a fresh start.
        step = 3 * sum(series.size for series in found.trend.series) or self._room_for_run(found) * _OWN_SHARE
        if found.trend.free > told.free + step:
            del self._told[found.mount, found.resource]
            return True
        # Half of what was left is gone, and that is no small part of what was promised.
        if main and told.last_save and told.last_save[0] == main.pattern and found.saves_left is not None:
            expected = told.last_save[1] - main.done
            return found.saves_left <= min(expected / 2, expected - max(2, told.saves_left / 4))
        if told.full_at is None or found.seconds_left is None:
            return False
        expected_s = told.full_at - found.trend.now
        return found.seconds_left <= min(expected_s / 2, expected_s - max(60, (told.full_at - told.at) / 4))

    def _room_for_run(self, found: Projection) -> float:
        latest = self.history.mounts[found.mount].levels[found.resource].latest
        return latest.free + latest.run if latest else math.inf


def _is_alarming(found: Projection, near_s: float) -> bool:
    main = found.trend.main
    if not found.fills:
        return False
    if not main or found.saves_left is None:
        # Steady growth often just stops, as a download does, so even a known length does not make it certain.
        is_near = found.length is not None or (found.seconds_left or 0.0) <= near_s
        return is_near and found.used_share >= _OWN_SHARE
    if found.saves_left == 0:
        return True
    if found.length == "trainer":
        return main.done >= _SAVES_TO_JUDGE or (main.left is not None and found.saves_left <= _SAVES_TO_JUDGE)
    return _is_alarming_with_open_end(found, main, found.saves_left)


def _is_alarming_with_open_end(found: Projection, main: SeriesTrend, saves_left: int) -> bool:
    """For a run that saves, and whose trainer has not said how long it is."""
    has_levelled = main.limit is not None and not main.retention
    is_near = saves_left <= (_NEAR_SAVES_ONCE_LEVEL if has_levelled else _NEAR_SAVES)
    may_yet_rotate = main.limit is None and main.done < _SAVES_TO_SEE_ROTATION
    if main.done < _SAVES_TO_JUDGE or (may_yet_rotate and saves_left >= _LEAST_NOTICE_SAVES):
        return False
    if found.length == "time limit":  # which is often far more than a job needs
        return is_near or main.done >= _SAVES_TO_SEE_ROTATION
    return is_near and found.used_share >= _OWN_SHARE

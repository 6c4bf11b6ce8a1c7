"""Runs a mount's model forward, to the moment it fills or the run ends."""

import math
from dataclasses import dataclass
from typing import Literal

from elbowroom.forecast.history import History, MountHistory, Resource
from elbowroom.forecast.trends import MountTrend, fit_mount

_FAR_S = 365 * 86400.0
_RESOURCES: tuple[Resource, ...] = ("disk", "inodes")

Length = Literal["trainer", "time limit"]


@dataclass(frozen=True)
class Projection:
    """Whether and when one mount fills."""

    mount: str
    resource: Resource  # the one that runs out first
    saves_left: int | None  # None without checkpoints there, and when it does not fill
    seconds_left: float | None  # None when it does not fill before the run ends, or the pace is not known yet
    fills: bool
    length: Length | None  # who said how long the run is
    short: int | None  # in the resource's own unit; None when the run's length is not known
    used_share: float  # what the run has itself taken, of what was free
    trend: MountTrend

    @property
    def short_bytes(self) -> int | None:
        return self.short if self.resource == "disk" else None


def project(history: History) -> list[Projection]:
    """One projection for each mount that the job writes to, of the resource that runs out first."""
    projections = []
    for mount in history.mounts.values():
        each = list(filter(None, (_project(history, mount, resource) for resource in _RESOURCES)))
        if each:
            projections.append(min(each, key=lambda found: (not found.fills, found.seconds_left or 0.0)))
    return projections


def _project(history: History, mount: MountHistory, resource: Resource) -> Projection | None:
    levels, now = mount.levels[resource], history.now
    trend = fit_mount(history, mount, resource, now)
    if not trend or not levels.first or not levels.latest:
        return None
    ends_at, length = _end(history, trend)
    horizon = now + _FAR_S if ends_at is None else ends_at
    demand, main = trend.demand(horizon), trend.main
    fills = demand > max(trend.free, 0)
    saves_left = seconds_left = None
    if fills:
        last_good_at = _last_moment_that_fits(trend, horizon)
        seconds_left = last_good_at - now
        if main:
            saves_left = main.count_by(last_good_at, now) if trend.demand(last_good_at) <= trend.free else 0
            seconds_left = None if main.interval_s is None else seconds_left
    is_paced = not main or main.interval_s is not None
    short = None if ends_at is None or not is_paced else max(0, round(demand - trend.free))
    used_share = levels.latest.run / max(1, levels.first.free + levels.first.run)
    return Projection(mount.point, resource, saves_left, seconds_left, fills, length, short, used_share, trend)


def _end(history: History, trend: MountTrend) -> tuple[float | None, Length | None]:
    """When the run ends, and who says so."""
    now, main = history.now, trend.main
    ends_at = history.progress.get("ends_at")
    if main and main.left is not None:
        interval_s = main.interval_s or 0.0
        ends_at = max(now, main.last_at + interval_s) + (main.left - 1) * interval_s if main.left else now
    elif ends_at is not None and now > ends_at + 0.25 * (ends_at - history.progress["t"]) + 60:
        ends_at = None  # that training is over, and the job has gone on to something else
    if history.deadline is not None and history.deadline > now and (ends_at is None or history.deadline < ends_at):
        return history.deadline, "time limit"
    return (None, None) if ends_at is None else (max(now, ends_at), "trainer")


def _last_moment_that_fits(trend: MountTrend, horizon: float) -> float:
    early, late = trend.now, horizon
    while late - early > max(1e-4, 2 * math.ulp(late)):  # far ahead, floats are coarser than that
        middle = (early + late) / 2
        early, late = (early, middle) if trend.demand(middle) > trend.free else (middle, late)
    return early

"""Tells steady growth from memory that only comes and goes."""

from collections.abc import Sequence
from itertools import pairwise

_WINDOWS = 4
_SHORTEST_TREND_S = 8.0


def steady_rise(points: Sequence[tuple[float, int]]) -> float | None:
    """Bytes a second, if the later half of (time, bytes) points climbs throughout and is not levelling off.

    It follows each window's lowest point, so an epoch's sawtooth or a checkpoint's spike is no trend."""
    first, last = points[0][0], points[-1][0]
    width_s = (last - first) / 2 / _WINDOWS
    if width_s * _WINDOWS < _SHORTEST_TREND_S:
        return None
    edges = [last - width_s * count for count in range(_WINDOWS, -1, -1)]
    windows = [[size for at, size in points if start <= at <= end] for start, end in pairwise(edges)]
    if not all(windows):
        return None
    steps = [after - before for before, after in pairwise(map(min, windows))]
    if min(steps) <= 0 or min(steps) < max(steps) / 3 or steps[-1] < 0.7 * steps[0]:
        return None
    return sum(steps) / len(steps) / width_s

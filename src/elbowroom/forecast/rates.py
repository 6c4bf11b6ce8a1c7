"""Growth rates that one-off jumps and noise do not fool."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")
Point = tuple[float, float]  # a time, and an amount

_SLICES = 12


def steady_rate(points: Sequence[Point], *, confidence: float = 0.0) -> float:
    """Growth per unit of time. 0 unless it stands out from its own scatter by `confidence` standard errors.

    The steepest stretch each way counts only as much as the next steepest, since a thing that happened once (a dataset
    unpacked, a neighbour's clean-up) says nothing about the future, while one that happened twice does.
    """
    stretches = [((y1 - y0) / (t1 - t0), t1 - t0) for (t0, y0), (t1, y1) in pairwise(points) if t1 > t0]
    if len(stretches) < 2:
        return 0.0
    ordered = sorted(slope for slope, _ in stretches)
    if len(ordered) == 2:
        is_consistent = ordered[0] * ordered[1] > 0 and (not confidence or math.isclose(*ordered, rel_tol=0.25))
        return min(ordered, key=abs) if is_consistent else 0.0
    slopes = [min(max(slope, ordered[1]), ordered[-2]) for slope, _ in stretches]
    spans = [span for _, span in stretches]
    rate = sum(slope * span for slope, span in zip(slopes, spans, strict=True)) / sum(spans)
    scattered = slopes if len(slopes) > 5 else ordered  # clipping a handful would leave no scatter to see
    variance = sum((slope - rate) ** 2 for slope in scattered) / (len(scattered) - 1)
    return rate if abs(rate) >= confidence * math.sqrt(variance / len(scattered)) else 0.0


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The error is the mean's standard one."""
    mean = sum(values) / len(values)
    return mean, math.sqrt(sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1) / len(values))


def line_slope(points: Sequence[Point]) -> tuple[float, float]:
    """The slope of the least-squares line, and its standard error."""
    mean_x, mean_y = (sum(axis) / len(points) for axis in zip(*points, strict=True))
    width = sum((x - mean_x) ** 2 for x, _ in points)
    if not width:
        return 0.0, 0.0
    slope = sum((x - mean_x) * (y - mean_y) for x, y in points) / width
    misfit = sum((y - mean_y - slope * (x - mean_x)) ** 2 for x, y in points)
    return slope, math.sqrt(misfit / max(1, len(points) - 2) / width)


def sliced(points: Sequence[Point], since: float) -> list[Point]:
    """A few of `points`, evenly spread from `since` to the last one."""
    if not points:
        return []
    times = [time for time, _ in points]
    start = max(since, times[0])
    targets = (start + (times[-1] - start) * index / _SLICES for index in range(_SLICES + 1))
    return [points[index] for index in sorted({min(bisect_left(times, time), len(times) - 1) for time in targets})]


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]

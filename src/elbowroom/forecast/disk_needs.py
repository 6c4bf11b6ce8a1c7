"""The peak that a whole run reaches on one mount, from a part of that run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from elbowroom.forecast.history import History, MountHistory
from elbowroom.forecast.rates import line_slope, mean_and_error
from elbowroom.forecast.trends import SeriesTrend, demand_of_saves, fit_series, main_series, own_growth, sizes_of

_ERRORS = 1.5  # standard errors to each side, for every part at once
_DRIFT = 0.15  # of a rate, which need not stay as it began


@dataclass(frozen=True)
class Writer:
    """What one node writes to one mount. Its times are seconds since the run began."""

    series: tuple[SeriesTrend, ...]  # each wound back to before its first save
    other_bytes: float  # what is not in those, at `other_at`
    other_at: float
    other_rate: float
    extremes: tuple["Writer", ...] = ()  # the least and the most that the same saves allow

    @property
    def main(self) -> SeriesTrend | None:
        return main_series(self.series)

    def need_bytes(self, duration_s: float) -> float:
        other = max(0.0, self.other_bytes + self.other_rate * (duration_s - self.other_at))
        return other + demand_of_saves(self.series, duration_s, 0.0)

    def extreme(self, side: int) -> "Writer":
        return self.extremes[side] if self.extremes else self

    def keeping(self, count: int) -> "Writer":
        def kept(series: SeriesTrend) -> SeriesTrend:
            is_fewer = series.limit is None or series.retention > 0 or count < series.limit
            return replace(series, limit=count, retention=0.0) if series.is_certain and is_fewer else series

        return self._changed(kept)

    def saving_less(self, factor: float) -> "Writer":
        def stretched(series: SeriesTrend) -> SeriesTrend:
            interval_s = series.interval_s and series.interval_s * factor
            return replace(series, interval_s=interval_s, growth=series.growth * factor)

        return self._changed(stretched)

    def _changed(self, change: Callable[[SeriesTrend], SeriesTrend]) -> "Writer":
        return replace(self, series=tuple(map(change, self.series)))


def fit_writer(history: History, mount: MountHistory, *, has_ended_well: bool) -> Writer | None:
    levels = mount.levels["disk"]
    if not levels.latest:
        return None
    afresh = history.progress | {"inherited": 0}
    fitted = [fit_series(series, afresh, "disk") for series in mount.series.values() if series.saves]
    newest_at = max((series.last_at for series in fitted if series.interval_s), default=0.0)
    going = [series for series in fitted if series.is_going(newest_at, newest_at)]
    main = main_series(going)
    rate = max(0.0, own_growth(levels, main, has_saves=bool(fitted)))
    if not levels.at_change:
        return Writer((), levels.peak_run, history.now - history.began, rate)
    anchor = levels.at_saves[main.pattern][-1] if main else levels.at_change
    other = float(anchor.run - anchor.saved)
    if has_ended_well:  # with what it wrote at its end; what a failed run left last is half a save
        other = max(other, levels.latest.run - levels.at_change.saved - rate * (levels.latest.at - anchor.at))
    other += sum(series.kept * series.size for series in fitted if series not in going)

    def writer(trends: list[SeriesTrend], other_rate: float) -> Writer:
        limits = [mount.series[series.pattern].first_limit for series in trends]
        rewound = tuple(_from_the_start(*pair, history.began) for pair in zip(trends, limits, strict=True))
        return Writer(rewound, other, anchor.at - history.began, other_rate)

    # Here a jump counts, although it came only once: it may come with every third save.
    at_saves = pairwise(levels.at_saves[main.pattern]) if main else ()
    rates = [(b.run - b.saved - a.run + a.saved) / (b.at - a.at) for a, b in at_saves if b.at > a.at]
    extremes = tuple(
        writer([_at_extreme(each, mount, sign) for each in going], _extreme_rate(rate, rates, sign)) for sign in (-1, 1)
    )
    return replace(writer(going, rate), extremes=extremes)


def _extreme_rate(fitted: float, seen: list[float], sign: int) -> float:
    mean, error = mean_and_error(seen or [fitted])
    return max(0.0, sign * max(sign * fitted, sign * mean + _ERRORS * error) * (1 + sign * _DRIFT))


def _at_extreme(series: SeriesTrend, mount: MountHistory, sign: int) -> SeriesTrend:
    """The series at its least or most, by `sign`. Sizes that scatter can hide a slow growth."""
    sizes = sizes_of(mount.series[series.pattern], "disk")
    _, error = mean_and_error([size - series.growth * number for number, size in sizes])
    slope, slope_error = line_slope(sizes)
    growth = max(0.0, sign * max(sign * series.growth, sign * slope + _ERRORS * slope_error) * (1 + sign * _DRIFT))
    return replace(series, size=max(0.0, series.size + sign * _ERRORS * error), growth=growth)


def _from_the_start(series: SeriesTrend, first_limit: int | None, began: float) -> SeriesTrend:
    interval_s = series.interval_s or 0.0
    return replace(
        series,
        kept=0,
        size=series.size - series.growth * series.done,
        last_at=max(-interval_s, series.last_at - began - interval_s * series.done),
        limit=first_limit if series.retention else series.limit,
        phase=0.0,
        left=None,
    )

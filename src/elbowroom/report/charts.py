"""A node's samples as Plotly figures, in Plotly's JSON form."""

import html
import textwrap
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from elbowroom.forecast.rates import spread
from elbowroom.journal.records import (
    DiskRecord,
    FailureRecord,
    GpuRecord,
    HoldRecord,
    MemoryPart,
    MemoryRecord,
    OverflowRecord,
    ProcessesRecord,
    ShmRecord,
)
from elbowroom.limits.mounts import SHM
from elbowroom.report.gauges import tightest_room
from elbowroom.report.state import HoldSpan, Node
from elbowroom.report.timeline import Moment
from elbowroom.text import printable

S = TypeVar("S", bound=DiskRecord | ShmRecord | MemoryRecord | OverflowRecord | ProcessesRecord | GpuRecord)
Reading = Callable[[S], float]

MEMORY_PARTS: dict[MemoryPart, str] = {
    "main_bytes": "main process",
    "workers_bytes": "workers",
    "queued_bytes": "batches",
    "shared_bytes": "shared",
    "other_bytes": "other",
}

_MOST_POINTS = 1500
_MOST_MARKS = 300
_MOST_BANDS = 100
_MOST_MOUNTS = 6
_FARTHEST_LIMIT = 20  # times the curve's top; one that is higher still would flatten the curve, and is not drawn
_TIME_UNITS = (("h", 3600), ("min", 60))
_SIZE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_LAYER_COLOURS = ("#3b76b8", "#52ab9b", "#e3a545", "#9479bd", "#9aa3ad")
_LIMIT_COLOUR, _HOLD_COLOUR = "#c23b3b", "#e08a00"
_LEGEND = {"orientation": "h", "x": -0.12, "y": 1.03, "yanchor": "bottom", "traceorder": "normal", "font": {"size": 11}}
_MARKS = {
    "checkpoint": ("circle", "#1d3f66", 7),
    "warning": ("triangle-up", "#8a5cc2", 12),
    "hold": ("square", _HOLD_COLOUR, 10),
    "remedy": ("diamond", "#1e8a4c", 11),
    "failure": ("x", _LIMIT_COLOUR, 12),
}


@dataclass(frozen=True)
class Chart:
    """One figure of the page, with its caption."""

    title: str
    note: str
    figure: dict[str, Any]


@dataclass(frozen=True)
class _Plot(Generic[S]):
    """What a chart is drawn from: samples, and how to read its curves off them."""

    title: str
    note: str
    resource: str | None  # whose moments are marked on it
    samples: list[S]
    layers: dict[str, Reading[S]]  # stacked
    limit: Reading[S] | None
    counts_files: bool = False

    def height(self, sample: S) -> float:
        return sum(read(sample) for read in self.layers.values())


class _Axes:
    """A figure's ranges and units."""

    def __init__(self, node: Node, top: float, *, counts_files: bool) -> None:
        self.began, self.span_s, self.top = node.began, max(node.until - node.began, 0.001), top
        self.time_unit, self._unit_s = next((pair for pair in _TIME_UNITS if self.span_s >= 3 * pair[1]), ("s", 1))
        units = () if counts_files else _SIZE_UNITS
        smallest = ("files" if counts_files else "B", 1.0)
        self.unit, self.scale = next((pair for pair in units if top >= 2 * pair[1]), smallest)

    def x(self, at: float) -> float:
        return round((at - self.began) / self._unit_s, 5)


def charts(node: Node, moments: list[Moment]) -> list[Chart]:
    candidates = (*_disk_plots(node), *_memory_plots(node), *_gpu_plots(node))
    plots = [plot for plot in candidates if _has_something_to_show(plot, moments)]
    return [Chart(plot.title, plot.note, _figure(plot, node, moments)) for plot in plots]


def _has_something_to_show(plot: _Plot[Any], moments: list[Moment]) -> bool:
    """A curve that stays at zero is worth drawing only if something happened there."""
    if not plot.samples:
        return False
    if plot.resource and any(moment.resource == plot.resource and moment.kind != "checkpoint" for moment in moments):
        return True
    return any(read(sample) > 0 for sample in plot.samples for read in plot.layers.values())


def _disk_plots(node: Node) -> Iterator[_Plot[DiskRecord]]:
    def ceiling(unit: Literal["bytes", "inodes"], own: Literal["run_bytes", "run_files"]) -> Reading[DiskRecord]:
        return lambda sample: sample[own] + (tightest_room(sample, unit) or (0,))[0]

    # A hold or failure falls between two samples, so these carry the moment at which the disk was full.
    samples = node.journal.all("disk")
    shortages: list[HoldRecord | FailureRecord] = [*node.journal.all("hold"), *node.journal.all("failure")]
    samples += [{**each["room"], "k": "disk", "t": each["t"]} for each in shortages if each["room"]]
    by_mount: dict[str, list[DiskRecord]] = {}
    for sample in sorted(samples, key=lambda sample: sample["t"]):
        by_mount.setdefault(sample["mount"], []).append(sample)
    troubled = {each["mount"] for each in shortages} | {each["mount"] for each in node.journal.all("forecast")}
    peaks = {mount: max(sample["run_bytes"] for sample in series) for mount, series in by_mount.items()}
    for mount in sorted(by_mount, key=lambda mount: (mount not in troubled, -peaks[mount]))[:_MOST_MOUNTS]:
        series = by_mount[mount]
        if mount not in troubled and peaks[mount] < max(peaks.values()) / 1000:
            continue  # a lock file in /tmp is not worth a chart
        within = ", within your quota" if (tightest_room(series[-1], "bytes") or (0, 0, False))[2] else ""
        note = f"The limit is this run's files plus what was free{within}; it falls when others write."
        layer = {"this run": lambda sample: sample["run_bytes"]}
        yield _Plot(f"Disk: {mount}", note, mount, series, layer, ceiling("bytes", "run_bytes"))
        rooms = [(tightest_room(sample, "inodes"), sample["run_files"]) for sample in series]
        if any(room and room[0] <= 4 * files for room, files in rooms):
            layer = {"this run": lambda sample: sample["run_files"]}
            note = "The limit is this run's files plus the inodes that were free."
            yield _Plot(f"Inodes: {mount}", note, mount, series, layer, ceiling("inodes", "run_files"), True)


def _memory_plots(node: Node) -> Iterator[_Plot[Any]]:
    journal = node.journal
    yield _Plot[ShmRecord](
        f"Shared memory: {SHM}",
        "What does not fit under the limit is kept in ordinary memory.",
        SHM,
        journal.all("shm"),
        {f"in {SHM}": lambda sample: sample["run_bytes"], "lifted": lambda sample: sample["lifted_bytes"]},
        lambda sample: sample["run_bytes"] + sample["free_bytes"],
    )
    samples = journal.all("memory")
    is_host = bool(samples) and samples[-1]["kind"] == "host"
    yield _Plot[MemoryRecord](
        "Memory",
        f"What {'the whole machine' if is_host else 'the job'} uses. Files that the kernel caches do not count.",
        "memory",
        samples,
        {"used": lambda sample: sample["used_bytes"]},
        lambda sample: sample["limit_bytes"],
    )
    overflows = journal.all("overflow")
    if any(sample["peak_bytes"] for sample in overflows):
        on_disk = {"on disk": lambda sample: sample["bytes"]}
        yield _Plot[OverflowRecord](
            "Memory that overflowed", "What did not fit in RAM.", None, overflows, on_disk, None
        )
    note = "Workers are the processes that the job forked; batches are those in a data loader's queue."
    layers = {label: _part(name) for name, label in MEMORY_PARTS.items()}
    yield _Plot("Memory by process", note, None, journal.all("processes"), layers, None)


def _gpu_plots(node: Node) -> Iterator[_Plot[GpuRecord]]:
    layers: dict[str, Reading[GpuRecord]] = {
        "this run": lambda sample: sample["run_bytes"] or 0,
        "the rest": lambda sample: max(0, sample["used_bytes"] - (sample["run_bytes"] or 0)),
    }
    note = "What a framework keeps for reuse counts as used. In some containers the run's share cannot be told apart."
    for gpu in sorted({sample["gpu"] for sample in node.journal.all("gpu")}):
        samples = node.journal.all("gpu", gpu=gpu)
        yield _Plot(f"GPU {gpu}", note, f"GPU {gpu}", samples, layers, lambda sample: sample["total_bytes"])


def _part(name: MemoryPart) -> Reading[ProcessesRecord]:
    return lambda split: split[name]


def _figure(plot: _Plot[S], node: Node, moments: list[Moment]) -> dict[str, Any]:
    samples = _extremes(plot.samples, plot.height, plot.limit)
    top, limit = max(map(plot.height, samples)), plot.limit
    if limit and min(map(limit, samples)) > _FARTHEST_LIMIT * top > 0:
        limit = None
    if limit:
        top = max(top, *map(limit, samples))
    axes = _Axes(node, top, counts_files=plot.counts_files)

    def curve(name: str, read: Reading[S], **line: object) -> dict[str, Any]:
        # A sample is recorded when something changes, so the last one holds until the end.
        return {
            "name": name,
            "x": [*(axes.x(sample["t"]) for sample in samples), axes.x(max(node.until, samples[-1]["t"]))],
            "y": [round(read(sample) / axes.scale, 6) for sample in (*samples, samples[-1])],
            "mode": "lines",
            "line": {"shape": "hv", "width": 1.5, **line},
            "hovertemplate": f"%{{y:,.4~r}} {axes.unit}",
        }

    traces = [
        curve(name, read, color=colour, width=0) | {"stackgroup": "used", "fillcolor": colour + "99"}
        for (name, read), colour in zip(plot.layers.items(), _LAYER_COLOURS, strict=False)
        if colour == _LAYER_COLOURS[0] or max(map(read, samples)) > top / 1000
    ]
    if limit:
        traces.append(curve("limit", limit, color=_LIMIT_COLOUR, dash="dash"))
    traces += _marks(plot, axes, [each for each in moments if plot.resource and each.resource == plot.resource])
    return {"data": traces, "layout": _layout(axes, [hold for hold in node.holds if hold.mount == plot.resource])}


def _marks(plot: _Plot[S], axes: _Axes, moments: list[Moment]) -> Iterator[dict[str, Any]]:
    """A trace for each kind of moment."""
    for kind, (symbol, colour, size) in _MARKS.items():
        if marked := spread([each for each in moments if each.kind == kind], _MOST_MARKS):
            yield {
                "name": kind,
                "x": [axes.x(each.at) for each in marked],
                "y": [_mark_height(plot, each) / axes.scale for each in marked],
                "mode": "markers",
                "marker": {"symbol": symbol, "color": colour, "size": size, "line": {"color": "#fff", "width": 1}},
                "hovertext": [_hover_text(each.text) for each in marked],
                "hoverinfo": "text",
                "cliponaxis": False,
            }


def _mark_height(plot: _Plot[S], moment: Moment) -> float:
    if moment.kind == "remedy":  # on the axis, or it would hide its hold
        return 0
    # A checkpoint shows in the sample after it, and a kill is noticed only once memory has begun to fall.
    after = bisect_right(plot.samples, moment.at, key=lambda sample: sample["t"])
    first = max(0, after - (2 if moment.kind == "failure" else 1))
    return max(map(plot.height, plot.samples[first : max(1, after + (moment.kind == "checkpoint"))]))


def _layout(axes: _Axes, holds: list[HoldSpan]) -> dict[str, Any]:
    longest = sorted(holds, key=lambda hold: -hold.held_s)[:_MOST_BANDS]
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "fillcolor": _HOLD_COLOUR + "33", "line": {"width": 0}}
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "ticks": "outside", "ticklen": 6, "tickcolor": "#fff"}
    return {
        "height": 230,
        "margin": {"l": 72, "r": 16, "t": 36, "b": 32},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3d4650"},
        "showlegend": True,
        "legend": _LEGEND,
        "xaxis": axis | {"range": [0, axes.x(axes.began + axes.span_s)], "ticksuffix": f" {axes.time_unit}"},
        "yaxis": axis | {"range": [0, (axes.top / axes.scale or 1) * 1.08], "ticksuffix": f" {axes.unit}"},
        "shapes": [band | {"x0": axes.x(hold.began), "x1": axes.x(hold.began + hold.held_s)} for hold in longest],
    }


def _hover_text(text: str) -> str:
    """Plotly reads tags such as <a> in any text that it is given."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(printable(text).replace("`", ""), 60))


def _extremes(samples: list[S], height: Reading[S], limit: Reading[S] | None) -> list[S]:
    """At most about _MOST_POINTS samples, among them each stretch's highest, lowest and tightest."""
    if len(samples) <= _MOST_POINTS:
        return list(samples)
    step = -(-len(samples) * 3 // _MOST_POINTS)
    kept = {0, len(samples) - 1}
    for first in range(0, len(samples), step):
        stretch = range(first, min(first + step, len(samples)))
        kept |= {pick(stretch, key=lambda index: height(samples[index])) for pick in (min, max)}
        if limit:
            kept.add(min(stretch, key=lambda index: limit(samples[index]) - height(samples[index])))
    return [samples[index] for index in sorted(kept)]

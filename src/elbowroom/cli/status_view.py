"""How `elbowroom status` looks."""

import sys
import time
from collections import Counter
from collections.abc import Callable

from rich.text import Text

from elbowroom.cli.terminal import columns, console, line
from elbowroom.diagnosis.disk import can_spill
from elbowroom.diagnosis.rescues import Rescue
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.report.gauges import Grower, ResourceGauge, gauges, growers
from elbowroom.report.state import HoldSpan, Node, Overview
from elbowroom.report.timeline import Kind, Moment, moments
from elbowroom.text import counted, short_path
from elbowroom.units import format_duration, format_size

_LISTED_RUNS = 10
_SHOWN_NODES = 4
_SHOWN_ROWS = 3
_BAR_CELLS = 20
_STALE_S = 360  # even an unchanged sample is recorded every five minutes
_STATE_STYLES = {"held": "bold yellow", "running": "green", "failed": "red", "lost": "red"}


def list_lines(runs: list[Overview], rescues_of: Callable[[str], list[Rescue]]) -> list[Text]:
    """The newest runs, and any older ones that are still live."""
    shown = [run for run in runs[:-_LISTED_RUNS] if run.state in ("held", "running")] + runs[-_LISTED_RUNS:]
    rows = [[line((title, "bold")) for title in ("RUN", "NAME", "STATE", "STARTED", "FOR", "COMMAND")]]
    # What did not save a run is no rescue; its verdict tells of that.
    rescues = [[] if run.state in ("failed", "lost") else rescues_of(run.id) for run in shown]
    for run, rescued in zip(shown, rescues, strict=True):
        rows.append(
            [
                line(run.id),
                _shortened(line(run.name or "-"), 24),
                line((run.state_text, _STATE_STYLES.get(run.state, "")), (", rescued" if rescued else "", "yellow")),
                line(time.strftime("%b %d %H:%M", time.localtime(run.started))),
                line(format_duration(run.duration_s)),
                line(run.command_text),
            ]
        )
    screen = console()
    lines = []
    for row, rescued in zip(columns(rows), [[], *rescues], strict=True):
        lines.append(_shortened(row, screen.width if screen.is_terminal else 160))
        for rescue in rescued:
            lines.append(line((f"  it was short of {rescue.shortage}: {rescue.how}", "dim")))
            lines.append(line((f"  next time, {rescue.next_time}", "dim")))
    if older := len(runs) - len(shown):
        lines.append(line((f"and {counted(older, 'older run')}; --json lists them all", "dim")))
    return lines


def _shortened(text: Text, cells: int) -> Text:
    if text.cell_len > cells:
        text.truncate(cells - 3)
        text.append("...")
    return text


def run_lines(run: Overview, nodes: list[Node], verdict: Verdict | None) -> list[Text]:
    name = f"run {run.id}" + (f" ({run.name})" if run.name else "")
    where = nodes[0].label if len(nodes) == 1 else counted(len(nodes), "node")
    state = (run.state_text, _STATE_STYLES.get(run.state, ""))
    lines = [
        line((name, "bold"), f" on {where}: ", state, f" after {format_duration(run.duration_s)}"),
        _shortened(line(("  " + run.command_text, "dim")), 240),
    ]
    for node in nodes[:_SHOWN_NODES]:
        if len(nodes) > 1:
            lines.append(line((node.label, "bold"), ": ", (node.state, _STATE_STYLES.get(node.state, ""))))
        lines += _node_lines(run, node)
    if others := Counter(node.state for node in nodes[_SHOWN_NODES:]):
        lines.append(line("other nodes: " + ", ".join(f"{count:,} {state}" for state, count in others.items())))
    if verdict:
        lines += [line(), *map(line, verdict.lines())]
    return lines


def _node_lines(run: Overview, node: Node) -> list[Text]:
    cwd, newest, happened = node.journal.start.get("cwd"), node.journal.checkpoint, moments(node)
    sections = {
        "progress": _progress(node),
        "checkpoint": [line(short_path(newest, cwd))] if newest else [],
        "growing" if node.is_live else "files": [_grower_line(each, cwd) for each in growers(node)[:_SHOWN_ROWS]],
        "holds": _latest(happened, "hold", _SHOWN_ROWS, node),
        "remedies": _latest(happened, "remedy", _SHOWN_ROWS, node),
        "warnings": _latest(happened, "warning", 1, node),
    }
    rows = [[line("" if row else title), text] for title, texts in sections.items() for row, text in enumerate(texts)]
    waiting = [_waiting_line(run, node, hold) for hold in node.holds if hold.outcome == "waiting"]
    return [*_gauge_lines(node), *columns(rows, indent=2), *waiting]


def _grower_line(grower: Grower, cwd: str | None) -> Text:
    text = f"{short_path(grower.pattern, cwd)}: {counted(grower.count, 'file')}, {format_size(grower.bytes)}"
    if grower.grew_bytes > 0:
        text += f" (+{format_size(grower.grew_bytes)} in {format_duration(grower.window_s)})"
    return line(text)


def _latest(happened: list[Moment], kind: Kind, count: int, node: Node) -> list[Text]:
    alike = [moment for moment in happened if moment.kind == kind]
    lines = []
    for moment in alike[-count:]:
        lines.append(line((f"at {format_duration(max(0, moment.at - node.began))}: ", "dim"), moment.text))
    if len(alike) > count:
        lines.append(line((f"and {len(alike) - count:,} earlier", "dim")))
    return lines


def _waiting_line(run: Overview, node: Node, hold: HoldSpan) -> Text:
    left = "" if hold.wait_s is None else f" within {format_duration(max(0, hold.wait_s - hold.held_s))}"
    action = f"free room on {hold.mount}{left}"
    record = node.journal.last("hold", mount=hold.mount)
    if record and can_spill(record):
        action += f", or: elbowroom room {run.id} --spill DIR"
    return line(("  waiting, not dead: ", "bold yellow"), action)


def _progress(node: Node) -> list[Text]:
    latest = next((each for each in reversed(node.journal.all("progress")) if each.get("step") is not None), None)
    if latest is None:
        return []
    return [line(f"step {latest['step']:,}", f" of {latest['total_steps']:,}" if latest.get("total_steps") else "")]


def _gauge_lines(node: Node) -> list[Text]:
    found = gauges(node)
    rows = columns([_gauge_row(gauge, node) for gauge in found], indent=2)
    held = {hold.mount for hold in node.holds if hold.outcome == "waiting"}
    lines = []
    for gauge, row in zip(found, rows, strict=True):
        lines.append(row)
        if gauge.mount not in held and (notes := _notes(gauge)):
            lines.append(line(("    " + "; ".join(notes), "bold")))
    return lines


def _gauge_row(gauge: ResourceGauge, node: Node) -> list[Text]:
    def amount(value: int) -> str:
        return f"{value:,}" if gauge.resource == "inodes" else format_size(value)

    when = ""
    if not node.is_live and gauge.resource in ("memory", "shm", "gpu"):
        when = " at its peak"
    elif node.until - gauge.sampled > _STALE_S:
        when = f", {format_duration(node.until - gauge.sampled)} before"
    names = {"memory": "memory", "shm": gauge.mount, "gpu": f"GPU {gauge.gpu}"}
    name = names.get(gauge.resource) or f"{gauge.resource} {gauge.mount}"
    free = f"{amount(max(0, gauge.limit - gauge.used))} of {amount(gauge.limit)} free"
    return [line(name), _bar(gauge.used / gauge.limit), line(free, (when, "dim"))]


def _notes(gauge: ResourceGauge) -> list[str]:
    notes = []
    if gauge.seconds_left is not None:
        notes.append(f"fills in about {format_duration(gauge.seconds_left)}" if gauge.seconds_left else "about to fill")
    if gauge.saves_left is not None:
        notes.append(f"room for {counted(gauge.saves_left, 'more checkpoint')}")
    if gauge.short_bytes:
        notes.append(f"the run needs {format_size(gauge.short_bytes)} more")
    if gauge.lifted_bytes:
        notes.append(f"{format_size(gauge.lifted_bytes)} more did not fit, and was kept in ordinary memory")
    if gauge.overflowed_bytes:
        place = "host RAM" if gauge.resource == "gpu" else "disk"
        notes.append(f"{format_size(gauge.overflowed_bytes)} more overflowed to {place}")
    return notes


def _bar(share: float) -> Text:
    share = min(max(share, 0.0), 1.0)
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    filled = round(share * _BAR_CELLS)
    colour = "red" if share >= 0.95 else "yellow" if share >= 0.8 else "green"
    return line((full * filled, colour), (empty * (_BAR_CELLS - filled), "dim"), f" {int(share * 100):3d}%")

"""The report: one HTML page that needs no other file and no network."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from elbowroom import __version__
from elbowroom.diagnosis.runs import explain_run
from elbowroom.errors import MissingExtra
from elbowroom.journal.reader import Journal
from elbowroom.report.charts import MEMORY_PARTS, charts
from elbowroom.report.leftovers import leftovers
from elbowroom.report.state import Node, overview, read_nodes
from elbowroom.report.timeline import moments
from elbowroom.text import counted, printable, short_path
from elbowroom.units import format_duration, format_size

_MOST_NODES = 4
_MOST_MOMENTS = 200


def render(run_id: str, journals: Sequence[Journal]) -> str:
    try:
        import jinja2
        from plotly.offline import get_plotlyjs  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise MissingExtra("report", error.name, "report") from None

    nodes = read_nodes(journals, time.time())
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Every plain string is someone's text. What `safe` and `tojson` return is a subclass, and is left alone.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"size": format_size, "duration": format_duration, "short": short_path, "counted": counted}
    environment.filters["pieces"] = _pieces
    template = environment.from_string(files("elbowroom.report").joinpath("page.html.j2").read_text("utf-8"))
    run = overview(run_id, nodes)
    return template.render(
        run=run,
        started=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(run.started)),
        verdict=explain_run(list(journals), live=any(node.is_live for node in nodes)),
        leftovers=leftovers(run_id, journals),
        sections=[_section(node) for node in nodes[:_MOST_NODES]],
        other_states=Counter(node.state for node in nodes[_MOST_NODES:]),
        plotly=get_plotlyjs(),
        version=__version__,
    )


def _pieces(text: str) -> list[str]:
    """Plain text and what stands between backticks, in turn."""
    return re.split(r"`([^`]+)`", text)


def _section(node: Node) -> dict[str, Any]:
    happened = moments(node)
    listed = [moment for moment in happened if moment.kind != "checkpoint"]
    half = _MOST_MOMENTS // 2
    return {
        "node": node,
        "cwd": node.journal.start.get("cwd"),
        "charts": charts(node, happened),
        "checkpoints": len(happened) - len(listed),
        "moments": listed if len(listed) <= _MOST_MOMENTS else listed[:half] + listed[-half:],
        "moments_left_out": max(0, len(listed) - _MOST_MOMENTS),
        "memory": _memory_at_peak(node.journal),
        "loaders": list({(each["id"], each["rank"]): each for each in node.journal.all("loader")}.values())[:8],
        "files": node.journal.last("files"),
    }


def _memory_at_peak(journal: Journal) -> list[tuple[str, int, bool]]:
    """Rows of a name, its bytes, and whether it is a detail of the row above."""
    splits = journal.all("processes")
    peak = max(splits, key=lambda split: sum(split[part] for part in MEMORY_PARTS), default=None)
    rows = []
    for part, name in MEMORY_PARTS.items():
        if peak and peak[part]:
            rows.append((name, peak[part], False))
            if part == "workers_bytes":
                sizes = peak["each_worker_bytes"]
                rows += [(f"worker {number}", size, True) for number, size in enumerate(sizes, 1)]
    return rows

"""`elbowroom status`: lists runs, and shows one."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.live import Live
from rich.text import Text

from elbowroom.cli.status_view import list_lines, run_lines
from elbowroom.cli.terminal import console, line, show
from elbowroom.diagnosis.rescues import Rescue, find_rescues, may_be_rescued
from elbowroom.diagnosis.runs import explain_run
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.journal.abridged import MOST_IN_FULL, read_abridged, troubled
from elbowroom.journal.reader import Journal, read_journal
from elbowroom.journal.runs import StoredRun, find_run, home, list_runs
from elbowroom.report.follow import Follower
from elbowroom.report.gauges import gauges, growers
from elbowroom.report.state import Node, Overview, overview, read_nodes, skim

_REFRESH_S = 1.0
_REST_PER_WORK = 3
_REPEAT_IN_PIPE_S = 30.0


@dataclass(frozen=True)
class _Frame:
    """One run, as it is shown at one moment."""

    run: Overview
    nodes: list[Node]
    verdict: Verdict | None  # only once a node has ended badly or after a rescue, or lost data or a process

    def lines(self) -> list[Text]:
        return run_lines(self.run, self.nodes, self.verdict)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id or name (default: the latest live run)")
    parser.add_argument("--watch", action="store_true", help="keep showing the run until it ends")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one object a line")


def run(args: argparse.Namespace) -> int:
    stored = {each.id: each for each in (list_runs() if args.run is None else [find_run(args.run)])}
    skimmed = {each.id: read_nodes([skim(path) for path in each.paths], time.time()) for each in stored.values()}
    listed = [overview(run_id, nodes) for run_id, nodes in skimmed.items() if nodes]
    if not listed:
        if args.json:
            print(json.dumps({"runs": [], "run": None}))
        else:
            show([line(f"no runs are recorded in {home()}; start one with: elbowroom run -- COMMAND")])
        return 0
    chosen = stored[max(listed, key=lambda each: (each.state == "held", each.state == "running", each.started)).id]
    frame = _frame(chosen.id, read_abridged(chosen.paths))
    if args.watch:
        _watch(chosen, frame, as_json=args.json)
    elif args.json:
        print(json.dumps(_as_json(listed, frame), indent=2))
    elif args.run is None:
        show([*list_lines(listed, lambda run_id: _rescues(stored[run_id])), line(), *frame.lines()])
    else:
        show(frame.lines())
    return 0


def _rescues(stored: StoredRun) -> list[Rescue]:
    paths = stored.paths if len(stored.paths) <= MOST_IN_FULL else [stored.paths[0], *troubled(stored.paths)]
    return find_rescues([read_journal(path) for path in paths if may_be_rescued(path)])


def _frame(run_id: str, journals: list[Journal]) -> _Frame:
    nodes = read_nodes(journals, time.time())
    run = overview(run_id, nodes)
    is_troubled = run.may_hang or any(node.state in ("failed", "lost") or node.journal.damaged for node in nodes)
    is_live = any(node.is_live for node in nodes)
    has_verdict = is_troubled or (not is_live and bool(find_rescues(journals)))
    return _Frame(run, nodes, explain_run(journals, live=is_live) if has_verdict else None)


def _frames(stored: StoredRun, frame: _Frame) -> Iterator[_Frame]:
    """A frame a second, until the run has ended."""
    follower, worked_s = Follower(), time.process_time()
    yield frame
    while any(node.is_live for node in frame.nodes):
        # A thousand journals take a while, and this may be a login node.
        time.sleep(max(_REFRESH_S, (time.process_time() - worked_s) * _REST_PER_WORK))
        worked_s = time.process_time()
        journals = follower.journals(StoredRun(stored.id, stored.folder).paths)  # afresh: nodes join, and records move
        frame = _frame(frame.run.id, journals or [node.journal for node in frame.nodes])
        yield frame


def _watch(stored: StoredRun, frame: _Frame, *, as_json: bool) -> None:
    screen = console()
    if screen.is_terminal and not screen.is_dumb_terminal and not as_json:
        screen.soft_wrap = False  # redrawing has to know how many rows the last frame took
        with Live(console=screen, auto_refresh=False) as live:
            for each in _frames(stored, frame):
                live.update(Text("\n").join(each.lines()), refresh=True)
        return
    printed_at, printed_state = 0.0, None
    for each in _frames(stored, frame):
        if as_json:
            print(json.dumps(_as_json([each.run], each)))
        elif each.run.state_text != printed_state or time.monotonic() - printed_at >= _REPEAT_IN_PIPE_S:
            show([line(), *each.lines()] if printed_state else each.lines())
            printed_at, printed_state = time.monotonic(), each.run.state_text
        sys.stdout.flush()


def _as_json(listed: list[Overview], frame: _Frame) -> dict[str, Any]:
    nodes = [
        {
            "node": node.journal.start.get("node"),
            "rank": node.journal.start.get("rank"),
            "state": node.state,
            "resources": [asdict(gauge) for gauge in gauges(node)],
            "growers": [asdict(grower) for grower in growers(node)],
            "holds": [asdict(hold) for hold in node.holds],
            "checkpoint": node.journal.checkpoint,
            "damaged": node.journal.damaged,
        }
        for node in frame.nodes
    ]
    shown = _fields(frame.run) | {"nodes": nodes, "verdict": frame.verdict and frame.verdict.to_dict()}
    return {"runs": list(map(_fields, listed)), "run": shown}


def _fields(run: Overview) -> dict[str, Any]:
    return {name: value for name, value in asdict(run).items() if name != "may_hang"}  # the verdict says that

"""Where a run stands: running, held, or ended and how."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from elbowroom.journal import waits
from elbowroom.journal.liveness import is_live
from elbowroom.journal.padded import records_end
from elbowroom.journal.reader import Journal, parse_line
from elbowroom.journal.records import Record
from elbowroom.text import counted

State = Literal["held", "running", "failed", "lost", "ended", "finished"]
Outcome = Literal["waiting", "resumed", "failed", "ended"]

STATES: tuple[State, ...] = ("held", "running", "failed", "lost", "ended", "finished")  # a run takes its nodes' first
_WARNINGS = ("forecast", "memory_warning", "gpu_warning")
_TAIL_BYTES = 65536
_OVERDUE_S = 60  # a remedy at work stretches the wait a little


@dataclass(frozen=True)
class HoldSpan:
    """One hold, from its beginning to its outcome."""

    mount: str
    path: str
    began: float
    held_s: float
    wait_s: float | None
    outcome: Outcome


@dataclass(frozen=True)
class Node:
    """One supervisor's journal, as of `until`: now while it is live, or else its last record."""

    journal: Journal
    state: State
    until: float
    holds: list[HoldSpan]

    @property
    def is_live(self) -> bool:
        return self.state in ("held", "running")

    @property
    def began(self) -> float:
        return float(self.journal.start.get("t", self.until))

    @property
    def label(self) -> str:
        start = self.journal.start
        return str(start.get("node", "?")) + ("" if start.get("rank") is None else f", rank {start['rank']}")


@dataclass(frozen=True)
class Overview:
    """A run as a whole: one row of the list."""

    id: str
    name: str | None
    state: State
    started: float
    duration_s: float
    exit_code: int | None
    signal: str | None
    command: list[str]
    cwd: str | None
    node_count: int
    damaged_files: int = 0
    may_hang: bool = False

    @property
    def state_text(self) -> str:
        text = f"failed ({self.signal or f'exit {self.exit_code}'})" if self.state == "failed" else self.state
        text += ", but may hang after a kill" if self.may_hang else ""
        return f"{text}, {counted(self.damaged_files, 'file')} damaged" if self.damaged_files else text

    @property
    def command_text(self) -> str:
        return shlex.join(self.command)


def read_nodes(journals: Sequence[Journal], now: float) -> list[Node]:
    """The nodes, those in most trouble first. A journal that was cut off before its first record is left out."""

    def trouble(node: Node) -> tuple[object, ...]:
        was_short = any(node.journal.last(kind) for kind in ("failure", "oom_kill", "damaged"))
        was_warned = bool(node.holds) or any(node.journal.last(kind) for kind in _WARNINGS)
        rank = node.journal.start.get("rank") or 0
        return node.state != "held", not was_short, not was_warned, STATES.index(node.state), rank, node.began

    return sorted((_node(journal, now) for journal in journals if journal.records), key=trouble)


def _node(journal: Journal, now: float) -> Node:
    end = journal.exit
    # A job that ended after its journal was read is not lost: it was live as of these records.
    live = end is None and journal.path is not None and (is_live(journal.path) or bool(skim(journal.path).exit))
    until = max(now, journal.records[-1]["t"]) if live else (end or journal.records[-1])["t"]
    holds = [_span(wait, until, live) for wait in waits.read_waits(journal)]
    if live:
        is_held = any(hold.outcome == "waiting" for hold in holds)
        return Node(journal, "held" if is_held else "running", until, holds)
    return Node(journal, _final_state(journal), until, holds)


def _final_state(journal: Journal) -> State:
    end = journal.exit
    if end is None:
        return "ended" if journal.start.get("pooled") else "lost"  # Ray kills a worker along with its supervisor
    if end["code"] or end["signal"]:
        return "failed"
    return "finished" if end["code"] == 0 else "ended"


def _span(wait: waits.Wait, until: float, live: bool) -> HoldSpan:
    hold, end = wait.hold, wait.end
    began, wait_s = hold["t"], hold["wait_s"]
    outcome: Outcome
    if end and end["k"] == "resume":
        held_s, outcome = end["held_s"], "resumed"
    elif end:
        held_s, outcome = end["t"] - began, "failed" if end["k"] in ("failure", "give_up") else "ended"
    elif wait_s is not None and until > began + wait_s + _OVERDUE_S:
        held_s, outcome = wait_s, "ended"  # its last record was over the journal's budget
    else:
        held_s, outcome = until - began, "waiting" if live else "ended"
    return HoldSpan(hold["mount"], hold["path"], began, max(0, held_s), wait_s, outcome)


def overview(run_id: str, nodes: Sequence[Node]) -> Overview:
    first = min(nodes, key=lambda node: (not node.journal.start, node.began))
    deciding = min(nodes, key=lambda node: (STATES.index(node.state), node.until))
    start, end = first.journal.start, deciding.journal.exit
    return Overview(
        id=run_id,
        name=start.get("name"),
        state=deciding.state,
        started=first.began,
        duration_s=max(node.until for node in nodes) - first.began,
        exit_code=end["code"] if end else None,
        signal=end["signal"] if end else None,
        command=start.get("command", []),
        cwd=start.get("cwd"),
        node_count=len(nodes),
        damaged_files=len({file["path"] for node in nodes for file in node.journal.damaged}),
        may_hang=any(node.is_live and node.journal.may_hang for node in nodes),
    )


def skim(path: Path) -> Journal:
    """Just enough of a journal for `overview`, so that listing a hundred long runs does not parse them all."""
    try:
        with path.open("rb") as file:
            first = file.readline()
            file.seek(max(0, records_end(file) - _TAIL_BYTES))
            tail = [line for line in file if not line.isspace()]
            lines = [line for line in tail if b'"exit"' in line]
            if not lines and is_live(path):
                lines = _lines_on_waits_and_kills(file)
            lines += [line for line in tail if b'"damaged"' in line]
    except OSError:
        return Journal([], path)
    records: list[Record] = [r for r in map(parse_line, dict.fromkeys([first, *lines, *tail[-2:]])) if r]
    return Journal(sorted(records, key=lambda record: record["t"]), path)


def _lines_on_waits_and_kills(file: BinaryIO) -> list[bytes]:
    """The lines that say whether a live run is held, or has made no progress since a kill."""
    wait_markers = [f'"{kind}"'.encode() for kind in waits.KINDS]
    wanted, lines = re.compile(b"|".join([*wait_markers, b'"killed"'])), []
    file.seek(0)
    for line in file:
        if wanted.search(line):
            lines.append(line)
            if b'"killed"' in line:
                wanted = re.compile(b"|".join([*wait_markers, b'"killed"', b'"save"', b'"progress"']))
    return lines

"""What happened during a run, in words."""

from dataclasses import dataclass, replace
from typing import Literal

from elbowroom.journal.reader import Journal
from elbowroom.journal.records import Record, RemedyRecord
from elbowroom.limits.mounts import SHM
from elbowroom.report.state import HoldSpan, Node
from elbowroom.text import is_within, short_path
from elbowroom.units import format_duration, format_size

Kind = Literal["checkpoint", "warning", "hold", "remedy", "failure"]

_OUTCOMES = {"waiting": "still waiting", "resumed": "then resumed", "failed": "then gave up", "ended": "then it ended"}


@dataclass(frozen=True)
class Moment:
    """One thing that happened."""

    at: float
    kind: Kind
    text: str
    resource: str | None  # a mount point, "memory", or such as "GPU 0"
    detail: str = ""


def moments(node: Node) -> list[Moment]:
    cwd = node.journal.start.get("cwd")
    mounts = sorted({sample["mount"] for sample in node.journal.all("disk")}, key=len, reverse=True)
    undone = _undone_remedies(node.journal)
    found = [Moment(hold.began, "hold", _hold_text(hold, cwd), hold.mount) for hold in node.holds]
    if overflow := next((record for record in node.journal.all("overflow") if record["peak_bytes"]), None):
        found.append(Moment(overflow["t"], "remedy", f"memory began to overflow to {overflow['folder']}", "memory"))
    for record in node.journal.records:
        if id(record) not in undone and (moment := _moment_of(record, cwd, mounts)):
            found.append(moment)
    return sorted(found, key=lambda moment: moment.at)


def _hold_text(hold: HoldSpan, cwd: str | None) -> str:
    return f"held {short_path(hold.path, cwd)} for {format_duration(hold.held_s)}, {_OUTCOMES[hold.outcome]}"


def remedies_done(journal: Journal) -> list[RemedyRecord]:
    undone = _undone_remedies(journal)
    return [record for record in journal.all("remedy") if id(record) not in undone]


def _undone_remedies(journal: Journal) -> set[int]:
    """The ids of the records that a `remedy_failed` took back. A remedy is recorded before it is tried."""
    latest: dict[tuple[str, str], int] = {}
    undone = set()
    for record in journal.records:
        if record["k"] == "remedy":
            latest[record["action"], record["path"]] = id(record)
        elif record["k"] == "remedy_failed":
            undone.add(latest.get((record["action"], record["path"]), 0))
    return undone


def _moment_of(record: Record, cwd: str | None, mounts: list[str]) -> Moment | None:
    def mount_of(path: str) -> str | None:
        return next((point for point in mounts if is_within(path, point)), None)

    at = record["t"]
    if record["k"] == "save":
        text = f"saved {short_path(record['path'], cwd)}, {format_size(record['bytes'])}"
        return Moment(record["saved_at"], "checkpoint", text, record["mount"])
    if record["k"] == "forecast":
        return _warning(at, record["text"], record["mount"])
    if record["k"] == "memory_warning":
        return _warning(at, record["text"], "memory")
    if record["k"] == "gpu_warning":
        moment = _warning(at, record["text"], f"GPU {record['gpu']}")
        return replace(moment, kind="remedy") if record["level"] in ("rescued", "lasting") else moment
    if record["k"] == "remedy":
        return Moment(at, "remedy", record["text"], mount_of(record["path"]))
    if record["k"] == "remedy_failed":
        text = f"{record['action']} of {short_path(record['path'], cwd)} did not happen: {record['reason']}"
        return Moment(at, "warning", text, mount_of(record["path"]))
    if record["k"] == "runaway":
        text = f"{short_path(record['path'], cwd)} is being fed its own contents, and will not stop growing"
        return Moment(at, "warning", text, record["mount"])
    if record["k"] == "lift":
        return Moment(at, "remedy", f"{SHM} was too small, so what did not fit was kept in ordinary memory", SHM)
    if record["k"] == "failure":
        text = f"{record['call']} on {short_path(record['path'], cwd)} failed with {record['errno']}"
        return Moment(at, "failure", text, record["mount"])
    if record["k"] == "oom_kill":
        victim = {"job": "the job", "worker": "a loader worker"}.get(record["victim"] or "process", "a process")
        return Moment(at, "failure", f"the kernel killed {victim} for lack of memory", "memory")
    return None


def _warning(at: float, text: str, resource: str) -> Moment:
    first, *rest = (line.strip() for line in text.split("\n"))
    return Moment(at, "warning", first, resource, "; ".join(rest))

"""When, in which rank and of what one node failed, so that nodes can be compared."""

import signal
from dataclasses import dataclass, replace
from typing import Literal

from elbowroom.diagnosis.cause import find_cause, unrecovered_in_pool
from elbowroom.diagnosis.disk import WINDING_DOWN_S, fatal_shortage
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.journal import give_up_reasons
from elbowroom.journal.liveness import seen_at
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import ExceptionRecord, MissedRecord, OomKillRecord, PeerLostRecord

# `stopped`: by a signal from outside. `follower`: it lost a peer. `unexplained`: it ended, or vanished, without a word.
Kind = Literal["short", "crashed", "unexplained", "stopped", "follower"]

_UNRECORDED_S = 360.0  # even an unchanged sample is recorded every five minutes
_ECHOES = ("ChildFailedError", "SignalException", "CalledProcessError", "ProcessExitedException")  # a launcher's
_STOPS = ("SIGTERM", "SIGINT", "SIGHUP")
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")  # not SIGABRT, which is how NCCL's watchdog ends a waiting rank


@dataclass(frozen=True)
class Fault:
    """How one node failed."""

    journal: Journal
    verdict: Verdict
    kind: Kind
    at: float  # when the trouble began, by that node's clock
    rank: int | None
    what: str = ""  # for all but `short`: "died of ValueError"
    timed_out: bool = False

    @property
    def node(self) -> str | None:
        return self.journal.start.get("node")

    @property
    def place(self) -> str:
        return (self.node or "a node") + ("" if self.rank is None else f", rank {self.rank}")


def ended_at(journal: Journal) -> float:
    """The time of the exit or, for a journal that just stops, of its last sign of life."""
    if journal.exit or not journal.records:
        return journal.exit["t"] if journal.exit else 0.0
    last, touched = journal.records[-1]["t"], seen_at(journal.path) if journal.path else 0
    return float(touched if last < touched < last + _UNRECORDED_S else last)  # a later one is a copy's


def stopped_at(journal: Journal) -> float | None:
    """When the signal came that told the job to end."""
    told = [r["t"] for r in journal.all("give_up") if r["reason"] in give_up_reasons.TOLD_TO_END]
    if told and ended_at(journal) - told[-1] < _UNRECORDED_S:
        return float(told[-1])
    return ended_at(journal) if _stop_signal(journal) else None


def _stop_signal(journal: Journal) -> str | None:
    """The signal that told the job to end. Slurm signals processes one by one, so a shell may pass it on as 143."""
    end = journal.exit
    passed_on = "SIGTERM" if end and end["code"] == 128 + signal.SIGTERM else None
    names = (*end.get("signals", ()), end["signal"], passed_on) if end else ()
    return next((name for name in names if name in _STOPS), None)


def rank_of(journal: Journal, pid: int | None) -> int | None:
    records = (journal.last("rank", pid=pid), journal.last("collectives", pid=pid), journal.last("exception", pid=pid))
    ranks = [record["rank"] for record in records if pid and record and record["rank"] is not None]
    return ranks[0] if ranks else journal.start.get("rank")


def find_fault(journal: Journal) -> Fault:
    """How a node failed. A journal without an exit is taken to have stopped for good."""
    verdict, end_t = find_cause(journal, live=False), ended_at(journal)
    fault = Fault(journal, verdict, "unexplained", end_t, journal.start.get("rank"))
    lost = [record for record in journal.all("peer_lost") if end_t - record["t"] < WINDING_DOWN_S]
    crashes, exits = _own_crashes(journal, lost, end_t), _own_exits(journal, lost)
    if verdict.cause != "none":
        return _ran_short(fault, [*(rank_of(journal, each["pid"]) for each in crashes), *(rank for rank, _ in exits)])
    told_at = stopped_at(journal)
    if told_at is not None and all(told_at <= record["t"] for record in (*crashes, *lost)):
        name = _stop_signal(journal) or "SIGTERM"
        return replace(fault, kind="stopped", at=told_at, what=f"was told to end by {name}")
    if crashes:
        rank, what = rank_of(journal, crashes[0]["pid"]), f"died of {crashes[0]['name']}"
        return replace(fault, kind="crashed", at=crashes[0]["t"], rank=rank, what=what)
    for rank, code in exits:
        if not (lost and code in (-6, -9)):  # torchrun kills the ranks that do not end when told to
            return _ended(replace(fault, rank=rank, at=min([end_t, *(each["t"] for each in lost)])), code)
    if lost:
        return _followed(fault, lost[0])
    if not journal.exit:
        return replace(fault, what="vanished: its record stops before the job's end")
    return _ended(fault, journal.exit["signal"] or journal.exit["code"])


def _own_crashes(journal: Journal, lost: list[PeerLostRecord], end_t: float) -> list[ExceptionRecord]:
    """The last exceptions, but for a launcher's and those of processes that had lost a peer."""
    followers = {record["pid"] for record in lost}
    recent = [record for record in journal.all("exception") if end_t - record["t"] < WINDING_DOWN_S]
    return [record for record in recent if record["pid"] not in followers and record["name"] not in _ECHOES]


def _own_exits(journal: Journal, lost: list[PeerLostRecord]) -> list[tuple[int, int]]:
    """The rank and the exit code of each process that neither lost a peer nor was ended by its launcher."""
    summary, followers = journal.last("rank_exits"), {record["rank"] for record in lost}
    exits = summary["exits"] if summary else []
    return [(rank, code) for rank, code in exits if code != -signal.SIGTERM and rank not in followers]


def _ran_short(fault: Fault, failed_ranks: list[int | None]) -> Fault:
    at, pid = _onset(fault.journal, fault.verdict, fault.at)
    ranks = [rank_of(fault.journal, pid) if pid else None, *failed_ranks, fault.rank, fault.verdict.rank]
    return replace(fault, kind="short", at=at, rank=next((rank for rank in ranks if rank is not None), None))


def _followed(fault: Fault, loss: PeerLostRecord) -> Fault:
    what = "timed out waiting for another rank" if loss["timed_out"] else "lost its connection to another rank"
    rank = rank_of(fault.journal, loss["pid"])
    return replace(fault, kind="follower", at=loss["t"], rank=rank, what=what, timed_out=loss["timed_out"])


def _ended(fault: Fault, status: int | str | None) -> Fault:
    if isinstance(status, int) and status < 0:
        status = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    what = f"exited with {status}" if isinstance(status, int) else f"was ended by {status}"
    return replace(fault, kind="crashed" if status in _CRASHES else "unexplained", what=what)


def _onset(journal: Journal, verdict: Verdict, end_t: float) -> tuple[float, int | None]:
    """The time and the process of the record on which a verdict rests."""
    shortage = fatal_shortage(journal)
    record = shortage.record if shortage else unrecovered_in_pool(journal)
    if record and record["path"] == verdict.path:
        return record["t"] - (record["held_s"] if record["k"] == "failure" else 0), record["pid"]
    crashes = [r for r in journal.all("exception") if r["verdict"] and r["verdict"]["cause"] == verdict.cause]
    kills = journal.all("oom_kill") if verdict.cause == "memory" else []
    missed = journal.all("missed", path=verdict.path)
    records: list[OomKillRecord | ExceptionRecord | MissedRecord] = [*kills, *crashes, *missed]
    recent = [record for record in records if end_t - record["t"] < WINDING_DOWN_S] or records[-1:]
    if not recent:
        return (end_t if journal.exit else journal.records[-1]["t"]), None
    first = min(recent, key=lambda record: record["t"])
    # A loader's worker has no rank on record, but the rank that misses it has.
    is_known = first["k"] != "oom_kill" or any(journal.last(kind, pid=first["pid"]) for kind in ("rank", "collectives"))
    return first["t"], first["pid"] if is_known else None

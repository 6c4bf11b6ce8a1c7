"""The verdict on a run, from its journals: the node and rank that failed first, and why."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from elbowroom.diagnosis.cause import find_cause, has_failed, unrecovered_in_pool
from elbowroom.diagnosis.damage import with_damage
from elbowroom.diagnosis.disk import WINDING_DOWN_S, Shortage, explain_shortage
from elbowroom.diagnosis.faults import Fault, ended_at, find_fault, rank_of
from elbowroom.diagnosis.previous import kept_copy_lines
from elbowroom.diagnosis.rescues import with_rescues
from elbowroom.diagnosis.time_limit import with_time_limit
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.journal.liveness import SILENT_S, is_live
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import HoldRecord
from elbowroom.journal.waits import read_waits
from elbowroom.text import counted, short_path
from elbowroom.units import format_duration

# Nodes' clocks differ a little, so within these seconds the fault with more to show for itself counts as earlier.
_HANDICAP_S = {"short": -2.0, "crashed": 0.0, "unexplained": 3.0, "stopped": 3.0}
# How long after a peer missed it a node may record its own end: torchrun gives the remaining ranks 30 s.
_GRACE_S = {"short": 35.0, "crashed": 35.0, "unexplained": 35.0, "stopped": 2.0}
_SHORTEST_STALL_S = 1.0
_NAMED = 3


def explain_run(journals: Sequence[Journal], *, live: bool) -> Verdict:
    """The verdict on a run. `live` says that some of its supervisors may still be at work."""
    verdict = explain_end(journals, live=live)
    is_failure = verdict.cause != "none" or any(has_failed(each) or not (each.exit or live) for each in journals)
    return with_rescues(with_damage(verdict, journals, has_failed=is_failure), journals)


def explain_end(journals: Sequence[Journal], *, live: bool) -> Verdict:
    """The verdict without the rescues and the files that lost data, which a supervisor names itself as it ends."""
    journals = [journal for journal in journals if journal.records] or [Journal([])]
    running = [journal for journal in journals if live and not journal.exit and _may_run(journal, len(journals))]
    faults = list(_faults(journals, running))
    if not faults:
        return _untroubled(journals, running)
    verdict = _troubled(faults, journals, running)
    kept = kept_copy_lines([journal for journal in journals if all(journal is not other for other in running)])
    return replace(verdict, evidence=[*verdict.evidence, *kept])


def _troubled(faults: Sequence[Fault], journals: Sequence[Journal], running: Sequence[Journal]) -> Verdict:
    first = _first_fault(faults, running)
    if timed_out := with_time_limit(first, journals):
        return _placed(timed_out, first.journal, first.rank) if len(journals) == 1 or timed_out.path else timed_out
    others = [fault for fault in faults if fault.journal is not first.journal]
    if first.kind == "follower":
        verdict = _of_a_missing_peer(first, others, len(running))
    elif len(journals) > 1 or first.journal.last("collectives") or first.journal.last("rank_exits"):
        verdict = _of_several_ranks(first, others)
    else:
        verdict = first.verdict
    return _placed(verdict, first.journal, first.rank)


def _faults(journals: Sequence[Journal], running: Sequence[Journal]) -> Iterator[Fault]:
    still = set(map(id, running))
    for journal in journals:
        if has_failed(journal) or unrecovered_in_pool(journal) or not (journal.exit or id(journal) in still):
            fault = find_fault(journal)
            # Ray kills a worker that it has no more use for, and the supervisor with it.
            if journal.exit or fault.kind == "short" or not journal.start.get("pooled"):
                yield fault


def _untroubled(journals: Sequence[Journal], running: Sequence[Journal]) -> Verdict:
    candidates = running or journals
    journal = max(candidates, key=lambda each: (each.may_hang, bool(each.last("hold") or each.last("failure"))))
    verdict = find_cause(journal, live=bool(running))
    if journal.start.get("pooled") and not running:
        summary = "the workers have ended, and no shortage was seen; a task's own exception is only in Ray's log"
        return replace(verdict, confidence="unknown", summary=summary)
    return verdict if len(journals) > 1 else _placed(verdict, journal, journal.start.get("rank"))


def _may_run(journal: Journal, count: int) -> bool:
    return count == 1 or journal.path is None or is_live(journal.path)


def _placed(verdict: Verdict, journal: Journal, rank: int | None) -> Verdict:
    return replace(verdict, node=journal.start.get("node"), rank=rank)


def _first_fault(faults: Sequence[Fault], running: Sequence[Journal]) -> Fault:
    """The fault that the others follow from. It is a `follower` when the peer that they lost has left no trace."""
    earliest = min(faults, key=lambda fault: fault.at)
    missed = min((fault for fault in faults if fault.kind == "follower"), key=lambda fault: fault.at, default=None)
    own = [fault for fault in faults if fault.kind != "follower"]
    if missed:
        own = [fault for fault in (*own, *_dying(running, missed)) if fault.at < missed.at + _GRACE_S[fault.kind]]
    # A rank that was held can outlive the peers that timed out on it, or get its room and then die of losing them.
    if earliest.timed_out or (earliest.kind == "unexplained" and len(faults) + len(running) > 1):
        others = [*running, *(fault.journal for fault in faults if fault.kind != "short")]
        own += [stall for journal in others if (stall := _stall(journal, earliest))]
    return min(own, key=lambda fault: fault.at + _HANDICAP_S[fault.kind], default=missed or earliest)


def _dying(running: Sequence[Journal], missed: Fault) -> Iterator[Fault]:
    """Nodes that have not recorded their end: they are winding down, or were killed too recently to count as gone."""
    for journal in running:
        recent = [r for kind in ("exception", "oom_kill", "rank_exits") for r in journal.all(kind)[-1:]]
        if any(record["t"] > missed.at - WINDING_DOWN_S for record in recent):
            if (fault := find_fault(journal)).kind != "follower":
                yield fault
        elif _is_silent(journal):
            yield find_fault(journal)


def _is_silent(journal: Journal) -> bool:
    if not journal.path or time.time() - ended_at(journal) <= SILENT_S:
        return False
    return not is_live(journal.path, silent_s=SILENT_S)


def _stall(journal: Journal, victim: Fault) -> Fault | None:
    hold = _hold_at(journal, victim.at)
    if not hold or (journal is victim.journal and not victim.timed_out):
        return None
    verdict = explain_shortage(journal, Shortage(hold, is_certain=victim.timed_out))
    path, held = short_path(hold["path"], journal.start.get("cwd")), format_duration(victim.at - hold["t"])
    stalled = f"{hold['call']} on {path} had been waiting for room for {held} when {victim.place} {victim.what}"
    verdict = replace(verdict, evidence=[stalled, *verdict.evidence[1:]])
    return Fault(journal, verdict, "short", hold["t"], rank_of(journal, hold["pid"]))


def _hold_at(journal: Journal, at: float) -> HoldRecord | None:
    holds = (wait.hold for wait in reversed(read_waits(journal)) if wait.was_open_at(at))
    return next((hold for hold in holds if hold["t"] < at - _SHORTEST_STALL_S), None)


def _of_a_missing_peer(first: Fault, others: Sequence[Fault], running_count: int) -> Verdict:
    summary = f"{first.place} {first.what}, and no record shows what became of that one"
    evidence = []
    if rest := [fault for fault in others if fault.kind != "follower"]:
        evidence.append(f"not waiting for a peer: {_some(rest)}")
    if running_count:
        evidence.append(f"{counted(running_count, 'node')} may still be running; ask again in a minute")
    return Verdict(cause="none", confidence="unknown", summary=summary, evidence=evidence)


def _of_several_ranks(first: Fault, others: Sequence[Fault]) -> Verdict:
    """The first fault's verdict, with where it was and what became of the other nodes."""
    verdict = first.verdict
    if first.kind == "short":
        summary = f"{first.place} failed first: {verdict.summary}"
    elif verdict.confidence != "unknown":  # what memory has to say of a SIGKILL
        summary = f"{first.place} failed first. {verdict.summary}"
    else:
        summary = f"{first.place} failed first: it {first.what}, and no shortage was seen to cause that"
    evidence, also_possible = list(verdict.evidence), list(verdict.also_possible)
    if short := [fault for fault in others if fault.kind == "short"]:
        causes = list(dict.fromkeys(fault.verdict.cause for fault in short))
        evidence.append(f"{_some(short)} ran short too ({', '.join(causes)})")
        also_possible += [cause for cause in causes if cause not in (verdict.cause, *also_possible)]
    if followers := [fault for fault in others if fault.kind == "follower"]:
        evidence.append(f"{_some(followers)} only lost a peer, which is a consequence")
    if rest := [fault for fault in others if fault.kind not in ("short", "follower")]:
        evidence.append(f"{_some(rest)} ended with it or after it, with no shortage")
    return replace(verdict, summary=summary, evidence=evidence, also_possible=also_possible)


def _some(faults: Sequence[Fault]) -> str:
    named = sorted(faults, key=lambda fault: (fault.at, fault.place))[:_NAMED]
    names = [f"{fault.node}" + ("" if fault.rank is None else f" (rank {fault.rank})") for fault in named]
    return ", ".join(names) + (f" and {len(faults) - _NAMED:,} more" if len(faults) > _NAMED else "")

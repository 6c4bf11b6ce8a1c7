"""Tells a job that Slurm ended for its time limit from one that ran short, which can look just the same."""

from collections.abc import Sequence
from dataclasses import replace

from elbowroom.diagnosis.disk import fatal_shortage
from elbowroom.diagnosis.faults import Fault, ended_at, stopped_at
from elbowroom.diagnosis.memory import ended_by_sigkill
from elbowroom.diagnosis.verdict import Confidence, Verdict
from elbowroom.journal.reader import Journal
from elbowroom.text import short_path

_EARLY_S = 10.0  # clocks differ, and a heartbeat may be this old
_LATE_S = 180.0  # the controller looks every 30 s, and KILL comes 30 s after TERM unless a site allows more


def with_time_limit(fault: Fault, journals: Sequence[Journal]) -> Verdict | None:
    """The verdict if the time limit is what ended the run, of which `fault` came first."""
    journal = fault.journal
    told_at = stopped_at(journal)
    if told_at is None and journal.exit and not ended_by_sigkill(journal):
        return None
    at = told_at or ended_at(journal)
    confidence = _was_time_up(journals, at)
    if not confidence:
        return None
    if fault.at < at - 1:  # the trouble began before the time was up
        if fault.kind == "short" and _was_waiting(journal, at):
            note = "it was still waiting when Slurm's time limit ended it"
            return replace(fault.verdict, evidence=[*fault.verdict.evidence, note])
        if fault.kind == "crashed" or (fault.kind == "short" and fault.verdict.confidence == "certain"):
            return None
    return Verdict(
        cause="none",
        confidence=confidence,
        summary="Slurm ended the job at its time limit; it did not run out of room",
        evidence=_files_at_the_end(journal, at, is_only_node=len(journals) == 1),
        fixes=["ask for more time (sbatch --time), or resume from the newest checkpoint in another job"],
    )


def _was_time_up(journals: Sequence[Journal], at: float) -> Confidence | None:
    """Certain if Slurm said so, and likely if the job ended about when its time did."""
    answers = sorted((record for each in journals for record in each.all("slurm")), key=lambda record: record["t"])
    if any(record.get("timed_out") and record["t"] - at < _LATE_S for record in answers):
        return "certain"
    ends_at = answers[-1]["ends_at"] if answers else None
    return "likely" if ends_at and -_EARLY_S < at - ends_at < _LATE_S else None


def _was_waiting(journal: Journal, at: float) -> bool:
    shortage = fatal_shortage(journal)
    return shortage is not None and (shortage.record["k"] == "hold" or shortage.record["t"] >= at - 1)


def _files_at_the_end(journal: Journal, at: float, *, is_only_node: bool) -> list[str]:
    cwd, failure, lines = journal.start.get("cwd"), journal.last("failure"), []
    if failure and failure["t"] >= at:
        lines.append(f"as it was ending, {short_path(failure['path'], cwd)} got {failure['errno']}: do not load it")
    if journal.checkpoint and is_only_node:  # of several nodes, each knows only its own part
        lines.append(f"newest whole checkpoint: {short_path(journal.checkpoint, cwd)}")
    return lines

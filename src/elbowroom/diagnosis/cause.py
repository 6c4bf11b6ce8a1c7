"""What ran short under one supervisor, going by its journal alone."""

from dataclasses import replace

from elbowroom.diagnosis.disk import Shortage, explain_missed_file, explain_shortage, fatal_shortage
from elbowroom.diagnosis.gpu import explain_gpu
from elbowroom.diagnosis.memory import explain_memory
from elbowroom.diagnosis.verdict import Confidence, Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import FailureRecord
from elbowroom.journal.waits import read_waits

_MAY_HANG = "the job has not ended, and may hang if its other processes wait for the killed one's work"


def has_failed(journal: Journal) -> bool:
    return bool(journal.exit and (journal.exit["code"] or journal.exit["signal"]))


def unrecovered_in_pool(journal: Journal) -> FailureRecord | None:
    return journal.last("failure") if journal.start.get("pooled") and not journal.last("recovered") else None


def find_cause(journal: Journal, *, live: bool) -> Verdict:
    # A pool hands a task's error to its caller and keeps the worker, whose end then comes much later, if at all.
    if (failure := unrecovered_in_pool(journal)) and not (has_failed(journal) and fatal_shortage(journal)):
        return explain_shortage(journal, Shortage(failure, is_certain=False))
    end = journal.exit
    if end and not has_failed(journal):
        return _no_shortage(journal, "the job succeeded" if end["code"] == 0 else "the guard has ended")
    if live and not end:
        killed = explain_memory(journal, live=True) if journal.may_hang else None
        if killed:
            return replace(killed, evidence=[_MAY_HANG, *killed.evidence])
        return _no_shortage(journal, "the job is still running")
    memory = explain_memory(journal, live=live)
    shortage = fatal_shortage(journal)
    was_oom_killed = memory and memory.cause == "memory" and not (shortage and shortage.is_certain)
    if shortage and not was_oom_killed:
        return explain_shortage(journal, shortage)
    if verdict := explain_missed_file(journal) or memory:
        return explain_gpu(journal, verdict)
    for exception in reversed(journal.all("exception")):
        if exception["verdict"] and (not end or end["t"] - exception["t"] < 120):
            return explain_gpu(journal, Verdict(**exception["verdict"]))
    if not end:
        return _no_shortage(journal, "the record stops before the job's end, with no shortage in sight", "unknown")
    if end["signal"] == "SIGXFSZ":
        summary = "the job was ended by SIGXFSZ: a file outgrew `ulimit -f`"
        return Verdict(cause="file-size", confidence="certain", summary=summary, fixes=["raise `ulimit -f`"])
    how = f"was ended by {end['signal']}" if end["signal"] else f"exited with {end['code']}"
    return _no_shortage(journal, f"the job {how}, and no shortage was seen to cause that", "unknown")


def _no_shortage(journal: Journal, summary: str, confidence: Confidence = "certain") -> Verdict:
    evidence = []
    if failure := journal.last("failure"):
        evidence.append(f"it went on after {failure['errno']} from {failure['call']} on {failure['path']}")
    if waits := [wait for wait in read_waits(journal) if not wait.was_resumed]:  # the others were rescues
        still = [wait for wait in waits if not wait.end]
        evidence.append(
            f"it {'is waiting' if still else 'had waited'} for room on {(still or waits)[-1].hold['mount']}"
        )
    return Verdict(cause="none", confidence=confidence, summary=summary, evidence=evidence)

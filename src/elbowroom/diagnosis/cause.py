"""What ran short under one supervisor, going by its journal alone."""

from dataclasses import replace

from elbowroom.diagnosis.disk import WINDING_DOWN_S, Shortage, explain_missed_file, explain_shortage, fatal_shortage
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
    """The failed call of a pool's worker. A pool hands a task's error to its caller and keeps the worker alive."""
    return journal.last("failure") if journal.start.get("pooled") and not journal.last("recovered") else None


def find_cause(journal: Journal, *, live: bool) -> Verdict:
    failure = unrecovered_in_pool(journal)
    if failure and not (has_failed(journal) and fatal_shortage(journal)):
        return explain_shortage(journal, Shortage(failure, is_certain=False))
    end = journal.exit
    if end and not has_failed(journal):
        return _no_shortage(journal, "the job succeeded" if end["code"] == 0 else "the guard has ended")
    if live and not end:
        return _explain_running(journal)
    return _measured_cause(journal, live=live) or _raised_cause(journal) or _explain_exit(journal)


def _explain_running(journal: Journal) -> Verdict:
    killed = explain_memory(journal, live=True) if journal.may_hang else None
    if killed:
        return replace(killed, evidence=[_MAY_HANG, *killed.evidence])
    return _no_shortage(journal, "the job is still running")


def _measured_cause(journal: Journal, *, live: bool) -> Verdict | None:
    """A shortage of room or of memory. Where there were both, room comes first only if it is certain."""
    memory, shortage = explain_memory(journal, live=live), fatal_shortage(journal)
    lacked_ram = memory is not None and memory.cause == "memory"
    if shortage and (shortage.is_certain or not lacked_ram):
        return explain_shortage(journal, shortage)
    verdict = explain_missed_file(journal) or memory
    return explain_gpu(journal, verdict) if verdict else None


def _raised_cause(journal: Journal) -> Verdict | None:
    """What the log rules made of the job's last exceptions."""
    end = journal.exit
    for exception in reversed(journal.all("exception")):
        if exception["verdict"] and (not end or end["t"] - exception["t"] < WINDING_DOWN_S):
            return explain_gpu(journal, Verdict(**exception["verdict"]))
    return None


def _explain_exit(journal: Journal) -> Verdict:
    end = journal.exit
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

"""The verdict on logs in which no rule found a fatal shortage: did the job fail, finish or just stop?"""

import re
from collections.abc import Sequence

from elbowroom.diagnosis.logs.findings import Finding
from elbowroom.diagnosis.logs.lines import Line, level_of
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.progress import is_bug
from elbowroom.diagnosis.logs.quotations import is_quoted
from elbowroom.diagnosis.verdict import Confidence, Verdict

_RAISED = re.compile(
    r"Error: |Exception: |Segmentation fault|DUE TO [A-Z]|KeyboardInterrupt|panicked at|Check failed|TERM_[A-Z]"
    r"|job killed|collective operation timeout"
)
_ENDED = re.compile(
    r"\w(?:Error|Exception)\b|Aborted|Killed|core dumped|Illegal instruction|CANCELLED|Assertion|SIG[A-Z]{3}"
)
_COMPLAINED = re.compile(
    r"\b(?:ERROR|FATAL|FAILED|Error|Fatal|[Ff]ailed)\b(?! ?[:=] ?\d| rate)|\b(?:error|fatal|panic):(?! ?\d)"
    r"|[Ee]xit(?:ed with)? ?(?:code|status)\W{1,3}[1-9]"
)
_CLASS_NAME = re.compile(r"(?m)^(?:[a-z_]\w{0,40}\.){1,8}[A-Z][a-z]\w{1,60}: ")  # an exception by any other name
_END_LENGTH = 4000  # the vaguer words mean a failure only near the end
_RELAYS = re.compile(r"ChildFailedError|CalledProcessError|\b(?:0|no) (?:error|fail)")  # they say nothing of their own
_STOPPED = re.compile(r"KeyboardInterrupt|TERM_OWNER|CANCELLED|PREEMPTION")
_TIME_LIMIT = re.compile(r"DUE TO TIME LIMIT|TERM_RUNLIMIT|job killed: walltime")


def _last_error(log: Log) -> int | None:
    near_the_end = max(len(log.original.rstrip()) - _END_LENGTH, 0)
    for words, start in ((_RAISED, 0), *((vaguer, near_the_end) for vaguer in (_ENDED, _COMPLAINED, _CLASS_NAME))):
        for match in reversed(list(words.finditer(log.original, start))[-50:]):
            line = log.line_at(match.start())
            is_aside = _RELAYS.search(line.text) or level_of(line) in ("warning", "info")
            if not is_aside and not is_quoted(log, line, match.start()):
                return match.start()
    return None


def no_shortage(logs: Sequence[Log], findings: list[Finding]) -> Verdict:
    look_alikes = [each for each in findings if each.cause == "none" and not each.survived]
    if look_alikes:  # whose real reason is known
        first = look_alikes[0]
        quotes = dict.fromkeys(log.quote(at) for log, at in [*first.clues[:1], (first.log, first.position)])
        return Verdict(cause="none", confidence="likely", summary=first.says, evidence=[*quotes], fixes=[*first.fixes])
    survived = [finding for finding in findings if finding.cause != "none"]
    evidence = [f"{finding.log.quote(finding.position)} (The job went on after this.)" for finding in survived[-1:]]
    on_shortages = "The shortage that is mentioned below did not end it." if survived else "The log shows no shortage."
    for log in logs:
        if (position := _fatal_error(log, survived)) is not None:
            confidence, summary = _failure(log.line_at(position), on_shortages)
            return _verdict(confidence, summary, [*evidence, log.quote(position)])
    if any(log.progress.has_finished() for log in logs):
        return _verdict("likely", f"The job finished. {on_shortages}", evidence)
    if not survived:
        summary = "No shortage and no error were found. If the job just stopped, see the scheduler's log or `dmesg -T`."
        return _verdict("unknown", summary, [])
    last = survived[-1]
    if last.is_warning and not last.log.original[last.line.end :].strip():
        summary = "The log ends on the warning below, with no error. If the job just stopped, that may be why."
        return _verdict("unknown", summary, [last.log.quote(last.position)])
    summary = "The job went on after the shortage that is mentioned below, and the log shows no failure."
    return _verdict("likely", summary, evidence)


def _fatal_error(log: Log, survived: list[Finding]) -> int | None:
    """The position of the last error, unless the job got over it."""
    position = _last_error(log)
    if position is None:
        return None
    line = log.line_at(position)
    if any(each.log is log and each.line == line for each in survived):
        return None
    return None if not log.cells and log.progress.recovered_from(line) else position


def _failure(line: Line, on_shortages: str) -> tuple[Confidence, str]:
    if _TIME_LIMIT.search(line.text):
        return "likely", f"The scheduler ended the job at its time limit. {on_shortages}"
    if _STOPPED.search(line.text):
        return "likely", f"The job was interrupted or cancelled. {on_shortages}"
    failed = "The job failed, and the cause is unknown. Its last error, below,"
    if is_bug(line):
        return "likely", f"{failed} does not look like a shortage."
    return "unknown", f"{failed} is no known sign of a shortage."


def _verdict(confidence: Confidence, summary: str, evidence: list[str]) -> Verdict:
    return Verdict(cause="none", confidence=confidence, summary=summary, evidence=evidence)

"""The verdict on logs in which no rule found a fatal shortage: did the job fail, finish or just stop?"""

import re
from collections.abc import Sequence

from elbowroom.diagnosis.logs.findings import Finding
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.progress import Progress, is_bug, level_of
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


def _is_last_word(finding: Finding) -> bool:
    return finding.is_warning and not finding.log.original[finding.line.end :].strip()


def no_shortage(logs: Sequence[Log], findings: list[Finding]) -> Verdict:
    for each in findings:
        if each.cause == "none" and not each.survived:  # a look-alike, whose real reason is known
            quotes = dict.fromkeys(log.quote(at) for log, at in [*each.clues[:1], (each.log, each.position)])
            return Verdict(
                cause="none", confidence="likely", summary=each.says, evidence=[*quotes], fixes=[*each.fixes]
            )
    survived = [finding for finding in findings if finding.cause != "none"]
    evidence = [f"{finding.log.quote(finding.position)} (The job went on after this.)" for finding in survived[-1:]]
    found = "The shortage that is mentioned below did not end it" if survived else "The log shows no shortage"
    confidence: Confidence
    for log in logs:
        if (position := _last_error(log)) is None:
            continue
        line = log.line_at(position)
        is_survived = any(each.log is log and each.line == line for each in survived)
        if is_survived or (not log.cells and Progress(log).recovered_from(line)):
            continue
        if _TIME_LIMIT.search(line.text):
            confidence, summary = "likely", f"The scheduler ended the job at its time limit. {found}."
        elif _STOPPED.search(line.text):
            confidence, summary = "likely", f"The job was interrupted or cancelled. {found}."
        elif is_bug(line):
            confidence = "likely"
            summary = "The job failed, and the cause is unknown. Its last error, below, does not look like a shortage."
        else:
            confidence = "unknown"
            summary = "The job failed, and the cause is unknown. Its last error, below, is no known sign of a shortage."
        return Verdict(cause="none", confidence=confidence, summary=summary, evidence=[*evidence, log.quote(position)])
    if any(Progress(log).has_finished() for log in logs):
        confidence, summary = "likely", f"The job finished. {found}."
    elif survived and _is_last_word(survived[-1]):
        confidence, evidence = "unknown", [survived[-1].log.quote(survived[-1].position)]
        summary = "The log ends on the warning below, with no error. If the job just stopped, that may be why."
    elif survived:
        confidence, summary = (
            "likely",
            "The job went on after the shortage that is mentioned below, and the log shows no failure.",
        )
    else:
        confidence = "unknown"
        summary = "No shortage and no error were found. If the job just stopped, see the scheduler's log or `dmesg -T`."
    return Verdict(cause="none", confidence=confidence, summary=summary, evidence=evidence)

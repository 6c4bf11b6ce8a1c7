"""What elbowroom itself printed into a log: a verdict, or a hold that never ended."""

import re
from typing import get_args

from elbowroom.diagnosis import hold_wording
from elbowroom.diagnosis.logs.findings import Finding
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.rules.model import Strength
from elbowroom.diagnosis.verdict import Cause

_VERDICT = re.compile(r"verdict \(([a-z-]{1,20}), (certain|likely|unknown)\): ")
_HOLD = re.compile(r"elbowroom: [^\r\n]{0,600}?" + re.escape(hold_wording.WAITING))
_HELD_FOR: dict[str, Cause] = {
    f"elbowroom: {hold_wording.YOUR_QUOTA}": "quota",
    "elbowroom: /dev/shm ": "shm",
    f" {hold_wording.NO_INODES}": "inodes",
    f" {hold_wording.FILE_CAP}": "file-size",
}
_RESUMED = f"elbowroom: {hold_wording.RESUMED}"
_STRENGTHS: dict[str, Strength] = {"certain": "proof", "likely": "sign", "unknown": "guess"}
_CAUSES: dict[str, Cause] = {cause: cause for cause in get_args(Cause) if cause != "none"}


def own_findings(log: Log) -> list[Finding]:
    findings = []
    if verdicts := [match for match in _VERDICT.finditer(log.original) if match[1] in _CAUSES]:
        match = verdicts[-1]
        line = log.line_at(match.end())
        finding = Finding(log, match.start(), line, _CAUSES[match[1]], _STRENGTHS[match[2]], tag="own-verdict")
        finding.says = log.original[match.end() : line.end].strip()
        finding.survived = log.progress.went_on(line)  # it was on an earlier attempt
        findings.append(finding)
    if holds := list(_HOLD.finditer(log.original)):
        hold = holds[-1]
        cause: Cause = next((named for words, named in _HELD_FOR.items() if words in hold[0]), "disk")
        finding = Finding(log, hold.start(), log.line_at(hold.start()), cause, "sign", tag="own-hold")
        finding.says = "elbowroom held a write for lack of room, and the log does not show it resuming."
        finding.survived = _RESUMED in log.original[hold.end() :]
        findings.append(finding)
    return findings

"""Picks the first real failure among the findings, and says how sure that is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from elbowroom.diagnosis.logs import gpu
from elbowroom.diagnosis.logs.findings import Finding, find_all, has_a_match
from elbowroom.diagnosis.logs.location import folder_named_by, mount_of, node_and_rank, path_of
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.no_shortage import no_shortage
from elbowroom.diagnosis.logs.own_lines import own_findings
from elbowroom.diagnosis.logs.runs import split_runs
from elbowroom.diagnosis.logs.wording import Wording
from elbowroom.diagnosis.verdict import Cause, Confidence, Pattern, Verdict

_WEAKNESS = {"proof": 0, "sign": 1, "symptom": 2, "warning": 3, "guess": 4}
_FULL: tuple[Cause, ...] = ("disk", "quota", "inodes")
_CUT_FILES: tuple[Cause, ...] = (*_FULL, "file-size")
_NAMELESS = ("some-memory", "any-device")  # memory ran out, and the wording does not say whose
_MOST_QUOTES = 3
_MOST_RUNS = 20  # earlier ones that are searched for a death
_TOLD_DEATHS = 2
_TIME = re.compile(r"(\d{4})-(\d\d)-(\d\d)[ T](\d\d):(\d\d):(\d\d)")


def _standing(finding: Finding) -> int:
    """The rank of a finding. Lower goes first, and only among equals does the order in time decide."""
    if finding.tag == "own-verdict" and finding.strength == "proof":
        return 0  # it was made from measurements
    if finding.strength == "guess":
        return 5
    if finding.is_warning:
        return 4 if finding.strength == "warning" else 3
    return 2 if finding.strength == "symptom" else 1


def _time_of(finding: Finding) -> tuple[str, ...] | None:
    lines = [finding.line, *islice(finding.log.above(finding.line), 200)]
    return next((match.groups() for line in lines if (match := _TIME.search(line.text))), None)


def _earliest(findings: list[Finding]) -> Finding:
    best = min(map(_standing, findings))
    first_in_log: dict[Log, Finding] = {}
    for finding in findings:
        if _standing(finding) == best:
            first_in_log.setdefault(finding.log, finding)
    firsts = list(first_in_log.values())
    times = [time for time in map(_time_of, firsts) if time] if len(firsts) > 1 else []
    return firsts[times.index(min(times))] if len(times) == len(firsts) else firsts[0]


def _explains(other: Finding, first: Finding) -> bool:
    """Whether `other` names for sure what `first` left open."""
    if first.cause == "truncated-file":
        return other.cause in _CUT_FILES and other.strength in ("proof", "sign")
    if first.strength in ("symptom", "guess", "warning"):
        return other.cause in (first.cause, *first.also) and other.strength in ("proof", "sign") and not other.survived
    if other.survived or other.is_warning > first.is_warning:
        return False
    if first.tag in ("enospc", "object-store") and first.strength == "sign" and other.cause in first.also:
        return other.strength in ("proof", "sign")
    if first.tag in _NAMELESS and other.tag not in _NAMELESS and other.cause in first.also:
        return other.strength in ("proof", "sign")
    return first.strength == "sign" and other.strength == "proof" and other.cause == first.cause


def _root(findings: list[Finding]) -> tuple[Finding, Finding] | None:
    """The first failure, and the finding that says best what it was."""
    if not (live := [finding for finding in findings if not finding.survived and finding.cause != "none"]):
        return None
    first = _earliest(live)
    better = [other for other in findings if _explains(other, first)]
    return first, min(better, key=lambda other: _WEAKNESS[other.strength], default=first)


def _confidence(root: Finding, rivals: list[Cause]) -> Confidence:
    if root.strength in ("guess", "warning"):
        return "unknown"
    doubted = root.is_warning or root.went_on or root.survived or (rivals and root.tag != "own-verdict")
    return "certain" if root.strength == "proof" and not doubted else "likely"


def _evidence(first: Finding, root: Finding, others: list[Finding]) -> list[str]:
    quotes = [root.log.quote(root.position)]
    if root.is_warning:
        quotes[0] += " (This is only a warning, but nothing shows that the job got past it.)"
    elif root.went_on:
        quotes[0] += " (The log goes on, so part of the job may have survived this.)"
    firm = [other for other in others if other.strength != "symptom" or other.is_kill or other.cause != root.cause]
    places = [*root.clues[:2], *((finding.log, finding.position) for finding in (first, *firm))]
    shapes = {re.sub(r"[\d\s]+", "", root.line.message)}
    for log, position in places:
        shape = re.sub(r"[\d\s]+", "", log.line_at(position).message)
        if shape not in shapes and len(quotes) < _MOST_QUOTES:
            shapes.add(shape)
            quotes.append(log.quote(position))
    return [*quotes, *root.notes]


def _pattern(root: Finding) -> Pattern | None:
    if root.cause in _FULL and root.folder:
        return root.folder.pattern
    return root.pattern if root.cause in ("disk", "gpu-memory") else None


def _findings(runs: Sequence[Log], *, guarded: bool) -> list[Finding]:
    findings = []
    for run in runs:
        findings += sorted([*find_all(run, runs), *own_findings(run)], key=lambda finding: finding.position)
    # The supervisor measured a guarded job, so a wording that only sometimes means a shortage adds nothing.
    return [finding for finding in findings if not (guarded and finding.strength == "guess")]


def _death_in(run: Log, *, is_cell: bool) -> Finding | None:
    """The shortage that ended a run. A cell shows its errors, so without one only an errno or a dead kernel counts."""
    if not (chosen := _root(_findings([run], guarded=False))):
        return None
    root = chosen[1]
    has_failed = root.tag in ("enospc", "edquot", "vanished") or run.progress.failures
    return None if is_cell and (root.is_warning or not has_failed) else root


def _deaths(log: Log, spans: Sequence[tuple[int, int]]) -> Iterator[Finding]:
    """The shortages that ended these runs or cells of a log, the latest first."""
    runs = (log.part(*span) for span in reversed(spans))
    for run in islice(filter(has_a_match, runs), _MOST_RUNS):
        if death := _death_in(run, is_cell=bool(log.cells)):
            yield death


def _subject(log: Log) -> tuple[Log, list[Finding]]:
    """The last run, and the deaths before it. A notebook outlives its cells: there, the last that ran short counts."""
    if log.cells:
        deaths = _deaths(log, log.cells)
        last = next(deaths, None)
        subject = last.log if last else log
    else:
        spans = split_runs(log)
        deaths = _deaths(log, spans[:-1])
        subject = log.part(*spans[-1]) if len(spans) > 1 else log
    return subject, list(islice(deaths, _TOLD_DEATHS))[::-1]


def judge(logs: Sequence[Log], *, guarded: bool = False) -> Verdict:
    subjects = [_subject(log) for log in logs]
    runs = [run for run, _ in subjects]
    findings = _findings(runs, guarded=guarded)
    for finding in findings:
        finding.survived |= bool(finding.log.cells) and finding.cause != "none"  # it ended none of the cells
    chosen = _root(findings)
    verdict = _shortage(chosen, findings, logs, guarded=guarded) if chosen else no_shortage(runs, findings)
    earlier = [death for _, deaths in subjects for death in deaths][-_TOLD_DEATHS:]
    later_runs = [run for run, log in zip(runs, logs, strict=True) if run is not log and not log.cells]
    mentions = [f"The log holds several runs. This is the last, from line {run.first_line}." for run in later_runs[:1]]
    mentions += [f"An earlier run failed ({each.cause}) at {each.log.quote(each.position)}" for each in earlier]
    return replace(verdict, evidence=[*verdict.evidence, *mentions])


def _shortage(chosen: tuple[Finding, Finding], found: list[Finding], logs: Sequence[Log], *, guarded: bool) -> Verdict:
    findings = [finding for finding in found if finding.cause != "none"]
    first, root = chosen
    live = [finding for finding in findings if not finding.survived]
    others = [other for other in live if other.cause != root.cause and not _explains(root, other)]
    rivals = [other.cause for other in others if _standing(other) <= 1]
    confidence = _confidence(root, rivals)
    later = findings[findings.index(first) :]
    same = [root, *(other for other in later if other.cause == root.cause)]
    path = next(filter(None, map(path_of, same)), None)
    mount = next(filter(None, (mount_of(finding, path) for finding in same[:20])), None)
    node, rank = node_and_rank(first if first.cause == root.cause else root)
    if root.cause in _FULL and root.pattern != "runaway" and not root.out_of_reach:
        root.folder = folder_named_by(root, path) or root.folder
    if root.cause == "gpu-memory":
        gpu.refine(root)
    also = [] if confidence == "certain" else _also_possible(root, rivals, path)
    wording = Wording(root, logs, path)
    return Verdict(
        cause=root.cause,
        pattern=_pattern(root),
        confidence=confidence,
        mount=mount if wording.is_linux or root.cause != "shm" else None,
        path=path,
        node=node,
        rank=rank,
        summary=wording.summary(confidence, is_settled=confidence == "certain" or not (also or root.tell)),
        evidence=_evidence(first, root, live),
        fixes=wording.fixes(guarded=guarded or any(finding.tag.startswith("own-") for finding in findings)),
        also_possible=also,
    )


def _also_possible(root: Finding, rivals: list[Cause], path: str | None) -> list[Cause]:
    """The causes of rival findings, and the other meanings of the root's wording that nothing rules out."""
    meanings = list(root.also) if root.strength != "proof" else []
    if path and root.tag == "enospc":  # the path would have shown /dev/shm
        meanings = [cause for cause in meanings if cause != "shm"]
    if root.is_kill:  # nothing kills for a full GPU
        meanings = [cause for cause in meanings if cause != "gpu-memory"]
    return [cause for cause in dict.fromkeys([*rivals, *meanings]) if cause != root.cause]

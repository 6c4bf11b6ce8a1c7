"""Every line of a log that speaks of a shortage, read in its context."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from elbowroom.diagnosis.logs.log import Line, Log
from elbowroom.diagnosis.logs.phrases import Text
from elbowroom.diagnosis.logs.progress import Progress, level_of, reports_a_kill, was_caught
from elbowroom.diagnosis.logs.quotations import is_own, is_quoted
from elbowroom.diagnosis.logs.rules import CONTEXTS, RULES
from elbowroom.diagnosis.logs.rules.model import Context, Meaning, Rule, Strength
from elbowroom.diagnosis.verdict import Cause

_EACH_END = 8  # occurrences of a phrase that are looked at, from the start of a log and from its end
_LAST_WORDS = 4  # lines that may still belong to an error's message
_INNERMOST_LINES = 7  # three frames, each with its code, and a row of carets
_AFTERMATH = ("sigkill", "vanished", "ray-vanished", "sigbus", "hidden-errno")  # any crash can leave these behind


@dataclass(eq=False)
class Finding(Meaning):
    log: Log
    position: int
    line: Line
    cause: Cause
    strength: Strength
    is_kill: bool = False
    is_caught: bool = False  # the program printed the traceback itself
    frames: list[Line] = field(default_factory=list)
    clues: list[tuple[Log, int]] = field(default_factory=list)  # other lines that decided what it means
    notes: list[str] = field(default_factory=list)  # sentences on what the log's figures show
    cure: str = ""  # the fix that those figures call for
    has_figures: bool = False  # which say who holds the GPU
    is_warning: bool = False
    survived: bool = False
    went_on: bool = False  # progress follows, though not enough to clear it


def _matches(log: Log) -> Iterator[tuple[Rule, int, int]]:
    for rule in RULES:
        for phrase in rule.phrases.possible_in(log):
            spans = phrase.spans(log)
            if rule.strength != "harmless":
                spans = iter([*islice(spans, _EACH_END), *deque(spans, _EACH_END)])
            for start, end in spans:
                yield rule, start, end


def suspects(log: Log) -> list[int]:
    """The positions at which some rule matches, whatever the context."""
    return [start for _, start, _ in _matches(log)]


def _best_on_each_line(log: Log) -> list[tuple[Rule, int, Line]]:
    chosen: dict[int, tuple[Rule, int, Line]] = {}
    for rule, start, end in _matches(log):
        line = log.line_at(start)
        if rule.strength == "harmless":
            for part in (line, log.line_at(end - 1)):
                chosen[part.start] = rule, start, part
            continue
        rival = chosen.get(line.start)
        outranks = rival and _is_weak(rival[0]) and not _is_weak(rule) and rule.strength != "warning"
        outranks = outranks or (rival and rival[0].cause == "none" != rule.cause and rival[0].strength != "harmless")
        # A phrase with a gap may begin in one sentence and end in the advice of the next.
        places = (start, end - 1) if ". " in log.original[start:end] and end <= line.end else (start,)
        if (not rival or outranks) and not any(is_quoted(log, line, place) for place in places):
            chosen[line.start] = rule, start, line
    # A line too long to have ends is cleared by a harmless phrase anywhere near.
    calm = {start // 256 for rule, start, line in chosen.values() if rule.strength == "harmless" and line.is_cut}
    return [
        (rule, start, line)
        for _, (rule, start, line) in sorted(chosen.items())
        if rule.strength != "harmless" and not (line.is_cut and calm & {start // 256 + step for step in (-1, 0, 1)})
    ]


def _is_weak(rule: Rule) -> bool:
    return rule.strength in ("symptom", "guess") or (rule.cause == "none" and rule.strength != "harmless")


class _Surroundings:
    def __init__(self, finding: Finding, logs: Sequence[Log]) -> None:
        log, line = finding.log, finding.line
        near = [*islice(log.above(line), 3), *islice(log.below(line), 3)]
        self._log, self._logs = log, logs
        self._lines = {
            "line": [line],
            "call": [line, *(finding.frames[:_INNERMOST_LINES] or log.frames_below(line))],
            "traceback": [line, *finding.frames, *(other for other in near if not is_own(other))],
        }
        self._texts = {scope: Text("\n".join(each.message for each in lines)) for scope, lines in self._lines.items()}

    def find(self, context: Context) -> tuple[Log, int] | None:
        if context.scope == "log":
            return next(((log, span[1] - 1) for log in self._logs if (span := log.search(context.phrases))), None)
        text = self._texts[context.scope]
        if not (span := context.phrases.first(text)):
            return None
        line = self._lines[context.scope][text.original.count("\n", 0, span[0])]
        return self._log, line.start + span[0] - text.original.rfind("\n", 0, span[0]) - 1


def _apply_contexts(finding: Finding, logs: Sequence[Log]) -> None:
    surroundings = _Surroundings(finding, logs)
    given: set[str] = set()
    for context in CONTEXTS:
        offers = {name for name in ("cause", "strength", "says") if getattr(context, name)}
        if context.during or context.folder:
            offers.add("says")
        if context.on.isdisjoint((finding.tag, finding.cause)) or offers & given & {"cause", "says"}:
            continue
        if not (clue := surroundings.find(context)):
            continue
        if context.cause and context.cause != finding.cause:
            finding.cause, finding.tag, finding.says, finding.tell = context.cause, context.tag, "", ""
            finding.also, finding.fixes, finding.out_of_reach = (), (), False
        finding.tag = context.tag or finding.tag
        if context.strength and "strength" not in given and finding.strength != "warning":
            finding.strength = context.strength
        finding.says, finding.tell = context.says or finding.says, context.tell or finding.tell
        finding.during, finding.folder = context.during or finding.during, context.folder or finding.folder
        finding.out_of_reach |= context.out_of_reach
        if offers - {"strength"} or context.fixes:
            finding.clues.append(clue)
        finding.also = (*context.also, *finding.also)
        finding.fixes = (*finding.fixes, *context.fixes)
        finding.pattern = finding.pattern or context.pattern
        if not context.tag:  # a new tag is there for later contexts to refine
            given |= offers


def _is_chained(finding: Finding) -> bool:
    return "above exception" in finding.log.original[finding.line.end : finding.line.end + 1000]


def _follow(finding: Finding, progress: Progress, *, is_vague: bool) -> None:
    line, level = finding.line, level_of(finding.line)
    only_warns = finding.strength == "warning"
    finding.is_warning = only_warns or level in ("warning", "info") or progress.is_recovery(line)
    if finding.frames and level in ("error", "info") and not only_warns:
        finding.is_warning = False  # an exception, relayed by a launcher or with talk of retrying in its text
    is_final = not only_warns and finding.tag != "retried"  # Ray runs the tasks of the workers that it kills again
    finding.is_kill = finding.tag in ("sigkill", "oom-kill") or (is_final and reports_a_kill(line))
    if finding.is_kill:  # whatever follows is another process: a launcher, an epilogue or the next attempt
        finding.is_warning, finding.went_on = False, progress.went_on(line)
    elif finding.is_warning:
        in_passing = only_warns or finding.strength == "guess" or (is_vague and level == "info")
        in_passing = in_passing or (is_vague and finding.strength == "symptom") or "UserWarning: " in line.text
        finding.survived = progress.survived_warning(line, needs_failure=in_passing, is_vague=is_vague)
    else:
        in_passing = not finding.frames and level is None
        finding.survived = progress.survived_error(line, raised=bool(finding.frames), in_passing=in_passing)
        if is_vague and in_passing:  # plain talk, with nothing to mark it as an error
            finding.survived |= progress.survived_warning(line, needs_failure=False, is_vague=True)
        finding.is_caught = was_caught(finding.log, finding.frames)
        finding.survived |= finding.is_caught and progress.outlived(line)
        finding.went_on = progress.went_on(line) or (progress.has_bug_after(line) and not _is_chained(finding))
        if in_passing or finding.is_caught:
            has_next_step = in_passing and progress.steps_between(line.end, progress.end) > 0
            finding.went_on |= has_next_step or progress.lines_after(line) > _LAST_WORDS
    if finding.tag == "some-advice" and level != "error" and not finding.frames and progress.fails_after(line):
        finding.cause = "none"  # advice on a failure comes with it or after it
    is_remark = is_vague and level is None and not finding.frames  # it may be part of another error's message
    if (finding.tag in _AFTERMATH or is_remark) and progress.follows_a_bug(line):
        finding.cause = "none"


def find_all(log: Log, logs: Sequence[Log]) -> list[Finding]:
    """The findings in `log`, in order. `logs` are all the job's logs, since any of them may hold the context.

    A finding whose cause is "none" is a look-alike that a context can explain.
    """
    progress = Progress(log)
    findings = []
    for rule, position, line in _best_on_each_line(log):
        finding = Finding(log, position, line, rule.cause, rule.strength, frames=log.frames_above(line), **rule.meaning)
        _apply_contexts(finding, logs)
        if finding.cause != "none":
            _follow(finding, progress, is_vague=rule.tag.startswith("some-"))
        elif finding.says:
            finding.survived = progress.recovered_from(line)
            findings.append(finding)
        if finding.cause != "none":
            findings.append(finding)
    kills = [each.position for each in findings if each.is_kill and each.strength == "proof"]
    for finding in findings:  # a job that handled an error, and was killed later, died of the kill
        finding.survived |= finding.is_caught and any(finding.position < kill for kill in kills)
    return findings

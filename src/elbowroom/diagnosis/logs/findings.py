"""Every line of a log that speaks of a shortage, read in its context."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from elbowroom.diagnosis.logs.lines import Line, level_of, reports_a_kill
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.phrases import Text
from elbowroom.diagnosis.logs.progress import was_caught
from elbowroom.diagnosis.logs.quotations import is_own, is_quoted
from elbowroom.diagnosis.logs.rules import CONTEXTS, RULES
from elbowroom.diagnosis.logs.rules.model import Context, Meaning, Rule, Strength
from elbowroom.diagnosis.verdict import Cause

_EACH_END = 8  # occurrences of a phrase that are looked at, from the start of a log and from its end
_NEAR = 256  # characters
_LAST_WORDS = 4  # lines that may still belong to an error's message
_INNERMOST_LINES = 7  # three frames, each with its code, and a row of carets
_LEFT_BY_ANY_CRASH = ("sigkill", "vanished", "ray-vanished", "sigbus", "hidden-errno")


@dataclass(eq=False)
class Finding(Meaning):
    """A line that a rule matched, what its surroundings make of it, and how the job fared after it."""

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


class _Match(NamedTuple):
    """One place at which a rule's wording stands."""

    rule: Rule
    start: int
    end: int
    line: Line

    @property
    def is_harmless(self) -> bool:
        return self.rule.strength == "harmless"


def _matches(log: Log) -> Iterator[_Match]:
    for rule in RULES:
        for phrase in log.possible(rule.phrases):
            spans = phrase.spans(log)
            if rule.strength != "harmless":
                spans = iter([*islice(spans, _EACH_END), *deque(spans, _EACH_END)])
            for start, end in spans:
                yield _Match(rule, start, end, log.line_at(start))


def has_a_match(log: Log) -> bool:
    """Whether some rule matches, whatever the context."""
    return any(log.search(rule.phrases) for rule in RULES)


def _best_on_each_line(log: Log) -> list[_Match]:
    """The match that counts on each line, in order. A harmless phrase clears its line."""
    chosen: dict[int, _Match] = {}
    for match in _matches(log):
        rival = chosen.get(match.line.start)
        if match.is_harmless:
            for line in (match.line, log.line_at(match.end - 1)):
                chosen[line.start] = match._replace(line=line)
        elif (not rival or _outranks(match.rule, rival.rule)) and not _is_quoted(log, match):
            chosen[match.line.start] = match
    # A line too long to have ends is cleared by a harmless phrase anywhere near.
    harmless = [match.start // _NEAR for match in chosen.values() if match.is_harmless and match.line.is_cut]
    cleared = {stretch + step for stretch in harmless for step in (-1, 0, 1)}
    matches = [match for _, match in sorted(chosen.items()) if not match.is_harmless]
    return [match for match in matches if not (match.line.is_cut and match.start // _NEAR in cleared)]


def _outranks(rule: Rule, earlier: Rule) -> bool:
    if earlier.strength == "harmless":
        return False
    if earlier.cause == "none" and rule.cause != "none":
        return True
    return _is_weak(earlier) and not _is_weak(rule) and rule.strength != "warning"


def _is_quoted(log: Log, match: _Match) -> bool:
    if is_quoted(log, match.line, match.start):
        return True
    # A phrase with a gap may begin in one sentence and end in the advice of the next.
    spans_sentences = ". " in log.original[match.start : match.end] and match.end <= match.line.end
    return spans_sentences and is_quoted(log, match.line, match.end - 1)


def _is_weak(rule: Rule) -> bool:
    return rule.strength in ("symptom", "guess") or rule.cause == "none"


class _Surroundings:
    """The text around a finding, in each of the scopes that a context can name."""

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
    """Lets each context that fits refine a finding. The first to give a cause, a strength or a sentence decides it."""
    surroundings = _Surroundings(finding, logs)
    decided: set[str] = set()
    for context in CONTEXTS:
        if context.on.isdisjoint((finding.tag, finding.cause)) or (context.decides & decided) - {"strength"}:
            continue
        clue = surroundings.find(context)
        if not clue:
            continue
        _take_meaning(finding, context)
        if context.strength and "strength" not in decided and finding.strength != "warning":
            finding.strength = context.strength
        if context.decides - {"strength"} or context.fixes:
            finding.clues.append(clue)
        if not context.tag:  # a new tag is there for later contexts to refine
            decided |= context.decides


def _take_meaning(finding: Finding, context: Context) -> None:
    if context.cause and context.cause != finding.cause:  # what the rule said of its own cause no longer holds
        finding.cause, finding.tag, finding.says, finding.tell = context.cause, "", "", ""
        finding.also, finding.fixes, finding.out_of_reach = (), (), False
    for name in ("tag", "says", "tell", "during", "folder", "out_of_reach"):
        setattr(finding, name, getattr(context, name) or getattr(finding, name))
    finding.also = (*context.also, *finding.also)
    finding.fixes = (*finding.fixes, *context.fixes)
    finding.pattern = finding.pattern or context.pattern


def _is_chained(finding: Finding) -> bool:
    return "above exception" in finding.log.original[finding.line.end : finding.line.end + 1000]


def _follow(finding: Finding, *, is_vague: bool) -> None:
    """Notes how the job fared after a finding. `is_vague` says that its rule is made of everyday words."""
    if _is_kill(finding):  # whatever follows is another process: a launcher, an epilogue or the next attempt
        finding.is_kill, finding.went_on = True, finding.log.progress.went_on(finding.line)
    elif _is_warning(finding):
        finding.is_warning = True
        _follow_warning(finding, is_vague=is_vague)
    else:
        _follow_error(finding, is_vague=is_vague)


def _is_kill(finding: Finding) -> bool:
    if finding.tag in ("sigkill", "oom-kill"):
        return True
    # Ray runs the tasks of the workers that it kills again.
    return finding.strength != "warning" and finding.tag != "retried" and reports_a_kill(finding.line)


def _is_warning(finding: Finding) -> bool:
    level = level_of(finding.line)
    if finding.strength == "warning":
        return True
    if finding.frames and level in ("error", "info"):
        return False  # an exception, relayed by a launcher or with talk of retrying in its text
    return level in ("warning", "info") or finding.log.progress.is_recovery(finding.line)


def _follow_warning(finding: Finding, *, is_vague: bool) -> None:
    line = finding.line
    is_weak = finding.strength in ("warning", "guess") or "UserWarning: " in line.text
    is_talk = is_vague and (finding.strength == "symptom" or level_of(line) == "info")
    finding.survived = finding.log.progress.survived_warning(line, needs_failure=is_weak or is_talk, is_vague=is_vague)


def _follow_error(finding: Finding, *, is_vague: bool) -> None:
    line, progress = finding.line, finding.log.progress
    is_unmarked = _is_unmarked(finding)
    finding.is_caught = was_caught(finding.log, finding.frames)
    finding.survived = progress.survived_error(line, raised=bool(finding.frames), in_passing=is_unmarked)
    finding.went_on = progress.went_on(line) or (progress.has_bug_after(line) and not _is_chained(finding))
    if is_unmarked and is_vague:
        finding.survived |= progress.survived_warning(line, needs_failure=False, is_vague=True)
    if is_unmarked:
        finding.went_on |= progress.steps_between(line.end, progress.end) > 0
    if finding.is_caught:
        finding.survived |= progress.outlived(line)
    if is_unmarked or finding.is_caught:
        finding.went_on |= progress.lines_after(line) > _LAST_WORDS


def _is_unmarked(finding: Finding) -> bool:
    """Whether it is plain talk, with neither a level nor a traceback."""
    return not finding.frames and level_of(finding.line) is None


def _belongs_to_another_failure(finding: Finding, *, is_vague: bool) -> bool:
    line, progress = finding.line, finding.log.progress
    is_error = finding.frames or level_of(line) == "error"
    if finding.tag == "some-advice" and not is_error and progress.fails_after(line):
        return True  # advice on a failure comes with it or after it
    may_be_left_behind = finding.tag in _LEFT_BY_ANY_CRASH or (is_vague and _is_unmarked(finding))
    return may_be_left_behind and progress.follows_a_bug(line)


def find_all(log: Log, logs: Sequence[Log]) -> list[Finding]:
    """The findings in `log`, in order. `logs` are all the job's logs, since any of them may hold the context.

    A finding whose cause is "none" is a look-alike that a context can explain.
    """
    findings = []
    for rule, position, _, line in _best_on_each_line(log):
        finding = Finding(log, position, line, rule.cause, rule.strength, frames=log.frames_above(line), **rule.meaning)
        _apply_contexts(finding, logs)
        is_vague = rule.tag.startswith("some-")
        if finding.cause == "none" and finding.says:
            finding.survived = log.progress.recovered_from(line)
            findings.append(finding)
        elif finding.cause != "none" and not _belongs_to_another_failure(finding, is_vague=is_vague):
            _follow(finding, is_vague=is_vague)
            findings.append(finding)
    kills = [each.position for each in findings if each.is_kill and each.strength == "proof"]
    for finding in findings:  # a job that handled an error, and was killed later, died of the kill
        finding.survived |= finding.is_caught and any(finding.position < kill for kill in kills)
    return findings

"""How far a job had come at a given line, and how it fared after it: did it go on, finish, or fail?"""

from __future__ import annotations

import re
from bisect import bisect_left
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.diagnosis.logs.lines import TRACEBACK_REACH, Line, is_code, level_of, reports_a_kill

if TYPE_CHECKING:
    from elbowroom.diagnosis.logs.log import Log

_PROGRESS = re.compile(
    r"(?:epoch|step|iter|iteration|batch|update|episode|trial)s?(?<!job step)[\"']?[ :=#\[(]{1,4}\d[\d/\]\[ ,]{0,20}"
    r"|loss[\"']?[ :=]{1,3}\d[\d.]{0,12}|%\|[^|\r\n]{0,200}\| {0,3}\d[\d./kmg]{0,20}"
)
# Settings are printed with the same words ("max_step: 900", "batch 32"), so a count needs a sign of work on its line.
_AT_WORK = re.compile(r"loss|acc|it/s|s/it|\blr\b|\d/\d|\beta\b")
_EPOCH = re.compile(r"(?<![a-z_])epoch[\"']?[ :=#\[(]{1,4}(\d{1,9})")
_STEP = re.compile(
    r"(?:(?<![a-z_])|global_?)(?:step|iter|iteration|update|batch(?![ :=]{1,3}\d+\W{0,3}$))[\"']?[ :=#\[(]{1,4}"
    r"(\d{1,3}(?:,\d{3})+\b|\d{1,12})"
    # A bar counts steps if it is not full, and has no title or one that speaks of training.
    r"|(?:^\s{0,9}|(?:epoch|train|step)[^|]{0,60}?)(?<!\d)\d{1,2}%\|[^|]{0,200}\| {0,3}(\d{1,12})/"
    r"|epoch[^|]{0,20}?\[ {0,9}(\d{1,12})/\d+\]"
)
_FINISHED = re.compile(
    r"(?:training|run|job|evaluation|processing) (?:is |has )?(?:complete|finished|done|succeeded)"
    r"|(?:finished|completed|exited|exits) successfully|finished training|successfully (?:finished|completed)"
    r"|train_runtime|fit` stopped|exit(?:ed with)? (?:code|status):? 0\b|all done|[\r\n\]:] ?(?:done|finished)\b"
    r"|\d passed\b|\d epochs completed|successfully completed|training time:? \d"
)
_FAILED = re.compile(
    r"traceback \(most|(?:error|exception)(?::|[ \t]{0,80}[\r\n])|fatal|aborted|killed|core dumped|segmentation fault"
    r"|terminate called|panicked|(?:exit ?code|exit status)[ :=]{1,3}-?[1-9]|check failed|\^c[\r\n]"
    r"|unhandled \w{1,9} error"
)
# Faults of the program itself. A shortage surfaces as OSError, RuntimeError or a lost connection instead.
_BUG = re.compile(
    r"(?<![a-z])(?:key|value|type|attribute|index|name|assertion|import|modulenotfound|zerodivision|syntax"
    r"|notimplemented|unboundlocal|filenotfound|permission|floatingpoint)error(?::|[\r\n])|keyboardinterrupt"
    r"|size mismatch|shapes cannot be multiplied|must match the size|device-side assert triggered|due to time limit"
)
_RECOVERY = re.compile(
    r"skip(?:ping|ped)\b|retry(?:ing|\s{1,3}(?:in|with|\d))|fall(?:ing|s)? ?back|continuing|ignor(?:ing|ed)\b"
    r"|recover(?:ed|ing)?\b"
    r"|(?:trying|tries) (?:again|batch|with|smaller)|reducing|decreasing|halving|will (?:retry|operate|continue)"
    r"|non-?fatal"
)
# What a scheduler or a logger appends to any job's output, however the job ended.
_EPILOGUE = re.compile(
    r"resource usage (?:on|summary)|job (?:statistics|efficiency|resource usage|summary)|(?:pbs|slurm|job) epilog"
    r"|begin epilog|sender: lsf system|resources (?:used|requested):|jobid {1,40}jobname"
)
_OUTERMOST = re.compile(r"in <module>|_run_module_as_main|Cell In|ipython-input|in _bootstrap")
_ENDED_FROM_OUTSIDE = re.compile(r"DUE TO [A-Z]|CANCELLED|KeyboardInterrupt")
_EPILOGUE_LENGTH = 3000
STRAGGLERS = 2  # progress lines that a dying job still prints: other ranks' last step, and bars redrawn on exit
_FAR_APART = 100  # lines between a message and a fault of the program's own that has nothing to do with it
_MOST_FAILURES = 500
_FAR_ON = 20
_LINES_ON = 3  # ordinary lines after a warning that show life, where progress has no form that we know
_LINES_APART = 12  # between everyday words for a shortage and a failure that has nothing to do with them


def was_caught(log: Log, frames: list[Line]) -> bool:
    """Whether the program itself printed this traceback, which then begins at the handler and not at the top."""
    if not frames or _OUTERMOST.search(frames[-1].text):
        return False
    return any("Traceback (most" in line.text for line in islice(log.above(frames[-1]), 1))


def is_bug(line: Line) -> bool:
    return bool(_BUG.search(f"{line.text.lower()}\n"))


class Count(NamedTuple):
    """How far a job has come. What it does not print is 0."""

    epoch: int
    step: int

    def __str__(self) -> str:
        if self.epoch > 1:
            return f"step {self.step:,} in epoch {self.epoch:,}" if self.step else f"reaching epoch {self.epoch:,}"
        return f"step {self.step:,}"


class JobProgress:
    """The steps, failures and endings in one log, and what they say of any of its lines."""

    def __init__(self, log: Log) -> None:
        self.log = log

    def _positions(self, pattern: re.Pattern[str]) -> list[int]:
        return [match.start() for match in pattern.finditer(self.log.lower)]

    @cached_property
    def end(self) -> int:
        """Where the job's own output ends."""
        text = self.log.lower
        epilogue = _EPILOGUE.search(text, max(len(text) - _EPILOGUE_LENGTH, 0))
        return self.log.line_at(epilogue.start()).start if epilogue else len(text)

    @cached_property
    def steps(self) -> list[int]:
        """One position for each line of progress that differs from the one before."""
        positions: list[int] = []
        seen: list[str] = []
        line_end = -1
        for match in _PROGRESS.finditer(self.log.lower, 0, self.end):
            if match.start() > line_end:
                line = self.log.line_at(match.start())
                line_end = line.end
                marks = "".join(_PROGRESS.findall(self.log.lower, line.start, line.end))
                is_summary = "wandb:" in line.text  # printed on the way out, after a crash too
                if marks not in seen and not is_summary and not is_code(line.message):
                    positions.append(match.start())
                seen = [*seen[-3:], marks]
        return positions

    @cached_property
    def _finishes(self) -> list[int]:
        return self._positions(_FINISHED)

    def _finishes_after(self, position: int) -> bool:
        """Whether the job itself says that it has finished, there or later."""
        return any(position <= finish < self.end for finish in self._finishes)

    @cached_property
    def failures(self) -> list[Line]:
        """The lines that report an error, or the last few hundred of them."""
        lines = dict.fromkeys(map(self.log.line_at, self._positions(_FAILED)[-_MOST_FAILURES:]))
        return [line for line in lines if level_of(line) not in ("warning", "info") or "Traceback" in line.text]

    @cached_property
    def _bugs(self) -> list[int]:
        return self._positions(_BUG)

    def steps_between(self, start: int, end: int) -> int:
        return bisect_left(self.steps, end) - bisect_left(self.steps, start)

    def counts(self, start: int, end: int) -> list[Count]:
        """The epochs and steps that the first and last lines of progress in this stretch show."""
        positions = self.steps[bisect_left(self.steps, start) : bisect_left(self.steps, end)]
        counts = []
        for position in [*positions[:_FAR_ON], *positions[_FAR_ON:][-_FAR_ON:]]:
            text = self.log.line_at(position).message.lower()
            epoch, step = _EPOCH.search(text), _STEP.search(text)
            if (epoch or step) and _AT_WORK.search(text):
                number = step[step.lastindex or 0].replace(",", "") if step else 0
                counts.append(Count(int(epoch[1]) if epoch else 0, int(number)))
        return counts

    def went_on(self, line: Line) -> bool:
        return self.steps_between(line.end, len(self.log.lower)) > STRAGGLERS

    def lines_after(self, line: Line) -> int:
        """How many different lines follow, if no failure does. Stack dumps and a logger's farewell do not count."""
        later = (each for each in self.log.below(line) if each.start < self.end)
        ordinary = (each for each in later if not each.text.startswith((" ", "\t", "frame #", "wandb:")))
        different = {each.text for each in islice(ordinary, 2 * _FAR_ON) if level_of(each) != "error"}
        return 0 if self.fails_after(line) else len(different)

    def outlived(self, line: Line) -> bool:
        """Whether the job worked on after an exception that it caught."""
        keeps_stepping = self.steps_between(0, line.start) and self.went_on(line) and not self.fails_after(line)
        return bool(keeps_stepping) or self.lines_after(line) >= _FAR_ON

    def has_finished(self) -> bool:
        """Whether the job says so, or its scheduler does, with no progress after that."""
        return bool(self._finishes) and self.steps_between(self._finishes[-1], self.end) <= STRAGGLERS

    def recovered_from(self, line: Line) -> bool:
        """Whether the job worked on after this error. Only its end clears one with a traceback."""
        finished = self._finishes_after(line.end)
        if self.log.frames_above(line) or reports_a_kill(line):
            return finished and self.went_on(line)
        return finished or self.steps_between(line.end, self.end) >= _FAR_ON

    def _bug_in(self, start: int, end: int) -> bool:
        """Whether a fault of the program's own was raised in this stretch."""
        positions = self._bugs[bisect_left(self._bugs, start) : bisect_left(self._bugs, end)]
        lines = map(self.log.line_at, positions[-5:])
        # Libraries also print the errors of optional imports, without a traceback.
        return any(
            not is_code(line.message) and (self.log.frames_above(line) or "Error" not in line.text) for line in lines
        )

    def follows_a_bug(self, line: Line) -> bool:
        """Whether the job had just failed for a reason of its own, after which launchers kill what is left."""
        last_step = bisect_left(self.steps, line.start) - STRAGGLERS - 1
        return self._bug_in(self.steps[last_step] if last_step >= 0 else 0, line.start)

    def _next_failure(self, line: Line) -> int | None:
        return next((later.start for later in self.failures if later.start >= line.end), None)

    def has_bug_after(self, line: Line) -> bool:
        return self._bug_in(line.end, self.end)

    def fails_after(self, line: Line) -> bool:
        return self._next_failure(line) is not None

    def is_recovery(self, line: Line) -> bool:
        """Whether the program says that it copes."""
        return bool(_RECOVERY.search(self.log.lower, line.start, line.end))

    def survived_warning(self, line: Line, *, needs_failure: bool, is_vague: bool) -> bool:
        """Whether the job got past a warning. With `needs_failure`, the mere end of the log does not say otherwise."""
        near = list(islice(self.log.below(line), _LINES_APART))
        failure = self._next_failure(line)
        if failure is None:
            return needs_failure or self._shows_life_after(line, near)
        is_far = len(near) == _LINES_APART and near[-1].end < failure
        if (is_far and (is_vague or needs_failure)) or self.steps_between(line.end, failure) > 0:
            return True
        # A fault of the program's own follows from a shortage only when it comes at once.
        comes_at_once = any(each.start < self.end and each.end > failure for each in near[:2])
        is_from_outside = _ENDED_FROM_OUTSIDE.search(self.log.line_at(failure).text)
        may_follow = comes_at_once and not needs_failure and not is_from_outside
        return not may_follow and self._bug_in(failure, failure + TRACEBACK_REACH)

    def _shows_life_after(self, line: Line, near: list[Line]) -> bool:
        later = [each for each in near[:_LINES_ON] if each.start < self.end]
        if len(later) == _LINES_ON and all(level_of(each) in (None, "info") for each in later[1:]):
            return True
        coped = self.is_recovery(line) or self.is_recovery(self.log.line_at(line.end + 1))
        return coped or self._finishes_after(line.end) or self.steps_between(line.end, len(self.log.lower)) > 0

    def survived_error(self, line: Line, *, raised: bool, in_passing: bool) -> bool:
        """Whether the job got past an error.

        Progress alone does not clear an exception: people paste stderr above stdout, and threads die alone.
        """
        first, end = bisect_left(self.steps, line.end), len(self.log.lower)
        steps = len(self.steps) - first
        coped = any(map(self.is_recovery, islice(self.log.below(line), 2)))
        finished = self._finishes_after(1 + (self.steps[first] if steps else line.end))
        failure = self._next_failure(line)
        coped = coped and (failure is None or self.steps_between(line.end, failure) > 0)
        is_far = failure is not None and self.log.original.count("\n", line.end, failure) > _FAR_APART
        if in_passing and is_far and self.has_bug_after(line):
            return True
        if not steps:
            return coped and finished
        if steps <= STRAGGLERS:
            return coped or (finished and failure is None)
        far_on = in_passing or (not raised and steps >= _FAR_ON)
        return finished or coped or far_on or self._bug_in(self.steps[first], end)

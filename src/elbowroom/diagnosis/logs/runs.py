"""Splits a log into runs: nohup.out, a requeued job and a retry loop all append one run to another."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

from elbowroom.diagnosis.logs.lines import Line, reports_a_kill
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.phrases import Phrases
from elbowroom.diagnosis.logs.progress import STRAGGLERS, JobProgress

_OPENING_LINES = 5
_RESUMED_STEPS = 20  # more than other ranks print after one has died
_SEVERAL_PROCESSES = Phrases("{rank|ranks|srun|mpirun|MPI|distributed|deepspeed|NCCL|horovod|Original Traceback}")
_MOST_RANKS = 64  # a line that a run prints more often than each rank once is no part of its opening
# Lines that can mark a start: not indented, no row of a table, and with some words in them.
_STATEMENT = re.compile(r"(?<![^\r\n])[^\s|+][^\r\n]{5,300}")
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_FEWEST_LETTERS = 6
_CRASH = re.compile(r"\bKilled\b|oom.kill|core dumped|Segmentation fault|terminate called")
_SIDE_FRAME = re.compile(r"in (?:_bootstrap|_bootstrap_inner|__del__|_exit_function|_shutdown|_run_finalizers)\b")
# What launchers and the other processes of a job print because one of them has died.
_CONSEQUENCE = re.compile(
    r"ChildFailed|CalledProcess|Process(?:Raised|Exited)|exitcode|exited unexpectedly|NCCL|Dist\w{0,9}Error"
    r"|Broken ?[Pp]ipe|Connection ?(?:closed|[Rr]eset|[Rr]efused)|EOFError|[Tt]imed? ?out|SignalException|srun: error"
)


def _statements(log: Log, start: int, end: int) -> Iterator[tuple[int, str]]:
    """The position of each line that can mark a start, and its letters, which stay while times and numbers change."""
    for match in _STATEMENT.finditer(log.original, start, end):
        letters = _NOT_LETTERS.sub("", match[0])
        if len(letters) >= _FEWEST_LETTERS and " " in match[0]:
            yield match.start(), letters


def _is_death(log: Log, line: Line) -> bool:
    """Whether a process ended here, rather than a thread, a worker or a finaliser."""
    if frames := log.frames_above(line):
        return not any(_SIDE_FRAME.search(frame.text) for frame in frames)
    return bool(_CRASH.search(line.text)) or reports_a_kill(line)


def _is_a_run(progress: JobProgress, failure: Line, start: int, end: int, *, reopens: bool) -> bool:
    """Whether what follows `failure` is a new run, and not an epilogue, a slower rank or output that was buffered."""
    log = progress.log
    errors = [line for line in progress.failures if start <= line.start < end][:20]
    death = next((line for line in errors if _is_death(log, line) or _CONSEQUENCE.search(line.text)), None)
    works = progress.steps_between(start, end) > STRAGGLERS
    if death and _CONSEQUENCE.search(death.text):
        return reopens and works
    if death or (reopens and works):
        return True
    if reopens:  # with no progress to show, it has at least to get as far as the run before it
        frames = log.frames_above(failure)
        before = list(_statements(log, 0, frames[-1].start if frames else failure.start))
        reached = [letters for _, letters in before if not letters.startswith("Traceback")][-1:]
        return any(letters in reached for _, letters in _statements(log, start, end))
    before_death, after = progress.counts(0, failure.start), progress.counts(start, end)
    if not before_death or len(set(after)) <= STRAGGLERS:
        return False
    return after[0] < before_death[-1] or len(set(after)) >= _RESUMED_STEPS


def _crashes_again(log: Log, failure: Line, following: Line) -> bool:
    """Whether the next failure has to be another run's, because all of this one's processes have ended."""
    if (
        not following.message.lstrip().startswith("Traceback")
        or "above exception" in log.original[failure.end : following.start]
    ):
        return False
    if "ChildFailedError" in failure.text:
        return following.message[:2] != "  "  # the launcher's own report indents the tracebacks that it repeats
    frames = log.frames_above(failure)
    if not frames or "<module>" not in frames[-1].text or log.search(_SEVERAL_PROCESSES):
        return False
    script = frames[-1].text.partition(", line")[0]
    return log.line_at(following.end + 1).text.startswith(script)


def split_runs(log: Log) -> list[tuple[int, int]]:
    """The span of each run. One begins after a failure, where the log's opening comes again or work starts anew."""
    progress = log.progress
    if not progress.failures:
        return [(0, len(log.original))]
    opening_end = min([progress.failures[0].start, *progress.steps[:1]])
    first_lines = Counter(letters for _, letters in _statements(log, 0, log.line_at(opening_end).start))
    opening = [letters for letters in islice(first_lines, _OPENING_LINES) if first_lines[letters] <= _MOST_RANKS]
    bounds = [len(log.original)]
    for failure, following in reversed(list(pairwise([*progress.failures, Line(progress.end, "")]))):
        between = _statements(log, failure.end, following.start)
        start = next((position for position, letters in between if letters in opening), None)
        reopens = start is not None
        if not reopens and progress.steps_between(failure.end, following.start) > STRAGGLERS:
            start = failure.end + 1 if _is_death(log, failure) else None
        if start is None and _crashes_again(log, failure, following):
            start = following.start
        if start is not None and _is_a_run(progress, failure, start, bounds[0], reopens=reopens):
            bounds.insert(0, start)
    return list(pairwise([0, *bounds]))

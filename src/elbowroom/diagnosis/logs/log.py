"""One cleaned log, and ways to look around a position in it."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple

from elbowroom.diagnosis.logs.cleaning import cleaned
from elbowroom.diagnosis.logs.lines import LINE_REACH, TRACEBACK_REACH, Line, is_code
from elbowroom.diagnosis.logs.phrases import Phrases, Text
from elbowroom.diagnosis.logs.prefilter import sift
from elbowroom.diagnosis.logs.progress import JobProgress
from elbowroom.diagnosis.logs.reading import notebook_outputs
from elbowroom.text import printable

_QUOTED = 240
_FRAME = re.compile(
    r"File \"?[^\"\r\n]{1,300}?\"?(?:, line \d|:\d)|\.(?:py|pyx|pxi)(?::\d{1,6})? in [\w<]|Cell In ?\["
    r"|ipython-input-"
)
_LATE_FRAME = re.compile(r"\s{0,40}at |\s{1,40}File |\s{4}")
_EXCEPTION = re.compile(r"(?:Error|Exception|Interrupt)(?:: |:?\s{0,80}$)")


class Origin(NamedTuple):
    """Where a stretch of the cleaned text came from."""

    position: int
    label: str  # the file and the cell, where there are several
    line: int


class Log(Text):
    """The cleaned text of a log, or of the parts of a huge one that are worth reading."""

    def __init__(
        self, text: str, origins: list[Origin], cells: Sequence[tuple[int, int]] = (), whole: Text | None = None
    ) -> None:
        """`cells` are the spans that a notebook's cells printed, in the order in which they ran."""
        super().__init__(text, whole)
        self._origins, self.cells = origins, cells
        self._searched: dict[Phrases, tuple[int, int] | None] = {}

    @classmethod
    def read(cls, chunks: Iterator[bytes], name: str = "") -> "Log":
        """`name` is put before line numbers; it is needed only among several logs."""
        outputs, chunks = notebook_outputs(chunks)
        sources = [(f"cell {number}, output ", iter([text.encode(errors="replace")])) for number, text in outputs]
        text, origins, spans = "", [], []
        for label, source in sources or [("", chunks)]:
            start = len(text)
            for excerpt in sift(source):
                origins.append(Origin(len(text), f"{name}, {label}" if name else label, excerpt.line))
                text += cleaned(excerpt.data.decode(errors="replace")) + "\n"
            spans.append((start, len(text)))
        return cls(text, origins, spans if outputs else ())

    @cached_property
    def progress(self) -> JobProgress:
        return JobProgress(self)

    def _origins_until(self, position: int) -> int:
        return bisect_right(self._origins, position, key=lambda each: each.position)

    def _origin_of(self, position: int) -> Origin:
        origin = self._origins[self._origins_until(position) - 1]
        return Origin(position, origin.label, origin.line + self.original.count("\n", origin.position, position))

    @property
    def first_line(self) -> int:
        return self._origins[0].line

    def part(self, start: int, end: int) -> "Log":
        """A stretch as a log of its own, with the same line numbers."""
        origins = [self._origin_of(start), *self._origins[self._origins_until(start) : self._origins_until(end - 1)]]
        origins = [each._replace(position=each.position - start) for each in origins]
        return Log(self.original[start:end], origins, whole=self)

    def search(self, phrases: Phrases) -> tuple[int, int] | None:
        if phrases not in self._searched:
            self._searched[phrases] = phrases.first(self)
        return self._searched[phrases]

    def line_at(self, position: int) -> Line:
        text, low, high = self.original, max(position - LINE_REACH, 0), position + LINE_REACH
        start = max(text.rfind("\n", low, position), text.rfind("\r", low, position), low - 1) + 1
        ends = [end for end in (text.find("\n", position, high), text.find("\r", position, high)) if end >= 0]
        return Line(start, text[start : min(ends, default=high)])

    def above(self, line: Line) -> Iterator[Line]:
        """The nearby lines that the same process printed before this one, nearest first."""
        speaker, earlier = line.speaker, line
        while earlier.start > max(line.start - TRACEBACK_REACH, 0):
            earlier = self.line_at(earlier.start - 1)
            other = earlier.speaker
            if earlier.message.strip() and (not speaker or not other or other[0] == speaker[0]):
                yield earlier

    def below(self, line: Line) -> Iterator[Line]:
        later = line
        while later.end + 1 < min(line.end + TRACEBACK_REACH, len(self.original)):
            later = self.line_at(later.end + 1)
            if later.text.strip():
                yield later

    def frames_below(self, line: Line) -> list[Line]:
        """Java and Node print the innermost frames after the error, and some loggers do that to Python's."""
        return list(takewhile(lambda later: _LATE_FRAME.match(later.message), islice(self.below(line), 3)))

    def frames_above(self, line: Line) -> list[Line]:
        """The traceback that ends in this line, innermost first, with its lines of code; empty if there is none."""
        lines: list[Line] = []
        last_frame = 0
        for earlier in self.above(line):
            if "most recent call" in earlier.text:
                return lines[:last_frame]
            if _FRAME.search(earlier.text):
                last_frame = len(lines) + 1
            elif len(lines) > last_frame + 14 or (_EXCEPTION.search(earlier.text) and not is_code(earlier.message)):
                break
            lines.append(earlier)
        return lines[:last_frame]

    def quote(self, position: int) -> str:
        """`line 12: ...`, shortened around `position` and safe to print."""
        _, label, number = self._origin_of(position)
        line = self.line_at(position)
        start = max(min(position - line.start - _QUOTED // 2, len(line.text) - _QUOTED), 0)
        shown = " ".join(line.text[start : start + _QUOTED].split())
        cut_off = line.text[start + _QUOTED :].strip()
        return printable(f"{label}line {number}: {'...' if start else ''}{shown}{'...' if cut_off else ''}")

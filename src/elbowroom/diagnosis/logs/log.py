"""One cleaned log, and ways to look around a position in it."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from elbowroom.diagnosis.logs.cleaning import cleaned
from elbowroom.diagnosis.logs.phrases import Phrases, Text
from elbowroom.diagnosis.logs.prefilter import sift
from elbowroom.diagnosis.logs.reading import notebook_outputs
from elbowroom.text import printable

_REACH = 600  # how far a line is followed either way, so that a log of one line costs no more than any other
_QUOTED = 240
_TRACEBACK_REACH = 12_000
_SPEAKER = re.compile(
    r"\[(?:rank|default)(?P<torch>\d{1,6})\]:|\[\d,(?P<mpi>\d{1,6})\](?:<std...>)?:|^ {0,4}(?P<srun>\d{1,4}): "
    r"|\([\w.]{0,60} ?pid=\d{1,8}[^)]{0,60}\)"
)
_FRAME = re.compile(
    r"File \"?[^\"\r\n]{1,300}?\"?(?:, line \d|:\d)|\.(?:py|pyx|pxi)(?::\d{1,6})? in [\w<]|Cell In ?\["
    r"|ipython-input-"
)
_LATE_FRAME = re.compile(r"\s{0,40}at |\s{1,40}File |\s{4}")
_EXCEPTION = re.compile(r"(?:Error|Exception|Interrupt)(?:: |:?\s{0,80}$)")


class Line(NamedTuple):
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_cut(self) -> bool:
        """Whether this may be only a stretch of a much longer line."""
        return len(self.text) >= _REACH

    @property
    def speaker(self) -> re.Match[str] | None:
        """The prefix by which a launcher says which process printed the line."""
        return _SPEAKER.search(self.text[:120])

    @property
    def message(self) -> str:
        """The line without that prefix."""
        return self.text[speaker.end() :] if (speaker := self.speaker) else self.text


class Origin(NamedTuple):
    """Where a stretch of the cleaned text came from."""

    position: int
    label: str  # the file and the cell, where there are several
    line: int


class Log(Text):
    def __init__(self, text: str, origins: list[Origin], cells: Sequence[tuple[int, int]] = ()) -> None:
        """`cells` are the spans that a notebook's cells printed, in the order in which they ran."""
        super().__init__(text)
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

    def _origin_of(self, position: int) -> Origin:
        origin = self._origins[bisect_right(self._origins, position, key=lambda each: each.position) - 1]
        return Origin(position, origin.label, origin.line + self.original.count("\n", origin.position, position))

    @property
    def first_line(self) -> int:
        return self._origins[0].line

    def part(self, start: int, end: int) -> "Log":
        """A stretch as a log of its own, with the same line numbers."""
        origins = [self._origin_of(start), *(each for each in self._origins if start < each.position < end)]
        return Log(self.original[start:end], [each._replace(position=each.position - start) for each in origins])

    def search(self, phrases: Phrases) -> tuple[int, int] | None:
        if phrases not in self._searched:
            self._searched[phrases] = phrases.first(self)
        return self._searched[phrases]

    def line_at(self, position: int) -> Line:
        text, low, high = self.original, max(position - _REACH, 0), position + _REACH
        start = max(text.rfind("\n", low, position), text.rfind("\r", low, position), low - 1) + 1
        ends = [end for end in (text.find("\n", position, high), text.find("\r", position, high)) if end >= 0]
        return Line(start, text[start : min(ends, default=high)])

    def above(self, line: Line) -> Iterator[Line]:
        """The nearby lines that the same process printed before this one, nearest first."""
        speaker, earlier = line.speaker, line
        while earlier.start > max(line.start - _TRACEBACK_REACH, 0):
            earlier = self.line_at(earlier.start - 1)
            other = earlier.speaker
            if earlier.message.strip() and (not speaker or not other or other[0] == speaker[0]):
                yield earlier

    def below(self, line: Line) -> Iterator[Line]:
        later = line
        while later.end + 1 < min(line.end + _TRACEBACK_REACH, len(self.original)):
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


_CODE = re.compile(
    r"(?:^|\s)(?:raise [\w.]{1,80}(?:\(|$)|except[ (]{1,2}[\w., ]{0,120}$|except [\w.(), ]{1,120}:\s{0,80}$)"
    r"|^\s{0,80}(?:(?:-{1,6}>|\u2771|>)? {0,8}\d{1,5} {1,80})?"
    r"(?:#{1,2} [a-z`(]|(?:el)?if [^\r\n]{0,200}(?: in |==|isinstance)"
    r"|(?:print|warnings\.warn|logger\.\w{1,9})\(|assert )"
    r"|^\s{0,80}(?:-{1,6}>|\u2771)? {0,8}\d{1,5} {1,80}(?:f?[\"']|# )"
)


def is_code(text: str) -> bool:
    """Whether this is source code that a traceback shows, which may name errors that never happened."""
    return bool(_CODE.search(text))

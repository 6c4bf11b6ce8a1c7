"""The sizes on a line, and a phrase that compares what is needed with what there is."""

import re
from collections.abc import Iterator

from elbowroom.diagnosis.logs.phrases import Phrase, Text

_REACH = 150
SIZE = r"(?<![\w.])(\d[\d,]{0,20}(?:\.\d{1,6})?) ?(?:([kmgt])i?b?|b|bytes)\b"
_FILLER = r"[a-z_ :=()/]{0,32}?"
_NEED, _HAVE = r"(?:need|requir|request|necessary)", r"(?:available|free|left|remaining|have|has only)"
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def size_of(match: re.Match[str]) -> float:
    """The bytes that a match of SIZE stands for."""
    return float(match[1].replace(",", "")) * float(1024 ** _POWERS[match[2]])


def size_in(words: str, text: str) -> float:
    """The size that stands for # in `words`, or 0."""
    match = re.search(words.replace("#", SIZE), text)
    return size_of(match) if match else 0.0


def _size_by(word: str, clauses: list[str]) -> float | None:
    """The size in the first clause that has `word`: the one that follows it, or else the one before."""
    for clause in clauses:
        if match := re.search(word + _FILLER + SIZE, clause) or re.search(SIZE + _FILLER + word, clause):
            return size_of(match)
    return None


class Shortfall(Phrase):
    """`word`, which says that something is needed, on a line that shows less of it to be had."""

    def __init__(self, word: str) -> None:
        super().__init__(rf"{word}\w{{0,5}}", anchor=word)

    def spans(self, text: Text) -> Iterator[tuple[int, int]]:
        judged_to = 0
        for start, end in super().spans(text):
            if start < judged_to:  # a line that repeats the word would otherwise be read again for each
                continue
            before = text.lower[max(start - _REACH, 0) : start].rpartition("\n")[2]
            rest = text.lower[start : end + _REACH].partition("\n")[0]
            line, judged_to = before + rest, start + len(rest)
            if not re.search(_HAVE, line):
                continue
            clauses = re.split(r"[,;.] | (?:but|and|than|whereas|while|exceeds) ", line)
            needed = _size_by(_NEED, clauses)
            at_hand = _size_by(_HAVE, [clause for clause in clauses if not re.search(_NEED, clause)])
            if needed is not None and at_hand is not None and needed > at_hand:
                yield start, end

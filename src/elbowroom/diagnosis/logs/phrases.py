"""The small language that rules are written in. It cannot express a pattern that backtracks badly.

Case is ignored. A space matches any white space, line breaks included. `{a|b|}` gives alternatives, `#` is a number,
and one `*` stands for a short stretch of the same line. A phrase never begins or ends inside a word, though it may at
a capital: `MemoryError` is found in `ArrowMemoryError`.
"""

import re
import string
from collections.abc import Iterator
from functools import cached_property
from itertools import product

_WORTH_INDEXING = 20_000
_CHOICE = re.compile(r"\{([^{}]*)\}")
_TOKEN = re.compile(r"( \* |[*# ])")
_MEANINGS = {" ": r"\s+", "#": r"\d[\d.,]{0,24}", "*": r"[^\r\n]{0,200}?", " * ": r"(?![a-z])[^\r\n]{0,200}?"}
_CLAUSE = 70
_DIGITS = re.compile(r"\d+")
_WORD_BREAK = re.compile(r"[ \t_-]+|(?<=[a-z])(?=[A-Z])(?!B\b)")  # GiB stays whole
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LOWER = bytes(range(256)).lower()
_NOT_LETTERS = bytes(code for code in range(256) if chr(code) not in string.ascii_letters)


def letters_of(data: bytes) -> bytes:
    """The ASCII letters alone, in lower case: what is left of a message however it is spaced, wrapped or numbered."""
    return data.translate(_LOWER, _NOT_LETTERS)


def _quads(letters: bytes) -> "memoryview[int]":
    """The letters in groups of four, as integers."""
    return memoryview(letters)[: len(letters) // 4 * 4].cast("I")


class Text:
    """Text in the forms that phrases are looked up in."""

    def __init__(self, original: str, whole: "Text | None" = None) -> None:
        """`whole` is a text that this one is a stretch of."""
        self.original, self._whole = original, whole
        self.lower = original.replace("\u0130", "I").lower()  # the one letter whose lower case is longer
        self._letters = letters_of(original.encode("ascii", "ignore"))
        is_indexed = whole is None and len(self._letters) > _WORTH_INDEXING
        self._index = set(_quads(self._letters)) if is_indexed else None
        self._possible: dict[Phrases, list[Phrase]] = {}

    @cached_property
    def zeroed(self) -> str:
        """The text with a 0 for each digit."""
        return self.original.encode(errors="replace").translate(_ZEROS).decode()

    def possible(self, phrases: "Phrases") -> "list[Phrase]":
        """Those of the phrases whose anchors it has. A stretch tries only those that the whole text has."""
        if phrases not in self._possible:
            candidates = self._whole.possible(phrases) if self._whole else phrases.all
            self._possible[phrases] = [phrase for phrase in candidates if phrase.is_possible_in(self)]
        return self._possible[phrases]

    def has(self, anchor: bytes) -> bool:
        # Wherever an anchor stands, its groups from one of its first four letters on are groups of the text too.
        if self._index and not any(self._index.issuperset(_quads(anchor[start:])) for start in range(4)):
            return False
        return anchor in self._letters


class Phrase:
    """A regular expression over lower-case text, compiled and run only on text that has the letters of `anchor`."""

    def __init__(self, source: str, *, anchor: str) -> None:
        self.source = source
        self.anchor = letters_of(anchor.encode("ascii", "ignore"))

    def pattern(self) -> str:
        return self.source

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern())

    def is_possible_in(self, text: Text) -> bool:
        return text.has(self.anchor)

    def spans(self, text: Text) -> Iterator[tuple[int, int]]:
        for match in self._compiled.finditer(text.lower):
            if _is_whole(text.original, *match.span()):
                yield match.span()


class _Wording(Phrase):
    """One wording in the language, with its alternatives spelled out."""

    def is_possible_in(self, text: Text) -> bool:
        # A wording in another script has no letters to be anchored by, so its first word stands in.
        return text.has(self.anchor) if self.anchor else _TOKEN.split(self.source.lower())[0] in text.lower

    def pattern(self) -> str:
        wording = " ".join(self.source.lower().split())
        return "".join(_MEANINGS.get(token) or re.escape(token) for token in _TOKEN.split(wording))


class Around(Phrase):
    """A name, where the words just before it match `lead` or those just after it match `trail`.

    Both are regular expressions over lower-case words with single spaces, into which `OUT_OF_MEMORY`, `out-of-memory`
    and `OutOfMemory` are turned first. They only ever see a few words, so they cannot take long.
    """

    def __init__(self, name: str, *, lead: str, trail: str = "(?!)", unless_after: tuple[str, ...] = ()) -> None:
        super().__init__(re.escape(name).replace(r"\ ", "[ _-]?"), anchor=name)
        self._lead, self._trail = rf"(?:\b|(?=n't))(?:{lead})$", trail
        self._unless_after = tuple(f"{word} " for word in unless_after)

    def spans(self, text: Text) -> Iterator[tuple[int, int]]:
        judged: dict[tuple[str, str], bool] = {}  # a training log says the same of its memory on every line
        for match in self._compiled.finditer(text.lower):
            start, end = match.span()
            sides = text.zeroed[max(start - _CLAUSE, 0) : start + 1], text.zeroed[end - 1 : end + _CLAUSE]
            if sides not in judged:
                judged[sides] = _is_whole(text.original, start, end) and self._fits(*sides)
            if judged[sides]:
                yield start, end

    def _fits(self, before: str, after: str) -> bool:
        """Each side comes with one letter of the name."""
        before, after = _plain(before)[:-1], _plain(after)[1:]
        if before.endswith(self._unless_after):
            return False
        return bool(re.match(self._trail, after) or re.search(self._lead, before))


def _plain(words: str) -> str:
    return _WORD_BREAK.sub(" ", _DIGITS.sub("0", words)).lower()


def _is_whole(text: str, start: int, end: int) -> bool:
    return not _splits_a_word(text, start) and not _splits_a_word(text, end)


def _splits_a_word(text: str, position: int) -> bool:
    pair = text[max(position - 1, 0) : position + 1]
    if len(pair) < 2 or not pair.isascii():
        return False
    return pair.isdigit() or (pair.isalpha() and (pair[1].islower() or pair.isupper()))


def _wordings(line: str) -> Iterator[Phrase]:
    if line.count("*") > 1:
        raise ValueError(f"a phrase may have only one *: {line}")
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(_CHOICE.split(line))]
    for wording in map("".join, product(*choices)):
        yield _Wording(wording, anchor=max(wording.split("*"), key=len) if "*" in wording else wording)


class Phrases:
    """A set of phrases: blocks of text with one on each line, and `Phrase`s for what the language cannot say."""

    def __init__(self, *sources: str | Phrase) -> None:
        self._sources = sources

    @cached_property
    def all(self) -> list[Phrase]:
        phrases = [source for source in self._sources if isinstance(source, Phrase)]
        lines = [line for source in self._sources if isinstance(source, str) for line in source.splitlines()]
        return phrases + [phrase for line in map(str.strip, lines) if line for phrase in _wordings(line)]

    def first(self, text: Text) -> tuple[int, int] | None:
        """Where the first of the phrases that occurs in `text` does."""
        return next((span for phrase in text.possible(self) for span in phrase.spans(text)), None)

"""Cuts a log of any size down to the parts worth reading, in one pass and constant memory.

A regular expression reads some 20 MB a second, and one search for each phrase is slower still. So each block is
reduced to its letters and viewed as 8-byte integers. Any occurrence of an anchor of 15 letters covers one of those
integers whole, so one set intersection tells which of hundreds of anchors a block may hold.
"""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from elbowroom.diagnosis.logs.phrases import letters_of
from elbowroom.diagnosis.logs.rules import RULES

BLOCK_BYTES = 32 << 10
_WORD = 8
_LONG = 2 * _WORD - 1
_HEAD_BLOCKS, _TAIL_BLOCKS = 2, 16  # always read: the head shows the platform, and the tail the end
_MOST_KEPT = 32  # of first occurrences, and of last ones
_MOST_FALSE_ALARMS = 20
_BEFORE_BYTES, _AFTER_BYTES = 8 << 10, 2 << 10  # room for the traceback above an error, and what followed it
# Phrases too short to be anchors are found in a huge log's middle by these, which come with nearly all of them.
_LONG_SIGNS = (
    b"tracebackmostrecentcalllast",
    b"terminatecalledafterthrowing",
    b"elbowroomverdict",
    b"thejobiswaitingnotdead",
    b"elbowroomresumed",
)
_SHORT_SIGNS = (b"outofmemory", b"memoryerror")  # each costs a search of its own, a third of a second a gigabyte


class Excerpt(NamedTuple):
    """A stretch of a log's bytes, with the offset and the line at which it begins."""

    offset: int
    line: int
    data: bytes


def _words_of(letters: bytes) -> "memoryview[int]":
    return memoryview(letters)[: len(letters) // _WORD * _WORD].cast("Q")


def _word_at(anchor: bytes, start: int) -> int:
    return int.from_bytes(anchor[start : start + _WORD], sys.byteorder)


class _Anchors:
    """The rules' long anchors, each watched through eight of its words: one for each way in which it can be aligned."""

    def __init__(self) -> None:
        self._false_alarms: Counter[tuple[bytes, int]] = Counter()
        self._watched: dict[int, list[tuple[bytes, int]]] = {}
        for anchor in {phrase.anchor for rule in RULES for phrase in rule.phrases.all}.union(_LONG_SIGNS):
            for start in range(_WORD if len(anchor) >= _LONG else 0):
                self._watch(anchor, start)

    def _watch(self, anchor: bytes, start: int) -> None:
        self._watched.setdefault(_word_at(anchor, start), []).append((anchor, start))

    def _move_on(self, anchor: bytes, start: int) -> None:
        """Watches an anchor's next word in place of one that is common in this log, until all have proved common."""
        self._watched[_word_at(anchor, start)].remove((anchor, start))
        self._false_alarms[anchor, start] += 1
        if self._false_alarms[anchor, start] < _MOST_FALSE_ALARMS:
            self._watch(anchor, start + _WORD if start + 2 * _WORD <= len(anchor) else start % _WORD)

    def found_in(self, data: bytes) -> list[bytes]:
        if b" " not in data:  # encoded data, such as an image; it is the slowest to sift and holds no message
            return []
        letters = letters_of(data)
        verdicts = {anchor: anchor in letters for anchor in _SHORT_SIGNS}
        for word in self._watched.keys() & _words_of(letters):
            for anchor, start in tuple(self._watched[word]):
                if anchor not in verdicts:
                    verdicts[anchor] = anchor in letters
                if not verdicts[anchor]:
                    self._move_on(anchor, start)
        return [anchor for anchor, is_there in verdicts.items() if is_there]


def _blocks(chunks: Iterable[bytes]) -> Iterator[Excerpt]:
    offset, line, rest = 0, 1, b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % BLOCK_BYTES
        for start in range(0, whole, BLOCK_BYTES):
            block = data[start : start + BLOCK_BYTES]
            yield Excerpt(offset, line, block)
            offset += BLOCK_BYTES
            line += block.count(b"\n")
        rest = data[whole:]
    yield Excerpt(offset, line, rest)


def _with_context(before: Excerpt, block: Excerpt, after: Excerpt) -> Excerpt:
    lead = before.data[-_BEFORE_BYTES:]
    data = lead + block.data + after.data[:_AFTER_BYTES]
    return Excerpt(block.offset - len(lead), block.line - lead.count(b"\n"), data)


def sift(chunks: Iterable[bytes]) -> list[Excerpt]:
    """The head, the tail, and the surroundings of each anchor's first and last occurrence. A small log comes whole."""
    head: list[Excerpt] = []
    tail: deque[Excerpt] = deque()
    firsts: list[Excerpt] = []
    lasts: dict[bytes, Excerpt] = {}
    previous = anchors = None
    for newest in _blocks(chunks):
        (head if len(head) < _HEAD_BLOCKS else tail).append(newest)
        if len(tail) <= _TAIL_BLOCKS:
            continue
        before, block = previous or head[-1], tail.popleft()
        anchors = anchors or _Anchors()
        if found := anchors.found_in(before.data[-256:] + block.data + tail[0].data[:256]):
            excerpt = _with_context(before, block, tail[0])
            if len(firsts) < _MOST_KEPT and any(anchor not in lasts for anchor in found):
                firsts.append(excerpt)
            lasts.update(dict.fromkeys(found, excerpt))
        previous = block
    if previous:  # the first block of the tail may hold an error whose traceback began above it
        firsts.append(_with_context(previous, tail[0], tail[1]))
    return _joined(sorted({*head, *firsts, *sorted(set(lasts.values()))[-_MOST_KEPT:], *tail}))


def _joined(excerpts: list[Excerpt]) -> list[Excerpt]:
    joined = excerpts[:1]
    for excerpt in excerpts[1:]:
        last = joined[-1]
        overlap = last.offset + len(last.data) - excerpt.offset
        if overlap < 0:
            joined.append(excerpt)
        else:
            joined[-1] = last._replace(data=last.data + excerpt.data[overlap:])
    return joined

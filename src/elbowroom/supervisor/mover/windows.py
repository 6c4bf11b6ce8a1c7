"""Which memory of a stopped process can be moved, cut into windows, and which of those is coldest."""

import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from elbowroom.supervisor.mover.memory import ABSENT, OWN, PAGE, SHARED, Mapping
from elbowroom.supervisor.mover.stop import Process
from elbowroom.supervisor.mover.store import ANONYMOUS, Origins
from elbowroom.units import MIB

# Every other flag asks for something that a mapping of a file would lose: a lock, a stack's growth, being wiped in a
# fork, userfaultfd, a seal, a protection key, a device.
_PLAIN_FLAGS = frozenset(b"rd wr mr mw me ac nr sd hg nh mg sr rr dc dd".split())
_DONT_DUMP = 16  # madvise; a Python that was built against an old glibc lacks the name
KEPT_FROM_FORKS = 1 << mmap.MADV_DONTFORK
_MARKS = {b"dc": KEPT_FROM_FORKS, b"dd": 1 << _DONT_DUMP}
_FEWEST_BYTES = 1 << 16  # less is not worth a file and a mapping
_FEWEST_OF_A_FILE_BYTES = MIB  # leaves out the data of libraries
_THREAD_BYTES = 1 << 16  # around a thread's pointer: what glibc and the kernel write while it carries out orders
_SURVEY_BYTES = 256 * MIB


def window_bytes(limit_bytes: int) -> int:
    """The size of a window under that limit.

    Large windows are written and read back faster, and take fewer mappings. A few must fit in the margin.
    """
    return min(max(1 << (limit_bytes // 128).bit_length() >> 1, 2 * MIB), 32 * MIB)


@dataclass(eq=False)
class Window:
    """A range that becomes one mapping of one file. It never crosses a multiple of the window size."""

    process: Process
    start: int
    end: int
    is_writable: bool
    marks: int  # a bit for each madvise that the new mapping needs too. V8 keeps its whole heap from forks
    origin: int  # the descriptor of the file that the job mapped here, or ANONYMOUS
    offset: int  # in that file, and in the new one
    is_heap: bool
    was_moved: bool
    pages: bytes  # the state of each; see `ProcessMemory.pages`

    @property
    def size_bytes(self) -> int:
        return self.end - self.start

    @property
    def own_bytes(self) -> int:
        return self.pages.count(OWN) * PAGE

    @property
    def shared_bytes(self) -> int:
        return self.pages.count(SHARED) * PAGE

    @property
    def data_bytes(self) -> int:
        """How much has to be written."""
        is_backed = self.was_moved or self.origin != ANONYMOUS
        return self.size_bytes - (0 if is_backed else self.pages.count(ABSENT) * PAGE)

    def cut(self, start: int, end: int) -> None:
        self.pages = self.pages[(start - self.start) // PAGE : (end - self.start) // PAGE]
        self.offset += start - self.start
        self.start, self.end = start, end


def find_windows(process: Process, mappings: Iterable[Mapping], size_bytes: int, origins: Origins) -> list[Window]:
    windows: list[Window] = []
    spared = _spared_ranges(process)
    for mapping in mappings:
        origin = _origin_if_movable(process, mapping, origins)
        if origin is None:
            continue
        for start, end in _without(mapping.start, mapping.end, spared):
            for window in _cut_up(process, mapping, origin, start, end, size_bytes):
                if windows and _continues(windows[-1], window, size_bytes):
                    _join(windows[-1], window)
                else:
                    windows.append(window)
    return [window for window in windows if window.own_bytes + window.shared_bytes >= _FEWEST_BYTES]


def _origin_if_movable(process: Process, mapping: Mapping, origins: Origins) -> int | None:
    if not mapping.anonymous_bytes or mapping.access not in (b"rw-p", b"r--p"):
        return None
    if not _PLAIN_FLAGS.issuperset(mapping.flags.split()):
        return None
    if name := mapping.moved_name:
        return origins.named_in(name)
    if not mapping.inode:
        return ANONYMOUS if mapping.path in (b"", b"[heap]") or mapping.path.startswith(b"[anon:") else None
    return origins.open(process.borrowed.tid, mapping) if mapping.anonymous_bytes >= _FEWEST_OF_A_FILE_BYTES else None


def _spared_ranges(process: Process) -> list[tuple[int, int]]:
    """What changes between the copy and the swap: the port, and the storage of the thread that does the swapping."""
    thread, port = process.borrowed, process.port
    pointer, rseq = thread.registers.thread_pointer(), thread.rseq_address()
    ranges = [(port.frames, port.scratch_end), (pointer - _THREAD_BYTES, pointer + _THREAD_BYTES), (rseq, rseq + 64)]
    ranges.append((process.port_address, process.port_address + PAGE))
    return sorted((start // PAGE * PAGE, -(-end // PAGE) * PAGE) for start, end in ranges)


def _without(start: int, end: int, holes: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for hole_start, hole_end in holes:
        if hole_start < end and start < hole_end:
            if start < hole_start:
                yield start, hole_start
            start = hole_end
    if start < end:
        yield start, end


def _cut_up(process: Process, mapping: Mapping, origin: int, start: int, end: int, size_bytes: int) -> Iterator[Window]:
    """Cuts a mapping into windows.

    Ends once it has found all private pages, since a mapping can be terabytes of nothing.
    """
    assert process.memory
    marks = sum(_MARKS.get(flag, 0) for flag in mapping.flags.split())
    unfound_pages = mapping.anonymous_bytes // PAGE
    while start < end and unfound_pages > 0:
        stretch_start, stretch_end = start, min(end, (start // _SURVEY_BYTES + 1) * _SURVEY_BYTES)
        states = process.memory.pages(stretch_start, stretch_end)
        unfound_pages -= states.count(OWN)
        while start < stretch_end:
            window_end = min(stretch_end, (start // size_bytes + 1) * size_bytes)
            pages = states[(start - stretch_start) // PAGE : (window_end - stretch_start) // PAGE]
            if OWN in pages or SHARED in pages:
                offset = start % size_bytes if origin == ANONYMOUS else mapping.offset + start - mapping.start
                is_writable, is_heap = mapping.access == b"rw-p", mapping.path == b"[heap]"
                was_moved = bool(mapping.moved_name)
                yield Window(process, start, window_end, is_writable, marks, origin, offset, is_heap, was_moved, pages)
            start = window_end


def _continues(window: Window, following: Window, size_bytes: int) -> bool:
    ends = (window.end, window.offset + window.size_bytes, window.origin, window.is_writable, window.marks)
    begins = (following.start, following.offset, following.origin, following.is_writable, following.marks)
    return ends == begins and following.start % size_bytes != 0


def _join(window: Window, following: Window) -> None:
    window.end = following.end
    window.pages += following.pages
    window.was_moved |= following.was_moved


def trim(group: list[Window]) -> None:
    """Leaves out untouched pages at both ends. The job may be about to fill them, which is faster in plain memory."""
    if any(window.was_moved for window in group):
        return
    untouched = bytes([ABSENT])
    before = min(len(window.pages) - len(window.pages.lstrip(untouched)) for window in group)
    after = min(len(window.pages) - len(window.pages.rstrip(untouched)) for window in group)
    for window in group:
        window.cut(window.start + before * PAGE, window.end - after * PAGE)


class _Use(NamedTuple):
    """What is known of a window's use."""

    since: int | None  # the move at which it was first seen in RAM; None while it is on disk
    returns: int  # how often it has been moved, or found pinned


class Ranking:
    """Orders windows by when they were last known to be written, which is all that shows without root.

    Memory that is only read needs no such care: once moved, it is page cache, which the kernel keeps while it is
    used."""

    def __init__(self) -> None:
        self._uses: dict[tuple[int, int], _Use] = {}
        self._move = 0
        self._size_bytes = 0

    def coldest_first(self, windows: Iterable[Window], size_bytes: int) -> list[list[Window]]:
        """The windows in the order in which to move them.

        Forks have the same data at the same address, and RAM is freed only once all of them let go: so in groups.
        """
        self._move += 1
        self._size_bytes = size_bytes
        groups: dict[tuple[int, ...], list[Window]] = {}
        for window in windows:
            groups.setdefault((window.start, window.end, window.origin, window.offset), []).append(window)
        ranked = sorted(groups.values(), key=self._rank)
        pids = {window.process.pid for group in ranked for window in group}
        self._uses = {place: use for place, use in self._uses.items() if place[0] in pids}
        return ranked

    def _rank(self, group: list[Window]) -> tuple[float, int, int]:
        first, uses = group[0], [self._seen(window) for window in group]
        gain_bytes = sum(window.own_bytes for window in group) + max(window.shared_bytes for window in group)
        # Writing a whole window to free a few pages of it comes last.
        waste = max(window.data_bytes for window in group) / gain_bytes
        # What came back after a move is in use. Each return keeps it in RAM for twice as many moves.
        written_at = min(since for since, _ in uses) + 2 ** min(max(returns for _, returns in uses), 20) - 1
        # Among equals the oldest goes first: the heap grows upwards, and other mappings downwards.
        return (waste if waste > 4 else 0, written_at, first.start - (1 << 60) if first.is_heap else -first.start)

    def _seen(self, window: Window) -> tuple[int, int]:
        since, returns = self._uses.get(self._place(window), _Use(None, 0))
        since = self._move if since is None else since
        self._uses[self._place(window)] = _Use(since, returns)
        return since, returns

    def has_returned(self, group: list[Window]) -> bool:
        return any(self._uses.get(self._place(window), _Use(None, 0)).returns for window in group)

    def note_tried(self, window: Window) -> None:
        returns = self._uses.get(self._place(window), _Use(None, 0)).returns
        self._uses[self._place(window)] = _Use(None, returns + 1)

    def _place(self, window: Window) -> tuple[int, int]:
        return window.process.pid, window.start // self._size_bytes

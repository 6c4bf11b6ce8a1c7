"""The decisions of the GPU rescue. Nothing here touches torch or a card."""

import collections

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

GRAIN = 2 << 20  # the least that the driver maps


class Steadiness:
    """Whether the job has shown that it fits. One that never did, or is still searching for its size, has not."""

    STEPS = 3  # Lightning's finder, and those written after it, make as many in all with each size

    def __init__(self) -> None:
        self._steps = 0
        self._level_bytes = 0
        self._errors = 0

    def step(self, peak_bytes: int, errors: int) -> bool:
        if peak_bytes > 1.25 * self._level_bytes or errors != self._errors:
            self._steps, self._level_bytes, self._errors = 0, peak_bytes, errors
        elif peak_bytes:
            self._steps += 1
        return self._steps >= self.STEPS


class Pace:
    """What the rescue costs, against the steps that needed none."""

    _SLOW = 2.0
    _LEAST_TIMEOUT_S = 60.0

    def __init__(self) -> None:
        self.wait_s = None  # type: float | None  # what the user chose
        self._usual = collections.deque(maxlen=15)  # type: collections.deque[float]
        self._aided = collections.deque(maxlen=9)  # type: collections.deque[float]
        self._slow_s = 0.0
        self.lost_s = 0.0

    def step(self, seconds: float, work: float, is_aided: bool) -> None:
        if not is_aided:
            self._usual.append(seconds / work)
            self._aided.clear()
        elif self._usual:
            self._aided.append(seconds / work)
            lost_s = max(0.0, seconds - work * _median(self._usual))
            self.lost_s += lost_s
            if self._stays_slow():
                self._slow_s += lost_s

    def forget(self) -> None:
        """Forgets the steps so far, since work is counted in another unit from now on."""
        self._usual.clear()
        self._aided.clear()

    @property
    def slowdown(self) -> "float | None":
        """How much slower the last steps with memory on the host were, once there are a few."""
        return _median(self._aided) / _median(self._usual) if len(self._aided) >= 3 else None

    def _stays_slow(self) -> bool:
        """Whether the last steps were all slow. One long step may be an evaluation, or a save."""
        return (self.slowdown or 0) > self._SLOW

    def is_too_slow(self, age_s: float) -> bool:
        timeout_s = max(self._LEAST_TIMEOUT_S, age_s / 10) if self.wait_s is None else self.wait_s
        return self._stays_slow() and self._slow_s > timeout_s


def _median(values: "Iterable[float]") -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


class Shortages:
    """Tells a shortage that lasts from a spike, which is cheaper to meet each time it comes."""

    _WINDOW_STEPS = 12
    _SMALL_BYTES = 256 << 20

    def __init__(self) -> None:
        self._recent = []  # type: list[tuple[int, int]]

    def lasting_bytes(self, step: int, short_bytes: int, is_lasting: bool) -> int:
        """How much should leave the card for good after this short step; 0 for a spike."""
        self._recent = [pair for pair in self._recent if step - pair[0] < self._WINDOW_STEPS] + [(step, short_bytes)]
        if is_lasting and short_bytes <= self._SMALL_BYTES:
            return short_bytes
        return min(size for _, size in self._recent) if len(self._recent) >= (2 if is_lasting else 3) else 0


class Outlived:
    """Finds what a leak has added: the blocks, as (address, size), that stay from scan to scan.

    A tensor that each step makes anew often gets the same address. So a block counts only as far as there are more of
    its size than at the first scan.
    """

    def __init__(self, blocks: "Iterable[tuple[int, int]]") -> None:
        self._first_seen = dict.fromkeys(blocks, 0)
        self._counts = collections.Counter(size for _, size in self._first_seen)
        self._scans = 0

    def scan(self, blocks: "Iterable[tuple[int, int]]", least_age: int) -> "list[tuple[int, int]]":
        self._scans += 1
        self._first_seen = {block: self._first_seen.get(block, self._scans) for block in blocks}
        surplus = collections.Counter(size for _, size in self._first_seen) - self._counts
        outlived = []
        for block, first_seen in sorted(self._first_seen.items(), key=lambda item: item[1]):
            if 0 < first_seen <= self._scans - least_age and surplus[block[1]] > 0:
                surplus[block[1]] -= 1
                outlived.append(block)
        return outlived


def first_bytes(blocks: "Iterable[tuple[int, int]]", wanted_bytes: int) -> "list[tuple[int, int]]":
    """The lowest parts of the blocks, as (address, size), that add up to at least so much."""
    parts = []
    for address, size in sorted(blocks):
        if wanted_bytes > 0:
            parts.append((address, min(size, -(-wanted_bytes // GRAIN) * GRAIN)))
            wanted_bytes -= size
    return parts


def whole_grains(blocks: "Iterable[tuple[int, int]]") -> "list[tuple[int, int]]":
    """The sorted ranges, as (start, end), that the blocks cover and the driver can map."""
    merged = []  # type: list[list[int]]
    for address, size in sorted(blocks):
        if merged and address <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], address + size)
        else:
            merged.append([address, address + size])
    ranges = ((-(-start // GRAIN) * GRAIN, end // GRAIN * GRAIN) for start, end in merged)
    return [(start, end) for start, end in ranges if start < end]

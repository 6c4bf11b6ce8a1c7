"""Chooses, from how the job fares, how much RAM is left to the page cache and how far the kernel reads ahead."""

from typing import NamedTuple

from elbowroom.supervisor.mover.ledger import ReadAhead

_PAGING_SHARE = 0.25
_CACHE_STEP, _MOST_CACHE = 1 / 8, 3 / 8  # of the limit
_CALM_S = 30.0
_STALLED_SHARE = 0.05  # a job that computes for less of its time is worth a trial
_TRIAL_S = 1.5
_LONGEST_REST_S = 300.0
_TRIED = (ReadAhead.USUAL, ReadAhead.NONE, ReadAhead.HUGE)  # of equals the first wins, since it is never far wrong


class Stretch(NamedTuple):
    """Some time in which the job was not stopped."""

    seconds: float
    paging_s: float
    working_s: float  # CPU time in its own code


class Tuning:
    """No one read-ahead suits all: a sweep is ten times slower with none, and a shuffle a hundred times with the most.
    Nothing shows which of them a job does, so a job that has all but stalled is tried with each."""

    def __init__(self) -> None:
        self.read_ahead = ReadAhead.HUGE
        self._cache_share = 0.0
        self._calm_s = 0.0
        self._so_far = Stretch(0, 0, 0)
        self._scores: dict[ReadAhead, float] = {}  # of the trials under way
        self._rest_s = self._rest_left_s = 0.0

    def cache_bytes(self, limit_bytes: int) -> int:
        return int(self._cache_share * limit_bytes)

    def add(self, stretch: Stretch) -> None:
        self._size_cache(stretch)
        self._rest_left_s -= stretch.seconds
        self._so_far = Stretch(*map(sum, zip(self._so_far, stretch, strict=True)))
        if self._so_far.seconds >= _TRIAL_S:
            self._judge(self._so_far)
            self._so_far = Stretch(0, 0, 0)

    def _size_cache(self, stretch: Stretch) -> None:
        """Leaves more RAM to the page cache while the job is paging.

        Without swap the kernel cannot trade private pages for cached ones, however much more those are used.
        """
        if stretch.paging_s > _PAGING_SHARE * stretch.seconds:
            self._calm_s = 0.0
            self._cache_share = min(self._cache_share + _CACHE_STEP, _MOST_CACHE)
        else:
            self._calm_s += stretch.seconds
        if self._calm_s > _CALM_S:
            self._cache_share = self._rest_s = 0.0

    def _judge(self, stretch: Stretch) -> None:
        is_paging = stretch.paging_s > stretch.seconds / 2
        is_stalled = is_paging and stretch.working_s < _STALLED_SHARE * stretch.seconds
        # With less read-ahead a sweep never quite stalls, but may go much faster with more.
        is_worth_trying = is_stalled or (is_paging and self.read_ahead != ReadAhead.HUGE)
        if not self._scores and (not is_worth_trying or self._rest_left_s > 0):
            return
        self._scores[self.read_ahead] = stretch.working_s / stretch.seconds
        untried = [read_ahead for read_ahead in _TRIED if read_ahead not in self._scores]
        self.read_ahead = untried[0] if untried else max(_TRIED, key=self._scores.__getitem__)
        if not untried:
            self._scores = {}
            self._rest_left_s = self._rest_s = min(max(2 * self._rest_s, 8 * _TRIAL_S), _LONGEST_REST_S)

"""Runs in a loader worker, and makes it wait before a batch until there is memory for it.

It changes only when a worker takes its next task, never which tasks it gets or their order, so the results stay the
same. The batch that the trainer takes next never waits, so the job always moves.

The gate answers for the batches, which are shared memory and cannot be moved later. Private memory that comes without
warning, such as a checkpoint's or a second loader's, is left to the mover.
"""

import collections
import os
import resource
import time

from . import loader_board as at
from .loader_batch import BatchSize
from .loader_headroom import Headroom, give_back_freed_memory, peak_resident_bytes, resident_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLENTY = 8  # with room for this many full queues, a worker skips its checks for a while
_PLENTY_ALONE = 2  # the same, where no other loader is known to share the limit
_FASTEST_FILL = 4 << 30  # bytes a second that one worker could take
_SHORTEST_UNCHECKED_S, _LONGEST_UNCHECKED_S = 0.1, 1.0
_QUICK_BATCH_S = 0.002  # a batch that is made faster than this cannot be large, and is not measured
_FIRST_BATCH_S = 2.0  # how long the others wait to learn the size of a new loader's first batch,
_FIRST_BATCH_BYTES = 4 << 30  # unless each has this much room
_STARVED_S = 5.0  # a trainer that waits this long may be waiting for a worker that needs a held one
_LONG_STARVED_S = 60.0
_SILENT_SUPERVISOR_S = 10.0
_COPIES = 3  # of a batch, usually, while it is made: the samples, the batch, and its shared copy
_NEVER = float("inf")


def attach(index_queue: "Any", data_queue: "Any", done_event: "Any", worker_id: int) -> None:
    board = at.job_board()
    if board and worker_id < at.MOST_WORKERS:
        gate = _Gate(board, index_queue.get, data_queue.put, done_event, worker_id)
        index_queue.get, data_queue.put = gate.get, gate.put


class _Gate:
    """Stands in for one worker's `get` of a task and `put` of a batch. With plenty of room, both take a few steps."""

    def __init__(self, board: at.LoaderBoard, get: "Any", put: "Any", done_event: "Any", worker_id: int) -> None:
        self._board, self._room = board, Headroom(board)
        self._get, self._put, self._done_event, self._worker_id = get, put, done_event, worker_id
        self._loader = None  # type: Any
        self._mine = memoryview(bytearray(64)).cast("q")  # until the slot is known
        self._began = self._unchecked_until = self._unchecked_samples = 0.0
        self._quick_s = _QUICK_BATCH_S
        self._admitted = None  # type: tuple[int, int, int] | None  # samples, resident bytes and faulted bytes
        self._waits_us = collections.deque()  # type: collections.deque[int]
        self._is_exhausted = False
        self._last_beat = -1

    def get(self, block: bool = True, timeout: "float | None" = None) -> "Any":
        task = self._get(block, timeout)
        if type(task) is tuple:
            self._began = time.monotonic()
            samples = len(task[1]) if type(task[1]) is list else 1
            if self._began > self._unchecked_until or samples > self._unchecked_samples:
                self._attempt(self._admit, task[0], samples)
        else:  # the next epoch of persistent workers, or the end
            self._is_exhausted = False
            self._mine[at.MADE] = 0
        return task

    def put(self, result: "Any") -> None:
        if type(result[0]) is int:
            self._mine[at.MADE] = result[0] + 1
            if self._admitted or time.monotonic() - self._began > self._quick_s:
                self._attempt(self._measure, result[1])
        self._put(result)

    def _attempt(self, step: "Any", *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception:  # this worker goes on unguarded
            self._admitted = None
            self._unchecked_until = self._unchecked_samples = self._quick_s = _NEVER
            self._mine[at.WAITING] = self._mine[at.BUSY] = 0
            self._room.release()

    def _find_loader(self) -> None:
        """Finds this worker's slot, which the main process fills before it sends the first task."""
        for slot in self._board.slots():
            if slot.words[at.STATE] != at.ENDED and slot.worker(self._worker_id)[at.PID] == os.getpid():
                self._loader, self._mine = slot, slot.worker(self._worker_id)
                self._waits_us = collections.deque(maxlen=slot.words[at.PREFETCH])
                return
        raise LookupError("this loader is not on the board")

    def _admit(self, index: int, samples: int) -> None:
        if self._loader is None:
            self._find_loader()
        if self._is_exhausted:  # torch skips the task
            return
        words, free = self._loader.words, self._room.free_bytes()
        self._quick_s = _QUICK_BATCH_S
        if self._is_plenty(free, samples):
            self._skip_checks(free, samples)
        elif words[at.GATED]:
            self._wait(index, samples)
            self._room.claim(0, resident_bytes() + self._cost(samples))
        self._mine[at.BUSY], self._mine[at.WAITING] = 1, 0
        self._admitted = (samples, resident_bytes(), _faulted_bytes())
        self._began = time.monotonic()

    def _cost(self, samples: int) -> int:
        """The most memory that making a batch of this many samples is expected to take; 0 until one was made."""
        words = self._loader.words
        return int(words[at.COST_BYTES] * max(1, samples / max(1, words[at.COST_SAMPLES])))

    def _is_plenty(self, free: int, samples: int) -> bool:
        words = self._loader.words
        queue_bytes = self._cost(samples) * words[at.WORKERS] * words[at.PREFETCH]
        if not queue_bytes:
            return False
        return bool(free > _PLENTY * queue_bytes or (free > _PLENTY_ALONE * queue_bytes and self._is_alone()))

    def _is_alone(self) -> bool:
        is_rank = self._loader.words[at.RANK] >= 0
        return not is_rank and sum(slot.words[at.STATE] != at.ENDED for slot in self._board.slots()) == 1

    def _skip_checks(self, free: int, samples: int) -> None:
        """Skips the checks for as long as the room lasts at worst, and measures only batches that could fill it."""
        words = self._loader.words
        lasts_s = free / _FASTEST_FILL / words[at.WORKERS]
        self._unchecked_until = self._began + min(_LONGEST_UNCHECKED_S, max(_SHORTEST_UNCHECKED_S, lasts_s))
        self._unchecked_samples = 2 * samples
        self._quick_s = max(_QUICK_BATCH_S, lasts_s / words[at.PREFETCH] / _PLENTY)

    def _wait(self, index: int, samples: int) -> None:
        began = time.monotonic()
        self._mine[at.WAITING] = index + 1
        self._wait_for_first_size(index, began + _FIRST_BATCH_S)
        cost = self._cost(samples)
        if cost and not self._has_room(index, samples):
            give_back_freed_memory()
            self._wait_for_room(index, samples)
        elif cost and self._room.free_bytes() < cost + self._board.header[at.MOST_MARGIN]:
            give_back_freed_memory()  # or the mover would soon write it to disk
        # A batch is late by at most the waits of those that were in this worker's queue with it.
        self._waits_us.append(int((time.monotonic() - began) * 1e6))
        self._mine[at.LATE_US] = sum(self._waits_us)

    def _wait_for_first_size(self, index: int, deadline: float) -> None:
        words = self._loader.words
        while not words[at.COST_BYTES] and not self._must_go(index) and time.monotonic() < deadline:
            if self._room.free_bytes() > words[at.WORKERS] * _FIRST_BATCH_BYTES:
                return
            time.sleep(0.003)

    def _wait_for_room(self, index: int, samples: int) -> None:
        """Only the first of a loader's waiting workers keeps checking the room."""
        words = self._loader.words
        began = starved_since = time.monotonic()
        held_before_us, position = self._mine[at.HELD_US], words[at.POSITION]
        while not self._must_go(index):
            now, is_first = time.monotonic(), not self._workers_ahead(index)
            is_starving = is_first and position == words[at.POSITION] and position & 1
            if not is_starving:
                position, starved_since = words[at.POSITION], now
            if is_first and (self._has_room(index, samples) or self._is_next_to_drain()):
                return
            if self._has_starved(now - starved_since, samples):
                return
            time.sleep(min(0.02, max(0.001 if is_first else 0.003, (now - began) / 20)))
            self._mine[at.HELD_US] = held_before_us + int((time.monotonic() - began) * 1e6)

    def _workers_ahead(self, index: int) -> int:
        """How many of this loader's workers wait with an earlier batch."""
        return sum(0 < waiting <= index for waiting in self._loader.column(at.WAITING))

    def _has_room(self, index: int, samples: int) -> bool:
        """Claims the room if there is some. If not, the loader's first waiting worker claims its place in the line."""
        words, room = self._loader.words, self._room
        cost, ahead = self._cost(samples), self._workers_ahead(index)
        place = max(1, index - (words[at.POSITION] >> 1))
        # The margin is in proportion to the queue, so that a short queue of small batches fits.
        margin = min(self._board.header[at.MOST_MARGIN], 2 * cost + place * words[at.BATCH_BYTES])
        need, target = (1 + ahead) * cost + margin, resident_bytes() + cost
        if room.free_bytes() >= need:
            room.claim(0, target)  # first, so that of two workers that check at once, at least one sees the other
            claimed = room.claimed_before(place)  # before the usage, so that what is taken meanwhile is not missed
            if room.free_bytes() - claimed >= need:
                return True
        if ahead:
            room.release()
        else:
            room.claim(place, target)
        return False

    def _has_starved(self, starved_s: float, samples: int) -> bool:
        """Whether the trainer has waited too long. Its storage may only be slow, so a batch with no room goes late."""
        if starved_s <= max(_STARVED_S, 3e-6 * self._loader.words[at.SLOWEST_US]):
            return False
        return starved_s > _LONG_STARVED_S or self._room.free_bytes() >= self._cost(samples)

    def _is_next_to_drain(self) -> bool:
        """The trainer takes no batch of an abandoned epoch, but waits for them all; so one worker always goes on."""
        return bool(self._loader.words[at.POSITION] == at.DRAINING and not any(self._loader.column(at.BUSY)))

    def _must_go(self, index: int) -> bool:
        """Whether the trainer takes this batch next, the loader is ending, or its process or the supervisor is gone."""
        words = self._loader.words
        if index <= words[at.POSITION] >> 1:
            return True
        if words[at.STATE] != at.OPEN:
            self._wait_until_done()
            return True
        return not _is_alive(words[at.OWNER]) or self._is_supervisor_gone()

    def _wait_until_done(self) -> None:
        """Waits for the event that torch sets next, without which the worker would make a batch for nobody.

        The event's own `wait` is not used, since a process that is killed in there hangs whoever sets it."""
        deadline = time.monotonic() + 5
        while not self._done_event.is_set() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _is_supervisor_gone(self) -> bool:
        beat = self._board.header[at.HEARTBEAT_MS]
        if beat and beat != self._last_beat and time.monotonic() - beat / 1000 > _SILENT_SUPERVISOR_S:
            time.sleep(1.5)  # after Ctrl-Z and fg, it has merely not had its turn yet
            self._last_beat = beat
        return self._board.header[at.HEARTBEAT_MS] in (0, self._last_beat)

    def _measure(self, batch: object) -> None:
        """Posts the batch's size, and what it cost to make."""
        words, admitted, self._admitted = self._loader.words, self._admitted, None
        words[at.SLOWEST_US] = max(words[at.SLOWEST_US], int((time.monotonic() - self._began) * 1e6))
        self._is_exhausted = type(batch).__name__ == "_IterableDatasetStopIteration"
        size = BatchSize(batch)
        cost = size.total_bytes + int(size.unshared_bytes)
        if admitted:
            samples, resident, faulted = admitted
            # The peak may be an older one, so it counts only as far as this batch touched new pages. Huge pages hide
            # those, hence the allowance for the usual copies.
            touched = max(_faulted_bytes() - faulted, _COPIES * size.total_bytes)
            cost = max(cost, min(peak_resident_bytes() - resident, touched))
            words[at.COST_SAMPLES] = max(samples, words[at.COST_SAMPLES] * 3 // 4)
            words[at.COST_BYTES] = max(1, cost, words[at.COST_BYTES] * 3 // 4)
        elif cost > words[at.COST_BYTES]:
            words[at.COST_BYTES], self._unchecked_until = cost, 0.0
        if not self._is_exhausted:
            words[at.BATCH_BYTES] = size.total_bytes
        words[at.PEAK_BATCH_BYTES] = max(words[at.PEAK_BATCH_BYTES], size.total_bytes)
        words[at.PEAK_COST_BYTES] = max(words[at.PEAK_COST_BYTES], cost)
        self._mine[at.BUSY] = 0
        self._room.release()


def _faulted_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def _is_alive(pid: int) -> bool:
    if pid == os.getppid():
        return True
    try:
        return resident_bytes(pid) > 0  # a zombie has none
    except OSError:
        return False

"""Runs in a loader worker, and makes it wait before a batch until there is memory for it.

It changes only when a worker takes its next task, never which tasks it gets or their order, so the results stay the
same. The batch that the trainer takes next never waits, so the job always moves.
"""

import collections
import os
import queue
import resource
import time
import weakref

from . import loader_board as at
from .loader_batch import Weight
from .loader_headroom import Headroom, give_back_freed_memory, peak_resident_bytes, resident_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MARGIN_SHARE = 0.08  # of the limit, at most; a job that peaks at 90% never meets it
_DEEP_MARGIN_SHARE = 0.25
_PLENTY = 8  # with room for this many full queues, a worker does not look again for _UNCHECKED_S
_PLENTY_ALONE = 2  # the same, where no other loader is known to share the limit
_UNCHECKED_S = 0.1
_QUICK_BATCH_S = 0.002  # a batch that is made faster than this cannot be large, and is not weighed
_FIRST_BATCH_S = 2.0  # how long the others wait to learn the size of a new loader's first batch,
_FIRST_BATCH_BYTES = 4 << 30  # unless each has this much room
_STARVED_S = 5.0  # a trainer that waits this long may be waiting for a worker that needs a held one
_LONG_STARVED_S = 60.0
_SILENT_SUPERVISOR_S = 10.0
_TRIM_AFTER_S = 0.02
_COPIES = 3  # of a batch, usually, while it is made: the samples, the batch, and its shared copy


def attach(index_queue: "Any", data_queue: "Any", done_event: "Any", worker_id: int) -> None:
    board = at.job_board()
    if board and worker_id < at.MOST_WORKERS:
        gate = _Gate(board, index_queue.get, data_queue.put, done_event, worker_id)
        index_queue.get, data_queue.put = gate.get, gate.put


class _Gate:
    def __init__(self, board: at.Board, get: "Any", put: "Any", done_event: "Any", worker_id: int) -> None:
        self._board, self._room = board, Headroom(board)
        self._get, self._put, self._done_event, self._worker_id = get, put, done_event, worker_id
        self._loader = None  # type: Any
        self._mine = memoryview(bytearray(64)).cast("q")  # until the slot is known
        self._began = self._made_at = self._unchecked_until = 0.0
        self._unchecked_samples = 0.0
        self._admitted = None  # type: tuple[int, int, int] | None
        self._unsent = None  # type: Any
        self._holds_us = collections.deque()  # type: collections.deque[int]
        self._is_exhausted = self._is_idle = self._may_trim = False
        self._last_beat, self._least_resident = -1, 0

    def get(self, block: bool = True, timeout: "float | None" = None) -> "Any":
        """Stands in for the index queue's `get`. The path that tiny batches take is kept to a few steps."""
        task = self._get_attentively(timeout) if self._may_trim or self._unsent else self._get(block, timeout)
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
            if self._admitted or time.monotonic() - self._began > _QUICK_BATCH_S:
                self._attempt(self._weigh, result[1])
        self._put(result)

    def _attempt(self, step: "Any", *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception:  # this worker goes on unguarded
            self._loader = self._admitted = self._unsent = None
            self._may_trim = False
            self._unchecked_until = self._unchecked_samples = float("inf")
            self._mine[at.WAITING] = self._mine[at.BUSY] = 0
            self._room.release()

    def _get_attentively(self, timeout: "float | None") -> "Any":
        """Waits for a task in short steps, to give up the last batch's claim and, if others need it, its memory."""
        deadline = time.monotonic() + (timeout or 0)
        while True:
            self._attempt(self._tidy_up)
            try:
                return self._get(True, 0.002 if self._unsent else 0.05)
            except queue.Empty:
                self._is_idle = True
                if timeout is not None and time.monotonic() > deadline:
                    raise

    def _tidy_up(self) -> None:
        # The queue's thread copies the batch to shared memory, and then drops it, unless the dataset keeps it too.
        if self._unsent and (self._unsent() is None or time.monotonic() - self._made_at > 1):
            self._unsent = None
            self._room.release()
        if self._is_idle and self._may_trim and not self._unsent:
            self._trim_if_short()

    def _trim_if_short(self) -> None:
        """glibc keeps what was freed, and often cannot reuse it for aligned tensors: many batches' worth a worker."""
        cost, free = self._loader.words[at.COST_BYTES], self._room.free_bytes()
        if free < cost + self._margin(cost, 1, free):
            self._may_trim = False
            give_back_freed_memory()

    def _margin(self, cost: int, place: int, free: int) -> float:
        """What has to stay free besides the batch: in proportion, so that a short queue of small batches fits."""
        words, limit = self._loader.words, self._board.header[at.LIMIT]
        queued = place * words[at.BATCH_BYTES]
        margin = min(_MARGIN_SHARE * limit, 2 * cost + queued)
        to_come = (words[at.WORKERS] * words[at.PREFETCH] - place) * words[at.BATCH_BYTES]
        # A queue that can never be full gains little from depth, once every worker is busy. Better to leave the room
        # for what comes without warning, such as a checkpoint or the workers of a validation loader.
        if place > words[at.WORKERS] and to_come > free:
            margin += min(_DEEP_MARGIN_SHARE * limit, queued)
        return float(margin)

    def _find_loader(self) -> None:
        """The main process fills the slot before it sends the first task."""
        for slot in self._board.slots():
            if slot.words[at.STATE] != at.ENDED and slot.worker(self._worker_id)[at.PID] == os.getpid():
                self._loader, self._mine = slot, slot.worker(self._worker_id)
                self._holds_us = collections.deque(maxlen=slot.words[at.PREFETCH])
                return
        raise LookupError("this loader is not on the board")

    def _cost(self, samples: int) -> int:
        """The most memory that making a batch of this many samples is expected to take."""
        words, resident = self._loader.words, resident_bytes()
        # The latest batches may have reused memory that their workers had kept, and this worker may have none.
        self._least_resident = min(self._least_resident or resident, resident)
        kept = max(0, resident - self._least_resident - (words[at.BATCH_BYTES] if self._unsent else 0))
        from_nothing = min(words[at.PEAK_COST_BYTES], _COPIES * words[at.BATCH_BYTES])
        cost = max(words[at.COST_BYTES], from_nothing - kept)
        return int(cost * max(1, samples / max(1, words[at.COST_SAMPLES])))

    def _admit(self, index: int, samples: int) -> None:
        if self._loader is None:
            self._find_loader()
        if self._is_exhausted:  # torch skips the task
            self._room.release()
            return
        words, cost, free = self._loader.words, self._cost(samples), self._room.free_bytes()
        queues = free / (cost * words[at.WORKERS] * words[at.PREFETCH]) if cost else 0
        if queues > _PLENTY or (queues > _PLENTY_ALONE and self._is_alone()):
            self._unchecked_until, self._unchecked_samples = self._began + _UNCHECKED_S, 2 * samples
            self._room.release()
        elif words[at.GATED]:
            self._wait(index, samples)
            self._unsent = None  # the new claim takes over
            self._room.claim(0, resident_bytes() + self._cost(samples))
        self._mine[at.BUSY], self._mine[at.WAITING] = 1, 0
        self._admitted = (samples, resident_bytes(), _faulted_bytes())
        self._began = time.monotonic()

    def _is_alone(self) -> bool:
        is_rank = self._loader.words[at.RANK] >= 0
        return not is_rank and sum(slot.words[at.STATE] != at.ENDED for slot in self._board.slots()) == 1

    def _wait(self, index: int, samples: int) -> None:
        words, mine = self._loader.words, self._mine
        mine[at.WAITING] = index + 1
        last = moved = began = time.monotonic()
        position, has_looked = words[at.POSITION], False
        if self._may_trim:
            self._trim_if_short()
        while index > words[at.POSITION] >> 1 and not self._is_let_off():
            now = time.monotonic()
            ahead = sum(0 < waiting <= index for waiting in self._loader.column(at.WAITING))
            is_first = not ahead
            if position != words[at.POSITION] or not is_first or not position & 1:
                position, moved = words[at.POSITION], now
            if is_first and now - moved > _STARVED_S and now - moved > self._timeout_s(samples):
                break
            if not words[at.COST_BYTES]:
                if now - began > _FIRST_BATCH_S or self._room.free_bytes() > words[at.WORKERS] * _FIRST_BATCH_BYTES:
                    break
                last = now  # not for want of memory
            elif is_first or not has_looked:  # the rest of a line need not keep looking
                if self._has_room(index, samples, ahead) or (is_first and self._is_next_to_drain()):
                    break
                if not has_looked:
                    last, has_looked = now, True
            if self._may_trim and has_looked and now - began > _TRIM_AFTER_S:
                self._may_trim = False
                give_back_freed_memory()
            mine[at.HELD_US] += int((now - last) * 1e6)
            last = now
            time.sleep(min(0.02, max(0.001 if is_first else 0.003, (now - began) / 20)))
        # A batch is late by at most the waits of those that were in this worker's queue with it.
        self._holds_us.append(int((time.monotonic() - began) * 1e6))
        mine[at.LATE_US] = sum(self._holds_us)

    def _has_room(self, index: int, samples: int, ahead: int) -> bool:
        """`ahead` is how many of this loader's workers wait with an earlier batch. Only the first keeps a claim."""
        words, room = self._loader.words, self._room
        cost, place = self._cost(samples), max(1, index - (words[at.POSITION] >> 1))
        free, target = room.free_bytes(), resident_bytes() + cost
        need = (1 + ahead) * cost + self._margin(cost, place, free)
        if free >= need:
            room.claim(0, target)  # first, so that of two workers that look at once, at least one sees the other
            claimed = room.claimed_before(place)  # before the usage, so that what is taken meanwhile is not missed
            if room.free_bytes() - claimed >= need:
                return True
        if ahead:
            room.release()
        else:
            room.claim(place, target)
        return False

    def _timeout_s(self, samples: int) -> float:
        """The trainer may only be waiting for slow storage, so a batch that would not even fit is let go late."""
        fits = self._room.free_bytes() >= self._cost(samples)
        return float(max(_STARVED_S if fits else _LONG_STARVED_S, 3e-6 * self._loader.words[at.SLOWEST_US]))

    def _is_next_to_drain(self) -> bool:
        """The trainer takes no batch of an abandoned epoch, but waits for them all; so one worker always goes on."""
        return bool(self._loader.words[at.POSITION] == at.DRAINING and not any(self._loader.column(at.BUSY)))

    def _is_let_off(self) -> bool:
        """Whether the loader is ending, or its process or the supervisor is gone."""
        words = self._loader.words
        if words[at.STATE] != at.OPEN:
            # torch sets the event next, and without it the worker would make a batch for nobody. Its `wait` is not
            # used, since a process that is killed in there hangs whoever sets it.
            deadline = time.monotonic() + 5
            while not self._done_event.is_set() and time.monotonic() < deadline:
                time.sleep(0.005)
            return True
        if not words[at.GATED] or not _is_alive(words[at.OWNER]):
            return True
        beat = self._board.header[at.HEARTBEAT_MS]
        if beat and beat != self._last_beat and time.monotonic() - beat / 1000 > _SILENT_SUPERVISOR_S:
            time.sleep(1.5)  # after Ctrl-Z and fg, it has merely not had its turn yet
            self._last_beat = beat
        return self._board.header[at.HEARTBEAT_MS] in (0, self._last_beat)

    def _weigh(self, batch: object) -> None:
        if self._loader is None:
            return
        words, admitted, self._admitted = self._loader.words, self._admitted, None
        words[at.SLOWEST_US] = max(words[at.SLOWEST_US], int((time.monotonic() - self._began) * 1e6))
        self._is_exhausted = type(batch).__name__ == "_IterableDatasetStopIteration"
        weight = Weight(batch)
        cost = weight.size_bytes + int(weight.unshared_bytes)
        if admitted:
            # The peak may be an older one, so it counts only as far as this batch touched new pages. Huge pages hide
            # those, hence the allowance for the usual copies.
            samples, resident, faulted = admitted
            touched = max(_faulted_bytes() - faulted, _COPIES * weight.size_bytes)
            cost = max(cost, min(peak_resident_bytes() - resident, touched))
            words[at.COST_SAMPLES] = max(samples, words[at.COST_SAMPLES] * 3 // 4)
            words[at.COST_BYTES] = max(1, cost, words[at.COST_BYTES] * 3 // 4)
        elif cost > words[at.COST_BYTES]:
            words[at.COST_BYTES], self._unchecked_until = cost, 0.0
        if not self._is_exhausted:
            words[at.BATCH_BYTES] = weight.size_bytes
        words[at.PEAK_BATCH_BYTES] = max(words[at.PEAK_BATCH_BYTES], weight.size_bytes)
        words[at.PEAK_COST_BYTES] = max(words[at.PEAK_COST_BYTES], cost)
        self._mine[at.BUSY] = 0
        self._made_at, self._is_idle = time.monotonic(), False
        self._may_trim = bool(words[at.GATED]) and self._began > self._unchecked_until
        if weight.unshared is not None and self._may_trim:
            self._unsent = weakref.ref(weight.unshared)
        else:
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

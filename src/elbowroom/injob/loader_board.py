"""The memory that PyTorch loaders, their workers and the supervisor share: a header, then a slot for each loader.

Everything is a 64-bit word that is written whole, and nothing waits for a lock, so any process may die at any instant.
"""

import fcntl
import json
import mmap
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "ELBOWROOM_LOADERS"

# The header, written by the supervisor. The room left is ROOM_BASE plus the weighted fields of the gauge's file.
HEARTBEAT_MS, ROOM_BASE, MOST_MARGIN, GAUGE_VERSION = range(4)
_USED_AT, _GAUGE_AT, _HEADER_BYTES = 256, 1024, 8192

# A loader's slot. POSITION is twice the index of the batch that the trainer takes next, plus 1 while it waits for it.
OWNER, STATE, LOADER_ID, RANK, WORKERS, PREFETCH, BATCH_SIZE, GATED, POSITION = range(9)
BATCH_BYTES, PEAK_BATCH_BYTES, COST_BYTES, PEAK_COST_BYTES, COST_SAMPLES, SLOWEST_US, OPENED_US = range(9, 16)
_LOADER_WORDS = 16
ENDED, OPEN, CLOSING = range(3)
DRAINING = -1  # a POSITION: persistent workers are finishing an abandoned epoch, whose batches are thrown away

# Each worker's words follow. WAITING and MADE are a batch's index plus 1, or 0 for none.
PID, WAITING, BUSY, MADE, HELD_US, LATE_US = range(6)
_WORKER_WORDS = 6

_SLOTS, _SLOT_BYTES = 128, 16384
MOST_WORKERS = (_SLOT_BYTES // 8 - _LOADER_WORDS) // _WORKER_WORDS
BOARD_BYTES = _HEADER_BYTES + _SLOTS * _SLOT_BYTES


class Slot:
    """One loader's words, and those of its workers."""

    def __init__(self, number: int, words: memoryview) -> None:
        self.number = number
        self.words = words

    def worker(self, worker_id: int) -> memoryview:
        start = _LOADER_WORDS + worker_id * _WORKER_WORDS
        return self.words[start : start + _WORKER_WORDS]

    def column(self, field: int) -> "list[int]":
        """One field of every worker."""
        end = _LOADER_WORDS + self.words[WORKERS] * _WORKER_WORDS
        return self.words[_LOADER_WORDS + field : end : _WORKER_WORDS].tolist()

    def ready_batches(self) -> int:
        """How many are made and not yet taken. Batches are dealt to the workers in turn."""
        wanted, workers = self.words[POSITION] >> 1, max(1, self.words[WORKERS])
        return sum((made - 1 - wanted) // workers + 1 for made in self.column(MADE) if made > wanted >= 0)


class LoaderBoard:
    """One process's mapping of the board. A lock on byte N of the file reserves slot N."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._memory = mmap.mmap(fd, BOARD_BYTES)
        self._words = memoryview(self._memory).cast("q")
        self.header = self._words[: _USED_AT // 8]
        self._taken = {}  # type: dict[int, list[int]]

    def _slot(self, number: int) -> Slot:
        start = (_HEADER_BYTES + number * _SLOT_BYTES) // 8
        return Slot(number, self._words[start : start + _SLOT_BYTES // 8])

    def slots(self) -> "list[Slot]":
        """The slots that were ever used. An ended loader's figures stay until its slot is taken again."""
        return [self._slot(n) for n in range(len(self._memory[_USED_AT : _USED_AT + _SLOTS].rstrip(b"\0")))]

    def take_slot(self) -> "Slot | None":
        """An empty slot, which is this process's until it gives it back or dies."""
        pid = os.getpid()
        for number in range(_SLOTS):
            mine = [pid]
            if self._taken.get(number, mine)[0] != pid:  # inherited through a fork, which leaves the lock behind
                self._taken.pop(number, None)
            if self._taken.setdefault(number, mine) is not mine:  # atomic between threads, as the lock is not
                continue
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
            except OSError:
                del self._taken[number]
                continue
            slot = self._slot(number)
            used = _LOADER_WORDS + slot.words[WORKERS] * _WORKER_WORDS
            slot.words[:used] = memoryview(bytes(8 * used)).cast("q")
            self._memory[_USED_AT + number] = 1
            return slot
        return None

    def give_back(self, slot: Slot) -> None:
        slot.words[STATE] = ENDED
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, slot.number)
        self._taken.pop(slot.number, None)

    def beat(self) -> None:
        self.header[HEARTBEAT_MS] = int(time.monotonic() * 1000)

    def set_gauge(self, path: str, weights: "dict[str, int]") -> None:
        text = json.dumps([path, weights]).encode() + b"\0"
        self._memory[_GAUGE_AT : _GAUGE_AT + len(text)] = text
        self.header[GAUGE_VERSION] += 1

    def gauge(self) -> "Any":
        return json.loads(self._memory[_GAUGE_AT : self._memory.find(b"\0", _GAUGE_AT)].decode())


_opened = {}  # type: dict[tuple[str, str | None], LoaderBoard]


def job_board() -> "LoaderBoard | None":
    """The board of this process's supervisor. It stays open for good, since closing it would drop the slots' locks."""
    key = (os.environ.get(VARIABLE, ""), os.environ.get("ELBOWROOM_SOCKET"))
    if key not in _opened:
        try:
            # A dead supervisor's process id may have gone to another program.
            if str(key[1]) not in os.readlink(key[0]):
                return None
            _opened[key] = LoaderBoard(os.open(key[0], os.O_RDWR))
        except (OSError, ValueError):
            return None
    return _opened[key]

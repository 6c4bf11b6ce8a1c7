"""Spills closed files: makes batches of them, finds each batch a store, and tells of it."""

import math
import os
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from elbowroom.fileops.batch import Batch
from elbowroom.fileops.companions import is_source, why_tied
from elbowroom.fileops.copying import Progress, data_bytes
from elbowroom.fileops.lease import AGAIN_S, BATCH_BYTES, TRIES, FileLease, InUse, lease_all, most_leases
from elbowroom.fileops.spill import CannotLink, PauseWriters
from elbowroom.fileops.spill_store import Store
from elbowroom.fileops.spill_when_full import swap_when_full
from elbowroom.fileops.swap import SwapConflict
from elbowroom.supervisor.core.files import WrittenFile
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations, require_home
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted
from elbowroom.units import KIB, MIB, format_size

_LARGE_BYTES = MIB  # smaller files go last: configs and logs free little, and are better left at home
_WORTH_BYTES = 8 * KIB  # a symlink can take a block itself
_BLOCK_BYTES = 4 * KIB
# A round moves at least these shares of the candidates, so that a job with many files is not held for each.
_SMALL_SHARE, _LARGE_SHARE = 0.1, 0.001
_REOPENED_S = 2.0  # an open is heard of sooner than this
_LINES_APART_S = 10.0


@dataclass
class SpillAttempt:
    """One try at freeing room on a mount, whether or not a call waits for it."""

    mount: str
    objections: Objections
    progress: Progress
    full_mounts: set[str] = field(default_factory=set)
    busy: list[WrittenFile] = field(default_factory=list)  # were open when their turn came
    count: int = 0  # of the files dealt with
    freed_bytes: int = 0
    most_files: int = field(default_factory=most_leases)  # in one batch
    unplaced_bytes: float = math.inf  # a size that no spill folder takes


class _Choice(NamedTuple):
    """A file that may move."""

    file: WrittenFile
    status: os.stat_result
    excluded_folders: set[str]  # spill folders; the same for all of a batch


class Batches:
    """Moves the oldest closed files, many small ones at a time. It belongs to the worker's thread."""

    def __init__(
        self,
        run: Run,
        worker: Worker,
        spilled_links: SpilledLinks,
        destinations: Destinations,
        pause_writers: PauseWriters,
    ) -> None:
        self._run = run
        self._worker = worker
        self._spilled_links = spilled_links
        self._destinations = destinations
        self._pause_writers = pause_writers
        self._untold: dict[str, tuple[int, int]] = {}  # by spill folder: the count and bytes of small files
        self._told_at = -math.inf

    def free(self, attempt: SpillAttempt, least_bytes: int, wanted_bytes: int, besides: str = "") -> bool:
        """Moves the oldest files until `wanted_bytes` are free; none if all of them would not give `least_bytes`."""
        self._worker.assert_here()
        files = [file for file in self._run.files.all(attempt.mount) if _is_candidate(file) and file.path != besides]
        if sum(file.disk_bytes for file in files) < least_bytes:
            return False
        queue = deque(sorted(files, key=lambda file: (file.disk_bytes < _LARGE_BYTES, file.mtime_ns, file.opened_at)))
        pauses_left = TRIES
        for _ in range(TRIES):
            while chosen := self._choose(attempt, queue, wanted_bytes):
                self._place(attempt, chosen, queue)
                if attempt.busy and pauses_left:  # or a passing reader would make a newer file go in its place
                    pauses_left -= 1
                    _queue_busy_again(attempt, queue)
            if attempt.count or not attempt.busy:
                break
            _queue_busy_again(attempt, queue)
        return attempt.count > 0

    def _choose(self, attempt: SpillAttempt, queue: deque[WrittenFile], wanted_bytes: int) -> list[_Choice]:
        chosen: list[_Choice] = []
        size_bytes = 0
        while queue and len(chosen) < attempt.most_files:
            file = queue[0]
            least_count = int(len(queue) * (_SMALL_SHARE if file.disk_bytes < _LARGE_BYTES else _LARGE_SHARE))
            if attempt.freed_bytes + size_bytes >= wanted_bytes and attempt.count + len(chosen) >= least_count:
                break
            if chosen and size_bytes + file.disk_bytes > BATCH_BYTES:
                break
            attempt.progress(0)
            choice = self._examine(attempt, file)
            if choice and chosen and choice.excluded_folders != chosen[0].excluded_folders:
                break
            queue.popleft()
            if choice:
                chosen.append(choice)
                size_bytes += choice.status.st_blocks * 512
        return chosen

    def _examine(self, attempt: SpillAttempt, file: WrittenFile) -> _Choice | None:
        """Asks the objections about a file; None if it has to stay."""
        if not _is_candidate(file) or file.disk_bytes >= attempt.unplaced_bytes:
            return None
        try:
            status = os.lstat(file.path)
            if attempt.objections.against_moving(file.path, status) or why_tied(file.path):
                return None
        except OSError:  # it is gone, or unreadable
            return None
        excluded_folders = self._destinations.excluded_folders(attempt.objections.name_in_cache(file.path))
        was_reopened = file.pid and file.born_ns and file.opened_at - file.born_ns / 1e9 > _REOPENED_S
        if was_reopened:  # the job may well write to it again
            excluded_folders |= self._destinations.write_once()
        return None if excluded_folders.issuperset(self._run.options.spill) else _Choice(file, status, excluded_folders)

    def _place(self, attempt: SpillAttempt, chosen: list[_Choice], queue: deque[WrittenFile]) -> None:
        """Moves those that fit in the first store with room for any, and puts the others back."""
        first, taken = chosen[0], 1
        stores = self._destinations.for_file(
            first.file.path,
            first.status.st_dev,
            data_bytes(first.status),
            attempt.full_mounts,
            first.excluded_folders,
            is_closed=True,
        )
        try:
            for store in stores:
                fitting = chosen[: _count_within(chosen, self._destinations.room_in(store))] if chosen[1:] else chosen
                if self._move(attempt, store, fitting):
                    taken = len(fitting)
                    break
                if len(fitting) > 1:  # a quota that cannot be read may still admit fewer
                    taken, attempt.most_files = 0, max(1, len(fitting) // 8)
                    break
            else:
                if not first.excluded_folders:
                    attempt.unplaced_bytes = first.file.disk_bytes
        except InUse:
            attempt.busy.append(first.file)
        except OSError:
            pass
        queue.extendleft(choice.file for choice in reversed(chosen[taken:]))

    def _move(self, attempt: SpillAttempt, store: Store, chosen: list[_Choice]) -> bool:
        """Moves the files to a store. False if this store will not do."""
        leases = self._lease(attempt, chosen)
        if not leases:
            return True
        try:
            batch = Batch(store, leases)
        except OSError as error:
            return self._failed(attempt, store, leases, error)
        self._announce(batch)
        try:
            batch.copy(attempt.progress)
            self._swap(batch, attempt.progress)
        except (CannotLink, OSError) as error:
            self._conclude(attempt, batch, error)
            return self._failed(attempt, store, leases, error) or any(move.is_done for move in batch.moves)
        except Exception as error:
            self._conclude(attempt, batch, error)
            raise
        self._conclude(attempt, batch, None)
        return True

    def _lease(self, attempt: SpillAttempt, chosen: list[_Choice]) -> list[FileLease]:
        mount = self._run.mounts.holding(chosen[0].file.path, chosen[0].status.st_dev)
        leases = []
        for (file, status, _), lease in zip(chosen, lease_all([each.file.path for each in chosen], mount), strict=True):
            if not isinstance(lease, FileLease):
                attempt.busy.append(file)
            elif os.path.samestat(lease.status, status) and lease.status.st_ctime_ns == status.st_ctime_ns:
                leases.append(lease)
            else:  # it has changed since the objections were asked, so they have to be asked again
                attempt.busy.append(file)
                lease.close()
        return leases

    def _announce(self, batch: Batch) -> None:
        first, size_bytes = batch.moves[0].file, sum(move.lease.status.st_size for move in batch.moves)
        text = self._describe(batch.store, first.origin, len(batch.moves), size_bytes)
        self._worker.act("spill", first.origin, size_bytes, text, {"target": first.target, "count": len(batch.moves)})

    def _swap(self, batch: Batch, progress: Progress) -> None:
        for move in batch.pending:
            self._spilled_links.add(move.file, self._run.files.get(move.lease.path))
        try:
            batch.swap(self._pause_writers, progress)
        except CannotLink as error:
            if not (error.lacks_room and batch.pending):
                raise
            # A network mount has no reserve unless --spill was given at the start, and any mount can lose its own.
            with self._pause_writers(os.path.dirname(batch.pending[0].lease.path)):
                try:
                    swap_when_full(batch, progress)
                except SwapConflict as conflict:
                    self._worker.complain(str(conflict))

    def _conclude(self, attempt: SpillAttempt, batch: Batch, error: Exception | None) -> None:
        batch.close(error)
        done = [move for move in batch.moves if move.is_done]
        failed = [move for move in batch.moves if not move.is_done]
        for move in done:
            self._spilled_links.arrived(move.file)
        for move in failed:
            if isinstance(move.error, SwapConflict):
                self._worker.complain(str(move.error))
            if move.file.target not in batch.store.files:
                self._spilled_links.remove(move.file)
            if isinstance(move.error, InUse) and (written := self._run.files.get(move.lease.path)):
                attempt.busy.append(written)
        if failed:
            self._worker.failed("spill", failed[0].lease.path, failed[0].error, len(failed))
        attempt.count += len(done)
        attempt.freed_bytes += sum(move.lease.status.st_blocks * 512 for move in done)
        if done:
            self._tell(batch.store, done[0].lease.path, len(done), sum(move.lease.status.st_size for move in done))

    def _failed(
        self, attempt: SpillAttempt, store: Store, leases: list[FileLease], error: CannotLink | OSError
    ) -> bool:
        """Says why a move failed, and returns False. Raises InUse where the same store is worth another try."""
        if isinstance(error, OSError):
            for lease in leases:
                require_home(lease.path, error)
        if not store.is_intact():
            raise InUse("the spill folder was emptied meanwhile")
        if isinstance(error, CannotLink):
            self._destinations.cannot_link(leases[0].path, store.folder, error)
        else:
            size_bytes = sum(data_bytes(lease.status) for lease in leases)
            self._destinations.copy_failed(store, size_bytes, error, attempt.full_mounts)
        return False

    def _describe(self, store: Store, path: str, count: int, size_bytes: int) -> str:
        what = self._run.short(path) + (f" and {counted(count - 1, 'more file')}" if count > 1 else "")
        links = "symlinks stand in for them" if count > 1 else "a symlink stands in for it"
        return f"moved {what} ({format_size(size_bytes)}) to {store.folder}; {links}"

    def _tell(self, store: Store, path: str, count: int, size_bytes: int) -> None:
        """Tells of a batch. Small files make several a second, so those that follow a line closely are summed up."""
        is_small = size_bytes < count * _LARGE_BYTES
        if is_small and (self._untold or time.monotonic() < self._told_at + _LINES_APART_S):
            untold_count, untold_bytes = self._untold.get(store.folder, (0, 0))
            self._untold[store.folder] = (untold_count + count, untold_bytes + size_bytes)
            self.tell_the_rest()
        else:
            if is_small:
                self._told_at = time.monotonic()
            self._run.say(self._describe(store, path, count, size_bytes))

    def tell_the_rest(self, *, now: bool = False) -> None:
        if self._untold and (now or time.monotonic() >= self._told_at + _LINES_APART_S):
            untold, self._untold, self._told_at = self._untold, {}, time.monotonic()
            for folder, (count, size_bytes) in untold.items():
                self._run.say(f"moved {counted(count, 'more small file')} ({format_size(size_bytes)}) to {folder}")


def _queue_busy_again(attempt: SpillAttempt, queue: deque[WrittenFile]) -> None:
    """Puts the files that were open back at the front, after a pause in which they may be closed."""
    queue.extendleft(reversed(attempt.busy))
    attempt.busy = []
    time.sleep(AGAIN_S)


def _is_candidate(file: WrittenFile) -> bool:
    return file.created and not file.stand_in and file.disk_bytes >= _WORTH_BYTES and not is_source(file.path)


def _count_within(chosen: list[_Choice], room_bytes: int) -> int:
    """How many of the files fit. That is at least the first, for which the store was picked."""
    for count, choice in enumerate(chosen):
        room_bytes -= data_bytes(choice.status) + _BLOCK_BYTES
        if room_bytes < 0:
            return max(1, count)
    return len(chosen)

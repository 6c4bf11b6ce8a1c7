"""Moves closed files into a store together, so that they share the syncs, the pause and the searches of /proc."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from elbowroom.fileops import swap
from elbowroom.fileops.bucket import UploadCache
from elbowroom.fileops.copying import Progress, syncing_together
from elbowroom.fileops.lease import FileLease, InUse, is_untouched, look_for_users
from elbowroom.fileops.spill import CannotLink, PauseWriters, fill, give_up, make_link
from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.fileops.swap import NO_ROOM, OpenFolder, SwapConflict

_CHECK_S = 0.05  # whoever opens a leased file waits for the next check
_REST_FACTOR = 20  # a check of many leases may take only a small share of the time
_WAVE_S, _PAUSE_S = 0.1, 0.2  # then no more links are begun, so that a slow mount stops the job no longer


@dataclass(eq=False)
class Move:
    """One file of a batch."""

    lease: FileLease
    file: Spilled
    is_done: bool = False
    error: Exception | None = None  # why it was called off
    copied: os.stat_result | None = None
    by_way_of: str | None = None  # a symlink to the target, for the new link to lead through
    swapping: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Batch:
    """Closed files on one mount that move together: call `copy`, `swap` and `close`, which closes the leases.

    At every instant each name leads to all of its data. A file that anyone opens or changes drops out by itself.
    """

    def __init__(self, store: Store, leases: list[FileLease]) -> None:
        self.store = store
        try:
            files = store.begin_all([lease.path for lease in leases])
        except BaseException:
            for lease in leases:
                lease.close()
            raise
        self.moves = [Move(lease, file) for lease, file in zip(leases, files, strict=True)]
        self._check_at = time.monotonic() + _CHECK_S

    @property
    def pending(self) -> list[Move]:
        return [move for move in self.moves if not (move.is_done or move.error)]

    def copy(self, progress: Progress) -> None:
        """Makes the copies, and syncs them and their manifest lines. Raises OSError if the store fails."""
        began = time.time()
        with syncing_together(self.store.path, len(self.moves)) as is_together:
            for move in self.moves:
                if not move.error:
                    with self._dropping_out(move):
                        self._copy(move, progress, sync=not is_together)
            if not is_together:
                self.store.sync_names([move.file for move in self.pending])
        if self.store.upload_cache and self.pending:
            self._await_uploads(self.store.upload_cache, began, progress)
        self.store.note_whole([move.file for move in self.pending])

    def _await_uploads(self, cache: UploadCache, since: float, progress: Progress) -> None:
        def advance(count: int) -> None:
            progress(count)
            self._check_if_due(besides=None)

        cache.await_uploads(self.store.path, since, sum(move.lease.status.st_size for move in self.pending), advance)

    def _copy(self, move: Move, progress: Progress, *, sync: bool) -> None:
        def advance(count: int) -> None:
            if count:
                move.lease.check()
            progress(count)
            self._check_if_due(besides=move)

        try:
            move.copied = fill(move.file, move.lease.fd, advance, sync=sync)
        except OSError:
            move.lease.check()  # a file that was cut short is no fault of the store
            raise

    def _check_if_due(self, besides: Move | None) -> None:
        """Lets go of the files that someone waits to open."""
        if time.monotonic() > self._check_at:
            began = time.monotonic()
            for move in self.pending:
                if move is not besides and move.lease.is_awaited:
                    self.call_off(move, InUse("it was opened meanwhile"))
            self._check_at = began + max(_CHECK_S, (time.monotonic() - began) * _REST_FACTOR)

    def swap(self, pause_writers: PauseWriters, progress: Progress) -> None:
        """Replaces the files by links. Raises CannotLink; the files that had moved by then stay moved."""
        look_for_users([move.lease for move in self.pending if move.lease.is_leased])
        with contextlib.ExitStack() as opened:
            folders: dict[str, OpenFolder] = {}
            for move in self.pending:
                try:
                    if (home := os.path.dirname(move.lease.path)) not in folders:
                        folders[home] = opened.enter_context(OpenFolder(home))
                except OSError as error:
                    self.call_off(move, error)
            waiting = deque(self.pending)
            while waiting:
                with pause_writers(os.path.dirname(waiting[0].lease.path)):
                    deadline = time.monotonic() + _PAUSE_S
                    self._swap_wave(waiting, folders)
                    while waiting and time.monotonic() < deadline:
                        self._swap_wave(waiting, folders)
                if waiting:
                    progress(1)

    def _swap_wave(self, waiting: deque[Move], folders: dict[str, OpenFolder]) -> None:
        """Swaps as many files as there is room for links. The room that they free makes the next wave larger."""
        names: dict[str, list[str]] = {}
        for move in waiting:
            home, name = os.path.split(move.lease.path)
            names.setdefault(home, []).append(name)
        look_for_users([move.lease for move in waiting if not move.lease.is_leased])
        wave: list[tuple[Move, OpenFolder]] = []
        deadline = time.monotonic() + _WAVE_S
        with swap.uninterrupted(), contextlib.ExitStack() as times:
            try:
                while waiting and not (wave and time.monotonic() > deadline):
                    move = waiting[0]
                    folder = folders[os.path.dirname(move.lease.path)]
                    if folder.path in names:
                        times.enter_context(folder.unnoticed(*names.pop(folder.path)))
                    with self._dropping_out(move):
                        self._begin_swap(move, folder, is_patient=not wave)
                        wave.append((move, folder))
                    waiting.popleft()
            except CannotLink as error:
                if not (wave and error.lacks_room):
                    raise
            finally:
                self._finish_swaps(wave)

    def _begin_swap(self, move: Move, folder: OpenFolder, *, is_patient: bool) -> None:
        lease, file = move.lease, move.file
        make_link(folder, move.by_way_of or file.target, file.spare, is_patient=is_patient)
        with contextlib.suppress(OSError):  # `ls -t` and `find -mtime` look at the link itself
            times = (lease.status.st_atime_ns, lease.status.st_mtime_ns)
            os.utime(file.spare, ns=times, dir_fd=folder.fd, follow_symlinks=False)
        try:
            name = os.path.basename(lease.path)
            move.swapping.enter_context(folder.swapping(name, file.spare, lease.status, lease.check))
        except OSError as error:
            raise CannotLink(error) if error.errno in NO_ROOM else InUse(str(error)) from None

    def _finish_swaps(self, wave: list[tuple[Move, OpenFolder]]) -> None:
        if wave:
            time.sleep(swap.GRACE_S)
        look_for_users([move.lease for move, _ in wave if not move.lease.is_leased])
        for move, folder in wave:
            try:
                move.swapping.close()
            except SwapConflict as error:
                self.call_off(move, error)
            except (InUse, OSError) as error:
                self.call_off(move, _conflict_in_copy(move) or error)
            else:
                move.is_done = True
                if not move.lease.is_leased:
                    move.lease.close()  # NFS would keep an open file under yet another name
                folder.drop_old(move.file.spare)
                move.lease.close()

    @contextlib.contextmanager
    def _dropping_out(self, move: Move) -> Iterator[None]:
        try:
            yield
        except (InUse, SwapConflict) as error:
            self.call_off(move, error)

    def call_off(self, move: Move, error: Exception) -> None:
        move.error = error
        move.lease.close()
        give_up(move.file, error)

    def close(self, reason: Exception | None = None) -> None:
        """Calls off the moves that are not done. Those files stay as they were, and their copies go."""
        for move in self.pending:
            try:
                with move.swapping:  # undoes a swap that has only begun
                    raise reason or InUse("it was called off")
            except Exception as error:
                self.call_off(move, error)


def _conflict_in_copy(move: Move) -> SwapConflict | None:
    """The conflict, if someone reached the copy through the link in the moment before a swap was undone."""
    file = move.file
    if move.copied and is_untouched(file.target, move.copied):
        return None
    return SwapConflict(f"{file.origin} was opened while it was being moved; another version is kept as {file.target}")

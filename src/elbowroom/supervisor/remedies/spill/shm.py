"""Spills a file that does not fit in /dev/shm. It needs no flag, and the job makes the copy and the link itself."""

import contextlib
import errno
import os
import shlex
from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from elbowroom.errors import ElbowroomError
from elbowroom.fileops.companions import why_tied
from elbowroom.fileops.copying import data_bytes
from elbowroom.fileops.lease import InUse
from elbowroom.fileops.restore_all import abridged
from elbowroom.fileops.spill import fill, give_up
from elbowroom.fileops.spill_store import PREFIX, Spilled, Store, is_store, store_of
from elbowroom.fileops.swap import reason_of
from elbowroom.limits.mounts import SHM, read_mounts, room_at
from elbowroom.limits.overflow_disk import find_overflow_folder, why_unfit
from elbowroom.protocol.events import Event
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.options import OVERFLOW_OFF
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.spill.upkeep import Upkeep
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.supervisor.shm.backings import DiskOffer
from elbowroom.text import is_within
from elbowroom.units import GIB, format_size

_INLINE_LINK_BYTES = 127  # a longer symlink takes a page, which a full tmpfs does not have
_LEFT_FREE = 0.05  # of the disk, for the job's own files
_STALLED_S = 30.0


class ShmSpill:
    """The spilled files of /dev/shm. Its public methods are for the service thread.

    It has a worker of its own, since the job waits only seconds, and a remedy's copy can take minutes.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._worker = Worker(run)
        self._links = SpilledLinks(run, self._worker, is_in_shm=True)
        self._destinations = Destinations(run, self._worker, None, self._folders)
        self._upkeep = Upkeep(run, self._worker, self._links, self._destinations)
        run.shared.remedies = 1  # the library then loses no event, and tells of programs that it cannot see

    def _folders(self) -> list[str]:
        return list(dict.fromkeys([*self._run.options.spill, *self._overflow_folders]))

    @cached_property
    def _overflow_folders(self) -> list[str]:
        """The folders to use without a flag: not the home, which has a quota, nor the job's working folder."""
        chosen = self._run.options.overflow
        if chosen:
            return [] if chosen == OVERFLOW_OFF else [os.path.realpath(chosen)]
        folder, _ = find_overflow_folder(None, ())
        home = os.path.realpath(os.path.expanduser("~"))
        folders = [folder] if folder and folder != self._run.cwd and not is_within(folder, home) else []
        return folders + [other for other in ("/var/tmp", "/tmp") if not why_unfit(other, read_mounts())]

    def holds(self, path: str) -> bool:
        """Whether `path` is one of its targets. For any thread."""
        return any(store.path == store_of(path) for store in self._destinations.stores)

    def offer(self, path: str, size_bytes: int, answer: Callable[[DiskOffer | None], None]) -> None:
        """Calls `answer` with an empty target for the job to fill, or with None if the job has to get its error."""
        self._worker.submit(partial(self._offer, path, size_bytes, answer))

    def _offer(self, path: str, size_bytes: int, answer: Callable[[DiskOffer | None], None]) -> None:
        place = None
        try:
            self._links.check_newest()
            if reason := why_tied(path):
                raise InUse(reason)
            file = self._begin(path, size_bytes)
            file.whole = True  # the job may make the link at any moment from now on
            file.store.note(file)
            os.close(os.open(file.target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            self._links.add(file, self._run.files.get(path), watch=True)
            place = DiskOffer(file.target, os.path.join(SHM, file.spare), partial(self._on_outcome, file))
        except (InUse, OSError) as error:
            reason = reason_of(error)
            self._worker.complain(f"{path} does not fit in {SHM}, and cannot be spilled: {reason}", key=reason)
        finally:
            answer(place)

    def _begin(self, path: str, size_bytes: int) -> Spilled:
        """Begins a target in the first folder that has room to spare. Raises OSError."""
        in_use = filter(Store.is_intact, self._destinations.stores)  # the full search is too slow for each small file
        for store in chain(in_use, self._destinations.for_file(path, self._run.shared.shm_device, size_bytes, set())):
            room = room_at(store.path)
            spare_bytes = min(GIB, int(room.total_bytes * _LEFT_FREE))
            if size_bytes <= room.free_bytes - spare_bytes and store.admits_link_of(_INLINE_LINK_BYTES):
                self._run.shared.keep_free_bytes = spare_bytes
                return store.begin(path, _INLINE_LINK_BYTES)
        raise OSError(errno.ENOSPC, "no disk has room; name one, by a short path, with --spill DIR")

    def _on_outcome(self, file: Spilled, is_used: bool) -> None:
        self._run.loop.post(lambda: self._worker.submit(partial(self._conclude, file, is_used)))

    def _conclude(self, file: Spilled, is_used: bool) -> None:
        if not is_used:  # the job may have been killed at any point of the move
            self._run.loop.catch_up(everything=False)
            give_up(file, InUse())
        if file.target in file.store.files:
            self._links.arrived(file)
        else:
            self._links.remove(file)

    def keep_segments(self, segments: list[tuple[str, int]]) -> None:
        """Makes files of the segments that outlive the job, each given by its name and a descriptor."""
        for path, fd in segments:
            self._worker.submit(partial(self._keep_segment, path, fd))

    def _keep_segment(self, path: str, fd: int) -> None:
        file = None
        try:
            file = self._begin(path, data_bytes(os.fstat(fd)))
            fill(file, fd, lambda count: self._worker.made_progress(), sync=False)  # /dev/shm outlasts no restart
            file.whole = True
            file.store.note(file)
            os.symlink(file.target, spare := os.path.join(SHM, file.spare))
            os.rename(spare, path)
            self._links.add(file, None)
        except (InUse, OSError) as error:
            if file:
                give_up(file, error)
            with contextlib.suppress(OSError):
                os.unlink(path)
            self._worker.complain(f"{path} did not fit in {SHM} or on a disk, and so ended with the job", key="ended")

    def on_event(self, event: Event) -> None:
        self._upkeep.on_event(event)

    def tick(self) -> float:
        return self._upkeep.tick()

    def finish(self) -> list[str]:
        """Its share of the run's last lines."""
        lines: list[str] = []
        self._run.loop.run_tasks()
        has_finished = self._worker.stop(lambda: lines.extend(self._tidy_up()), _STALLED_S)
        return lines if has_finished else self._upkeep.finish(may_touch=False)

    def _tidy_up(self) -> list[str]:
        """The last lines. They also name what earlier runs left, since emptying /dev/shm removes only the links."""
        own = {store.path for store in self._destinations.stores}
        others = {str(path) for store in own for path in Path(store).parent.glob(PREFIX + "*")} - own
        lines = []
        for path in sorted(filter(is_store, others)):
            if size_bytes := _nameless_bytes(path):
                left = f"{format_size(size_bytes)} whose names in {SHM} are gone"
                lines.append(f"an earlier run left {left}; to delete that: elbowroom restore {shlex.quote(path)}")
        return self._upkeep.finish(may_touch=True) + abridged(lines)


def _nameless_bytes(store_path: str) -> int:
    with contextlib.suppress(OSError, ElbowroomError), contextlib.closing(Store.open(store_path)) as store:
        files = [file for file in store.files.values() if is_within(file.origin, SHM)]
        return sum(file.size_bytes for file in files if not file.live_links())
    return 0

"""Decides whether something in /dev/shm may be lifted, and makes the memory that then backs a segment."""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from elbowroom.libc import born_ns, memory_file
from elbowroom.limits.memory import MemorySource, find_memory
from elbowroom.limits.mounts import SHM
from elbowroom.limits.procfs import open_files
from elbowroom.protocol import requests
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.shm.clean_up import Segments, is_private_file, is_tensor
from elbowroom.supervisor.shm.links import Slots
from elbowroom.units import MIB

_SURELY_FITS_BYTES = 16 * MIB  # not worth a look at the memory limit


class DiskOffer(NamedTuple):
    """What the job is offered for something that does not fit."""

    link_text: str
    spare_path: str  # where it makes the link, before it renames that over the name
    on_outcome: Callable[[bool], None]  # told, on any thread, whether the job has said that it took the place


class Lifted:
    """A segment whose memory is behind a descriptor of the supervisor's."""

    def __init__(self, slot: int, link_text: str, path: str) -> None:
        self.slot, self.link_text = slot, link_text
        self.path = path  # "" for one that has been unlinked already
        self.folder = ""  # on disk; "" for what is in memory
        self.missed_sweeps = 0

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.slot)


class Backings:
    """Makes backings. `disk_folder_for` says where a process's new tensor of some size goes when RAM is short."""

    def __init__(self, run: Run, segments: Segments, disk_folder_for: Callable[[int, int], str | None]) -> None:
        self._run, self._segments = run, segments
        self._disk_folder_for = disk_folder_for
        self._slots = Slots()
        self._lock = threading.Lock()  # for the slots
        self._memory: MemorySource | None = None

    def may_move(self, pid: int, request: requests.Request) -> bool:
        """Whether the file is this run's alone. For the service thread, once it has caught up. Raises OSError."""
        if request.flags & requests.UNCHECKED and self._has_other_users(pid, request):
            return False
        return not request.size_bytes or self._is_from_this_run(request.path)

    def is_segment(self, request: requests.Request) -> bool:
        _, segment_inode = self._segments.makers().get(request.path, (0, 0))
        return is_known_segment(request) or request.inode == segment_inode

    def _has_other_users(self, pid: int, request: requests.Request) -> bool:
        for other in {*self._run.processes.pids(), os.getpid()} - {pid}:
            for file in open_files(other):
                if self._may_be_in_shm(file.target, request.device):
                    with contextlib.suppress(OSError):
                        status = file.stat()
                        if (status.st_dev, status.st_ino) == (request.device, request.inode):
                            return True
        return False

    def _may_be_in_shm(self, target: str, device: int) -> bool:
        """A container may have /dev/shm under another name. Only remote mounts are ruled out, as a stat could hang."""
        if target.startswith(f"{SHM}/"):
            return True
        return target.startswith("/") and not self._run.mounts.holding(target, device).is_remote

    def _is_from_this_run(self, path: str) -> bool:
        file = self._run.files.get(path)
        if not path or (file and file.created):
            return True
        return born_ns(path) >= self._run.started * 1e9 or path in self._segments.makers()

    def in_turn(self, folder: str, action: Callable[[], object]) -> None:
        """Does `action` at once, or else when the folder's disk answers again."""
        with contextlib.suppress(TimeoutError):
            self._run.mounts.call(folder, action, may_be_late=True)

    def _make_on_disk(self, folder: str, make: Callable[[], Lifted]) -> Lifted:
        made: list[Lifted] = []
        try:
            self._run.loop.on_mount(folder, lambda: made.append(make()))
        except TimeoutError:  # it may yet be made, when nobody wants it
            self.in_turn(folder, lambda: made[0].discard() if made else None)
            raise
        return made[0]

    def back_segment(self, pid: int, request: requests.Request) -> Lifted | None:
        """A backing, or None where the job has to get its error. Also for the server's thread. Raises OSError."""
        if request.call == "close":
            return self._take_over(pid, request)
        size_bytes = request.size_bytes + request.need_bytes
        folder = self._disk_folder_for(pid, size_bytes) if is_tensor(request.path) else None
        if not folder and not request.flags & requests.OPTIONAL:
            folder = self._disk_folder_for(0, size_bytes)
        if folder:
            return self._make_on_disk(folder, partial(self._create_segment, folder, request))
        if request.flags & requests.OPTIONAL or not self._fits_in_memory(request, size_bytes):
            return None
        fd = memory_file("elbowroom-segment")
        try:
            return self._into_slot(fd, request.path)
        finally:
            os.close(fd)

    def _take_over(self, pid: int, request: requests.Request) -> Lifted | None:
        """Keeps memory that the job has made itself, and now needs a name for; see native/shm/own_tensors.h."""
        fd = os.open(f"/proc/{pid}/fd/{request.fd}", os.O_RDWR)
        try:
            return self._into_slot(fd, request.path) if os.fstat(fd).st_ino == request.inode else None
        finally:
            os.close(fd)

    def _create_segment(self, folder: str, request: requests.Request) -> Lifted:
        import tempfile

        with tempfile.TemporaryFile(dir=folder, prefix=".elbowroom-segment-") as file:
            lifted = self._into_slot(file.fileno(), request.path)
        lifted.folder = folder
        return lifted

    def _fits_in_memory(self, request: requests.Request, size_bytes: int) -> bool:
        """Checks the limit: the cap may be all that keeps a job from the OOM killer, which is worse than its error."""
        grows = request.flags & requests.UNCHECKED
        if size_bytes <= _SURELY_FITS_BYTES and not grows and self._run.shared.lift_limit_bytes:
            return True
        self._memory = self._memory or find_memory()
        reading = self._memory.read()
        self._run.shared.lift_limit_bytes = max(_SURELY_FITS_BYTES, reading.headroom_bytes * 3 // 4)
        most_bytes = self._run.shared.lift_limit_bytes if grows else reading.limit_bytes + reading.swap_free_bytes
        return bool(request.flags & requests.SPARSE) or size_bytes <= most_bytes

    def _into_slot(self, fd: int, path: str) -> Lifted:
        with self._lock:
            slot = self._slots.take(fd)
        self._run.shared.set_link_prefix(self._slots.prefix)
        return Lifted(slot, f"{self._slots.prefix}{slot}", path)


def is_known_segment(request: requests.Request) -> bool:
    """Whether the request alone shows it to be a segment. What has no name counts: it cannot outlive the job."""
    return bool(request.flags & requests.SEGMENT) or not request.path or is_private_file(request.path)

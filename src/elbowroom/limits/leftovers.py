"""Room that is taken and easy to miss: segments that outlived their job, and deleted files that are still open."""

import contextlib
import fnmatch
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from elbowroom.limits.mounts import SHM, Mount, mount_of
from elbowroom.limits.procfs import DELETED, all_pids, mapped_files, open_files

# The names that torch, multiprocessing, joblib, NCCL, CUDA, OpenMP and MPI give to their segments.
SEGMENT_PATTERNS = (
    *("torch_*", "psm_*", "pym-*", "sem.mp-*", "sem.loky-*", "nccl-*"),
    *("cuda.shm.*", "__KMP_REGISTERED_LIB_*", "vader_segment.*", "sm_segment.*"),
)
_IN_TRANSIT_S = 60  # a segment on its way between two processes is open in neither


@dataclass(frozen=True)
class StaleSegment:
    """A file in /dev/shm that no process uses."""

    path: str
    pattern: str
    size_bytes: int


@dataclass(frozen=True)
class DeletedFile:
    """A file without a name, whose room a process keeps by having it open."""

    path: str
    mount: str
    size_bytes: int
    pid: int
    program: str


def stale_segments(time_limit_s: float, folder: str = SHM) -> list[StaleSegment] | None:
    """This user's segments that no visible process has open or mapped; None when there was no time to find out."""
    deadline = time.monotonic() + time_limit_s
    candidates = _abandoned_segments(folder)
    prefix = os.path.realpath(folder) + os.sep
    for pid in all_pids():
        if not candidates:
            break
        if time.monotonic() > deadline:
            return None
        for file_id in _files_used_by(pid, prefix):
            candidates.pop(file_id, None)
    return sorted(candidates.values(), key=lambda segment: -segment.size_bytes)


def _abandoned_segments(folder: str) -> dict[tuple[int, int], StaleSegment]:
    """This user's old segments by device and inode, as a container may have another /dev/shm."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            pattern = next((each for each in SEGMENT_PATTERNS if fnmatch.fnmatchcase(entry.name, each)), None)
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if pattern and status.st_uid == os.geteuid() and _looks_abandoned(entry.name, status):
                    found[status.st_dev, status.st_ino] = StaleSegment(entry.path, pattern, status.st_blocks * 512)
    return found


def _files_used_by(pid: int, prefix: str) -> Iterator[tuple[int, int]]:
    """The device and inode of each. A name would not do: a semaphore is mapped under the one that it was made with."""
    for file in open_files(pid):
        if file.target.startswith(prefix):
            with contextlib.suppress(OSError):
                status = file.stat()
                yield status.st_dev, status.st_ino
    for mapped in mapped_files(pid, prefix):
        yield mapped.device, mapped.inode


def _looks_abandoned(name: str, status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode):
        return False
    if maker := re.match(r"torch_(\d+)_", name):
        return not os.path.exists(f"/proc/{maker[1]}") or time.time() - status.st_mtime > _IN_TRANSIT_S
    return time.time() - status.st_mtime > _IN_TRANSIT_S


def deleted_files(mounts: list[Mount], time_limit_s: float) -> list[DeletedFile] | None:
    """Deleted files on local mounts that visible processes hold open, largest first; None when time ran out."""
    deadline = time.monotonic() + time_limit_s
    found: dict[tuple[int, int], DeletedFile] = {}
    for pid in all_pids():
        if time.monotonic() > deadline:
            return None
        for file in open_files(pid):
            if not file.target.endswith(DELETED) or file.target.startswith("/memfd:"):
                continue
            path = file.target.removesuffix(DELETED)
            mount = mount_of(path, mounts)
            if mount.is_remote:  # a stat there could hang
                continue
            with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="surrogateescape") as name:
                status = file.stat()
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 0 and status.st_blocks:
                    held = DeletedFile(path, mount.point, status.st_blocks * 512, pid, name.read().strip())
                    found.setdefault((status.st_dev, status.st_ino), held)
    return sorted(found.values(), key=lambda file: -file.size_bytes)


def paths_in_use(pids: Iterable[int], time_limit_s: float) -> set[str] | None:
    """What these processes have open or mapped, and their working folders; None when time ran out."""
    deadline = time.monotonic() + time_limit_s
    paths: set[str] = set()
    for pid in pids:
        if time.monotonic() > deadline:
            return None
        paths.update(file.target for file in open_files(pid))
        paths.update(mapped.path for mapped in mapped_files(pid))
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/cwd"))
    return paths

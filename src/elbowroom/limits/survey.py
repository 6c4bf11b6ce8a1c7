"""Everything that `elbowroom check` looks at, gathered side by side and within a time limit."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import Literal, NamedTuple

from elbowroom.limits.caches import Cache, folder_bytes, known_caches
from elbowroom.limits.leftovers import DeletedFile, StaleSegment, deleted_files, stale_segments
from elbowroom.limits.memory import MemoryReading, find_memory
from elbowroom.limits.mounts import SHM, Capacity, Mount, mount_of, read_mounts, room_at
from elbowroom.limits.nvml import Card, read_cards
from elbowroom.limits.other_killers import polled_slurm_limit
from elbowroom.limits.overflow_disk import find_overflow_folder
from elbowroom.limits.platform import detect_platform
from elbowroom.limits.probes import Probe, latest_answers
from elbowroom.limits.quota import Quota, QuotaUnknown, nearest_folder, read_quota
from elbowroom.limits.rlimits import read_rlimits

Role = Literal["path", "cwd", "tmp", "shm", "cache"]

NO_ANSWER = "no answer in time"
_SHOWN_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "WANDB_CACHE_DIR")
_CACHE_COUNT_S = 0.1
_PROCESS_SCAN_S = 0.5


class SurveyedPath(NamedTuple):
    """A path, and as much as could be learnt about it. None stands for unknown."""

    role: Role
    path: str
    real_path: str
    mount: Mount
    cache: Cache | None = None
    exists: bool | None = None
    writable: bool | None = None  # for a path that does not exist: whether it could be made
    room: Capacity | None = None
    room_unknown: str | None = NO_ANSWER  # why there is no `room`
    quota: Quota | None = None
    quota_unknown: str | None = NO_ANSWER  # None when `quota` is the truth, even if that is "no quota"
    size_bytes: int | None = None  # of a cache
    size_is_complete: bool = False


class MemorySurvey(NamedTuple):
    """The memory that a job would have here, and where it could overflow to."""

    kind: str
    reading: MemoryReading
    host_bytes: int
    free_bytes: int
    overflow_folder: str | None
    why_no_overflow: str | None
    slurm_bytes: int | None = None  # see `polled_slurm_limit`


class Survey(NamedTuple):
    """All that `check` has learnt. None stands for unknown."""

    platform: str
    memory: MemorySurvey | None
    gpus: list[Card] | None
    rlimits: dict[str, int | None]
    hard_rlimits: dict[str, int | None]
    places: list[SurveyedPath]
    unusable_tmpdir: SurveyedPath | None
    stale_segments: list[StaleSegment] | None
    deleted_files: list[DeletedFile] | None

    def usable(self, place: SurveyedPath) -> tuple[int, str] | None:
        """The bytes that can be written there as far as is known, and which limit says so."""
        if place.room is None:
            return None
        if not place.writable:
            return 0, "read-only" if place.mount.read_only else "permissions"
        if place.room.free_inodes == 0 or (place.quota and place.quota.free_inodes == 0):
            return 0, "inodes"
        # ramfs has no size of its own.
        limits = [] if place.mount.is_memory and not place.room.total_bytes else [(place.room.free_bytes, "disk")]
        if place.quota and place.quota.free_bytes is not None:
            limits.append((place.quota.free_bytes, "quota"))
        if place.mount.is_memory and self.memory:
            limits.append((self.memory.reading.headroom_bytes, "memory"))
        return min(limits, default=None)


def take_survey(paths: Sequence[str], timeout_s: float) -> Survey:
    mounts = read_mounts()

    def place(role: Role, path: str, cache: Cache | None = None) -> SurveyedPath:
        return SurveyedPath(role, path, path, mount_of(os.path.normpath(path), mounts), cache)

    cwd = os.getcwd()
    places = [place("path", str(PurePath(cwd, os.path.expanduser(path)))) for path in dict.fromkeys(paths)]
    places.append(place("cwd", cwd))
    temporary = [os.environ.get("TMPDIR"), os.environ.get("TEMP") or os.environ.get("TMP") or "/tmp"]
    places += [place("tmp", os.path.abspath(path)) for path in temporary if path]
    if sys.platform == "linux":
        places.append(place("shm", SHM))
    places += [place("cache", cache.path, cache) for cache in known_caches() if cache.variable in _SHOWN_CACHES]

    probes: list[Probe] = [
        lambda: [read_cards()],
        lambda: [stale_segments(_PROCESS_SCAN_S)],
        lambda: [deleted_files(mounts, _PROCESS_SCAN_S)],
        *(partial(_examine, each, mounts, timeout_s) for each in places),
    ]
    gpus, stale, deleted, *answers = latest_answers(probes, timeout_s)
    places = [answer or unexamined for answer, unexamined in zip(answers, places, strict=True)]

    # Python passes over a TMPDIR that it cannot use, so the place that matters is then the next in line.
    chosen, *fallback = (each for each in places if each.role == "tmp")
    is_unusable = bool(fallback) and False in (chosen.exists, chosen.writable)
    if fallback:
        places.remove(chosen if is_unusable else fallback[0])
    return Survey(
        platform=detect_platform(),
        memory=_memory(),
        gpus=gpus,
        rlimits=read_rlimits(),
        hard_rlimits=read_rlimits(hard=True),
        places=places,
        unusable_tmpdir=chosen if is_unusable else None,
        stale_segments=stale,
        deleted_files=deleted,
    )


def _examine(place: SurveyedPath, mounts: list[Mount], timeout_s: float) -> Iterator[SurveyedPath]:
    """Yields what is known of the path after each step, since the next one may hang."""
    for path in _follow_links(place.path):
        place = place._replace(real_path=path, mount=mount_of(os.path.normpath(path), mounts))
        yield place
    try:
        exists = _exists(place.real_path)
        folder = nearest_folder(place.real_path)
        writable = os.access(folder, os.W_OK | os.X_OK)
        place = place._replace(exists=exists, writable=writable, room=room_at(folder), room_unknown=None)
    except OSError as error:
        reason = error.strerror or str(error)
        yield place._replace(room_unknown=reason, quota_unknown=reason)
        return
    yield place
    try:
        place = place._replace(quota=read_quota(folder, place.mount, timeout_s), quota_unknown=None)
    except QuotaUnknown as error:
        place = place._replace(quota_unknown=str(error))
    yield place
    if place.cache and exists:
        size_bytes, is_complete = folder_bytes(place.real_path, _CACHE_COUNT_S)
        yield place._replace(size_bytes=size_bytes, size_is_complete=is_complete)


def _exists(path: str) -> bool:
    """Unlike os.path.exists, it does not take a broken mount for a missing folder."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def _follow_links(path: str) -> Iterator[str]:
    """`path` with one more link resolved each time, so that a link into a hung mount is blamed on that mount."""
    for _ in range(40):
        whole = PurePath(path)
        link = next((part for part in [*reversed(whole.parents), whole] if os.path.islink(part)), None)
        if link is None:
            break
        path = str(link.parent / os.readlink(link) / whole.relative_to(link))
        yield path
    yield os.path.realpath(path)


def _memory() -> MemorySurvey | None:
    with contextlib.suppress(OSError, KeyError):
        source = find_memory()
        reading = source.read()
        host_bytes = source.limit_bytes
        if source.kind != "host":
            host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        overflow = find_overflow_folder(None, ()) if sys.platform == "linux" else (None, "that needs Linux")
        slurm_bytes = polled_slurm_limit(reading.limit_bytes)
        free_bytes = min(reading.headroom_bytes - reading.swap_free_bytes, slurm_bytes or sys.maxsize)
        return MemorySurvey(source.kind, reading, host_bytes, free_bytes, *overflow, slurm_bytes)
    return None

"""A bucket that `rclone mount` shows as a folder. It takes a file only whole, and may keep it in a cache at first."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from elbowroom.fileops.copying import Progress
from elbowroom.fileops.swap import spare_name
from elbowroom.limits.filesystems import BUCKET_TYPE
from elbowroom.limits.mounts import mount_of, read_mounts
from elbowroom.limits.probes import latest_answers
from elbowroom.limits.procfs import all_pids, open_files

NO_ANSWER = "rclone does not answer, as when its server is out of reach or its cache has no room"

_POLL_S, _TIMEOUT_S = 0.2, 10.0
_CLOCK_SLACK_S = 2.0
_UPLOAD_START_S, _SLOWEST_BYTES_PER_S = 60.0, 500_000


def is_bucket(path: str) -> bool:
    return mount_of(os.path.realpath(path), read_mounts()).fstype == BUCKET_TYPE


@dataclass(frozen=True)
class UploadCache:
    """rclone's cache with `--vfs-cache-mode writes` or `full`. Close and fsync return while it alone has the bytes."""

    folder: str  # has the spill folder's files
    notes: str  # has rclone's note on each, under the same names

    def await_uploads(self, store_path: str, since: float, size_bytes: int, progress: Progress) -> None:
        """Returns once the bucket has the targets that were written from Unix time `since` on. Raises OSError."""
        notes = Path(self.notes, os.path.basename(store_path))
        waiting = [note for note in notes.glob("*/*") if _is_newer(note, since - _CLOCK_SLACK_S)]
        if not waiting:
            raise OSError(errno.EIO, "rclone does not tell whether it has uploaded the copy")
        deadline = time.monotonic() + _UPLOAD_START_S + size_bytes / _SLOWEST_BYTES_PER_S
        while waiting := [note for note in waiting if not _is_uploaded(note)]:
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, "rclone has not uploaded the copy; its log says why")
            progress(1)
            time.sleep(_POLL_S)


def _is_newer(note: Path, moment: float) -> bool:
    try:
        return note.stat().st_mtime >= moment
    except FileNotFoundError:
        return False


def _is_uploaded(note: Path) -> bool:
    try:
        return json.loads(note.read_bytes()).get("Dirty") is False
    except FileNotFoundError:  # rclone evicts only what it has uploaded
        return True
    except ValueError:  # it is being rewritten
        return False


def find_upload_cache(folder: str) -> UploadCache | None:
    """None if closing a file there waits for its upload. Raises OSError if that cannot be told.

    A trial file tells, since rclone's options can come from many places. It is made by another process, since rclone
    keeps a writer waiting, past any signal, for as long as its cache has no room.
    """
    (answer,) = latest_answers([partial(_answers, folder)], _TIMEOUT_S)
    if answer is None:
        raise OSError(errno.ETIMEDOUT, NO_ANSWER)
    if isinstance(answer[0], OSError):
        raise answer[0]
    return cast("UploadCache | None", answer[0])


def _answers(folder: str) -> Iterator[list[UploadCache | OSError | None]]:
    try:
        yield [_try_a_file(folder)]
    except OSError as error:
        yield [error]


def _try_a_file(folder: str) -> UploadCache | None:
    name = spare_name(".probe")
    try:
        with open(os.path.join(folder, name), "xb", buffering=0) as probe:
            probe.write(b"probe")
            try:
                probe.truncate(1)
            except PermissionError:  # only a cache lets a file change its length
                return None
            return _cache_holding(name)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))


def _cache_holding(name: str) -> UploadCache:
    """rclone has the cached file open as CACHE/vfs/REMOTE/PATH, and its note is CACHE/vfsMeta/REMOTE/PATH."""
    for pid in set(all_pids()) - {os.getpid()}:
        for cached in (Path(file.target) for file in open_files(pid) if file.target.endswith(name)):
            for root in (parent for parent in cached.parents if parent.name == "vfs"):
                note = root.with_name("vfsMeta") / cached.relative_to(root)
                if note.exists():
                    return UploadCache(str(cached.parent), str(note.parent))
    raise OSError(errno.EACCES, "rclone keeps what is written in a cache that elbowroom cannot see")

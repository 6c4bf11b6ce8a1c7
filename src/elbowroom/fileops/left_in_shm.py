"""Puts back what release 0.2.0 kept in `left-in-shm/RUN`. Such a folder mirrors /dev/shm, and has no manifest."""

import contextlib
import errno
import os
from collections.abc import Iterator

from elbowroom.fileops.lease import is_open_elsewhere
from elbowroom.fileops.restore import copy_into_shm
from elbowroom.limits.mounts import SHM

FOLDER_NAME = "left-in-shm"


def store_in(parent: str, run_id: str) -> str:
    return os.path.join(parent, FOLDER_NAME, run_id)


def is_store(folder: str) -> bool:
    return os.path.basename(os.path.dirname(folder)) == FOLDER_NAME


def aside_of(store: str) -> str:
    """Where it kept the files whose links an unseen program had taken away."""
    return f"{store}-removed"


def kept_files(store: str) -> Iterator[tuple[str, str]]:
    """Each file in the store, with its name in /dev/shm."""
    for folder, _, names in os.walk(store):
        for name in sorted(names):
            kept = os.path.join(folder, name)
            yield kept, os.path.join(SHM, os.path.relpath(kept, store))


def put_back(store: str, kept: str, path: str) -> None:
    """Moves a kept file to its name in /dev/shm, or raises OSError and leaves it where it is."""
    if os.path.lexists(path):
        raise OSError(errno.EEXIST, "something else has that name now")
    with open(kept, "rb", 0) as file:
        if is_open_elsewhere(file.fileno()):
            raise OSError(errno.EBUSY, "a process has it open")
        copy_into_shm(file.fileno(), path)
    os.unlink(kept)
    with contextlib.suppress(OSError):  # as far up as the folders are empty
        while kept != os.path.dirname(store):
            kept = os.path.dirname(kept)
            os.rmdir(kept)

"""Spills a file from a disk that has no room even for the symlink, and no reserve to lend.

ext4 and tmpfs keep a short link in the inode. So the name first leads through an intermediate link with a short
path, and gets its real link out of the room that this frees.
"""

import contextlib
import errno
import os

from elbowroom.fileops.batch import Batch
from elbowroom.fileops.copying import Progress, sync_path
from elbowroom.fileops.spill import CannotLink, PauseWriters
from elbowroom.fileops.spill_store import INTERMEDIATE_SUFFIX, Spilled
from elbowroom.fileops.swap import SPARE_PREFIX, OpenFolder, SwapConflict, spare_name

_SHORT_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")  # the most lasting first, in case of a kill between the two steps
_SHORT_LINK_BYTES = 59


def takes_short_link(path: str, pause_writers: PauseWriters) -> bool:
    home, name = os.path.dirname(path), spare_name(".probe")
    with contextlib.suppress(OSError), OpenFolder(home) as folder, pause_writers(home), folder.unnoticed():
        folder.symlink(os.sep, name, is_patient=False)
        folder.remove(name)
        return True
    return False


def swap_when_full(batch: Batch, progress: Progress) -> None:
    """In place of `batch.swap`; the first file makes room for the others' links. Raises like it, or SwapConflict."""
    move = batch.pending[0]
    path = move.lease.path
    move.by_way_of = intermediate = _short_link_to(move.file)
    try:
        batch.swap(contextlib.nullcontext, progress)
    finally:
        if intermediate_of(path) != intermediate:
            with contextlib.suppress(OSError):
                os.unlink(intermediate)
        else:
            try:
                relink(path, move.file)
            except OSError as error:
                problem = f"{path} leads to its data only through {intermediate} ({error.strerror})"
                raise SwapConflict(f"{problem}; link it to {move.file.target}") from None


def relink(link: str, file: Spilled) -> None:
    """Makes a link skip its intermediate link, if it has one, as it may after a kill. Raises OSError."""
    if not (intermediate := intermediate_of(link)) or not file.is_linked_from(link):
        return
    home, name = os.path.split(link)
    spare = spare_name()
    with OpenFolder(home) as folder, folder.unnoticed(name):
        status = folder.status(name)
        folder.symlink(file.target, spare)
        with contextlib.suppress(OSError):
            os.utime(spare, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=folder.fd, follow_symlinks=False)
        folder.rename(spare, name)
    sync_path(home)
    with contextlib.suppress(OSError):
        os.unlink(intermediate)


def intermediate_of(link: str) -> str | None:
    with contextlib.suppress(OSError):
        target = os.readlink(link)
        if os.path.basename(target).startswith(SPARE_PREFIX) and target.endswith(INTERMEDIATE_SUFFIX):
            return target
    return None


def _short_link_to(file: Spilled) -> str:
    """Makes the intermediate link: in the spill folder if its path is short enough, since that lasts."""
    for folder in (file.store.folder, *_SHORT_FOLDERS):
        link = os.path.join(folder, file.intermediate_name)
        if len(os.fsencode(link)) <= _SHORT_LINK_BYTES:
            with contextlib.suppress(OSError):
                os.symlink(file.target, link)
                sync_path(folder)
                return link
    raise CannotLink(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))

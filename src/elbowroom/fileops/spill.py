"""Moves a file into a store and leaves a symlink. At every instant its name leads to all of its data."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from elbowroom.fileops.copying import Progress, copy_file
from elbowroom.fileops.lease import InUse, users_of
from elbowroom.fileops.manifest import MANIFEST
from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.fileops.swap import NO_ROOM, OpenFolder, SwapConflict, spare_name

# Given a folder, keeps the job's hands off names, and makes room for a symlink there, for the length of a `with`.
PauseWriters = Callable[[str], AbstractContextManager[object]]


class CannotLink(Exception):
    """The file's own filesystem takes no working symlink to the store."""

    def __init__(self, error: OSError) -> None:
        super().__init__(error.strerror)
        self.lacks_room = error.errno in NO_ROOM


def try_link(path: str, store: Store, pause_writers: PauseWriters) -> None:
    """Raises CannotLink unless a symlink beside `path` can lead into the store."""
    home, name = os.path.dirname(path), spare_name(".probe")
    with OpenFolder(home) as folder, pause_writers(home), folder.unnoticed():
        make_link(folder, os.path.join(store.path, MANIFEST), name)
        folder.remove(name)


def spill_open(
    file: Spilled,
    expected: os.stat_result,
    writer: int,
    switch: Callable[[str, str], bool],
    pause_writers: PauseWriters,
    progress: Progress,
) -> None:
    """Moves a file that the frozen process `writer` is writing. `switch(target, link)` is that process's half."""
    path = file.origin
    home, name = os.path.split(path)
    with _discarded_on_failure(file) as commit, OpenFolder(home) as folder, open(path, "rb", buffering=0) as source:
        if not os.path.samestat(status := os.fstat(source.fileno()), expected):
            raise InUse("it was replaced meanwhile")
        _fill_durably(file, source.fileno(), progress)
        # The writer opens the target anew, whatever mode it gave the file when it made it.
        if is_read_only := not status.st_mode & stat.S_IWUSR:
            os.chmod(file.target, status.st_mode | stat.S_IWUSR)
        with pause_writers(home), folder.unnoticed(name):
            if users_of(path, status, besides=[writer]):
                raise InUse("another process has it open")
            if not folder.holds(name, status) or os.fstat(source.fileno()).st_ctime_ns != status.st_ctime_ns:
                raise InUse("it was changed meanwhile")
            source.close()
            make_link(folder, file.target, file.spare)
            link = folder.status(file.spare)
            # The link is gone from its spare name if the writer renamed it, even if it was killed before it replied.
            if not switch(file.target, os.path.join(home, file.spare)) and folder.holds(file.spare, link):
                folder.remove(file.spare)
                raise InUse("the job could not switch to the copy")
            commit()
        if is_read_only:
            with contextlib.suppress(OSError):
                os.chmod(file.target, status.st_mode)


def repoint(link: str, old: Spilled, new: Spilled, pause_writers: PauseWriters) -> None:
    """Makes a link skip `old`, whose target has itself become a link to `new`."""
    home, name = os.path.split(link)
    with OpenFolder(home) as folder, pause_writers(home), folder.unnoticed(name):
        status = folder.status(name)
        if not old.is_linked_from(link):
            raise InUse("it was changed meanwhile")
        make_link(folder, new.target, new.spare)
        folder.swap(name, new.spare, status, lambda renamed: None)
        folder.drop_old(new.spare)


@contextlib.contextmanager
def _discarded_on_failure(file: Spilled) -> Iterator[Callable[[], None]]:
    """Yields a function to call once the name leads to the target, after which nothing discards it."""
    committed: list[bool] = []
    try:
        yield lambda: committed.append(True)
    except Exception as error:
        if isinstance(error, SwapConflict) or not committed:
            give_up(file, error)
        raise


def give_up(file: Spilled, error: Exception) -> None:
    """Deletes the target of a move that failed, unless it may be needed after all."""
    with contextlib.suppress(OSError):
        if isinstance(error, SwapConflict):
            file.link_may_be_copied = True
            file.store.note(file)
        elif file.target in file.store.files and not file.live_links():
            file.store.discard(file)


def fill(file: Spilled, source: int, progress: Progress, *, sync: bool = True) -> os.stat_result:
    """Makes the target, and returns its status."""
    try:
        fd = os.open(file.target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        file.store.forget(file)
        raise InUse("its name in the spill folder was taken meanwhile") from None
    try:
        if file.store.is_bucket:
            file.mode = stat.S_IMODE(os.fstat(source).st_mode)
        copy_file(source, fd, progress, sync=sync, keeps_holes=not file.store.is_bucket)
    finally:
        os.close(fd)  # may raise what NFS had not yet reported, and waits for the upload to a bucket
    return os.stat(file.target)


def _fill_durably(file: Spilled, source: int, progress: Progress) -> None:
    fill(file, source, progress)
    file.store.sync_names([file])
    file.store.note_whole([file])


def make_link(folder: OpenFolder, target: str, name: str, *, is_patient: bool = True) -> None:
    try:
        folder.symlink(target, name, is_patient=is_patient)
    except FileNotFoundError:
        raise InUse("its folder was deleted meanwhile") from None
    except OSError as error:
        raise CannotLink(error) from None
    try:
        if not os.path.samestat(os.stat(name, dir_fd=folder.fd), os.stat(target)):
            raise OSError(errno.EXDEV, "the link leads somewhere else")
    except OSError as error:
        folder.remove(name)
        raise CannotLink(error) from None

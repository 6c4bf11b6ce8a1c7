"""Brings spilled files home. Any step may be cut off, and doing it again finishes the work."""

import contextlib
import errno
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elbowroom.fileops.copying import Progress, are_identical, copy_file, data_bytes, sync_folder
from elbowroom.fileops.lease import FileLease, InUse
from elbowroom.fileops.manifest import MANIFEST
from elbowroom.fileops.spill_store import Spilled, is_store, store_of
from elbowroom.fileops.spill_when_full import intermediate_of, relink
from elbowroom.fileops.swap import SPARE_PREFIX, OpenFolder
from elbowroom.libc import born_ns
from elbowroom.limits.memory import find_memory
from elbowroom.limits.mounts import SHM, mount_of, read_mounts
from elbowroom.limits.suggest import writable_bytes
from elbowroom.units import format_size

SLACK_BYTES = 16 << 10  # once on a mount: for the filesystem's bookkeeping, and the link that goes after its copy came
_BLOCK_BYTES = 4096


@dataclass
class Found:
    """What lies under a folder."""

    links: dict[str, list[str]] = field(default_factory=dict)  # by target
    stores: set[str] = field(default_factory=set)
    probes: list[str] = field(default_factory=list)  # trial links that a kill left behind
    detours: list[str] = field(default_factory=list)  # links that a kill left leading to an intermediate link, now gone

    def links_to(self, file: Spilled) -> list[str]:
        return [*self.links.get(file.target, ()), *filter(file.is_linked_from, self.detours)]


def search(top: str, *, deep: bool = True) -> Found:
    found = Found()
    for entry in _walk(top, deep):
        with contextlib.suppress(OSError):
            if entry.is_symlink() and entry.name.startswith(SPARE_PREFIX):
                if entry.name.endswith(".probe") and os.path.basename(os.readlink(entry.path)) == MANIFEST:
                    found.probes.append(entry.path)
            elif entry.is_symlink():
                intermediate = intermediate_of(entry.path)
                if intermediate and not os.path.islink(intermediate):
                    found.detours.append(entry.path)
                elif store_of(target := os.readlink(intermediate or entry.path)):
                    found.links.setdefault(target, []).append(entry.path)
            elif entry.is_dir(follow_symlinks=False) and is_store(entry.path):
                found.stores.add(entry.path)
    if is_store(top):
        found.stores.add(top)
    return found


def _walk(top: str, deep: bool) -> Iterator[os.DirEntry[str]]:
    pending = [top]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry
                if deep and entry.is_dir(follow_symlinks=False) and not is_store(entry.path):
                    pending.append(entry.path)


def add_links(file: Spilled, links: Iterable[str]) -> None:
    """Links that the manifest does not know were moved or copied by someone, who may have made more of them."""
    if unknown := [link for link in links if link not in file.links]:
        was_renamed = len(unknown) == 1 and os.stat(os.path.dirname(unknown[0])).st_ino == file.folder_inode
        if was_renamed and not file.live_links():
            file.origin, file.links = unknown[0], unknown
        else:
            file.links, file.link_may_be_copied = file.links + unknown, True
        with contextlib.suppress(OSError):
            file.store.note(file, durable=True)


def note_unknown_twins(file: Spilled) -> None:
    """A link that has more names than are known was hard-linked where nobody saw it."""
    with contextlib.suppress(OSError):
        if not file.link_may_be_copied and any(
            os.lstat(names[0]).st_nlink > len(names) for names in by_inode(file.live_links())
        ):
            file.link_may_be_copied = True
            file.store.note(file, durable=True)


def need_bytes(file: Spilled, link: str) -> int:
    """The room that a copy takes at home, beyond what its link takes now."""
    blocks = math.ceil(data_bytes(os.stat(file.target)) / _BLOCK_BYTES)
    return max(0, blocks * _BLOCK_BYTES - os.lstat(link).st_blocks * 512)


def room_for_restoring(folder: str) -> int:
    """On a tmpfs, that is also bounded by the memory that is left."""
    free_bytes = writable_bytes(folder)
    if mount_of(folder, read_mounts()).is_memory:
        return min(free_bytes, find_memory().read().headroom_bytes)
    return free_bytes


def by_inode(links: Iterable[str]) -> list[list[str]]:
    """Links that are hard links to each other stand for one file with several names."""
    groups: dict[object, list[str]] = {}
    for link in links:
        try:
            status = os.lstat(link)
            groups.setdefault((status.st_dev, status.st_ino) if status.st_nlink > 1 else link, []).append(link)
        except OSError:
            groups[link] = [link]
    return list(groups.values())


def bring_home(file: Spilled, link: str, progress: Progress, twin: str | None = None) -> None:
    """Replaces one link by a copy of the data, or by a hard link to `twin`. Raises InUse, SwapConflict or OSError."""
    home, name = os.path.split(link)
    partial = file.spare + ".part"
    with OpenFolder(home) as folder, FileLease(os.path.realpath(file.target)) as lease:

        def advance(count: int) -> None:
            lease.check()
            progress(count)

        old = folder.status(name)
        if not file.is_linked_from(link):
            raise InUse("it was changed meanwhile")
        if os.path.lexists(os.path.join(home, file.spare)):
            raise OSError(errno.EEXIST, f"another version of it lies beside it as {file.spare}")
        if journal := file.journal():
            raise InUse(f"its journal {journal} has to be applied first, so open it once outside elbowroom")
        try:
            if twin:
                with folder.unnoticed():
                    os.link(twin, partial, dst_dir_fd=folder.fd)
            else:
                _copy_into(folder, partial, lease.fd, advance)
                if file.mode is not None:
                    os.chmod(partial, file.mode, dir_fd=folder.fd)
            with folder.unnoticed(name):
                folder.rename(partial, file.spare)  # so that a `.part` is never anything but our own copy
                folder.swap(name, file.spare, old, lease.confirm)
                folder.drop_old(file.spare)
        except BaseException:
            with folder.unnoticed():
                folder.remove(partial)
            raise
    sync_folder(home)


def _copy_into(folder: OpenFolder, name: str, source: int, progress: Progress) -> None:
    with folder.unnoticed():
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder.fd)
        folder.put_time_back()
    try:
        copy_file(source, fd, progress)
    finally:
        os.close(fd)


def copy_into_shm(source: int, path: str) -> None:
    """Replaces `path` by a whole copy, or raises OSError."""
    size_bytes, free_bytes = data_bytes(os.fstat(source)), room_for_restoring(SHM)
    if size_bytes > free_bytes:
        raise OSError(errno.ENOSPC, f"{SHM} has {format_size(free_bytes)} free, and it needs {format_size(size_bytes)}")
    temporary = os.path.join(SHM, SPARE_PREFIX + os.urandom(8).hex())
    with open(temporary, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as copy:
        try:
            copy_file(source, copy.fileno(), lambda count: None)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise


def sweep(file: Spilled) -> list[str]:
    """Removes the temporary names and detours that a kill left. Returns names that hold something of their own."""
    kept = []
    for link in {file.origin, *file.links}:
        home = os.path.dirname(link)
        for name in (file.spare + ".part", file.spare, file.spare + ".old"):
            if not os.path.lexists(path := os.path.join(home, name)):
                continue
            with contextlib.suppress(OSError, InUse), OpenFolder(home) as folder, folder.unnoticed():
                if name.endswith(".part") or file.is_linked_from(path) or _is_redundant(path, file, link):
                    folder.remove(name)
            if os.path.lexists(path):
                kept.append(path)
        with contextlib.suppress(OSError):  # it is still known as a link to the file
            relink(link, file)
    return kept


def _is_redundant(path: str, file: Spilled, link: str) -> bool:
    if os.path.lexists(link) and os.path.samestat(os.lstat(path), os.lstat(link)):
        return True
    FileLease(path).close()  # at once, since our own open would wait for our own lease
    return are_identical(path, file.target)


def _is_home(file: Spilled, path: str) -> bool:
    """Whether `path` is the original, which a kill kept from leaving, or the copy that an interrupted restore made."""
    if not os.path.isfile(path) or os.path.islink(path):
        return False
    if file.born_ns and born_ns(path) == file.born_ns:
        return True
    # The same bytes alone will not do: the link may have been moved away, and the job run again.
    return abs(os.path.getmtime(path) - os.path.getmtime(file.target)) < 1 and are_identical(path, file.target)


def retire(file: Spilled, *, just_restored: bool) -> bool:
    """Deletes the target if nothing can need it any more. False if it stays."""
    if file.live_links():
        return False
    if os.path.lexists(file.target) and file.whole:
        if file.link_may_be_copied or not (just_restored or any(_is_home(file, link) for link in file.links)):
            return False
        try:
            FileLease(os.path.realpath(file.target)).close()
        except InUse:
            return False
    file.store.discard(file)
    return True

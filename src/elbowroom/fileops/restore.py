"""The steps around bringing spilled files home. Any step may be cut off, and doing it again finishes the work."""

import contextlib
import errno
import math
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from elbowroom.fileops.copying import are_identical, copy_file, data_bytes, sync_path
from elbowroom.fileops.lease import FileLease, InUse, in_batches, lease_all
from elbowroom.fileops.manifest import MANIFEST
from elbowroom.fileops.spill_store import Spilled, is_store, store_of
from elbowroom.fileops.spill_when_full import intermediate_of, relink
from elbowroom.fileops.swap import SPARE_PREFIX, OpenFolder, spare_name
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
    """Adds links to the manifest. Unknown ones were moved or copied by someone, who may have made more."""
    if unknown := [link for link in links if link not in file.links]:
        was_renamed = len(unknown) == 1 and os.stat(os.path.dirname(unknown[0])).st_ino == file.folder_inode
        if was_renamed and not file.live_links():
            file.origin, file.links = unknown[0], unknown
        else:
            file.links, file.link_may_be_copied = file.links + unknown, True
        with contextlib.suppress(OSError):
            file.store.note(file, durable=True)


def note_unknown_twins(file: Spilled) -> None:
    """Notes a link that has more names than are known: it was hard-linked where nobody saw it."""
    if file.link_may_be_copied:
        return
    with contextlib.suppress(OSError):
        if any(os.lstat(names[0]).st_nlink > len(names) for names in by_inode(file.live_links())):
            file.link_may_be_copied = True
            file.store.note(file, durable=True)


def need_bytes(file: Spilled, link: str) -> int:
    """The room that a copy takes at home, beyond what its link takes now."""
    blocks = math.ceil(data_bytes(os.stat(file.target)) / _BLOCK_BYTES)
    return max(0, blocks * _BLOCK_BYTES - os.lstat(link).st_blocks * 512)


def room_for_restoring(folder: str) -> int:
    """The bytes that may come home to a folder. On a tmpfs, the memory that is left bounds them too."""
    free_bytes = writable_bytes(folder)
    if mount_of(folder, read_mounts()).is_memory:
        return min(free_bytes, find_memory().read().headroom_bytes)
    return free_bytes


def by_inode(links: list[str]) -> list[list[str]]:
    """Groups the links that are hard links to each other, and so stand for one file with several names."""
    if len(links) == 1:
        return [links]
    groups: dict[object, list[str]] = {}
    for link in links:
        try:
            status = os.lstat(link)
            groups.setdefault((status.st_dev, status.st_ino) if status.st_nlink > 1 else link, []).append(link)
        except OSError:
            groups[link] = [link]
    return list(groups.values())


def copy_into_shm(source: int, path: str) -> None:
    """Replaces `path` by a whole copy, or raises OSError."""
    size_bytes, free_bytes = data_bytes(os.fstat(source)), room_for_restoring(SHM)
    if size_bytes > free_bytes:
        raise OSError(errno.ENOSPC, f"{SHM} has {format_size(free_bytes)} free, and it needs {format_size(size_bytes)}")
    temporary = os.path.join(SHM, spare_name())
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


def retire(files: list[Spilled], came_home: Collection[Spilled] = ()) -> list[Spilled]:
    """Deletes the targets that nothing can need any more, and returns those that stay although no link is known.

    The files of `came_home` have just had each of their links replaced by a copy.
    """
    kept, unneeded = [], []
    for file in files:
        if file.live_links():
            continue
        with contextlib.suppress(OSError):
            if not (file.whole and os.path.lexists(file.target)):
                file.store.discard(file)
            elif not file.link_may_be_copied and (file in came_home or _is_safely_home(file)):
                unneeded.append(file)
            else:
                kept.append(file)
    for batch in in_batches(unneeded, lambda file: 0):
        kept += _discard_unless_open(batch)
    return kept


def _is_safely_home(file: Spilled) -> bool:
    for link in file.links:
        if _is_home(file, link):
            sync_path(os.path.dirname(link))  # the restore that put it there may have been killed before its sync
            return True
    return False


def _discard_unless_open(files: list[Spilled]) -> list[Spilled]:
    """Deletes the targets, and returns the files whose targets stay because they are open, or were written late."""
    in_use = []
    for file, lease in zip(files, lease_targets(files), strict=True):
        if isinstance(lease, FileLease):
            lease.close()
            if file.copied_mtime_ns not in (None, lease.status.st_mtime_ns):
                in_use.append(file)
                continue
            with contextlib.suppress(OSError):
                file.store.discard(file)
        elif isinstance(lease, InUse):
            in_use.append(file)
    return in_use


def lease_targets(files: list[Spilled]) -> list[FileLease | InUse | OSError]:
    """`lease_all` for their data. A target is itself a link once its file has moved on to another store."""
    real_folder = cache(os.path.realpath)
    paths = []
    for file in files:
        folder, name = os.path.split(file.target)
        is_link = os.path.islink(file.target)
        paths.append(os.path.realpath(file.target) if is_link else os.path.join(real_folder(folder), name))
    return lease_all(paths)

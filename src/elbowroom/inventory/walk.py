"""One pass over a folder: the files that may belong to a save, and what all the rest takes."""

import os
import stat
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from elbowroom.checkpoints import SeenFile, may_be_checkpoint
from elbowroom.checkpoints.globs import Globs
from elbowroom.checkpoints.inspection import is_ours
from elbowroom.checkpoints.layouts import UNFINISHED_NAMES, matches
from elbowroom.checkpoints.names import read_name
from elbowroom.text import is_within
from elbowroom.units import MIB


@dataclass
class Walk:
    """What `walk` found under a folder."""

    top: str  # a real path
    candidates: list[SeenFile] = field(default_factory=list)
    numbered_folders: list[str] = field(default_factory=list)
    large_files: list[str] = field(default_factory=list)
    bytes_here: dict[str, int] = field(default_factory=dict)  # by candidate; 0 for a link
    bytes_under: Counter[str] = field(default_factory=Counter)  # by the name of an entry of `top`
    links: dict[str, str] = field(default_factory=dict)  # where each leads, if that is within `top`
    ours: dict[str, int] = field(default_factory=dict)  # the bytes under each hidden name that elbowroom left
    unreadable: list[str] = field(default_factory=list)


class _Place(NamedTuple):
    """A file or folder, and how the walk came to it."""

    path: str
    under: str  # the name of the entry of `top` that it is or lies in
    is_away: bool  # it is a link or lies behind one, so it takes no room here


def walk(top: str, named: Globs) -> Walk:
    """Lists everything under `top`. Raises OSError if `top` itself cannot be listed."""
    walker = _Walker(top, named)
    for entry in _entries(top):
        walker.visit(entry, entry.name, is_behind_link=False)
    while walker.pending:
        folder = walker.pending.pop()
        try:
            entries = _entries(folder.path)
        except OSError:
            walker.found.unreadable.append(folder.path)
            continue
        for entry in entries:
            walker.visit(entry, folder.under, is_behind_link=folder.is_away)
    return walker.found


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return list(listing)


class _Walker:
    """Sorts the entries of a walk into `found`, and the folders that are still to be listed into `pending`."""

    def __init__(self, top: str, named: Globs) -> None:
        self.found = Walk(top)
        self.pending: list[_Place] = []
        self._named = named
        self._counted_inodes: set[tuple[int, int]] = set()  # of files with hard links

    def visit(self, entry: os.DirEntry[str], under: str, *, is_behind_link: bool) -> None:
        found, path = self.found, entry.path
        try:
            status = entry.stat(follow_symlinks=False)
        except OSError:
            found.unreadable.append(path)
            return
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link:
            if is_within(target := _first_hop(path), found.top):
                found.links[path] = target
            if _is_alias(path, found.top):
                return
            status = _behind(entry) or status
        place = _Place(path, under, is_link or is_behind_link)
        if is_ours(entry.name):
            found.ours[path] = _room_under(path)
            found.bytes_under[under] += found.ours[path]
        elif stat.S_ISDIR(status.st_mode):
            is_numbered = read_name(entry.name).counts_saves or matches(UNFINISHED_NAMES, entry.name)
            if is_numbered:
                found.numbered_folders.append(path)
            if not is_link or (is_numbered and not is_behind_link):  # a link to a save that was moved away by hand
                self.pending.append(place)
        elif is_link or stat.S_ISREG(status.st_mode):
            self._add_file(place, status)

    def _add_file(self, place: _Place, status: os.stat_result) -> None:
        found, path = self.found, place.path
        size_here = 0 if place.is_away else self._count_once(status)
        found.bytes_under[place.under] += size_here
        if size_here >= MIB:
            found.large_files.append(path)
        if may_be_checkpoint(path) or self._named.save_holding(path):
            found.candidates.append(SeenFile(path, status.st_size, status.st_mtime))
            found.bytes_here[path] = size_here

    def _count_once(self, status: os.stat_result) -> int:
        """The room that a file takes, or 0 for another name of one that was counted."""
        if status.st_nlink > 1:
            if (status.st_dev, status.st_ino) in self._counted_inodes:
                return 0
            self._counted_inodes.add((status.st_dev, status.st_ino))
        return room_taken(status)


def room_taken(status: os.stat_result) -> int:
    """The bytes that a file takes, which are less than its size if it is sparse or compressed."""
    return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)


def _room_under(path: str) -> int:
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return sum(_room_under(os.path.join(path, name)) for name in os.listdir(path))
    except OSError:
        return 0
    return room_taken(status) if stat.S_ISREG(status.st_mode) else 0


def _first_hop(link: str) -> str:
    """Where a link leads next. Where it ends would not do, since a spilled save is itself a link."""
    try:
        folder, name = os.path.split(os.path.join(os.path.dirname(link), os.readlink(link)).rstrip(os.sep))
    except OSError:
        return ""
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _is_alias(link: str, top: str) -> bool:
    """Whether a link, such as `last.ckpt`, is only another name for a save that is listed anyway."""
    is_in_save = may_be_checkpoint(os.path.join(os.path.dirname(link), "any"))
    return not is_in_save and is_within(os.path.realpath(link), top)


def _behind(entry: os.DirEntry[str]) -> os.stat_result | None:
    try:
        return entry.stat()
    except OSError:
        return None

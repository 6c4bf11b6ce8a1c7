"""One `elbowroom restore`: finds the spilled files, checks for room, and brings them home."""

import contextlib
import os
from collections.abc import Iterable
from functools import cache, partial

from elbowroom.errors import ElbowroomError
from elbowroom.fileops import restore
from elbowroom.fileops.copying import Progress
from elbowroom.fileops.homecoming import bring_home, whole_files
from elbowroom.fileops.lease import FileLease, InUse
from elbowroom.fileops.manifest import MANIFEST
from elbowroom.fileops.spill_store import Spilled, Store, store_of
from elbowroom.fileops.spill_when_full import intermediate_of
from elbowroom.fileops.swap import OpenFolder, reason_of
from elbowroom.limits.mounts import mount_of, read_mounts

_MOST_LISTED = 20


def abridged(lines: list[str]) -> list[str]:
    """The first lines of a list of files, and a count of the others."""
    more = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"  and {more:,} more"] if more > 0 else lines


class Restoration:
    """The work of one `restore`: call `add_stores` or `add_folder`, then `prepare`, `bring_all` and `close`."""

    def __init__(self) -> None:
        self.restored = self.restored_bytes = 0
        self.kept: list[Spilled] = []  # targets that no known link needs, but an unknown one may
        self.problems: list[str] = []
        self._stores: dict[str, Store] = {}
        self._wanted: dict[Spilled, list[str]] = {}  # each with the links to replace

    def add_stores(self, paths: Iterable[str]) -> None:
        beside = cache(partial(restore.search, deep=False))
        for path in paths:
            if store := self._open(path):
                for file in store.files.values():  # a link may have been copied or renamed since the run
                    restore.add_links(file, beside(os.path.dirname(file.origin)).links_to(file))
                self._wanted |= {file: file.live_links() for file in store.files.values()}
            elif not os.path.isdir(os.path.dirname(path)):  # a store that was emptied is gone, but not its folder
                self.problems.append(f"the spill folder {os.path.dirname(path)} is not there; is it mounted?")

    def add_folder(self, top: str, recorded_stores: Iterable[str] = ()) -> None:
        """Adds the links under it, all of the stores under it, and what `recorded_stores` still hold of it."""
        found = restore.search(top)
        self.add_stores(sorted(found.stores))
        for target, links in found.links.items():
            self._add_links(target, links)
        for home, name in map(os.path.split, found.probes):
            with contextlib.suppress(OSError), OpenFolder(home) as folder, folder.unnoticed():
                folder.remove(name)
        for path in recorded_stores:  # once its last link has gone, nothing in the folder leads to a store
            self._open_if_related(path, top, found)
        for store in self._stores.values():  # what a clean-up or an interrupted restore of this folder left behind
            for file in _files_from(top, store):
                self._wanted.setdefault(file, [])
        for link in found.detours:
            self._add_detour(link)

    def _add_links(self, target: str, links: list[str]) -> None:
        store = self._open(store_of(target) or "")
        if store and target not in store.files and os.path.isfile(target):  # its manifest is damaged
            store.files[target] = Spilled(store, target, links[0], whole=True)
        if store and target in store.files:
            self._want(store.files[target], links)
        elif os.path.exists(target):
            self.problems += [f"{link} leads to a store without a manifest; copy it with cp -L" for link in links]
        else:
            self.problems += [f"{link} leads to {target}, which is not there; is it mounted?" for link in links]

    def _add_detour(self, link: str) -> None:
        for store in self._stores.values():
            for file in store.files.values():
                if file.is_linked_from(link):
                    self._want(file, [link])
                    return
        advice = "its data is in the spill folder: elbowroom restore SPILL_DIR"
        self.problems.append(f"{link} leads to {intermediate_of(link)}, which is gone; {advice}")

    def _want(self, file: Spilled, links: list[str]) -> None:
        restore.add_links(file, links)
        self._wanted[file] = list(dict.fromkeys(self._wanted.get(file, []) + links))

    def _open_if_related(self, path: str, top: str, found: restore.Found) -> None:
        """Opens a store that has files from the folder `top`."""
        if path in self._stores:
            return
        with contextlib.suppress(OSError, ElbowroomError):
            store = self._stores[path] = Store.open(path)
            if not (any(map(found.links_to, store.files.values())) or _files_from(top, store)):
                self._stores.pop(path).close()

    def _open(self, path: str) -> Store | None:
        if path not in self._stores:
            try:
                self._stores[path] = Store.open(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
            except OSError as error:
                self.problems.append(f"cannot open {os.path.join(path, MANIFEST)}: {error.strerror}")
                return None
        return self._stores[path]

    def prepare(self) -> None:
        """Clears away what a kill left behind, which may be taking the very room that is needed."""
        for file, links in self._wanted.items():
            self.problems += [f"{path} is another version of {file.origin}; keep one" for path in restore.sweep(file)]
            restore.note_unknown_twins(file)
            links[:] = [link for link in links if not store_of(link)]  # one store may lead on to the next
            if links and not os.path.exists(file.target):
                advice = "if a clean-up deleted it, delete the link too"
                self.problems += [f"{link} leads to {file.target}, which is not there; {advice}" for link in links]
                links.clear()
        reached = {file.store for file, links in self._wanted.items() if links}
        for store in self._stores.values():
            if store.is_damaged and store not in reached and store.unlisted():
                self.problems.append(
                    f"the manifest of {store.path} is damaged or was lost, so the links to its files are not known; "
                    "give the folder that they are in: elbowroom restore OUTPUT_DIR"
                )

    @property
    def total_bytes(self) -> int:
        return sum(file.size_bytes * len(restore.by_inode(links)) for file, links in self._wanted.items())

    def shortages(self) -> list[tuple[str, int, int]]:
        """The mounts that lack room, each with the bytes needed and the bytes free."""
        mounts = read_mounts()
        point_of = cache(lambda folder: mount_of(folder, mounts).point)
        needs: dict[str, tuple[str, int]] = {}  # by mount point: a folder on it, and the bytes
        for file, links in self._wanted.items():
            for link, *_ in restore.by_inode(links):
                folder = os.path.dirname(link)
                _, so_far = needs.get(point_of(folder), ("", restore.SLACK_BYTES))
                with contextlib.suppress(OSError):  # `bring_all` tells of it
                    needs[point_of(folder)] = (folder, so_far + restore.need_bytes(file, link))
        rooms = [(point, need, restore.room_for_restoring(folder)) for point, (folder, need) in needs.items()]
        return [(point, need, free) for point, need, free in rooms if need > free]

    def bring_all(self, progress: Progress) -> None:
        for outcomes in bring_home(self._wanted, progress):
            for each in outcomes:
                if each.error:
                    self.problems.append(f"{each.link} stays spilled: {reason_of(each.error)}")
                elif not each.twin:
                    self.restored += 1
                    self.restored_bytes += each.file.size_bytes
            self.kept += restore.retire(list(dict.fromkeys(each.file for each in outcomes)), whole_files(outcomes))
        self.sort_out_unlinked()

    def sort_out_unlinked(self) -> None:
        """The part of `bring_all` that needs no room."""
        self.kept += restore.retire([file for file, links in self._wanted.items() if not links])

    def deletable(self) -> list[Spilled]:
        """The kept targets that the user may have deleted. A damaged manifest cannot say where their links were."""
        return [file for file in self.kept if not file.store.is_damaged]

    def delete_kept(self) -> tuple[int, int]:
        """Deletes the kept targets, except any whose link has only moved nearby. Returns their count and bytes."""
        search, sizes = cache(restore.search), []
        for file in self.deletable():
            home = _nearest_folder(file.origin)
            try:
                if home == "/":
                    raise InUse(f"nothing is left of the path to {file.origin}; is it mounted?")
                if links := search(home).links_to(file):
                    raise InUse(f"{links[0]} leads to it")
                FileLease(os.path.realpath(file.target)).close()
                size_bytes = file.size_bytes
                file.store.discard(file)
            except (InUse, OSError) as error:
                self.problems.append(f"{file.target} stays: {reason_of(error)}")
            else:
                sizes.append(size_bytes)
        return len(sizes), sum(sizes)

    def idle_stores(self) -> list[str]:
        """The stores that hold nothing but kept targets whose links were seen to go."""
        kept = {file for file in self.kept if not file.links}
        idle = [store for store in self._stores.values() if store.files and kept.issuperset(store.files.values())]
        return [store.path for store in idle if not store.unlisted()]

    def unlisted(self) -> list[str]:
        return [path for store in self._stores.values() for path in store.unlisted()]

    def close(self) -> None:
        for store in self._stores.values():
            store.close()


def _files_from(top: str, store: Store) -> list[Spilled]:
    return [file for file in store.files.values() if file.origin.startswith(os.path.join(top, ""))]


def _nearest_folder(path: str) -> str:
    """The deepest folder above a path that is still there."""
    while not os.path.isdir(path := os.path.dirname(path)):
        pass
    return path

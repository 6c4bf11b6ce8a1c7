"""The spill folders: whether each can take a given file, and the stores in them."""

import contextlib
import errno
import os
from collections.abc import Collection, Iterator

from elbowroom.fileops.claim import InUse
from elbowroom.fileops.spill import CannotLink, try_link
from elbowroom.fileops.spill_store import Store
from elbowroom.fileops.spill_when_full import takes_short_link
from elbowroom.fileops.swap import NO_ROOM
from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.limits.platform import short_lived
from elbowroom.limits.suggest import folder_obstacle, writable_bytes
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.safety.protected import cache_obstacle
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted, is_within
from elbowroom.units import KIB, format_size

_SLACK_BYTES = 128 * KIB  # for the manifest, and the filesystem's own bookkeeping


def require_home(path: str, error: OSError) -> None:
    """Raises InUse if the error comes from the job's taking the file's own folder away, and not from a spill folder."""
    if isinstance(error, FileNotFoundError) and is_within(path, str(error.filename)):
        raise InUse("it was renamed or deleted meanwhile") from None


class Destinations:
    """Belongs to the worker's thread."""

    def __init__(self, run: Run, worker: Worker, reserves: Reserves) -> None:
        self._run = run
        self._worker = worker
        self._reserves = reserves
        self.stores: list[Store] = []  # those of earlier attempts too
        self._stores: dict[str, Store] = {}
        self._places: dict[str, tuple[str, str]] = {}  # by folder: its real path and its mount point, at first
        self._linkable: set[tuple[Store, int]] = set()
        self._refused_bytes: dict[str, tuple[int, int]] = {}  # by folder: a size that failed, and the room shown then

    def why_short_lived(self, path: str) -> str | None:
        real_path = os.path.realpath(path)
        return short_lived(real_path, mount_of(real_path, read_mounts()), self._run.platform)

    def warn(self) -> None:
        self._worker.assert_here()
        for folder in self._run.options.spill:
            self._place_of(folder)
            if reason := self.why_short_lived(folder):
                self._run.say_once(
                    f"short-lived {folder}",
                    f"warning: the spill folder {folder} may not last: {reason}. When the job ends, what fits is "
                    "brought home",
                )

    def for_file(
        self,
        path: str,
        device: int,
        size_bytes: int,
        full_mounts: set[str],
        barred: Collection[str] = (),
        *,
        is_closed: bool = False,
    ) -> Iterator[Store]:
        """The stores that can take it, in the user's order. Says why of each that cannot, and notes the full ones."""
        self._worker.assert_here()
        home = self._run.mounts.holding(path, device)
        for folder in self._run.options.spill:
            try:
                self.prepare(folder)
                if folder in barred or not self._suits(folder, home, device):
                    continue
                if not self._has_room(folder, size_bytes):
                    full_mounts.add(self._run.mounts.holding(os.path.realpath(folder)).point)
                else:
                    yield self._store_for(folder, path, device, is_closed)
            except CannotLink as error:
                self.cannot_link(path, folder, error)
            except OSError as error:
                require_home(path, error)
                self._worker.complain(f"cannot spill to {folder}: {error.strerror}")

    def barred(self, cache_path: str | None) -> set[str]:
        """The spill folders that must not take this file of a cache, each with a complaint. None is any other file."""
        barred: set[str] = set()
        if cache_path is None:
            return barred
        home = self._run.mounts.holding(cache_path)
        for folder in self._run.options.spill:
            real = os.path.realpath(folder)
            if reason := cache_obstacle(cache_path, home, real, self._run.mounts.holding(real), self._run.platform):
                self._worker.complain(f"cannot spill a cache to {folder}: {reason}; choose another spill folder")
                barred.add(folder)
        return barred

    def point_out_unsuited(self, path: str) -> None:
        """Long before it is needed, says of each folder that could not take this file why not."""
        self._worker.assert_here()
        device = os.stat(os.path.dirname(path)).st_dev
        for folder in self._run.options.spill:
            with contextlib.suppress(OSError):
                self._suits(folder, self._run.mounts.holding(path, device), device)

    def _suits(self, folder: str, home: Mount, device: int) -> bool:
        if reason := folder_obstacle(home, device, folder):
            advice = "choose another spill folder, or another output folder"
            self._worker.complain(f"cannot spill from {home.point} to {folder}: {reason}; {advice}")
        return not reason

    def _place_of(self, folder: str) -> tuple[str, str]:
        if folder not in self._places:
            real_path = os.path.realpath(folder)
            self._places[folder] = (real_path, mount_of(real_path, read_mounts()).point)
        return self._places[folder]

    def prepare(self, folder: str) -> None:
        """Makes the folder again if it was purged. Raises OSError if its disk has gone and left a bare mount point."""
        real_path, point = self._place_of(folder)
        os.path.isdir(real_path)  # starts an automount that has expired
        if point != os.sep and all(mount.point != point for mount in read_mounts()):
            raise OSError(errno.ENODEV, f"its disk is no longer mounted on {point}")
        if folder in self._stores and not self._stores[folder].is_intact():
            del self._stores[folder]
        os.makedirs(real_path, exist_ok=True)

    def room_in(self, store: Store) -> int:
        refused_bytes = self._refused_bytes.get(self._folder_of(store), (1 << 62, 0))[0]
        return min(writable_bytes(store.path) - _SLACK_BYTES, refused_bytes // 2)

    def _folder_of(self, store: Store) -> str:
        return next(folder for folder, own in self._stores.items() if own is store)

    def _has_room(self, folder: str, size_bytes: int) -> bool:
        free_bytes = writable_bytes(folder)
        refused_bytes, free_then = self._refused_bytes.get(folder, (0, -1))
        # A quota that cannot be read shows only by a failed copy. Asking again needs a sign that things have changed.
        was_refused = size_bytes >= refused_bytes and free_bytes < free_then + size_bytes // 2 and free_then >= 0
        if size_bytes + _SLACK_BYTES <= free_bytes and not was_refused:
            return True
        text = f"the spill folder {folder} is full: it has no room for {format_size(size_bytes)}"
        self._worker.complain(text, key=f"full {folder}")
        self._point_out_kept(folder)
        return False

    def _point_out_kept(self, folder: str) -> None:
        files = list(self._stores[folder].files.values()) if folder in self._stores else []
        if kept := [file for file in files if file.carried and not file.links and os.path.exists(file.target)]:
            size = format_size(sum(file.size_bytes for file in kept))
            self._worker.complain(
                f"{folder} holds {counted(len(kept), 'file')} ({size}) whose links are gone but may have been copied, "
                f"such as {kept[0].target}; deleting those that nothing needs makes room",
                key=f"kept {folder}",
            )

    def _store_for(self, folder: str, path: str, device: int, is_closed: bool) -> Store:
        if folder not in self._stores:
            self._stores[folder] = Store.create(folder, self._run.id)
            self.adopt(self._stores[folder])
            if len(self._run.options.spill) > 1:  # a file that fills this folder moves on, and leaves a link here
                self._reserves.take(self._stores[folder].path)
        store = self._stores[folder]
        if (store, device) not in self._linkable:  # each move checks its own link too, but only after the copy
            try:
                try_link(path, store, self._reserves.quiet)
                self._linkable.add((store, device))
            except CannotLink as error:
                if not (error.lacks_room and is_closed and takes_short_link(path, self._reserves.quiet)):
                    raise
        return store

    def adopt(self, store: Store) -> None:
        self._worker.assert_here()
        self.stores.append(store)
        self._run.record({"k": "spill_store", "path": store.path}, durable=True)

    def cannot_link(self, path: str, folder: str, error: CannotLink) -> None:
        self._linkable.clear()
        point = self._run.mounts.holding(path).point
        if error.lacks_room:
            text = f"cannot spill from {point}: it has no room even for a symlink; free 1 MB there, or delete any file"
        else:
            text = f"cannot spill from {point}: a symlink from there to {folder} does not work ({error})"
            text += "; choose another output folder"
        self._worker.complain(text)

    def copy_failed(self, store: Store, size_bytes: int, error: OSError, full_mounts: set[str]) -> None:
        folder = self._folder_of(store)
        self._worker.complain(f"cannot spill to {folder}: {error.strerror}")
        if error.errno in (*NO_ROOM, errno.EFBIG):
            with contextlib.suppress(OSError):
                self._refused_bytes[folder] = (size_bytes, writable_bytes(folder))
                full_mounts.add(self._run.mounts.holding(store.path).point)

    def forget_refusals(self) -> None:
        self._worker.assert_here()
        self._refused_bytes.clear()

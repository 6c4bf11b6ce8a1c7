"""The spill folders: whether each can take a given file, and the stores in them."""

import contextlib
import errno
import os
import shlex
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import NamedTuple

from elbowroom.fileops.bucket import NO_ANSWER, UploadCache, find_upload_cache, is_bucket
from elbowroom.fileops.lease import InUse
from elbowroom.fileops.spill import CannotLink, try_link
from elbowroom.fileops.spill_store import Store, why_short_lived
from elbowroom.fileops.spill_when_full import takes_short_link
from elbowroom.fileops.swap import NO_ROOM
from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.limits.suggest import folder_obstacle, writable_bytes
from elbowroom.supervisor.core.protected import cache_obstacle
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted, is_within
from elbowroom.units import KIB, format_size

_SLACK_BYTES = 128 * KIB  # for the manifest, and the filesystem's own bookkeeping


@cache
def _first_place(folder: str) -> tuple[str, str]:
    """A spill folder's real path and its mount point, as they were when it was named."""
    real_path = os.path.realpath(folder)
    return real_path, mount_of(real_path, read_mounts()).point


def require_home(path: str, error: OSError) -> None:
    """Raises InUse if the error comes from the job's taking the file's own folder away, and not from a spill folder."""
    if isinstance(error, FileNotFoundError) and is_within(path, str(error.filename)):
        raise InUse("it was renamed or deleted meanwhile") from None


class _Refusal(NamedTuple):
    """A copy that failed for lack of room. A quota that cannot be read shows in no other way."""

    size_bytes: int
    free_bytes: int  # as the folder showed them then

    def covers(self, size_bytes: int, free_bytes: int) -> bool:
        """Whether another copy would fail too: it is no smaller, and little room has come since."""
        return size_bytes >= self.size_bytes and free_bytes < self.free_bytes + size_bytes // 2


class Destinations:
    """The spill folders and their stores. It belongs to the worker's thread."""

    def __init__(
        self, run: Run, worker: Worker, reserves: Reserves | None, folders: Callable[[], list[str]] | None = None
    ) -> None:
        """For /dev/shm there are no `reserves`, and `folders` stands in for those of `--spill`."""
        self._is_durable = reserves is not None  # /dev/shm outlasts no restart, and its job cannot wait for a sync
        self._folders = folders or (lambda: run.options.spill)
        self._run = run
        self._worker = worker
        self._reserves = reserves
        self.stores: list[Store] = []  # those of earlier attempts too
        self._stores: dict[str, Store] = {}
        self._upload_caches: dict[str, UploadCache | None] = {}  # by bucket, as last seen
        self._silent_buckets: set[str] = set()  # each look at one would leave another process stuck there
        self._linkable: set[tuple[Store, int]] = set()
        self._refusals: dict[str, _Refusal] = {}  # by folder

    def warn(self) -> None:
        self._worker.assert_here()
        for folder in self._run.options.spill:
            _first_place(folder)
            if is_bucket(folder):
                self._upload_caches.pop(folder, None)
                self._silent_buckets.discard(folder)
                self._bucket_suits(folder, self._run.cwd or os.sep)
            if reason := why_short_lived(folder, self._run.platform):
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
        excluded_folders: Collection[str] = (),
        *,
        is_closed: bool = False,
    ) -> Iterator[Store]:
        """The stores that can take it, in the user's order. Says why of each that cannot, and notes the full ones."""
        self._worker.assert_here()
        home = self._run.mounts.holding(path, device)
        for folder in self._folders():
            try:
                self.prepare(folder)
                if folder in excluded_folders or not self._suits(folder, home, device):
                    continue
                if is_bucket(folder) and not self._bucket_takes(folder, path, is_closed):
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

    def excluded_folders(self, cache_path: str | None) -> set[str]:
        """The spill folders that must not take this file of a cache, each with a complaint. None is any other file."""
        excluded_folders: set[str] = set()
        if cache_path is None:
            return excluded_folders
        home = self._run.mounts.holding(cache_path)
        for folder in self._run.options.spill:
            real = os.path.realpath(folder)
            if reason := cache_obstacle(cache_path, home, real, self._run.mounts.holding(real), self._run.platform):
                self._worker.complain(f"cannot spill a cache to {folder}: {reason}; choose another spill folder")
                excluded_folders.add(folder)
        return excluded_folders

    def write_once(self) -> set[str]:
        """The spill folders in which a file can be neither appended to nor changed."""
        return {folder for folder in self._folders() if is_bucket(folder) and not self._upload_caches.get(folder)}

    def point_out_unsuited(self, path: str) -> None:
        """Says, long before it matters, why each folder that could not take this file could not."""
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

    def _bucket_takes(self, folder: str, path: str, is_closed: bool) -> bool:
        if not is_closed:
            self._worker.complain(f"cannot move a file to {folder} in mid-write: a bucket takes only closed files")
        return is_closed and self._bucket_suits(folder, path)

    def _bucket_suits(self, folder: str, path: str) -> bool:
        """Whether files from the disk of `path` can go there. One that did before may have been mounted anew."""
        home = self._run.mounts.holding(path)
        reason = None
        if folder in self._silent_buckets:
            reason = NO_ANSWER
        elif not self._why_cached_on(home, folder):
            try:
                self._upload_caches[folder] = find_upload_cache(folder)
            except OSError as error:
                reason = error.strerror
        if reason == NO_ANSWER:
            self._silent_buckets.add(folder)
        if reason := reason or self._why_cached_on(home, folder):
            self._worker.complain(
                f"cannot spill from {home.point} to {folder}: {reason}; mount it again, with --vfs-cache-mode off, "
                f"and run: elbowroom room {self._run.id} --spill {shlex.quote(folder)}"
            )
        return not reason

    def _why_cached_on(self, home: Mount, folder: str) -> str | None:
        cached = self._upload_caches.get(folder)
        if cached and self._run.mounts.holding(cached.folder).device == home.device:
            return "rclone first writes each file to its cache, which is on that same disk"
        return None

    def prepare(self, folder: str) -> None:
        """Makes the folder again if it was purged. Raises OSError if its disk has gone and left a bare mount point."""
        real_path, point = _first_place(folder)
        os.path.isdir(real_path)  # starts an automount that has expired
        if point != os.sep and all(mount.point != point for mount in read_mounts()):
            raise OSError(errno.ENODEV, f"its disk is no longer mounted on {point}")
        if folder in self._stores and not self._stores[folder].is_intact():
            del self._stores[folder]
        os.makedirs(real_path, exist_ok=True)

    def room_in(self, store: Store) -> int:
        """How much a batch may take there: at most half of a size that has failed."""
        room_bytes = writable_bytes(store.path) - _SLACK_BYTES
        refusal = self._refusals.get(self._folder_of(store))
        return min(room_bytes, refusal.size_bytes // 2) if refusal else room_bytes

    def _folder_of(self, store: Store) -> str:
        return next(folder for folder, own in self._stores.items() if own is store)

    def _has_room(self, folder: str, size_bytes: int) -> bool:
        free_bytes = writable_bytes(folder)
        was_refused = folder in self._refusals and self._refusals[folder].covers(size_bytes, free_bytes)
        if size_bytes + _SLACK_BYTES <= free_bytes and not was_refused:
            return True
        self.say_full(folder, size_bytes)
        self._point_out_kept(folder)
        return False

    def say_full(self, folder: str, size_bytes: int) -> None:
        text = f"the spill folder {folder} is full: it has no room for {format_size(size_bytes)}"
        self._worker.complain(text, key=f"full {folder}")

    def _point_out_kept(self, folder: str) -> None:
        files = list(self._stores[folder].files.values()) if folder in self._stores else []
        if kept := [
            file for file in files if file.link_may_be_copied and not file.links and os.path.exists(file.target)
        ]:
            size = format_size(sum(file.size_bytes for file in kept))
            self._worker.complain(
                f"{folder} holds {counted(len(kept), 'file')} ({size}) whose links are gone but may have been copied, "
                f"such as {kept[0].target}; deleting those that nothing needs makes room",
                key=f"kept {folder}",
            )

    def _store_for(self, folder: str, path: str, device: int, is_closed: bool) -> Store:
        if folder not in self._stores:
            self._stores[folder] = Store.create(folder, self._run.id, sync=self._is_durable)
            self.adopt(self._stores[folder])
            # A file that fills this folder in mid-write moves on, and leaves a link here.
            if self._reserves and len(self._run.options.spill) > 1 and not self._stores[folder].is_bucket:
                self._reserves.take(self._stores[folder].path)
        store = self._stores[folder]
        store.upload_cache = self._upload_caches.get(folder)
        # Each move checks its own link too, but only after the copy.
        if self._reserves and (store, device) not in self._linkable:
            try:
                try_link(path, store, self._reserves.pause_writers)
                self._linkable.add((store, device))
            except CannotLink as error:
                if not (error.lacks_room and is_closed and takes_short_link(path, self._reserves.pause_writers)):
                    raise
        return store

    def adopt(self, store: Store) -> None:
        self._worker.assert_here()
        self.stores.append(store)
        self._run.record({"k": "spill_store", "path": store.path}, essential=True, durable=self._is_durable)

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
                self._refusals[folder] = _Refusal(size_bytes, writable_bytes(folder))
                full_mounts.add(self._run.mounts.holding(store.path).point)

    def forget_refusals(self) -> None:
        self._worker.assert_here()
        self._refusals.clear()
        self._silent_buckets.clear()

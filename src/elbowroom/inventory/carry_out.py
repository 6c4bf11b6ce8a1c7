"""Takes the steps of a plan. What has changed since it was made is left alone."""

import contextlib
import os
import stat
import time
from functools import cached_property

from elbowroom.checkpoints import Checkpoint
from elbowroom.checkpoints.inspection import inspect_save
from elbowroom.checkpoints.retention import Cut
from elbowroom.errors import ElbowroomError
from elbowroom.fileops import restore
from elbowroom.fileops.batch import Batch
from elbowroom.fileops.copying import Progress
from elbowroom.fileops.delete import delete_tree, sync_file
from elbowroom.fileops.lease import FileLease, InUse
from elbowroom.fileops.spill import CannotLink, try_link
from elbowroom.fileops.spill_store import Store, store_of
from elbowroom.fileops.spill_when_full import swap_when_full
from elbowroom.fileops.swap import SwapConflict
from elbowroom.inventory.plan import Step

_SETTLE_S = 2.0  # a save that only looks broken, because it is being written, changes within this time


class Executor:
    def __init__(self, folder: str, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self._stores: dict[str, Store] = {}  # by spill folder if made here, else by their own path
        self._linkable: set[Store] = set()
        self._synced: set[str] = set()

    def take(self, step: Step) -> str | None:
        """Returns why it could not."""
        try:
            if step.cut:
                self._delete(step, step.cut)
            else:
                for path in step.roots:
                    self._spill(path, step.spill_folder)
        except CannotLink as error:
            if error.lacks_room:
                return "there is no room even for a symlink; free 1 MB, or delete any file"
            return f"a symlink from there to {step.spill_folder} does not work ({error})"
        except (InUse, SwapConflict, ElbowroomError, OSError) as error:
            return getattr(error, "strerror", None) or str(error)
        return None

    def close(self) -> None:
        for store in self._stores.values():
            store.close()

    def _delete(self, step: Step, cut: Cut) -> None:
        for save in cut.staying:
            self._require_sound(cut, save)
        if not cut.inspected.found(cut.save).is_sound:
            time.sleep(min(_SETTLE_S, max(0.0, cut.save.written_at + _SETTLE_S - time.time())))
        targets = {path: os.readlink(path) for path, status in step.tree.items() if stat.S_ISLNK(status.st_mode)}
        stores = {link: self._store_holding(target) for link, target in targets.items()}
        delete_tree(step.roots, step.tree, contextlib.nullcontext, lambda: None, unnoticed=step.action == "thin")
        for link, store in stores.items():
            file = store.files.get(targets[link]) if store else None
            # A link that the manifest does not list is a copy, and its original may be anywhere.
            if file and link in file.links:
                restore.add_links(file, filter(file.is_linked_from, self._links_around.get(file.target, ())))
                if step.tree[link].st_nlink == 1 and not file.link_may_be_copied and not file.live_links():
                    file.store.discard(file)

    @cached_property
    def _links_around(self) -> dict[str, list[str]]:
        """By target, in and beside the folder: `cp -a` and `mv` make names for a spilled file that no manifest has."""
        links = restore.search(self._folder).links
        for target, beside in restore.search(os.path.dirname(self._folder), deep=False).links.items():
            links.setdefault(target, []).extend(beside)
        return links

    def _require_sound(self, cut: Cut, save: Checkpoint) -> None:
        """The user may have taken long to answer."""
        if not all(map(os.path.exists, save.roots)):
            raise InUse(f"{save.path}, which was to stay, is gone")
        if save.path in self._synced:
            return
        if inspect_save(save.roots).state != cut.inspected.found(save).state:
            raise InUse(f"{save.path}, which was to stay, has changed")
        for file in save.files:
            sync_file(file.path)
        self._synced.add(save.path)

    def _store_holding(self, target: str) -> Store | None:
        """Raises ElbowroomError while a run has it."""
        path = store_of(target) or ""
        if path not in self._stores:
            with contextlib.suppress(OSError):
                self._stores[path] = Store.open(path)
        return self._stores.get(path)

    def _spill(self, path: str, folder: str) -> None:
        if folder not in self._stores:
            self._stores[folder] = Store.create(folder, os.urandom(3).hex())
        store, is_full = self._stores[folder], False
        try:
            if store not in self._linkable:  # each move checks its own link too, but only after the copy
                try_link(path, store, contextlib.nullcontext)
        except CannotLink as error:
            if not error.lacks_room:
                raise
            is_full = True
        with contextlib.closing(Batch(store, [FileLease(path)])) as batch:
            batch.copy(self._progress)
            if is_full:
                swap_when_full(batch, self._progress)
            else:
                batch.swap(contextlib.nullcontext, self._progress)
        if failure := batch.moves[0].error:
            raise failure
        self._linkable.add(store)

"""Takes the steps of a plan. What has changed since it was made is left alone."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from functools import cached_property

from elbowroom.checkpoints import Checkpoint
from elbowroom.checkpoints.inspection import inspect_save
from elbowroom.checkpoints.retention import Cut
from elbowroom.errors import ElbowroomError
from elbowroom.fileops import restore
from elbowroom.fileops.batch import Batch
from elbowroom.fileops.copying import Progress, sync_path
from elbowroom.fileops.delete import delete_tree
from elbowroom.fileops.lease import FileLease, InUse, in_batches, lease_all
from elbowroom.fileops.spill import CannotLink, try_link
from elbowroom.fileops.spill_store import Store, store_of
from elbowroom.fileops.spill_when_full import swap_when_full
from elbowroom.fileops.swap import SwapConflict, reason_of
from elbowroom.inventory.plan import Step

_SETTLE_S = 2.0  # a save that only looks broken, because it is being written, changes within this time


class Executor:
    """Deletes and spills in a folder, with the same leases as a run."""

    def __init__(self, folder: str, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self._stores: dict[str, Store] = {}  # by spill folder if made here, else by their own path
        self._linkable: set[Store] = set()
        self._synced: set[str] = set()

    def take(self, steps: list[Step]) -> Iterator[tuple[Step, str | None]]:
        """Yields each step with why it could not be taken. The spills come last, and go in batches."""
        for step in steps:
            if step.cut:
                try:
                    self._delete(step, step.cut)
                    yield step, None
                except (InUse, SwapConflict, ElbowroomError, OSError) as error:
                    yield step, reason_of(error)
        for folder in dict.fromkeys(step.spill_folder for step in steps if not step.cut):
            spills = [step for step in steps if step.spill_folder == folder]
            sizes = {path: step.tree[path].st_size for step in spills for path in step.roots}
            errors: dict[str, Exception] = {}
            for paths in in_batches(sizes, sizes.__getitem__):
                errors |= self._spill(paths, folder)
            for step in spills:
                failed = [errors[path] for path in step.roots if path in errors]
                yield step, _why_not_spilled(failed[0], folder) if failed else None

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
        """The links in and beside the folder, by target: `cp -a` and `mv` make some that no manifest has."""
        links = restore.search(self._folder).links
        for target, beside in restore.search(os.path.dirname(self._folder), deep=False).links.items():
            links.setdefault(target, []).extend(beside)
        return links

    def _require_sound(self, cut: Cut, save: Checkpoint) -> None:
        """Checks and syncs a save that stays, since the user may have taken long to answer. Raises InUse."""
        if not all(map(os.path.exists, save.roots)):
            raise InUse(f"{save.path}, which was to stay, is gone")
        if save.path in self._synced:
            return
        if inspect_save(save.roots).state != cut.inspected.found(save).state:
            raise InUse(f"{save.path}, which was to stay, has changed")
        for file in save.files:
            sync_path(file.path)  # a power cut must not find it unwritten once the older ones are gone
        self._synced.add(save.path)

    def _store_holding(self, target: str) -> Store | None:
        """The open store of a target. Raises ElbowroomError while a run has it."""
        path = store_of(target) or ""
        if path not in self._stores:
            with contextlib.suppress(OSError):
                self._stores[path] = Store.open(path)
        return self._stores.get(path)

    def _spill(self, paths: list[str], folder: str) -> dict[str, Exception]:
        """Moves one batch, and returns the error of each file that stays."""
        try:
            if folder not in self._stores:
                self._stores[folder] = Store.create(folder, os.urandom(3).hex())
            store = self._stores[folder]
            is_full = store not in self._linkable and _lacks_room_for_link(paths[0], store)
            outcomes = dict(zip(paths, lease_all(paths), strict=True))
            batch = Batch(store, [lease for lease in outcomes.values() if isinstance(lease, FileLease)])
        except (CannotLink, InUse, ElbowroomError, OSError) as error:
            return dict.fromkeys(paths, error)
        errors: dict[str, Exception] = {path: each for path, each in outcomes.items() if isinstance(each, Exception)}
        errors |= self._move(batch, is_full=is_full)
        if any(move.is_done for move in batch.moves):
            self._linkable.add(store)
        return errors

    def _move(self, batch: Batch, *, is_full: bool) -> dict[str, Exception]:
        errors: dict[str, Exception] = {}
        try:
            batch.copy(self._progress)
            if is_full and batch.pending:
                swap_when_full(batch, self._progress)
            else:
                batch.swap(contextlib.nullcontext, self._progress)
        except SwapConflict as conflict:  # a file has moved, but still leads through its intermediate link
            errors = {move.lease.path: conflict for move in batch.moves if move.by_way_of}
        except (CannotLink, OSError) as error:
            batch.close(error)
        finally:
            batch.close()
        return errors | {move.lease.path: move.error for move in batch.moves if move.error}


def _lacks_room_for_link(path: str, store: Store) -> bool:
    """Raises CannotLink if a link would not work anyway. Each move checks its own link too, but only after the copy."""
    try:
        try_link(path, store, contextlib.nullcontext)
    except CannotLink as error:
        if not error.lacks_room:
            raise
        return True
    except FileNotFoundError:  # its folder is gone, which its lease will tell
        pass
    return False


def _why_not_spilled(error: Exception, folder: str) -> str:
    if not isinstance(error, CannotLink):
        return reason_of(error)
    if error.lacks_room:
        return "there is no room even for a symlink; free 1 MB, or delete any file"
    return f"a symlink from there to {folder} does not work ({error})"

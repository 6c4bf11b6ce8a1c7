"""Replaces links by copies of their data. Small files go together, and share the syncs and the waits."""

import contextlib
import errno
import os
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property

from elbowroom.fileops import swap
from elbowroom.fileops.copying import Progress, copy_file, sync_path, syncing_together
from elbowroom.fileops.lease import FileLease, InUse, in_batches, look_for_users
from elbowroom.fileops.restore import by_inode, lease_targets
from elbowroom.fileops.spill_store import Spilled
from elbowroom.fileops.swap import OpenFolder, SwapConflict

_Steps = Generator[None, None, None]


@dataclass(eq=False)
class Homecoming:
    """One link that is to become a file."""

    file: Spilled
    link: str
    twin: str | None = None  # a copy that is home already, to which the link becomes a hard link
    error: Exception | None = None  # why it stays a link

    @cached_property
    def home(self) -> str:
        return os.path.dirname(self.link)


def bring_home(links: dict[Spilled, list[str]], progress: Progress) -> Iterator[list[Homecoming]]:
    """Yields the outcomes in lots, each with all the links of its files. It deletes no target."""
    singles = [Homecoming(file, own[0]) for file, own in links.items() if len(own) == 1]
    for batch in in_batches(singles, lambda each: each.file.size_bytes):
        for on_one_disk in _by_disk(batch):
            _bring_together(on_one_disk, progress)
        for each in batch:
            # A batch needs room for all its copies beside their links, and keeps a reader waiting for longer.
            if len(batch) > 1 and _may_be_retried(each):
                each.error = None
                _bring_together([each], progress)
        yield batch
    for file, own in links.items():
        if len(own) > 1:
            yield [each for names in by_inode(own) for each in _bring_twins(file, names, progress)]


def whole_files(homecomings: list[Homecoming]) -> set[Spilled]:
    """The files of which every link has been replaced. One that is merely gone may have been moved, or its folder."""
    return {each.file for each in homecomings} - {each.file for each in homecomings if each.error}


def _may_be_retried(homecoming: Homecoming) -> bool:
    return isinstance(homecoming.error, InUse | OSError) and homecoming.file.is_linked_from(homecoming.link)


def _by_disk(batch: list[Homecoming]) -> list[list[Homecoming]]:
    by_device: dict[int, list[Homecoming]] = {}
    for home, inside in _by_home(batch).items():
        try:
            by_device.setdefault(os.stat(home).st_dev, []).extend(inside)
        except OSError as error:
            _call_off(inside, error)
    return list(by_device.values())


def _bring_twins(file: Spilled, names: list[str], progress: Progress) -> Iterator[Homecoming]:
    """Brings links that are hard links to each other home as hard links."""
    twin = None
    for link in names:
        homecoming = Homecoming(file, link, twin)
        _bring_together([homecoming], progress)
        if not (twin or homecoming.error):
            twin = link
        yield homecoming


def _bring_together(batch: list[Homecoming], progress: Progress) -> None:
    """Brings home different files on one disk, and sets `error` on those that stay."""
    try:
        with contextlib.ExitStack() as stack:
            folders = _open_folders(batch, stack)
            leases = _lease(batch, stack)
            if leases:
                _copy_and_swap(leases, folders, progress)
    except (SwapConflict, OSError) as error:
        _call_off(batch, error)
    for home, arrived in _by_home([each for each in batch if not each.error]).items():
        try:
            sync_path(home)
        except OSError as error:
            _call_off(arrived, error)


def _call_off(homecomings: list[Homecoming], error: Exception) -> None:
    for each in homecomings:
        each.error = each.error or error


def _by_home(batch: list[Homecoming]) -> dict[str, list[Homecoming]]:
    by_home: dict[str, list[Homecoming]] = {}
    for each in batch:
        by_home.setdefault(each.home, []).append(each)
    return by_home


def _open_folders(batch: list[Homecoming], stack: contextlib.ExitStack) -> dict[str, OpenFolder]:
    """Opens the folders, each of which keeps its mtime until `stack` closes it."""
    folders = {}
    for home, inside in _by_home(batch).items():
        try:
            folders[home] = stack.enter_context(OpenFolder(home))
            stack.enter_context(folders[home].unnoticed(*(os.path.basename(each.link) for each in inside)))
        except OSError as error:
            _call_off(inside, error)
    return folders


def _lease(batch: list[Homecoming], stack: contextlib.ExitStack) -> dict[Homecoming, FileLease]:
    pending = [each for each in batch if not each.error]
    leases = {}
    for each, outcome in zip(pending, lease_targets([each.file for each in pending]), strict=True):
        if isinstance(outcome, FileLease):
            leases[each] = stack.enter_context(outcome)
        else:
            each.error = outcome
    return leases


def _copy_and_swap(leases: dict[Homecoming, FileLease], folders: dict[str, OpenFolder], progress: Progress) -> None:
    """Takes all the files through each of `_steps` in turn. An error of the whole undoes what has begun."""
    steps: dict[Homecoming, _Steps] = {}
    with contextlib.ExitStack() as undo:
        with syncing_together(next(iter(leases)).home, len(leases)) as is_together:
            for each, lease in leases.items():
                steps[each] = _steps(each, folders[each.home], lease, progress, sync=not is_together)
                undo.callback(steps[each].close)
            _advance(steps)
        look_for_users(list(leases.values()))
        with swap.uninterrupted():
            _advance(steps)
            time.sleep(swap.GRACE_S)
            look_for_users(list(leases.values()))
            _advance(steps)


def _advance(steps: dict[Homecoming, _Steps]) -> None:
    for homecoming, own in steps.items():
        try:
            next(own, None)
        except (InUse, SwapConflict, OSError) as error:
            homecoming.error = error


def _steps(homecoming: Homecoming, folder: OpenFolder, lease: FileLease, progress: Progress, *, sync: bool) -> _Steps:
    """Brings one link home. It pauses twice: for the sync of its copy, and for the grace time of its swap."""
    file, name = homecoming.file, os.path.basename(homecoming.link)
    partial = file.spare + ".part"

    def confirm(*, renamed: bool) -> None:
        # Once the copy has the name, others may write to it. A late reader of the target is no reason to undo that.
        lease.check(renamed=renamed, allows_readers=renamed)

    with lease:
        old = folder.status(name)
        _require_replaceable(file, homecoming.link)
        try:
            if homecoming.twin:
                os.link(homecoming.twin, partial, dst_dir_fd=folder.fd)
                folder.put_time_back()
            else:
                _copy(file, lease, folder.create(partial), progress, sync=sync)
            yield
            folder.rename(partial, file.spare)  # so that a `.part` is never anything but our own copy
            with folder.swapping(name, file.spare, old, confirm):
                yield
            folder.drop_old(file.spare)
            file.copied_mtime_ns = lease.status.st_mtime_ns
        except BaseException:
            folder.remove(partial)
            raise


def _require_replaceable(file: Spilled, link: str) -> None:
    if not file.is_linked_from(link):
        raise InUse("it was changed meanwhile")
    if os.path.lexists(os.path.join(os.path.dirname(link), file.spare)):
        raise OSError(errno.EEXIST, f"another version of it lies beside it as {file.spare}")
    if journal := file.journal():
        raise InUse(f"its journal {journal} has to be applied first, so open it once outside elbowroom")


def _copy(file: Spilled, lease: FileLease, fd: int, progress: Progress, *, sync: bool) -> None:
    """Fills an empty file, and closes it."""

    def advance(count: int) -> None:
        lease.check()
        progress(count)

    try:
        copy_file(lease.fd, fd, advance, sync=sync)
        if file.mode is not None:
            os.fchmod(fd, file.mode)
    finally:
        os.close(fd)

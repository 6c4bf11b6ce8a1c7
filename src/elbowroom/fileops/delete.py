"""Deletes one checkpoint: all of it or none, and never a file that it was not given."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Sequence

from elbowroom.fileops.lease import FileLease, InUse, lease_all, look_for_users
from elbowroom.fileops.spill import PauseWriters
from elbowroom.fileops.swap import GRACE_S, NO_ROOM, OpenFolder, SwapConflict, spare_name

Tree = dict[str, os.stat_result]  # by path; a folder comes before what it holds


def list_tree(roots: Sequence[str]) -> Tree:
    """The status of everything under the roots. It follows no symlink. Raises OSError."""
    tree, pending = {}, list(roots)
    while pending:
        path = pending.pop()
        tree[path] = os.lstat(path)
        if stat.S_ISDIR(tree[path].st_mode):
            pending += [os.path.join(path, name) for name in os.listdir(path)]
    return tree


def delete_tree(
    roots: Sequence[str],
    tree: Tree,
    pause_writers: PauseWriters,
    announce: Callable[[], None],
    confirm: Callable[[], None] = lambda: None,
    *,
    unnoticed: bool = False,
) -> None:
    """Deletes the files and folders of `tree`. Raises InUse if any file is open or has changed.

    So may `announce`, which is called just before the names go, and `confirm`, while they can still be put back.
    `unnoticed` keeps the mtimes of the folders that held the roots, by which a trainer may tell a save's age.
    """
    with contextlib.ExitStack() as stack:
        leases = _lease_files(tree, stack)
        with pause_writers(os.path.dirname(roots[0])), contextlib.ExitStack() as times:
            announce()
            for folder in set(map(os.path.dirname, roots)) if unnoticed else ():
                times.enter_context(times.enter_context(OpenFolder(folder)).unnoticed(*map(os.path.basename, roots)))
            look_for_users(leases)
            for lease in leases:
                lease.check()
            _require_same(roots, roots, tree)
            hidden = _hide(roots)
            try:
                time.sleep(GRACE_S)
                found = _require_same(roots, hidden, tree)
                for lease in leases:
                    lease.check(renamed=True)
                confirm()
            except BaseException:
                _put_back(roots, hidden)
                raise
            stack.close()
            for path, status in reversed(found.items()):
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)


def _lease_files(tree: Tree, stack: contextlib.ExitStack) -> list[FileLease]:
    """Leases all the files, or raises InUse or OSError. `stack` closes the leases."""
    outcomes = lease_all([os.path.realpath(path) for path, status in tree.items() if not stat.S_ISDIR(status.st_mode)])
    leases = [stack.enter_context(lease) for lease in outcomes if isinstance(lease, FileLease)]
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return leases


def _hide(roots: Sequence[str]) -> list[str]:
    """Renames the roots, so that a kill cannot leave half a checkpoint under a name that a trainer resumes from."""
    hidden: list[str] = []
    for root in roots:
        spare = os.path.join(os.path.dirname(root), spare_name(".deleted"))
        try:
            os.rename(root, spare)
        except OSError as error:
            if error.errno not in NO_ROOM:
                _put_back(roots, hidden)
                raise
            spare = root
        hidden.append(spare)
    return hidden


def _put_back(roots: Sequence[str], hidden: Sequence[str]) -> None:
    stranded = []
    for root, spare in zip(roots, hidden, strict=False):
        with contextlib.suppress(OSError):
            if not os.path.lexists(root):
                os.rename(spare, root)
        if spare != root and os.path.lexists(spare):
            stranded.append(spare)
    if stranded:
        raise SwapConflict(f"{roots[0]} changed as it was about to be deleted; it is kept as {', '.join(stranded)}")


def _require_same(roots: Sequence[str], now_at: Sequence[str], expected: Tree) -> Tree:
    found: Tree = {}
    identities: dict[str, tuple[int, ...]] = {}
    for root, place in zip(roots, now_at, strict=True):
        try:
            listed = list_tree([place])
        except FileNotFoundError:
            raise InUse("it was changed meanwhile") from None
        found |= listed
        identities |= {root + path[len(place) :]: _identity(status) for path, status in listed.items()}
    if identities != {path: _identity(status) for path, status in expected.items()}:
        raise InUse("it was changed meanwhile")
    return found


def _identity(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_ino, status.st_mode)
    return (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_nlink)

"""`--checkpoints`: takes the saves that the user has named into the run's files, whoever wrote them."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.checkpoints.globs import Globs
from elbowroom.fileops.delete import Tree, list_tree
from elbowroom.libc import born_ns
from elbowroom.supervisor.core.files import TRACKED_FILES, WrittenFile
from elbowroom.supervisor.remedies.remedy import Remedy

if TYPE_CHECKING:
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.disks import Disks
    from elbowroom.supervisor.tracking.saves import Saves

_MOST_FILES = TRACKED_FILES // 2


def matching_saves(named: Globs) -> Iterator[str]:
    """The matches that are on the disk under their real paths. One by way of a symlink may lie anywhere."""
    for path in sorted({path for pattern in named.patterns for path in glob.iglob(pattern, recursive=True)}):
        folder = os.path.dirname(path)
        if named.save_holding(path) == path and os.path.realpath(folder) == folder:
            yield path


class NamedSaves(Remedy):
    """Adds files to the run's table, where the other remedies find them. It frees nothing itself."""

    def __init__(self, run: Run, disks: Disks, saves: Saves | None) -> None:
        self._run = run
        self._disks = disks
        self._saves = saves
        self._taken_count = 0

    def before_round(self) -> None:
        """Looks again, since another program may have saved meanwhile, or one that the library cannot see."""
        self.take_up_options()

    def take_up_options(self) -> None:
        """Takes in the named saves. That begins before the job does, so that its reads of them are seen."""
        if not (self._run.options.checkpoints and self._saves):
            return
        named = Globs.resolved(self._run.options.checkpoints)
        trees = []
        for root in matching_saves(named):
            with contextlib.suppress(OSError):
                trees.append(list_tree([root]))
        trees.sort(key=lambda tree: max(status.st_mtime for status in tree.values()))
        found = {path: status for tree in trees for path, status in tree.items() if self._is_to_take(path, status)}
        births = {path: born_ns(path) for path in found}
        self._run.loop.ask(partial(self._saves.name_saves, named))
        # What the job has written meanwhile has to be in the table first, or it would pass for another's.
        if found and (not self._run.job_pid or self._run.loop.catch_up(everything=False)):
            self._run.loop.ask(partial(self._adopt, found, births))
        if not self._run.job_pid and len(found) > _MOST_FILES:
            self._run.say(f"--checkpoints matches more than {_MOST_FILES:,} files; the newer ones are left alone")

    def _is_to_take(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return not self._run.files.made_folder(path)
        file = self._run.files.get(path)
        # What another of the run's supervisors is following has to be left to that one.
        may_be_a_peers = self._run.identity.may_have_peers and status.st_mtime > self._run.started
        if file and file.created:
            return file.replaced
        return stat.S_ISREG(status.st_mode) and not may_be_a_peers

    def _adopt(self, found: Tree, births: dict[str, int]) -> None:
        files = self._run.files
        for path, status in found.items():
            if stat.S_ISDIR(status.st_mode):
                files.adopt_folder(path)
                self._run.shared.watch_name(path)
            elif file := files.get(path):
                file.created, file.replaced = True, False
            elif self._taken_count < _MOST_FILES:
                self._taken_count += 1
                mount, at = self._disks.watch(path, status.st_dev), min(status.st_mtime, time.time())
                file = WrittenFile(path, mount, status.st_dev, status.st_ino, births[path], 0, True, at, at)
                file.size, file.disk_bytes, file.mtime_ns = status.st_size, status.st_blocks * 512, status.st_mtime_ns
                file.is_foreign = True
                files.adopt(file)

"""The files that recorded runs saw lose data. Nothing in such a file need show it: it can have its size, with zeros."""

import contextlib
import itertools
import os
from collections.abc import Iterable

from elbowroom.journal.abridged import read_ends
from elbowroom.journal.records import DamagedFile
from elbowroom.journal.runs import list_runs

_MOST_JOURNALS = 2000
_TAIL_BYTES = 256 << 10


class RecordedDamage:
    """The damaged files of all records. A file that has been written since is in the clear."""

    def __init__(self) -> None:
        self._by_time: dict[int, list[DamagedFile]] = {}
        paths = (path for run in reversed(list_runs()) for path in run.paths)
        for path in itertools.islice(paths, _MOST_JOURNALS):
            for file in read_ends(path, _TAIL_BYTES, containing=b'"damaged"').damaged:
                self._by_time.setdefault(file["mtime_ns"], []).append(file)

    def among(self, paths: Iterable[str]) -> DamagedFile | None:
        for path in paths if self._by_time else ():
            with contextlib.suppress(OSError):
                status = os.stat(path)
                for file in self._by_time.get(status.st_mtime_ns, ()):
                    if file["path"] == path or file["inode"] == status.st_ino:
                        return file | {"path": path}
        return None

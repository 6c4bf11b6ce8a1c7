"""Reads of a file under a name that the run does not know yet, since `--keep` spares what was read back.

safetensors renames its temporary file by a call that no event reports, and the new name is found only a moment later.
"""

import os
from collections import deque

from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.files import FileTable, WrittenFile
from elbowroom.supervisor.core.loop import Loop

_STAGED_PREFIX = ".tmp"
_MOST_STAGED = 256


class EarlyReads:
    """Marks a temporary file as read when the job reads an unknown name that may be its new one."""

    def __init__(self, files: FileTable, loop: Loop) -> None:
        self._files = files
        self._loop = loop
        self._staged: deque[WrittenFile] = deque(maxlen=_MOST_STAGED)

    def on_event(self, event: Event) -> None:
        self._loop.assert_here()
        if event.kind == EventKind.WRITE and _is_staged(event.path) and (file := self._files.get(event.path)):
            self._staged.append(file)
        elif event.kind == EventKind.READ and self._staged and not self._files.get(event.path):
            unplaced = (file for file in self._staged if _is_staged(file.path) and self._files.get(file.path) is file)
            self._staged = deque(unplaced, maxlen=_MOST_STAGED)
            for file in self._staged:
                if os.path.dirname(file.path) == os.path.dirname(event.path) and self._may_be_at(file, event.path):
                    self._files.mark_read(file)

    def _may_be_at(self, file: WrittenFile, path: str) -> bool:
        try:
            return self._loop.on_mount(file.mount, lambda: file.is_same(os.lstat(path), path))
        except OSError:  # it has moved on, or its mount does not answer
            return True


def _is_staged(path: str) -> bool:
    return path.startswith(_STAGED_PREFIX, path.rfind(os.sep) + 1)

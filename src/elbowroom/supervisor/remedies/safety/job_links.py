"""The symlinks that the job has made, anywhere, since `--keep` spares what they point to."""

import os

from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.loop import Loop
from elbowroom.supervisor.core.renames import PathMap, renamed_paths

_MOST_LINKS = 10_000


class JobLinks:
    """The text of each link. Only the service thread changes it, and the worker reads a copy of `texts`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.texts: PathMap[str] = PathMap()  # by the link's path
        self.are_complete = True  # every link that may lead to a checkpoint is here
        self.version = 0

    def on_event(self, event: Event) -> None:
        self._loop.assert_here()
        if event.kind == EventKind.SYMLINK:
            self.add(event.path, event.other)
        elif event.kind == EventKind.UNLINK:
            self.texts.pop(event.path, None)
        elif event.kind in (EventKind.RENAME, EventKind.LINK):
            self._carry(event)

    def _carry(self, event: Event) -> None:
        moves = renamed_paths(event, self.texts)
        arrivals = {new: self.texts[old] for old, new in moves.items()}
        for path, text in arrivals.items():
            self.add(path, text)
        for old in moves:
            if event.kind == EventKind.RENAME and old not in arrivals:
                self.texts.pop(old, None)

    def add(self, path: str, text: str) -> None:
        self._loop.assert_here()
        if len(self.texts) >= _MOST_LINKS and self.are_complete:  # a data set can be laid out as a million links
            self.texts = PathMap(self.to_checkpoints())
            self.are_complete = len(self.texts) < _MOST_LINKS // 2
        if self.are_complete:
            self.texts[path] = text
        self.version += 1

    def to_checkpoints(self) -> dict[str, str]:
        return {path: text for path, text in self.texts.items() if _may_name_checkpoint(path, text)}


def _may_name_checkpoint(link: str, text: str) -> bool:
    from elbowroom.checkpoints import may_be_checkpoint

    path = os.path.normpath(os.path.join(os.path.dirname(link), text))
    return may_be_checkpoint(path) or may_be_checkpoint(os.path.join(path, "any"))

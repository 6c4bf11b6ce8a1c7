"""The saves that a running trainer holds to be its best, which its files do not always say."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.protocol.messages import BestMessage


class BestSaves:
    """What each trainer has called its best. The service thread changes it by replacing what others read."""

    def __init__(self) -> None:
        self._by_trainer: dict[str, list[str]] = {}
        self._folders: frozenset[str] = frozenset()

    def on_message(self, message: BestMessage) -> None:
        self._by_trainer = self._by_trainer | {message["trainer"]: message["paths"]}
        self._folders |= {message["folder"]}

    def has(self, path: str) -> bool:
        return any(path in paths for paths in self._by_trainer.values())

    def are_known_beside(self, path: str) -> bool:
        return os.path.dirname(path) in self._folders

"""Asks the live supervisors of a run: by socket those on this node, and the others through the run's folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from elbowroom.injob.channel import ask
from elbowroom.journal import mail
from elbowroom.journal.liveness import is_live, is_local
from elbowroom.journal.reader import read_start

if TYPE_CHECKING:
    from elbowroom.journal.records import Start
    from elbowroom.protocol.messages import (
        GiveUpMessage,
        HoldsReply,
        LargestMessage,
        LinesReply,
        PeerQueryMessage,
        PeerReply,
        Refusal,
        RoomMessage,
        RunMessage,
    )

_ANSWER_S = 15.0  # three times the longest that a supervisor goes without looking for mail
_POLL_S = 0.05
_CHECK_LIFE_S = 1.0


class RunClient:
    """Sends a message to every live supervisor of a run, and gathers the replies."""

    def __init__(self, journal_paths: Iterable[Path]) -> None:
        self.starts: dict[Path, Start] = {
            path: start for path in journal_paths if is_live(path) and (start := read_start(path))
        }
        self.near: list[Path] = []
        self.far: list[Path] = []
        for path, start in self.starts.items():
            (self.near if _is_within_reach(start) else self.far).append(path)
        self._posted: list[Path] = []

    @overload
    def ask(self, message: RoomMessage | GiveUpMessage, *, lasting: bool = ...) -> dict[Path, HoldsReply]: ...

    @overload
    def ask(self, message: LargestMessage) -> dict[Path, LinesReply]: ...

    @overload
    def ask(
        self, message: PeerQueryMessage, *, waiting: Callable[[], object] = ...
    ) -> dict[Path, PeerReply | Refusal]: ...

    def ask(
        self, message: RunMessage, *, lasting: bool = False, waiting: Callable[[], object] = lambda: None
    ) -> dict[Path, Any]:
        """Each supervisor's reply, empty where none came; those that have ended meanwhile are left out.

        A `lasting` request also reaches those that start later. Raises OSError when it cannot be posted.
        """
        folders = {path.parent for path in (self.starts if lasting else self.far)}
        self._posted = []
        try:
            for folder in folders:
                try:
                    self._posted.append(mail.post(folder, dict(message)))
                except OSError:
                    if self.far:
                        raise
            copy = message.copy()
            copy["posted"] = [request.name for request in self._posted]  # so that none takes it twice
            replies = {path: self._ask_near(path, copy) for path in self.near}
            replies |= self._collect(message["type"], waiting)
        except BaseException:
            self.withdraw()
            raise
        if not lasting:
            self.withdraw()
        return {path: reply for path, reply in replies.items() if reply or is_live(path)}

    def _ask_near(self, path: Path, message: RunMessage) -> Any:
        socket = self.starts[path].get("socket")
        return (ask(message, _ANSWER_S, socket) if socket else None) or {}

    def _collect(self, kind: str, waiting: Callable[[], object]) -> dict[Path, Any]:
        ids = {request.parent: mail.id_of(request.name) for request in self._posted}
        replies: dict[Path, Any] = {path: {} for path in self.far}
        pending, began = set(self.far), time.monotonic()
        checked_at = began
        while pending and time.monotonic() - began < _ANSWER_S:
            time.sleep(_POLL_S)
            waiting()
            for path in list(pending):
                reply = mail.read_reply(path)
                if ids[path.parent] in reply.get("answered", ()):
                    refusal = reply["answered"][ids[path.parent]]
                    replies[path] = {"refused": refusal} if refusal else reply.get(kind) or {}
                    pending.remove(path)
            if time.monotonic() - checked_at > _CHECK_LIFE_S:
                pending, checked_at = set(filter(is_live, pending)), time.monotonic()
        return replies

    def holds(self) -> list[HoldsReply]:
        """How each supervisor's holds stand. The far ones keep their replies fresh after a lasting `room` request."""
        near = [self._ask_near(path, {"type": "room"}) for path in self.near]
        return near + [mail.read_reply(path).get("room", {}) for path in self.far]

    def withdraw(self) -> None:
        for request in self._posted:
            with contextlib.suppress(OSError):
                request.unlink()


def _is_within_reach(start: Start) -> bool:
    """Whether a supervisor's socket can be reached: it has a name only in its own network namespace."""
    with contextlib.suppress(OSError):
        if "pid" in start and is_local(start.get("identity")):
            return os.path.samefile(f"/proc/{start['pid']}/ns/net", "/proc/self/ns/net")
    return False

"""Answers the requests that other nodes leave in the run's folder; see journal/mail.py."""

from __future__ import annotations

import contextlib
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from elbowroom.errors import UsageError
from elbowroom.journal.runs import REPLY, REQUEST, names_in
from elbowroom.supervisor.core.run import JOURNAL, Run

if TYPE_CHECKING:
    from elbowroom.protocol.messages import GiveUpMessage, HoldsReply, Reply, RoomMessage, RunMessage
    from elbowroom.supervisor.holds.holds import Holds

_BUSY_S, _IDLE_S, _SLOWEST_S = 0.2, 1.0, 5.0
_POLLS_PER_S = 500  # by all the nodes of a run together
_FOLLOWED_S = 30.0  # how long the asker is kept up to date


class Mailbox:
    """Polls the run's folder for requests, and keeps the reply file up to date. Service thread only."""

    def __init__(self, run: Run, holds: Holds) -> None:
        self._run, self._holds = run, holds
        self._seen: set[str] = set()
        self._refusals: dict[str, str | None] = {}  # by the name of each request that has been carried out
        self._state_of_files: Reply | None = None
        self._given_up_on = 0
        self._largest_files: Reply | None = None
        self._followed_until = 0.0
        self._written: dict[str, object] = {}
        self._is_first_poll = True

    def prepare(self) -> None:
        from elbowroom.journal.mail import prepare_reply

        self._run.loop.assert_here()
        if journal := self._run.journal.path:
            with contextlib.suppress(OSError):
                self._run.loop.on_mount(JOURNAL, partial(prepare_reply, journal))

    def pass_over(self, request_names: list[str]) -> None:
        self._run.loop.assert_here()
        self._seen.update(request_names)

    def check(self) -> float:
        """Returns the seconds until the next poll. Raises OSError, with nothing taken, if the folder hangs."""
        self._run.loop.assert_here()
        if not (journal := self._run.journal.path):
            return _SLOWEST_S
        names = self._run.loop.on_mount(JOURNAL, partial(names_in, journal.parent))
        requests = {name for name in names if name.endswith(REQUEST)}
        new = [journal.with_name(name) for name in sorted(requests - self._seen)]
        asked = self._run.loop.on_mount(JOURNAL, partial(_read_requests, new)) if new else {}
        self._seen = requests
        self._refusals = {name: refusal for name, refusal in self._refusals.items() if name in requests}
        if asked:
            self._take(asked)
        self._is_first_poll = False
        is_followed = bool(requests) and time.monotonic() < self._followed_until
        if is_followed:
            self._reply(journal)
        pace_s = _BUSY_S if is_followed or self._holds.waiting else _IDLE_S
        return min(max(pace_s, len(names) / _POLLS_PER_S), _SLOWEST_S)

    def _take(self, asked: dict[str, RunMessage | None]) -> None:
        self._followed_until = time.monotonic() + _FOLLOWED_S
        if queries := [name for name, message in asked.items() if message and message["type"] == "census"]:
            self._state_of_files = self._run.loop.deliver({"type": "census"}, 0) or {}
            self._refusals |= dict.fromkeys(queries)
        for name, message in asked.items():
            if name not in queries:
                self._take_one(name, message)

    def _take_one(self, name: str, message: RunMessage | None) -> None:
        # A supervisor that starts later takes on what the run was allowed, but gives up no wait of its own.
        if message and message["type"] == "give_up" and not self._is_first_poll:
            self._carry_out(name, message)
        elif message and message["type"] == "room" and not self._run.options.observe:
            threading.Thread(target=self._try_folders, args=(name, message), name="mail", daemon=True).start()
        elif message and message["type"] == "largest":
            self._largest_files = self._run.loop.deliver(message, 0)
            self._refusals[name] = None
        else:
            self._refusals[name] = self._ask_holds({"type": "room"}).get("refused")

    def _try_folders(self, name: str, message: RoomMessage) -> None:
        """Checks a request's spill folders, on a thread of its own, since one may be on a mount that hangs."""
        from elbowroom.fileops.spill_store import check_spill_folder

        try:
            for folder in message.get("spill", ()):
                check_spill_folder(folder)
        except UsageError as error:
            self._run.loop.post(partial(self._refusals.__setitem__, name, str(error)))
        else:
            self._run.loop.post(partial(self._carry_out, name, message))

    def _carry_out(self, name: str, message: RoomMessage | GiveUpMessage) -> None:
        reply = self._ask_holds(message)
        self._refusals[name] = reply.get("refused")
        if message["type"] == "give_up":
            self._given_up_on = reply.get("held", 0)

    def _ask_holds(self, message: RoomMessage | GiveUpMessage) -> HoldsReply:
        return cast("HoldsReply", self._run.loop.deliver(message, 0) or {})

    def _reply(self, journal: Path) -> None:
        from elbowroom.journal.mail import id_of, write_reply

        reply: dict[str, object] = {
            "answered": {id_of(name): refusal for name, refusal in self._refusals.items()},
            "room": self._ask_holds({"type": "room"}),
            "give_up": {"held": self._given_up_on},
            "largest": self._largest_files or {},
            "census": self._state_of_files,
        }
        if reply != self._written:
            with contextlib.suppress(OSError):  # tried again at the next poll, when a remedy may have made room
                self._run.loop.on_mount(JOURNAL, partial(write_reply, journal, reply))
                self._written = reply

    def close(self) -> None:
        self._run.loop.assert_here()
        if self._run.journal.path:
            with contextlib.suppress(OSError):
                self._run.journal.path.with_suffix(REPLY).unlink()


def _read_requests(paths: list[Path]) -> dict[str, RunMessage | None]:
    """The requests by name; None for one that is damaged."""
    from elbowroom.journal.mail import read_request

    return {path.name: cast("RunMessage", read_request(path)) or None for path in paths}

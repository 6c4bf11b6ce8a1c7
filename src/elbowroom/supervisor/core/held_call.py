"""One call of the job that is waiting for room, and the states that it passes through."""

import os
import queue
import time
from collections.abc import Callable
from enum import Enum, auto

from elbowroom.protocol import requests
from elbowroom.supervisor.core.server import Client


class HoldState(Enum):
    """How far the search for room has come. docs/internals/architecture.md has the diagram."""

    NEW = auto()  # the remedies have not been asked yet, or the user has just allowed another
    TRYING = auto()  # they are looking for room, and the call outlasts its deadline to hear from them
    RETRYING = auto()  # they have made some, and are asked again if the call is still there in a moment
    WAITING = auto()  # they found none, so it is up to the user
    RECHECKING = auto()  # they are looking again, which does not keep the call past its deadline
    ABANDONED = auto()  # the user has given up on it, so no remedy begins or goes on
    ENDED = auto()  # it has gone on or failed


_NEXT_STATES = {
    HoldState.NEW: (HoldState.TRYING,),
    HoldState.TRYING: (HoldState.RETRYING, HoldState.WAITING),
    HoldState.RETRYING: (HoldState.TRYING, HoldState.NEW),
    HoldState.WAITING: (HoldState.RECHECKING, HoldState.NEW),
    HoldState.RECHECKING: (HoldState.RETRYING, HoldState.WAITING),
    HoldState.ABANDONED: (),
}


class HeldCall:
    """A call that waits. `Holds` changes its state on the service thread; the other methods are for any thread."""

    def __init__(
        self, client: Client, request: requests.Request, on_finished: Callable[["HeldCall", bool], None]
    ) -> None:
        self.pid = client.pid
        self.call = request.call
        self.errno = request.errno  # ENOSPC, EDQUOT, or EFBIG (never from the user's own `ulimit -f`)
        self.path = request.path
        self.fd = request.fd  # -1 for a call on a name, such as open or mkdir, and for a mapped page
        self.device, self.inode = request.device, request.inode
        self.size_bytes = request.size_bytes  # of the file, when the call began to wait
        self.need_bytes = request.need_bytes  # what this one call still has to write; 0 for a call on a name
        self.mapped = bool(request.flags & requests.MAPPED)
        self.keeps_gil = bool(request.flags & requests.KEEPS_GIL)
        self.is_early = bool(request.flags & requests.EARLY)
        self.appends = bool(request.flags & requests.APPENDS)
        self.brief_until: float | None = None  # when it gets its error, unless it has the run's whole wait
        self.mount = ""  # the mount point
        self.state = HoldState.NEW
        self.offer_at = 0.0  # when the remedies are next asked
        self.is_abandoned = False  # stays set after the end, for a remedy that is still at work
        self.has_left = False  # set by the server's thread, which hears of the end before `Holds` does
        self.began = time.monotonic()
        self.replies: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._client = client
        self._on_finished = on_finished

    def enter(self, state: HoldState) -> None:
        is_allowed = state in (HoldState.ABANDONED, HoldState.ENDED, *_NEXT_STATES.get(self.state, ()))
        assert is_allowed and self.state != HoldState.ENDED, f"{self.state} to {state}"
        self.state = state
        self.is_abandoned |= state == HoldState.ABANDONED

    @property
    def active(self) -> bool:
        return not self.has_left and self.state != HoldState.ENDED

    @property
    def being_remedied(self) -> bool:
        return self.state in (HoldState.TRYING, HoldState.RECHECKING)

    def remedy_finished(self, *, freed_room: bool) -> None:
        """If the call still waits, `on_hold` is asked again: at once after room was freed, else in a few seconds."""
        self._on_finished(self, freed_room)

    def freeze(self) -> bool:
        """Stops the process's other threads from writing to the file, until `switch`, `thaw` or the hold's end.

        The held call stops retrying too. False when the process has the file mapped or locked, or has gone on.
        """
        return self._ask(requests.FREEZE)

    def thaw(self) -> None:
        self.send(requests.THAW)

    def switch(self, target: str, link: str) -> bool:
        """After `freeze`: has the process go on in `target`, a full copy, and rename the symlink `link` over the file.

        The process does both itself, so that a supervisor killed in between cannot split the name from the data.
        It refuses if the file has changed since `freeze`. After False, look at the name before removing the target:
        the process may have been killed between the rename and its reply.
        """
        return self._ask(requests.SWITCH + os.fsencode(target) + b"\0" + os.fsencode(link) + b"\0")

    def _ask(self, packet: bytes) -> bool:
        self.send(packet)
        while self.active or not self.replies.empty():  # no time limit: a stopped process may still act on it later
            try:
                return self.replies.get(timeout=0.1)
            except queue.Empty:
                continue
        return False

    def send(self, packet: bytes) -> None:
        requests.answer(self._client.connection, packet)

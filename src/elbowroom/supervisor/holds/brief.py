"""Which calls wait only briefly, because the job may well handle their error itself, and for how long."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.holds.outputs import Outputs

_SHARE = 0.1  # of the time that the job has run, for all brief waits together
_SHORTEST_S = 1.0  # nobody makes room in less
_MOST_REFUSED = 10_000


class BriefWaits:
    """Shares out a tenth of the job's running time among the calls that wait briefly. Service thread only."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._outputs: dict[str, Outputs] = {}  # by mount
        self._refused: set[str] = set()  # the job has had an error for these, and has lived
        self._is_held = self._is_held_briefly = False
        self.restart()

    def restart(self) -> None:
        """Counts anew. A notebook's cell is a job of its own, since the kernel may have been idle for hours."""
        self._counted_at = time.monotonic()
        self._running_s = self._waited_s = 0.0

    def count_time(self, waiting: Collection[HeldCall]) -> None:
        """Counts the time since the last call as run or as waited. It is due whenever a hold begins or ends."""
        self._catch_up()
        self._is_held = bool(waiting)
        self._is_held_briefly = any(hold.brief_until is not None for hold in waiting)

    def _catch_up(self) -> None:
        now = time.monotonic()
        if self._is_held_briefly:
            self._waited_s += now - self._counted_at
        elif not self._is_held:
            self._running_s += now - self._counted_at
        self._counted_at = now

    def deadline_for(self, hold: HeldCall) -> float | None:
        """When the call is to get its error, in monotonic time. None if it has the run's whole wait."""
        if self._run.options.wait_s is not None or self._outputs_on(hold.mount).are_at_stake(hold):
            return None
        self._catch_up()
        left_s = self._running_s * _SHARE - self._waited_s
        if left_s < _SHORTEST_S or self._subject(hold) in self._refused:
            return hold.began
        return hold.began + left_s

    def note_refused(self, hold: HeldCall) -> None:
        """Keeps the file from waiting again, which leaves the time to a call whose error the job has yet to survive."""
        if len(self._refused) < _MOST_REFUSED:
            self._refused.add(self._subject(hold))

    def _subject(self, hold: HeldCall) -> str:
        """The file, or its cache, whose files have ever new names."""
        return self._outputs_on(hold.mount).cache_holding(hold.path) or hold.path

    def terms(self, hold: HeldCall) -> bytes:
        """What the library has to know of a brief wait; see `enum answer` in native/protocol.h."""
        if hold.brief_until is None:
            return b""
        cache = self._outputs_on(hold.mount).cache_holding(hold.path) or ""
        return b"%d %d" % (hold.brief_until * 1000, len(os.fsencode(cache)))

    def _outputs_on(self, mount: str) -> Outputs:
        from elbowroom.supervisor.holds.outputs import Outputs

        if mount not in self._outputs:
            self._outputs[mount] = Outputs(self._run, mount)
        return self._outputs[mount]

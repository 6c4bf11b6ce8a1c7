"""Spills between saves on a mount that has run out before, so that the job and its peers do not wait for a copy."""

import contextlib
from collections.abc import Callable

from elbowroom.limits.mounts import usable_bytes
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.batches import Batches, SpillAttempt
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.worker import Cancelled, Worker
from elbowroom.supervisor.tracking.disks import Disks

_WORKING_S = 30.0


class Ahead:
    """Belongs to the worker's thread. A forecast alone moves nothing, since the run may yet fit."""

    def __init__(
        self,
        run: Run,
        disks: Disks,
        worker: Worker,
        reserves: Reserves,
        batches: Batches,
        objections: Callable[[Callable[[], object]], Objections],
    ) -> None:
        self._run = run
        self._disks = disks
        self._worker = worker
        self._reserves = reserves
        self._batches = batches
        self._objections = objections
        self.were_short: set[str] = set()

    def make_room(self, mount: str, need_bytes: int) -> None:
        """Until `need_bytes` are free."""
        self._worker.assert_here()
        if mount not in self.were_short or self._worker.is_stopping or not self._run.loop.catch_up():
            return
        short_bytes = need_bytes - usable_bytes(self._disks.sample(mount))
        if short_bytes <= 0:
            return
        attempt = SpillAttempt(mount, self._objections(lambda: self._progress(0)), self._progress)
        try:
            with contextlib.suppress(Cancelled):
                self._batches.free(attempt, short_bytes, short_bytes + self._reserves.missing_bytes(mount))
        finally:
            self._run.shared.keep_waiting(0)

    def _progress(self, count: int) -> None:
        if self._worker.is_stopping:
            raise Cancelled("the job has ended")
        self._worker.made_progress()
        if count:  # a save that comes early queues behind this copy
            self._run.shared.keep_waiting(_WORKING_S)

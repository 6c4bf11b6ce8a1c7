"""Makes room for one held call, by trying the remedies in order until one has helped."""

import contextlib
import errno
import math
import time
from collections.abc import Sequence
from functools import partial
from weakref import WeakSet

from elbowroom.fileops.copying import Progress
from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.supervisor.core.held_call import HeldCall, HoldState
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.backoff import Backoff
from elbowroom.supervisor.remedies.remedy import ObjectionsForRound, Remedy, Round
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.worker import Cancelled, Worker
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.units import MIB

_SHARE_BYTES = MIB  # a call that needs more gets a round of its own, in which it may turn out never to fit
_TRY_AGAIN_S = 2.0  # for the calls to try the room that was made, and to ask again


class Rounds:
    """Serves held calls in turn. A round does the least that lets a call go on; one that needs more asks again."""

    def __init__(
        self,
        run: Run,
        disks: Disks,
        worker: Worker,
        remedies: Sequence[Remedy],
        objections_for_round: ObjectionsForRound,
    ) -> None:
        self._run = run
        self._disks = disks
        self._worker = worker
        self._remedies = remedies
        self._objections_for_round = objections_for_round
        self._freed_at: dict[str, float] = {}
        self._retried: WeakSet[HeldCall] = WeakSet()
        self._backoff = Backoff(disks, worker)
        self._measured_at = 0.0
        self._queued: set[HeldCall] = set()

    def offer(self, hold: HeldCall) -> None:
        """Queues a round, from the service thread."""
        self._queued.add(hold)
        self._worker.submit(partial(self.serve, hold, time.monotonic()))

    def serve(self, hold: HeldCall, offered_at: float) -> None:
        self._worker.assert_here()
        self._queued.discard(hold)
        freed = False
        try:
            if self._freed_at.get(hold.mount, -math.inf) > offered_at:  # for a call that was ahead in the queue
                freed = True
            elif self._is_wanted(hold):
                self._worker.forget_problems()
                with contextlib.suppress(Cancelled):
                    if freed := self._make_room(hold, offered_at):
                        self._freed_at[hold.mount] = time.monotonic()
        except OSError as error:
            self._worker.complain(f"cannot make room on {hold.mount}: {error.strerror}")
        finally:
            self._run.shared.keep_waiting(_TRY_AGAIN_S if freed else 0)
            hold.remedy_finished(freed_room=freed)

    def _is_wanted(self, hold: HeldCall) -> bool:
        has_had_its_turn = hold.state == HoldState.RECHECKING and self._run.shared.given_up
        return hold.active and not (hold.is_abandoned or self._worker.is_stopping or has_had_its_turn)

    def _make_room(self, hold: HeldCall, offered_at: float) -> bool:
        progress = self._worker.progress_until(lambda: hold.is_abandoned)
        progress(0)
        is_stale = self._measured_at < offered_at  # calls that queue together share one measuring of every file
        if is_stale:
            self._measured_at = time.monotonic()
        if not self._run.loop.catch_up(everything=is_stale):
            return False
        for remedy in self._remedies:
            remedy.before_round()
        objections = self._objections_for_round(progress)
        if hold.errno == errno.EFBIG:
            cures = [remedy for remedy in self._remedies if remedy.cures_file_cap]
            return self._try_each(cures, Round(hold, hold.need_bytes, False, objections, progress))
        return self._relieve_mount(hold, objections, progress)

    def _relieve_mount(self, hold: HeldCall, objections: Objections, progress: Progress) -> bool:
        sample = self._disks.sample(hold.mount)
        free_bytes = usable_bytes(sample)
        lacks_inodes = usable_inodes(sample) == 0 and not hold.need_bytes
        if free_bytes > hold.need_bytes + MIB and not lacks_inodes and hold not in self._retried:
            self._retried.add(hold)  # room has come meanwhile, unless a quota hides the truth
            return True
        is_backing_off = self._backoff.is_due(hold, sample, progress)
        if not hold.active:  # room has come while the back-off waited for it
            return True
        short_bytes = max(1, hold.need_bytes - free_bytes)
        others = [other for other in self._queued.copy() if other.mount == hold.mount and other.active]
        others_bytes = sum(min(other.need_bytes, _SHARE_BYTES) for other in others)
        round = Round(hold, short_bytes, lacks_inodes, objections, progress, others_bytes, is_backing_off)
        has_freed = self._try_each(self._remedies, round)
        if has_freed and not is_backing_off:
            self._backoff.note_round(hold, sample)
        return has_freed

    def _try_each(self, remedies: Sequence[Remedy], round: Round) -> bool:
        return any(remedy.is_allowed(self._run.options) and remedy.make_room(round) for remedy in remedies)

"""`--spill`: chooses what to move, and moves it."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.fileops.companions import why_tied
from elbowroom.fileops.copying import data_bytes
from elbowroom.fileops.lease import AGAIN_S, TRIES, InUse
from elbowroom.fileops.spill import CannotLink, repoint, spill_open
from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.fileops.swap import SwapConflict
from elbowroom.limits.mounts import usable_bytes
from elbowroom.protocol.events import Event
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.holds.notice import bytes_to_finish
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.remedy import ObjectionsForRound, Remedy, Round
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.batches import Batches, SpillAttempt
from elbowroom.supervisor.remedies.spill.destinations import Destinations, require_home
from elbowroom.supervisor.remedies.spill.nameless import frozen, is_nameless
from elbowroom.supervisor.remedies.spill.upkeep import Upkeep
from elbowroom.supervisor.remedies.worker import Cancelled, Worker
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import Record

_RETRY_REFUSED_S = 300.0
_TICK_S = 1.0
_WATCH_SOON_S = 0.1


class Spill(Remedy):
    """Moves closed files first, then the held one, and between saves makes room for the next."""

    cures_file_cap = True

    def __init__(
        self,
        run: Run,
        disks: Disks,
        worker: Worker,
        spilled_links: SpilledLinks,
        destinations: Destinations,
        reserves: Reserves,
        objections_for_round: ObjectionsForRound,
    ) -> None:
        self._run = run
        self._disks = disks
        self._worker = worker
        self._spilled_links = spilled_links
        self._destinations = destinations
        self._reserves = reserves
        self._objections_for_round = objections_for_round
        self._batches = Batches(run, worker, spilled_links, destinations, reserves.pause_writers)
        self.upkeep = Upkeep(run, worker, spilled_links, destinations, self._batches.tell_the_rest)
        self._saved_on: set[str] = set()  # the mounts for which the spill folders have been checked
        self._were_short: set[str] = set()
        self._refusals_end = 0.0

    def is_allowed(self, options: Options) -> bool:
        return bool(options.spill)

    def take_up_options(self) -> None:
        self._saved_on.clear()
        self._destinations.warn()

    def on_event(self, event: Event) -> None:
        self.upkeep.on_event(event)

    def on_record(self, record: Record) -> None:
        if record["k"] == "failure":
            self._spilled_links.write_failed(record["path"])
        elif record["k"] == "save" and self._run.options.spill and record["mount"] not in self._saved_on:
            self._saved_on.add(record["mount"])
            self._worker.submit(partial(self._destinations.point_out_unsuited, record["path"]))

    def tick(self, now: float) -> float:
        return min(_TICK_S, self.upkeep.tick())

    def before_round(self) -> None:
        self.upkeep.reconcile()
        if time.monotonic() > self._refusals_end:
            self._refusals_end = time.monotonic() + _RETRY_REFUSED_S
            self._destinations.forget_refusals()

    def tidy_up(self, *, may_touch: bool) -> list[str]:
        self._batches.tell_the_rest(now=True)
        return self.upkeep.finish(may_touch=may_touch)

    def make_room(self, round: Round) -> bool:
        hold = round.call
        if hold.errno == errno.EFBIG:
            return self._move_held(round, hold.need_bytes)
        if round.is_backing_off:
            return self._move_held(round, bytes_to_finish(self._run, hold))
        if round.lacks_inodes:
            self._worker.complain(f"spilling cannot help {hold.mount}: it lacks inodes, and a symlink takes one too")
            return False
        attempt = SpillAttempt(hold.mount, round.objections, round.progress, round.full_mounts)
        wanted_bytes = round.short_bytes + round.others_bytes + self._reserves.missing_bytes(hold.mount)
        self._were_short.add(hold.mount)
        if self._batches.free(attempt, round.short_bytes, wanted_bytes, hold.path):
            return True
        for path, reason in round.objections.refused_by_peers[:1]:
            self._worker.complain(f"cannot move {self._run.short(path)}: {reason}")
        return self._move_held(round, bytes_to_finish(self._run, hold))

    def make_room_ahead(self, mount: str, need_bytes: int) -> None:
        """Spills until `need_bytes` are free, so that neither the job nor its peers wait for a copy.

        It acts only on a mount that has run out before. A forecast alone moves nothing, since the run may yet fit.
        """
        if mount not in self._were_short or self._worker.is_stopping or not self._run.loop.catch_up():
            return
        short_bytes = need_bytes - usable_bytes(self._disks.sample(mount))
        if short_bytes <= 0:
            return
        progress = self._worker.progress_until(lambda: False)  # a save that comes early queues behind this copy
        attempt = SpillAttempt(mount, self._objections_for_round(progress), progress)
        try:
            with contextlib.suppress(Cancelled):
                self._batches.free(attempt, short_bytes, short_bytes + self._reserves.missing_bytes(mount))
        finally:
            self._run.shared.keep_waiting(0)

    def _move_held(self, round: Round, more_bytes: int) -> bool:
        """Moves the held file to where there is room for `more_bytes` beyond what it has now."""
        hold = round.call
        has_no_file = hold.fd < 0 and not hold.mapped
        if has_no_file or is_nameless(hold):
            return False
        reason: object = None
        for _ in range(TRIES):
            try:
                status = os.lstat(hold.path)
                reason = round.objections.against_moving_open(hold, status) or why_tied(hold.path)
                if not reason:
                    return self._move_to_any_store(round, status, more_bytes)
                break
            except InUse as error:
                reason = error
                time.sleep(AGAIN_S)
            except OSError as error:
                reason = "it has no name" if isinstance(error, FileNotFoundError) else error.strerror
                break
        if hold.active:
            self._worker.complain(f"cannot move {self._run.short(hold.path)} in mid-write: {reason}")
        return False

    def _move_to_any_store(self, round: Round, status: os.stat_result, more_bytes: int) -> bool:
        """Moves the held file to the first store that takes it. Raises InUse and Cancelled."""
        hold, size_bytes = round.call, data_bytes(status)
        earlier = self._spilled_links.at_target(hold.path)
        excluded = self._destinations.excluded_folders(round.objections.name_in_cache(hold.path))
        stores = self._destinations.for_file(
            hold.path, hold.device, size_bytes + more_bytes, round.full_mounts, excluded
        )
        for store in stores:
            try:
                with frozen(hold):
                    moved = self._move_open(round, status, store, earlier)
            except CannotLink as error:
                self._destinations.cannot_link(hold.path, store.folder, error)
            except OSError as error:
                require_home(hold.path, error)
                self._destinations.copy_failed(store, size_bytes, error, round.full_mounts)
            else:
                if earlier:
                    self._shorten(earlier, moved)
                return True
        return False

    def _move_open(self, round: Round, status: os.stat_result, store: Store, earlier: Spilled | None) -> Spilled:
        """Moves the file of a frozen call. `earlier` is that file, if it is leaving one spill folder for the next."""
        hold, path = round.call, round.call.path
        what = f"{self._run.short(earlier.origin if earlier else path)} ({format_size(status.st_size)} so far)"
        text = f"moved {what} to {store.folder} in mid-write; the write goes on there"
        file = store.begin(path)
        self._spilled_links.add(file, None if earlier else self._run.files.get(path), watch=True)
        self._run.loop.post(partial(self._run.loop.tick_soon, self, _WATCH_SOON_S))
        self._worker.act("spill-open", path, status.st_size, text, {"target": file.target})
        try:
            spill_open(file, status, hold.pid, hold.switch, self._reserves.pause_writers, round.progress)
        except SwapConflict as error:
            self._worker.failed("spill-open", path, error)
            self._worker.complain(str(error))
            raise InUse(str(error)) from None
        except (InUse, Cancelled, CannotLink, OSError) as error:
            self._worker.failed("spill-open", path, error)
            if file.target not in store.files:
                self._spilled_links.remove(file)
            raise
        self._spilled_links.arrived(file)
        self._run.say(text)
        return file

    def _shorten(self, old: Spilled, new: Spilled) -> None:
        """Points the links straight at `new`, so that the file does not depend on two spill folders."""
        for link in old.links:
            with contextlib.suppress(InUse, SwapConflict, CannotLink, OSError):
                new.links = [*new.links, link]
                new.store.note(new, durable=True)
                repoint(link, old, new, self._reserves.pause_writers)
                new.links = new.links[:-1]
                self._spilled_links.hand_over(link, old, new)
        if self._spilled_links.has_links(old) or old.link_may_be_copied:
            new.link_may_be_copied = True
        else:
            self._spilled_links.unlinked(old.target)
            new.origin = new.links[0] if new.links else new.origin
            self._spilled_links.remove(old)
            old.store.discard(old)

"""`--spill`: chooses what to move, and moves it."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.fileops.claim import InUse
from elbowroom.fileops.companions import why_tied
from elbowroom.fileops.copying import data_bytes
from elbowroom.fileops.spill import CannotLink, repoint, spill_open
from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.fileops.swap import SwapConflict
from elbowroom.limits.procfs import DELETED
from elbowroom.protocol.events import Event
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.holds.notice import bytes_to_finish
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.ahead import Ahead
from elbowroom.supervisor.remedies.batches import Batches, SpillAttempt
from elbowroom.supervisor.remedies.destinations import Destinations, require_home
from elbowroom.supervisor.remedies.remedy import Remedy, Round
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.spill_upkeep import Upkeep
from elbowroom.supervisor.remedies.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.worker import Cancelled, Worker
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import Record

_TRIES = 3  # the supervisor's own look at a checkpoint, or a passing reader, is soon over
_AGAIN_S = 0.03
_RETRY_REFUSED_S = 300.0


class Spill(Remedy):
    cures_file_cap = True

    def __init__(
        self,
        run: Run,
        worker: Worker,
        spilled_links: SpilledLinks,
        destinations: Destinations,
        reserves: Reserves,
        batches: Batches,
        ahead: Ahead,
    ) -> None:
        self._run = run
        self._worker = worker
        self._spilled_links = spilled_links
        self._destinations = destinations
        self._reserves = reserves
        self._quiet = reserves.quiet
        self._batches = batches
        self._ahead = ahead
        self._upkeep = Upkeep(run, worker, spilled_links, destinations, batches.tell_the_rest)
        self._saved_on: set[str] = set()
        self._refusals_end = 0.0

    def is_allowed(self, options: Options) -> bool:
        return bool(options.spill)

    def before_job(self) -> None:
        self._destinations.warn()

    def on_options_changed(self) -> None:
        self._worker.submit(self._destinations.warn)
        self._saved_on.clear()

    def on_event(self, event: Event) -> None:
        self._upkeep.on_event(event)

    def on_record(self, record: Record) -> None:
        if record["k"] == "failure":
            self._spilled_links.write_failed(record["path"])
        elif record["k"] == "save" and self._run.options.spill and record["mount"] not in self._saved_on:
            self._saved_on.add(record["mount"])
            self._worker.submit(partial(self._destinations.point_out_unsuited, record["path"]))

    def tick(self) -> float:
        return self._upkeep.tick()

    def settle(self) -> None:
        self._upkeep.settle()

    def before_round(self) -> None:
        self.settle()
        if time.monotonic() > self._refusals_end:
            self._refusals_end = time.monotonic() + _RETRY_REFUSED_S
            self._destinations.forget_refusals()

    def finish(self, *, may_touch: bool) -> list[str]:
        self._batches.tell_the_rest(now=True)
        return self._upkeep.finish(may_touch=may_touch)

    def make_room(self, round: Round) -> bool:
        """Closed files first, then the held one."""
        hold = round.call
        if hold.errno == errno.EFBIG:
            return self._move_held(round, hold.need_bytes)
        if round.is_resting:
            return self._move_held(round, bytes_to_finish(self._run, hold))
        if round.lacks_inodes:
            self._worker.complain(f"spilling cannot help {hold.mount}: it lacks inodes, and a symlink takes one too")
            return False
        attempt = SpillAttempt(hold.mount, round.objections, round.progress, round.full_mounts)
        wanted_bytes = round.short_bytes + round.others_bytes + self._reserves.missing_bytes(hold.mount)
        self._ahead.were_short.add(hold.mount)
        if self._batches.free(attempt, round.short_bytes, wanted_bytes, hold.path):
            return True
        for path, reason in round.objections.refused_by_peers[:1]:
            self._worker.complain(f"cannot move {self._run.short(path)}: {reason}")
        return self._move_held(round, bytes_to_finish(self._run, hold))

    def _move_held(self, round: Round, more_bytes: int) -> bool:
        """Moves the held file to where there is room for `more_bytes` beyond what it has now."""
        hold = round.call
        if (hold.fd < 0 and not hold.mapped) or (hold.fd >= 0 and hold.path.endswith(DELETED)):  # SpillNameless's
            return False
        reason: object = None
        for _ in range(_TRIES):
            try:
                status = os.lstat(hold.path)
                reason = round.objections.against_moving_open(hold, status) or why_tied(hold.path)
                if not reason:
                    return self._move_open(round, status, more_bytes)
                break
            except InUse as error:
                reason = error
                time.sleep(_AGAIN_S)
            except OSError as error:
                reason = "it has no name" if isinstance(error, FileNotFoundError) else error.strerror
                break
        if hold.active:
            self._worker.complain(f"cannot move {self._run.short(hold.path)} in mid-write: {reason}")
        return False

    def _move_open(self, round: Round, status: os.stat_result, more_bytes: int) -> bool:
        hold = round.call
        earlier = self._spilled_links.at_target(hold.path)
        excluded_folders = self._destinations.excluded_folders(round.objections.name_in_cache(hold.path))
        for store in self._destinations.for_file(
            hold.path, hold.device, data_bytes(status) + more_bytes, round.full_mounts, excluded_folders
        ):
            with _frozen(hold):
                work = partial(
                    spill_open,
                    expected=status,
                    writer=hold.pid,
                    switch=hold.switch,
                    quiet=self._quiet,
                    progress=round.progress,
                )
                spilled = self._move(round, "spill-open", hold.path, status, store, work)
            if spilled:
                if earlier:
                    self._shorten(earlier, spilled)
                return True
        return False

    def _move(
        self,
        round: Round,
        action: str,
        path: str,
        status: os.stat_result,
        store: Store,
        work: Callable[[Spilled], None],
    ) -> Spilled | None:
        """None if this store will not do. Raises InUse and Cancelled."""
        folder, is_open = os.path.dirname(store.path), action == "spill-open"
        earlier = self._spilled_links.at_target(path)
        size = format_size(status.st_size) + (" so far" if is_open else "")
        text = f"moved {self._run.short(earlier.origin if earlier else path)} ({size}) to {folder}"
        text += " in mid-write; the write goes on there" if is_open else "; a symlink stands in for it"
        try:
            file = store.begin(path)
        except OSError as error:
            require_home(path, error)
            self._destinations.copy_failed(store, data_bytes(status), error, round.full_mounts)
            return None
        self._spilled_links.add(file, None if earlier else self._run.files.get(path), watch=is_open)
        self._worker.act(action, path, status.st_size, text, {"target": file.target})
        try:
            work(file)
        except (InUse, Cancelled, SwapConflict, CannotLink, OSError) as error:
            self._worker.failed(action, path, error)
            if isinstance(error, SwapConflict):
                self._worker.complain(str(error))
                raise InUse(str(error)) from None
            if file.target not in store.files:
                self._spilled_links.remove(file)
            if isinstance(error, CannotLink):
                self._destinations.cannot_link(path, folder, error)
            elif isinstance(error, OSError):
                require_home(path, error)
                self._destinations.copy_failed(store, data_bytes(status), error, round.full_mounts)
            else:
                raise
            return None
        self._spilled_links.arrived(file)
        self._run.say(text)
        return file

    def _shorten(self, old: Spilled, new: Spilled) -> None:
        """After a move from one spill folder to the next, so that the file does not depend on both."""
        for link in old.links:
            with contextlib.suppress(InUse, SwapConflict, CannotLink, OSError):
                new.links = [*new.links, link]
                new.store.note(new, durable=True)
                repoint(link, old, new, self._quiet)
                new.links = new.links[:-1]
                self._spilled_links.hand_over(link, old, new)
        if self._spilled_links.has_links(old) or old.carried:
            new.carried = True
        else:
            self._spilled_links.unlinked(old.target)
            new.origin = new.links[0] if new.links else new.origin
            self._spilled_links.remove(old)
            old.store.discard(old)


@contextlib.contextmanager
def _frozen(hold: HeldCall) -> Iterator[None]:
    if not hold.freeze():
        raise InUse("the job has it mapped or locked")
    try:
        yield
    finally:
        hold.thaw()

"""Looks after files once they are spilled: follows what the job does to them, and sums up at the end."""

import math
import os
import threading
from collections.abc import Callable

from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.spill.summary import bring_home_what_fits, summarise, summarise_unseen
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted

_WATCH_S = 0.25
_MOST_LISTED = 20


class Upkeep:
    """Keeps the stores in step with the job. Only `on_event` and `tick` run on the service thread."""

    def __init__(
        self,
        run: Run,
        worker: Worker,
        links: SpilledLinks,
        destinations: Destinations,
        after_reconciling: Callable[[], None] = lambda: None,
    ) -> None:
        self._run = run
        self._worker = worker
        self._links = links
        self._destinations = destinations
        self._after_reconciling = after_reconciling
        self._emptied: set[Store] = set()
        self._is_queued = threading.Event()

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.READ:
            self._links.was_read(event.path)
        elif event.kind != EventKind.MISSING and self._links.on_event(event):
            self._reconcile_soon()

    def tick(self) -> float:
        if self._links.has_any_link:
            self._reconcile_soon()
        return _WATCH_S if self._links.needs_watching else math.inf

    def _reconcile_soon(self) -> None:
        if not self._is_queued.is_set():
            self._is_queued.set()
            self._worker.submit(self.reconcile)

    def reconcile(self) -> None:
        """Deletes the targets of deleted files, after which a folder that was full is worth another try."""
        self._is_queued.clear()
        if self._links.reconcile():
            self._destinations.forget_refusals()
        self._after_reconciling()
        self._tell_of_purges()

    def _tell_of_purges(self) -> None:
        """Names the files of a store that someone has emptied. It forgets none yet, as a mount can come back."""
        for store in self._destinations.stores:
            if store not in self._emptied and not store.is_intact():
                self._emptied.add(store)
                if lost := list(filter(_is_lost, store.files.values())):
                    self._run.say(*self._loss_lines(lost))

    def finish(self, *, may_touch: bool) -> list[str]:
        """The run's last lines about them. Without `may_touch` the worker is stuck, and no disk is touched."""
        if not may_touch:
            return summarise_unseen(self._run, self._links)
        self._links.reconcile(check_all=True)
        lost = list(filter(_is_lost, self._links.all()))
        for file in lost:  # its link stays, so that whoever opens it gets an error
            self._links.remove(file)
        bring_home_what_fits(self._run, self._worker, self._links, self._destinations)
        lines = summarise(self._run, self._links, self._destinations)
        for store in self._destinations.stores:
            store.close()
        return lines + self._loss_lines(lost) if lost else lines

    def _loss_lines(self, lost: list[Spilled]) -> list[str]:
        folders = " and ".join(sorted({file.store.folder for file in lost}))
        verb = "is" if len(lost) == 1 else "are"
        lines = [f"{counted(len(lost), 'spilled file')} {verb} gone from {folders}; these links now lead nowhere:"]
        lines += [f"  lost: {self._run.short(file.origin)}" for file in lost[:_MOST_LISTED]]
        if len(lost) > _MOST_LISTED:
            lines.append(f"  and {len(lost) - _MOST_LISTED} more, which `find -xtype l` lists")
        return lines


def _is_lost(file: Spilled) -> bool:
    try:
        os.lstat(file.target)
    except OSError as error:  # out of reach is not gone
        return isinstance(error, FileNotFoundError) and bool(file.live_links())
    return False

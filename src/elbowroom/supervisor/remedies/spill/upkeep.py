"""Looks after files once they are spilled: follows what the job does to them, and sums up at the end."""

import math
import threading
from collections.abc import Callable

from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.spill.losses import Losses
from elbowroom.supervisor.remedies.spill.summary import bring_home_what_fits, summarise, summarise_unseen
from elbowroom.supervisor.remedies.worker import Worker

_WATCH_S = 0.25


class Upkeep:
    """`on_event` and `tick` are for the service thread, and the rest for the worker's."""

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
        self._losses = Losses(run, links, destinations)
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
        self._losses.look()

    def finish(self, *, may_touch: bool) -> list[str]:
        """The run's last lines about them. Without `may_touch` the worker is stuck, and no disk is touched."""
        if not may_touch:
            return summarise_unseen(self._run, self._links)
        self._links.reconcile(check_all=True)
        losses = self._losses.write_off()
        bring_home_what_fits(self._run, self._worker, self._links, self._destinations)
        lines = summarise(self._run, self._links, self._destinations)
        for store in self._destinations.stores:
            store.close()
        return lines + losses

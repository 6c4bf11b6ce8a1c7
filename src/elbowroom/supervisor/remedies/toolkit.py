"""Builds the remedies and what they share. Loaded by the first flag, so that a run without one starts sooner."""

from collections.abc import Callable

from elbowroom.checkpoints import Series
from elbowroom.fileops.copying import Progress
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.on_full import OnFull
from elbowroom.supervisor.remedies.prune.named_saves import NamedSaves
from elbowroom.supervisor.remedies.prune.pruning import Pruning
from elbowroom.supervisor.remedies.remedy import Remedy
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.rounds import Rounds
from elbowroom.supervisor.remedies.safety.best_saves import BestSaves
from elbowroom.supervisor.remedies.safety.job_links import JobLinks
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.safety.peers import Peers
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.spill.nameless import SpillNameless
from elbowroom.supervisor.remedies.spill.spill import Spill
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.supervisor.tracking.saves import Saves


class Toolkit:
    """The remedies, and the tables that they share."""

    def __init__(
        self,
        run: Run,
        disks: Disks,
        series: Callable[[], list[Series]],
        worker: Worker,
        reserves: Reserves,
        links: JobLinks,
        best: BestSaves,
        saves: Saves | None,
    ) -> None:
        self.spilled_links = SpilledLinks(run, worker)
        self.destinations = Destinations(run, worker, reserves)
        self.objections = Objections(run, self.spilled_links, links, best=best)

        def objections_for_round(progress: Progress) -> Objections:
            return Objections(run, self.spilled_links, links, Peers(run, series, lambda: progress(0)), best)

        self.spill = Spill(run, disks, worker, self.spilled_links, self.destinations, reserves, objections_for_round)
        reconcile = self.spill.upkeep.reconcile
        shared = (run, worker, self.spilled_links, reserves.pause_writers, series, self.objections, reconcile)
        self.keep = Pruning("delete", *shared)
        # The remedies in the order in which they are tried: those that lose nothing come first.
        self.remedies: tuple[Remedy, ...] = (
            NamedSaves(run, disks, saves),
            self.spill,
            SpillNameless(run, worker, self.destinations),
            Pruning("thin", *shared),
            self.keep,
            OnFull(run, disks, worker),
        )
        self.rounds = Rounds(run, disks, worker, self.remedies, objections_for_round)

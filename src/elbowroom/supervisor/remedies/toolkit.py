"""Builds the remedies and what they share. Loaded by the first flag, so that a run without one starts sooner."""

from collections.abc import Callable

from elbowroom.checkpoints import Series
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.ahead import Ahead
from elbowroom.supervisor.remedies.batches import Batches
from elbowroom.supervisor.remedies.destinations import Destinations
from elbowroom.supervisor.remedies.named_saves import NamedSaves
from elbowroom.supervisor.remedies.on_full import OnFull
from elbowroom.supervisor.remedies.pruning import Pruning
from elbowroom.supervisor.remedies.remedy import Remedy
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.rounds import Rounds
from elbowroom.supervisor.remedies.safety.best_saves import BestSaves
from elbowroom.supervisor.remedies.safety.job_links import JobLinks
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.safety.peers import Peers
from elbowroom.supervisor.remedies.spill import Spill
from elbowroom.supervisor.remedies.spill_nameless import SpillNameless
from elbowroom.supervisor.remedies.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.supervisor.tracking.saves import Saves


class Toolkit:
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

        def objections_for_round(waiting: Callable[[], object]) -> Objections:
            return Objections(run, self.spilled_links, links, Peers(run, series, waiting), best)

        batches = Batches(run, worker, self.spilled_links, self.destinations, reserves.quiet)
        self.ahead = Ahead(run, disks, worker, reserves, batches, objections_for_round)
        spill = Spill(run, worker, self.spilled_links, self.destinations, reserves, batches, self.ahead)
        shared = (run, worker, self.spilled_links, reserves.quiet, series, self.objections, spill.settle)
        self.thin, self.keep = Pruning("thin", *shared), Pruning("delete", *shared)
        # In the order in which they are tried: those that lose nothing come first.
        self.remedies: tuple[Remedy, ...] = (
            NamedSaves(run, disks, worker, saves),
            spill,
            SpillNameless(run, worker, self.destinations),
            self.thin,
            self.keep,
            OnFull(run, disks, worker),
        )
        self.rounds = Rounds(run, disks, worker, self.remedies, objections_for_round)

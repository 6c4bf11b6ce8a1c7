"""What a run knows of its job and its other supervisors, in the terms of the planner."""

import os
import shlex
import stat
from collections.abc import Sequence

from elbowroom.checkpoints import Checkpoint, Series, retention
from elbowroom.checkpoints.globs import as_glob
from elbowroom.checkpoints.inspected import InspectedSeries
from elbowroom.checkpoints.inspection import Inspection, inspect_save
from elbowroom.checkpoints.retention import Action, Cut, Situation
from elbowroom.fileops.delete import Tree, list_tree
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.tracking.read_backs import files_of, gone_back_to


class RunSituation(Situation):
    """A run's answers to the planner. It remembers what it has seen, so make one for each round."""

    def __init__(self, objections: Objections) -> None:
        self._objections = objections
        self._run = objections.run
        self._peers = objections.peers
        self._inspected: dict[str, InspectedSeries] = {}
        self._revisited: dict[str, list[Checkpoint]] = {}

    def inspected(self, series: Series) -> InspectedSeries:
        if series.pattern not in self._inspected:
            links = self._objections.links.texts
            self._inspected[series.pattern] = InspectedSeries(series, lambda save: self._inspect(series, save), links)
        return self._inspected[series.pattern]

    def _inspect(self, series: Series, save: Checkpoint) -> Inspection:
        found = inspect_save(save.roots, watched_since=self._run.started, was_watched=self._was_watched(series, save))
        # The files show neither that they are still open, nor that another rank has yet to add its own.
        is_finished = all(file.is_finished for file in save.files)
        lacks_some = save.is_the_jobs and not save.is_whole and found.state != "thinned"
        if not is_finished or (lacks_some and not found.seems_broken):
            reason = found.reason if found.seems_broken else "it was not seen to be finished"
            return Inspection("unknown", reason, found.layout, is_suspect=True)
        return found

    def _was_watched(self, series: Series, save: Checkpoint) -> bool:
        if any(file.is_foreign for file in files_of(save, self._run.files)):
            return False
        # An earlier attempt may have been killed as it wrote, and a cut would not have given another save's size.
        return save.is_the_jobs or sum(other.size_bytes == save.size_bytes for other in series.members) > 1

    def recheck(self, cut: Cut) -> str | None:
        """Looks around again, but opens none of the saves and keeps what the other supervisors have said."""
        cut.inspected.look_around(self._objections.links.texts)
        return retention.objection(cut, RunSituation(self._objections.afresh()))

    def against_offering(self, series: Series, save: Checkpoint, tree: Tree) -> str | None:
        """Why our part of a save must stay, when another supervisor wants to delete its own."""
        inspected, keep = self.inspected(series), self._run.options.keep
        action: Action = "delete" if keep else "thin"
        # For thinning, the one who asks counts the newer saves of every rank.
        cuts = retention.surplus(inspected, action, keep) if keep else [Cut(action, inspected, save, (), ())]
        cut = next((cut for cut in cuts if cut.save is save), None)
        return retention.objection(cut._replace(tree=tree), self) if cut else "too few newer saves are whole"

    def shown(self, path: str) -> str:
        return self._run.short(path)

    def naming(self, pattern: str) -> str:
        return f"elbowroom room {self._run.id} --checkpoints {shlex.quote(as_glob(pattern))}"

    def listed(self, cut: Cut) -> Cut:
        roots = cut.roots
        if self._peers and cut.action == "delete":
            roots = (*roots, *self._peers.parts_beside(cut.inspected.series, cut.save))
        return cut._replace(roots=roots, tree=list_tree(roots))

    def against_files(self, cut: Cut) -> str | None:
        series, offered = cut.inspected.series, set()
        if self._peers:
            if reason := self._peers.against_deleting(series, cut.save, len(cut.staying), alone=cut.action == "thin"):
                return reason
            offered = self._peers.offered(series, cut.save)
        for path, status in cut.tree.items():
            is_ours = self._run.files.get(path) is not None
            if path in offered and not is_ours:
                continue
            reason = self._against_deleting(path, status)
            if reason and not is_ours and (kept := self._why_a_peer_keeps(cut)):
                return kept
            if reason:
                return reason if path in cut.save.roots else f"{os.path.basename(path)}: {reason}"
        return None

    def _why_a_peer_keeps(self, cut: Cut) -> str | None:
        """The likely reason that a file which is not ours was not offered: it is another rank's."""
        return self._peers.against_deleting(cut.inspected.series, cut.save, len(cut.staying)) if self._peers else None

    def _against_deleting(self, path: str, status: os.stat_result) -> str | None:
        if stat.S_ISDIR(status.st_mode):
            return None if self._run.files.made_folder(path) else "this run did not create it"
        return self._objections.against_deleting(path, status)

    def may_be_unfinished(self, cut: Cut) -> bool:
        """Whether the job may yet complete it. A resumed one writes again what follows its newest whole save."""
        saves = cut.inspected.saves
        return not cut.staying or saves.index(cut.save) > saves.index(cut.staying[0]) or self._is_under_way(cut)

    def _is_under_way(self, cut: Cut) -> bool:
        """Whether a newer save has overtaken it, as those that are written in the background can."""
        newer_began_at = min(file.written_at for file in cut.staying[0].files)
        return cut.save.is_the_jobs and cut.save.written_at > newer_began_at

    def blind_spot(self) -> str | None:
        if not self._run.events_are_complete:
            return "some of what the job did with its files went unseen"
        if not self._objections.links.are_complete:
            return "the job has made more links to checkpoints than can be followed"
        return None

    def gone_back_to(self, series: Series) -> Sequence[Checkpoint]:
        if series.pattern not in self._revisited:
            self._revisited[series.pattern] = gone_back_to(series, self._run.files)
        return self._revisited[series.pattern]

    def is_held_best(self, save: Checkpoint) -> bool | None:
        best = self._objections.best
        if any(map(best.has, save.roots)):
            return True
        return False if save.is_the_jobs and best.are_known_beside(save.path) else None

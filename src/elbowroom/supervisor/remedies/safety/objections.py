"""The one place that decides whether a file may be touched. Each method returns why not, or None for yes."""

import os
import stat

from elbowroom.fileops.lease import users_of
from elbowroom.limits.procfs import open_files
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.protected import CACHE, ProtectedPlaces, has_database_journal
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.best_saves import BestSaves
from elbowroom.supervisor.remedies.safety.job_links import JobLinks
from elbowroom.supervisor.remedies.safety.peers import Peers
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks

_OTHER_PATHS = "a part of the job has mounts of its own"


class Objections:
    """The reasons against touching a file, except that it is open, which `FileLease` finds.

    It remembers what it saw on disk, so make one for each round.
    """

    def __init__(
        self,
        run: Run,
        spilled_links: SpilledLinks,
        links: JobLinks,
        peers: Peers | None = None,
        best: BestSaves | None = None,
    ) -> None:
        """Without `peers` the run's other supervisors are not asked, which is for telling rather than acting."""
        self.run = run
        self._spilled_links = spilled_links
        self.links = links
        self.peers = peers
        self.best = best or BestSaves()
        self._places = ProtectedPlaces(run.processes.pids)

    def afresh(self) -> "Objections":
        """Looks at the disk again, but keeps what the other supervisors have said."""
        return Objections(self.run, self._spilled_links, self.links, self.peers, self.best)

    @property
    def refused_by_peers(self) -> list[tuple[str, str]]:
        return self.peers.refused if self.peers else []

    def against_touching(self, path: str, status: os.stat_result) -> str | None:
        """What a remedy asks before it deletes or changes a file. `status` is a fresh lstat."""
        return f"it is in {CACHE}" if self.name_in_cache(path) else self.against_moving(path, status)

    def name_in_cache(self, path: str) -> str | None:
        """The name under which a cache holds this file, which may be a spilled one's target."""
        name = spilled.origin if (spilled := self._spilled_links.at_target(path)) else path
        return name if self._places.holding(name) == CACHE else None

    def against_moving(self, path: str, status: os.stat_result, *, is_held: bool = False) -> str | None:
        """As `against_touching`, except that a cache's file may move, since it stays under its name."""
        if self.run.has_other_paths:
            return _OTHER_PATHS
        file = self.run.files.get(path)
        if self._spilled_links.at_target(path) and stat.S_ISREG(status.st_mode):
            return None if status.st_nlink == 1 else "it has hard links"
        if not file or not file.created:
            return "this run did not create it"
        if file.is_unconfirmed and not is_held:  # a copy would hide that it has lost data
            return "it is open"
        spilled = self._spilled_links.at_link(path)
        if not (file.is_same(status, path) or (spilled and spilled.is_linked_from(path))):
            return "it is no longer the file that this run created"
        if status.st_nlink != 1:
            return "it has hard links"
        if (place := self._places.holding(path)) and place != CACHE:
            return f"it is in {place}"
        if has_database_journal(path):
            return "a database and its journal have to stay together"
        if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
            return "its folder is read-only"
        return self.peers.against_touching(path, status.st_dev) if self.peers else None

    def against_moving_open(self, hold: HeldCall, status: os.stat_result) -> str | None:
        if (status.st_dev, status.st_ino) != (hold.device, hold.inode):
            return "it has been renamed"
        return self.against_moving(hold.path, status, is_held=True) or self._against_switching(hold, status)

    def against_moving_nameless(self, hold: HeldCall, status: os.stat_result) -> str | None:
        """The same for a file with no name. Nobody can open it anew, so it is the job's if nobody else has it."""
        if self.run.has_other_paths:
            return _OTHER_PATHS
        if status.st_nlink or (status.st_dev, status.st_ino) != (hold.device, hold.inode):
            return "it has a name after all"
        if any(own.target == hold.path for own in open_files(os.getpid())):
            return "this run did not create it"
        return self._against_switching(hold, status)

    def _against_switching(self, hold: HeldCall, status: os.stat_result) -> str | None:
        if hold.mapped or self.run.processes.mappers(hold.device, hold.inode):
            return "it is mapped into memory"
        if others := users_of(hold.path, status, besides=[hold.pid]):
            return f"it is shared between processes ({', '.join(map(str, sorted([hold.pid, *others])[:8]))})"
        return None

    def against_deleting(self, path: str, status: os.stat_result) -> str | None:
        if reason := self.against_touching(path, status):
            return reason
        file, spilled = self.run.files.get(path), self._spilled_links.at_link(path)
        if not file or file.replaced or not file.created:
            return "a file of that name existed before the run"
        return "its link may have been copied" if spilled and spilled.link_may_be_copied else None

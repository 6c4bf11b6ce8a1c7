"""Names the spilled files that someone else has deleted from the spill folder, as a purge of scratch space does."""

import os

from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.text import counted

_MOST_LISTED = 20


class Losses:
    """The links stay, so that whoever opens one gets an error. Belongs to the worker's thread."""

    def __init__(self, run: Run, spilled_links: SpilledLinks, destinations: Destinations) -> None:
        self._run = run
        self._spilled_links = spilled_links
        self._destinations = destinations
        self._emptied: set[Store] = set()

    def look(self) -> None:
        """Cheap while every store has its manifest. Nothing is forgotten yet, since a mount can come back."""
        for store in self._destinations.stores:
            if store not in self._emptied and not store.is_intact():
                self._emptied.add(store)
                if lines := self._describe(list(filter(_is_lost, store.files.values()))):
                    self._run.say(*lines)

    def write_off(self) -> list[str]:
        """At the end: the last lines about them, which no longer count as spilled."""
        lost = list(filter(_is_lost, self._spilled_links.all()))
        for file in lost:
            self._spilled_links.remove(file)
        return self._describe(lost)

    def _describe(self, lost: list[Spilled]) -> list[str]:
        if not lost:
            return []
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

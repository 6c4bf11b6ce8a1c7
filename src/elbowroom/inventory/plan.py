"""What `elbowroom room DIR` would do, and what it would leave alone and why. It only reads."""

import os
import shlex
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from elbowroom.checkpoints import Checkpoint, retention
from elbowroom.checkpoints.globs import as_glob
from elbowroom.checkpoints.inspected import InspectedSeries
from elbowroom.checkpoints.retention import Action, Cut, Situation
from elbowroom.fileops.delete import Tree, list_tree
from elbowroom.fileops.spill_store import PREFIX, is_store, store_of
from elbowroom.inventory.listing import Inventory
from elbowroom.inventory.users import User
from elbowroom.inventory.walk import room_taken
from elbowroom.limits.mounts import read_mounts
from elbowroom.supervisor.core.protected import ProtectedPlaces, has_database_journal
from elbowroom.text import is_within
from elbowroom.units import KIB

_SMALLEST_SPILL_BYTES = 64 * KIB
_SLACK_BYTES = 128 * KIB  # in a spill folder, for the manifest and the filesystem's own bookkeeping
_QUIET_S = 600  # a job may pause between the files of one save, with none open, as when it gathers shards


@dataclass(frozen=True)
class Step:
    """One save or file to delete, thin or spill."""

    action: Literal["delete", "thin", "spill"]
    path: str  # of the save, or of a file that belongs to none
    roots: tuple[str, ...]  # what goes
    tree: Tree  # as it was when the plan was made
    cut: Cut | None = None  # unless it is a spill
    spill_folder: str = ""

    @property
    def freed_bytes(self) -> int:
        return sum(room_taken(status) for status in self.tree.values() if stat.S_ISREG(status.st_mode))


@dataclass
class FolderPlan:
    """The steps that would make room in a folder, and what is left alone."""

    steps: list[Step] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)  # the reason, by path or pattern
    is_blocked: bool = False  # by a live job, at least in part

    @property
    def freed_bytes(self) -> int:
        return sum(step.freed_bytes for step in self.steps)


class Planner(Situation):
    """Makes a `FolderPlan`, and tells `retention` what can be known of a folder with no job."""

    def __init__(self, inventory: Inventory, users: list[User], free_bytes: int, *, only_named: bool = False) -> None:
        """`only_named` confines it to the series of `--checkpoints`."""
        self._inventory = inventory
        self._users = [user for user in users if not user.only_reads]
        self._readers = {user.path: user.who for user in users if user.only_reads}
        self._free_bytes = free_bytes
        self._inner_mounts = [m.point for m in read_mounts() if is_within(m.point, inventory.folder)]
        self._folder_reasons: dict[str, str | None] = {}
        self._real_folders: dict[str, bool] = {}
        self._only_named = only_named
        self._places = ProtectedPlaces()
        self._plan = FolderPlan()

    def plan(self, *, keep: int = 0, thin: int = 0, spill_room: dict[str, int] | None = None) -> FolderPlan:
        """As in a run, what can be spilled is neither thinned nor deleted. `spill_room` is free bytes by folder."""
        self._plan, room = FolderPlan(), dict(spill_room or {})
        counts: dict[Action, int] = {"thin": thin, "delete": keep}  # a deletion replaces a thinning
        for inspected in self._inventory.all_series:
            if self._only_named and not inspected.series.is_named:
                continue
            if user := self._user_of(inspected):
                self._plan.spared[inspected.series.pattern], self._plan.is_blocked = user.who, True
            else:
                self._plan_series(inspected, counts, room)
        if room and not self._only_named:
            self._spill_the_rest(room)
        self._plan.steps.sort(key=lambda step: step.action == "spill")  # a symlink needs room too
        return self._plan

    def _cuts(self, inspected: InspectedSeries, counts: dict[Action, int]) -> dict[str, Cut]:
        """The last cut that is allowed of each save, by its path. The reasons against the others go into the plan."""
        cuts: dict[str, Cut] = {}
        for action, count in counts.items():
            if not count or len(inspected.saves) < 2:
                continue
            for outcome in retention.plan(inspected, action, count, self):
                if isinstance(outcome, Cut):
                    cuts[outcome.save.path] = outcome
                    self._plan.spared.pop(outcome.save.path, None)
                else:
                    self._plan.spared[outcome.path] = outcome.reason
        return cuts

    def _plan_series(self, inspected: InspectedSeries, counts: dict[Action, int], room: dict[str, int]) -> None:
        spared, cuts = self._plan.spared, self._cuts(inspected, counts)
        for save in inspected.saves:
            cut, found = cuts.get(save.path), inspected.found(save)
            is_waste = cut and found.state == "broken"
            if room and not is_waste and not self._stays_home(inspected, save) and self._spill_save(save, room):
                spared.pop(save.path, None)
            elif cut:
                self._plan.steps.append(Step(cut.action, save.path, cut.roots, dict(cut.tree), cut))
            elif found.seems_broken and save.path not in spared:
                advice = "; --keep N deletes broken saves" if self._would_clear(inspected, save) else ""
                spared[save.path] = f"{found.state}: {found.reason}{advice}"

    def _would_clear(self, inspected: InspectedSeries, save: Checkpoint) -> bool:
        outcomes = retention.plan(inspected, "delete", len(inspected.saves), self)
        return any(isinstance(outcome, Cut) and outcome.save is save for outcome in outcomes)

    def _user_of(self, inspected: InspectedSeries) -> User | None:
        """A job is taken to own the saves beside what it writes, and those above or below that, as with `logs/`."""
        homes = {os.path.dirname(root) for save in inspected.saves for root in save.roots}
        for user in self._users:
            place = user.path if os.path.isdir(user.path) else os.path.dirname(user.path)
            if any(is_within(place, home) or is_within(home, place) for home in homes):
                return user
        return None

    def shown(self, path: str) -> str:
        return self._inventory.shown(path)

    def naming(self, pattern: str) -> str:
        return f"add --checkpoints {shlex.quote(as_glob(self.shown(pattern)))}"

    def listed(self, cut: Cut) -> Cut:
        return cut._replace(tree=list_tree(cut.roots))

    def against_files(self, cut: Cut) -> str | None:
        return self._against_tree(cut.tree)

    def may_be_unfinished(self, cut: Cut) -> bool:
        if time.time() - cut.save.written_at > _QUIET_S:
            return False
        could_finish = cut.save.size_bytes + self._free_bytes >= cut.staying[0].size_bytes
        return self._inventory.mount.is_remote or (could_finish and cut.save is cut.inspected.saves[-1])

    def _against_tree(self, tree: Mapping[str, os.stat_result]) -> str | None:
        return next(filter(None, (self._against_touching(*item) for item in tree.items())), None)

    def _against_touching(self, path: str, status: os.stat_result) -> str | None:
        folder, name = os.path.split(path)
        if folder not in self._folder_reasons:
            self._folder_reasons[folder] = self._against_folder(path)
        if reason := self._folder_reasons[folder] or self._readers.get(path):
            return reason
        if path in self._inner_mounts:
            return f"{name} is a mount point"
        if stat.S_ISLNK(status.st_mode):
            if not store_of(os.readlink(path)):
                return f"{name} is a symlink that elbowroom did not make"
        elif not stat.S_ISDIR(status.st_mode) and status.st_nlink != 1:
            return f"{name} has hard links"
        return None

    def _against_folder(self, path: str) -> str | None:
        """What holds for everything beside `path` too."""
        folder, top = os.path.dirname(path), self._inventory.folder
        if not is_within(folder, top) or not self._is_real(folder):
            return f"it reaches beyond {self._inventory.given}"
        if point := next((point for point in self._inner_mounts if point != top and is_within(folder, point)), None):
            return f"it is on another filesystem, {point}"
        if place := self._place_of(path):
            return f"it is in {place}"
        return None if os.access(folder, os.W_OK | os.X_OK) else "its folder is read-only"

    def _is_real(self, folder: str) -> bool:
        """Whether its path has no symlink in it. Saves share their parents, so each folder is checked only once."""
        if folder not in self._real_folders:
            parent = os.path.dirname(folder)
            self._real_folders[folder] = folder == parent or (not os.path.islink(folder) and self._is_real(parent))
        return self._real_folders[folder]

    def _place_of(self, path: str) -> str | None:
        parts = path.split(os.sep) if PREFIX in path else []
        if any(part.startswith(PREFIX) and is_store(os.sep.join(parts[:at])) for at, part in enumerate(parts, 1)):
            return "a spill folder, where links from elsewhere lead"
        return self._places.holding(path)

    def _stays_home(self, inspected: InspectedSeries, save: Checkpoint) -> bool:
        return save is self._inventory.resume_from or (inspected.series.is_numbered and save is inspected.newest)

    def _spill_the_rest(self, room: dict[str, int]) -> None:
        saves = (save for inspected in self._inventory.all_series for save in inspected.saves)
        in_saves = {file.path for save in saves for file in save.files}
        rest = [path for path in self._inventory.large_files if path not in in_saves]
        if rest and self._users:
            self._plan.spared["the other files"], self._plan.is_blocked = self._users[0].who, True
            return
        for path in sorted(rest):
            if not self._place_of(path):  # too many to name, and no surprise
                self._spill(path, [path], room)

    def _spill_save(self, save: Checkpoint, room: dict[str, int]) -> bool:
        """Whether none of it will be left to free here."""
        large = [file.path for file in save.files if file.size >= _SMALLEST_SPILL_BYTES]
        return bool(large) and self._spill(save.path, large, room)

    def _spill(self, owner: str, paths: list[str], room: dict[str, int]) -> bool:
        try:
            tree = {path: status for path, status in list_tree(paths).items() if stat.S_ISREG(status.st_mode)}
        except OSError as error:
            self._plan.spared[owner] = f"it cannot be read ({error.strerror})"
            return False
        tree = {path: status for path, status in tree.items() if os.path.realpath(path) == path}
        if not tree:
            return True
        need_bytes = sum(map(room_taken, tree.values()))
        reason = self._against_tree(tree)
        if any(map(has_database_journal, tree)):
            reason = "a database and its journal have to stay together"
        folder = next((folder for folder, free in room.items() if need_bytes + _SLACK_BYTES <= free), None)
        if reason or not folder:
            self._plan.spared[owner] = reason or "no spill folder has room for it"
            return False
        room[folder] -= need_bytes
        self._plan.steps.append(Step("spill", owner, tuple(sorted(tree)), tree, spill_folder=folder))
        return True

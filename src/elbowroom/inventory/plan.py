"""What `elbowroom room DIR` would do, and what it would leave alone and why. It only reads."""

import os
import shlex
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from elbowroom.checkpoints.globs import as_glob
from elbowroom.checkpoints.names import PREVIOUS_SUFFIX
from elbowroom.fileops.delete import Tree, list_tree
from elbowroom.fileops.spill_store import PREFIX, is_store, store_of
from elbowroom.inventory.listing import Inventory, Save, Shelf
from elbowroom.inventory.users import User
from elbowroom.inventory.walk import room_taken
from elbowroom.limits.mounts import read_mounts
from elbowroom.supervisor.remedies.safety.pointers import has_extreme_score, hides_the_best, is_named_as_chosen
from elbowroom.supervisor.remedies.safety.protected import ProtectedPlaces, has_database_journal
from elbowroom.supervisor.remedies.surplus import Surplus
from elbowroom.text import is_within
from elbowroom.units import KIB

_SMALLEST_SPILL_BYTES = 64 * KIB
_SLACK_BYTES = 128 * KIB  # in a spill folder, for the manifest and the filesystem's own bookkeeping
_QUIET_S = 600  # a job may pause between the files of one save, with none open, as when it gathers shards


@dataclass(frozen=True)
class Step:
    action: Literal["delete", "thin", "spill"]
    path: str  # of the save, or of a file that belongs to none
    roots: tuple[str, ...]  # what goes
    tree: Tree  # as it was when the plan was made
    save: Save | None = None
    staying: tuple[Save, ...] = ()  # the saves that make it dispensable
    spill_folder: str = ""

    @property
    def freed_bytes(self) -> int:
        return sum(room_taken(status) for status in self.tree.values() if stat.S_ISREG(status.st_mode))


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)  # the reason, by path or pattern
    is_blocked: bool = False  # by a live job, at least in part

    @property
    def freed_bytes(self) -> int:
        return sum(step.freed_bytes for step in self.steps)


class Planner:
    def __init__(self, inventory: Inventory, users: list[User], free_bytes: int, *, only_named: bool = False) -> None:
        """`only_named` confines it to the series of `--checkpoints`."""
        self._inventory = inventory
        self._users = [user for user in users if not user.only_reads]
        self._readers = {user.path: user.who for user in users if user.only_reads}
        self._free_bytes = free_bytes
        self._inner_mounts = [m.point for m in read_mounts() if is_within(m.point, inventory.folder)]
        self._folder_reasons: dict[str, str | None] = {}
        self._only_named = only_named
        self._places = ProtectedPlaces()
        self._plan = Plan()

    def plan(self, *, keep: int = 0, thin: int = 0, spill_room: dict[str, int] | None = None) -> Plan:
        """As in a run, what can be spilled is neither thinned nor deleted. `spill_room` is free bytes by folder."""
        self._plan, room = Plan(), dict(spill_room or {})
        for shelf in self._inventory.shelves:
            if self._only_named and not shelf.series.is_named:
                continue
            if user := self._user_of(shelf):
                self._plan.spared[shelf.series.pattern], self._plan.is_blocked = user.who, True
                continue
            cuts = dict(self._cuts(shelf, keep, thin))
            has_broken = any(save.found.state == "broken" for save in shelf.saves)
            clearable = self._deleted_by_keep(shelf) if has_broken and not keep else set()
            for save in shelf.saves:
                cut = cuts.get(save.path)
                is_waste = cut is not None and save.found.state == "broken"
                if room and not is_waste and not self._stays_home(shelf, save) and self._spill_save(save, room):
                    self._plan.spared.pop(save.path, None)
                elif cut:
                    self._plan.steps.append(cut)
                elif save.found.state == "broken":
                    advice = "; --keep N deletes broken saves" if save.path in clearable else ""
                    self._plan.spared.setdefault(save.path, f"broken: {save.found.reason}{advice}")
        for step in self._plan.steps:
            if step.action == "delete":
                self._plan.spared.pop(step.path, None)
        if room and not self._only_named:
            self._spill_the_rest(room)
        self._plan.steps.sort(key=lambda step: step.action == "spill")  # a symlink needs room too
        return self._plan

    def _deleted_by_keep(self, shelf: Shelf) -> set[str]:
        """Asked on the side, so its reasons stay out of the plan."""
        plan, self._plan = self._plan, Plan()
        paths = {path for path, _ in self._cuts(shelf, keep=len(shelf.saves), thin=0)}
        self._plan = plan
        return paths

    def _user_of(self, shelf: Shelf) -> User | None:
        """A job is taken to own the saves beside what it writes, and those above or below that, as with `logs/`."""
        homes = {os.path.dirname(root) for save in shelf.saves for root in save.member.roots}
        for user in self._users:
            place = user.path if os.path.isdir(user.path) else os.path.dirname(user.path)
            if any(is_within(place, home) or is_within(home, place) for home in homes):
                return user
        return None

    def _cuts(self, shelf: Shelf, keep: int, thin: int) -> Iterator[tuple[str, Step]]:
        """By the save's path. A deletion comes after the thinning that it replaces."""
        series = shelf.series
        if not (keep or thin) or len(series.members) < 2:
            return
        if reason := self._against_series(shelf):
            self._plan.spared[series.pattern] = reason
            return
        saves = {save.member.roots: save for save in shelf.saves}
        surplus = Surplus(series, lambda roots: saves[roots].found)
        if thin and not any(save.found.optimizer_files or save.found.state == "thinned" for save in shelf.saves):
            self._plan.spared[series.pattern] = "--thin knows of no file in them that holds only optimizer state"
        for cut in surplus.optimizers_beyond(thin) if thin else ():
            staying = tuple(saves[member.roots] for member in cut.staying)
            yield from self._step("thin", shelf, saves[cut.member.roots], cut.roots, staying)
        if not keep:
            return
        cuts = surplus.saves_beyond(keep)
        staying = tuple(saves[member.roots] for member in cuts[0].staying) if cuts else ()
        doomed = {cut.member.roots for cut in cuts}
        for roots, save in saves.items():
            if save.found.state == "broken" and (doubt := self._against_clearing(shelf, save)):
                self._plan.spared[save.path] = f"broken: {save.found.reason}; {doubt}"
            elif roots in doomed or save.found.state == "broken":
                yield from self._step("delete", shelf, save, roots, staying or tuple(filter(None, [shelf.newest])))

    def _against_series(self, shelf: Shelf) -> str | None:
        naming = f"add --checkpoints {shlex.quote(as_glob(self._inventory.shown(shelf.series.pattern)))}"
        if not shelf.series.is_certain:
            return f"it is not certain that these are saves of one model; if they are, {naming}"
        if shelf.series.is_ranked and not shelf.series.is_named:
            return f"the names hold a metric, so an old one may be the best; to spare only the extremes, {naming}"
        return None

    def _against_clearing(self, shelf: Shelf, save: Save) -> str | None:
        if not shelf.newest:
            return "no whole save would be left"
        if not save.found.is_proven:
            return "that is not proof enough to delete it"
        could_finish = save.member.size_bytes + self._free_bytes >= shelf.newest.member.size_bytes
        is_fresh = time.time() - save.member.written_at < _QUIET_S
        if is_fresh and (self._inventory.mount.is_remote or (could_finish and save is shelf.saves[-1])):
            return f"it changed in the last {_QUIET_S // 60} minutes, so a job may still be writing it"
        return None

    def _step(
        self,
        action: Literal["delete", "thin"],
        shelf: Shelf,
        save: Save,
        roots: tuple[str, ...],
        staying: tuple[Save, ...],
    ) -> Iterator[tuple[str, Step]]:
        tree: Tree = {}
        try:
            if not (reason := self._why_chosen(shelf, save, spares_model=action == "thin")):
                tree = list_tree(roots)
                reason = next(filter(None, (self._against_touching(*item) for item in tree.items())), None)
        except OSError as error:
            reason = f"it cannot be read ({error.strerror})"
        if reason:
            self._plan.spared[save.path] = reason
        else:
            yield save.path, Step(action, save.path, roots, tree, save, staying)

    def _why_chosen(self, shelf: Shelf, save: Save, *, spares_model: bool) -> str | None:
        series, pointer = shelf.series, shelf.pointers.get(save.path)
        if series.is_named and save is shelf.highest:
            return "it has the highest number"  # times order a named series, but copying a folder shuffles them
        if pointer and os.path.islink(pointer) and not store_of(os.readlink(pointer)):
            return f"{self._inventory.shown(pointer)} links to it"
        if spares_model:
            return None
        if save is shelf.best:
            return "it is the best"
        if pointer and not (save.found.state == "broken" and is_within(pointer, save.path)):
            return f"{self._inventory.shown(pointer)} points to it"
        if is_named_as_chosen(save.member, series):
            return "it is named as the best, last or final one"
        if series.is_ranked and has_extreme_score(series, save.member):
            return "its name holds the lowest or the highest result"
        if not self._inventory.kept_copies.keys().isdisjoint(save.member.roots):
            return "it was being overwritten, and its previous bytes are kept beside it"
        if hides_the_best(save.member):
            return "Lightning saved only its weights, so nothing tells whether it is the best"
        return None

    def _against_touching(self, path: str, status: os.stat_result) -> str | None:
        folder, name = os.path.split(path)
        if folder not in self._folder_reasons:
            self._folder_reasons[folder] = self._against_folder(path)
        if reason := self._folder_reasons[folder] or self._readers.get(path):
            return reason
        if path in self._inner_mounts:
            return f"{name} is a mount point"
        if name.endswith(PREVIOUS_SUFFIX):
            return f"it holds {name}, which may be the only whole version of that file"
        if stat.S_ISLNK(status.st_mode):
            if not store_of(os.readlink(path)):
                return f"{name} is a symlink that elbowroom did not make"
        elif not stat.S_ISDIR(status.st_mode) and status.st_nlink != 1:
            return f"{name} has hard links"
        return None

    def _against_folder(self, path: str) -> str | None:
        """What holds for everything beside `path` too."""
        folder, top = os.path.dirname(path), self._inventory.folder
        if not is_within(folder, top) or os.path.realpath(folder) != folder:
            return f"it reaches beyond {self._inventory.given}"
        if point := next((point for point in self._inner_mounts if point != top and is_within(folder, point)), None):
            return f"it is on another filesystem, {point}"
        if place := self._place_of(path):
            return f"it is in {place}"
        return None if os.access(folder, os.W_OK | os.X_OK) else "its folder is read-only"

    def _place_of(self, path: str) -> str | None:
        parts = path.split(os.sep)
        if any(part.startswith(PREFIX) and is_store(os.sep.join(parts[:at])) for at, part in enumerate(parts, 1)):
            return "a spill folder, where links from elsewhere lead"
        return self._places.holding(path)

    def _stays_home(self, shelf: Shelf, save: Save) -> bool:
        return save is self._inventory.resume_from or (shelf.series.is_numbered and save is shelf.newest)

    def _spill_the_rest(self, room: dict[str, int]) -> None:
        in_saves = {file.path for shelf in self._inventory.shelves for s in shelf.saves for file in s.member.files}
        rest = [path for path in self._inventory.large_files if path not in in_saves]
        if rest and self._users:
            self._plan.spared["the other files"], self._plan.is_blocked = self._users[0].who, True
            return
        for path in sorted(rest):
            if not self._place_of(path):  # too many to name, and no surprise
                self._spill(path, [path], None, room)

    def _spill_save(self, save: Save, room: dict[str, int]) -> bool:
        """Whether none of it will be left to free here."""
        large = [file.path for file in save.member.files if file.size >= _SMALLEST_SPILL_BYTES]
        return bool(large) and self._spill(save.path, large, save, room)

    def _spill(self, owner: str, paths: list[str], save: Save | None, room: dict[str, int]) -> bool:
        try:
            tree = {path: status for path, status in list_tree(paths).items() if stat.S_ISREG(status.st_mode)}
        except OSError as error:
            self._plan.spared[owner] = f"it cannot be read ({error.strerror})"
            return False
        if not (tree := {path: status for path, status in tree.items() if os.path.realpath(path) == path}):
            return True
        need_bytes = sum(map(room_taken, tree.values()))
        reason = next(filter(None, (self._against_touching(*item) for item in tree.items())), None)
        if any(map(has_database_journal, tree)):
            reason = "a database and its journal have to stay together"
        folder = next((folder for folder, free in room.items() if need_bytes + _SLACK_BYTES <= free), None)
        if reason or not folder:
            self._plan.spared[owner] = reason or "no spill folder has room for it"
            return False
        room[folder] -= need_bytes
        self._plan.steps.append(Step("spill", owner, tuple(sorted(tree)), tree, save, spill_folder=folder))
        return True

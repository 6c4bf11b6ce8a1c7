"""The saves in a folder, each with its state, and which one to resume from."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

from elbowroom.checkpoints import Member, SeenFile, Series, recognise, words
from elbowroom.checkpoints.contents import holds_data, holds_state
from elbowroom.checkpoints.formats import Progress, best_in_pickle
from elbowroom.checkpoints.globs import Globs
from elbowroom.checkpoints.inspection import Inspection, inspect_save
from elbowroom.checkpoints.layouts import PICKLE, UNFINISHED_NAMES, Layout, matches
from elbowroom.checkpoints.names import PREVIOUS_SUFFIX, read_name
from elbowroom.checkpoints.signs import in_doubt
from elbowroom.errors import ElbowroomError
from elbowroom.inventory.damage import RecordedDamage
from elbowroom.inventory.walk import Walk, walk
from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.supervisor.remedies.safety.pointers import Pointers
from elbowroom.text import is_within

Verifier = Callable[[int], AbstractContextManager[Progress]]  # given how many bytes there are to read

_NO_MODEL = "*.json|*.txt|*.md|*.jinja|*.yaml|.tmp*"  # what a framework writes before the weights


@dataclass(frozen=True)
class Save:
    member: Member
    found: Inspection
    bytes_here: int  # without what was spilled

    @property
    def path(self) -> str:
        return self.member.path

    @property
    def is_whole(self) -> bool:
        return self.found.state == "whole"


@dataclass(frozen=True)
class Shelf:
    """A series, with what the disk says of its members. Their `is_whole` follows that."""

    series: Series
    saves: tuple[Save, ...]  # oldest first
    links: tuple[str, ...] = ()  # the symlinks into them, from anywhere in the folder

    @cached_property
    def layout(self) -> Layout | None:
        return next((save.found.layout for save in reversed(self.saves) if save.found.layout), None)

    @cached_property
    def newest(self) -> Save | None:
        return next((save for save in reversed(self.saves) if save.is_whole), None)

    @cached_property
    def highest(self) -> Save | None:
        """The whole save with the highest number, which in a series of `--checkpoints` need not be the newest."""
        numbered = (save for save in self.saves if save.is_whole and read_name(os.path.basename(save.path)).numbers)
        return max(numbered, key=lambda save: save.member.step, default=None)

    @cached_property
    def pointers(self) -> dict[str, str]:
        """The link or file that singles a save out, by the save's path."""
        if not self.series.is_numbered:
            return {}
        around = Pointers(self.series, self.links)
        return {save.path: pointer for save in self.saves if (pointer := around.to(save.member))}

    @cached_property
    def best(self) -> Save | None:
        """Only where just one is named so."""
        source = self.layout.best if self.layout else ""
        pickled_best = None
        if self.newest and source in (PICKLE, "meta.pt"):
            pickled_best = best_in_pickle(self.newest.path + ("" if source == PICKLE else os.sep + source))
        named = []
        for save in self.saves:
            name = os.path.basename(self.pointers.get(save.path, ""))
            if os.path.basename(save.path) == pickled_best or (name and name == source) or "best" in name.lower():
                named.append(save)
        return named[0] if len(named) == 1 else None

    @property
    def trap(self) -> Save | None:
        """The save that its framework would pick by itself, if that is not whole."""
        highest = max(self.saves, key=lambda save: (not _is_unfinished(save.path), save.member.step))
        is_picked = self.layout and self.layout.picker and not _is_unfinished(highest.path)
        return highest if is_picked and not highest.is_whole else None


@dataclass(frozen=True)
class Inventory:
    folder: str  # a real path, like all in here
    given: str  # as the user spelled it
    mount: Mount
    shelves: tuple[Shelf, ...]
    others: tuple[tuple[str, int], ...]  # the folder's entries with what they take besides saves, largest first
    large_files: tuple[str, ...]
    ours: dict[str, int]  # the bytes under each hidden name that elbowroom left
    unreadable: tuple[str, ...]

    @cached_property
    def kept_copies(self) -> dict[str, str]:
        """The previous bytes of files whose overwriting was never seen to finish, by the file's path."""
        split = (os.path.split(path) for path, size in self.ours.items() if size and path.endswith(PREVIOUS_SUFFIX))
        return {os.path.join(at, name[1 : -len(PREVIOUS_SUFFIX)]): os.path.join(at, name) for at, name in split}

    @cached_property
    def half_deleted(self) -> list[str]:
        return [path for path in self.ours if path.endswith(".deleted")]

    def shown(self, path: str) -> str:
        """By way of the folder as it was given, so that it works from where the user is."""
        if path == self.folder:
            return self.given
        if not is_within(path, self.folder):
            return path
        inner = path[len(self.folder) :].lstrip(os.sep)
        if self.given == os.curdir and not inner.startswith("-"):
            return inner
        return os.path.join(self.given, inner)

    @cached_property
    def resume_from(self) -> Save | None:
        """An exported or best model is often the newest file of all, but a run does not go on from it."""
        running = [shelf for shelf in self.shelves if shelf.series.is_numbered or _is_rolling(shelf)]
        running = [shelf for shelf in running if shelf.series.is_certain or _shows_state(shelf)] or running
        others = [shelf for shelf in self.shelves if not shelf.series.pattern.endswith(".safetensors")]
        newest = [shelf.newest for shelf in running or others if shelf.newest]
        return max(newest, key=lambda save: (save.member.written_at, save.member.step), default=None)


def take_inventory(given: str, globs: Sequence[str] = (), verifier: Verifier | None = None) -> Inventory:
    """Only reads."""
    top, named = os.path.realpath(given), Globs.resolved(globs)
    try:
        walked = walk(top, named)
    except NotADirectoryError:
        raise ElbowroomError(f"{given} is not a folder; for one file: elbowroom explain FILE") from None
    except OSError as error:
        raise ElbowroomError(f"cannot read {given}: {error.strerror}") from None
    mount = mount_of(top, read_mounts())
    all_series = _recognise(walked.candidates, named, homes=(mount.point, _working_folder()))
    all_series = _with_stubs(all_series, walked)
    damage = RecordedDamage() if mount.is_remote and all_series else None
    if verifier:
        with verifier(sum(member.size_bytes for series in all_series for member in series.members)) as progress:
            shelves = [_shelf(series, walked, progress, damage) for series in all_series]
    else:
        shelves = [_shelf(series, walked, None, damage) for series in all_series]
    shelves = _with_links(shelves, walked.links)
    rest = Counter(walked.bytes_under)
    for file in (file for series in all_series for member in series.members for file in member.files):
        rest[file.path[len(top) :].lstrip(os.sep).partition(os.sep)[0]] -= walked.bytes_here.get(file.path, 0)
    others = tuple((os.path.join(top, name), size) for name, size in rest.most_common() if size > 0)
    spelled = given.rstrip(os.sep) or os.sep
    large_files, unreadable = tuple(walked.large_files), tuple(walked.unreadable)
    return Inventory(top, spelled, mount, tuple(shelves), others, large_files, walked.ours, unreadable)


def _with_links(shelves: list[Shelf], links: dict[str, str]) -> list[Shelf]:
    owners = {root: at for at, shelf in enumerate(shelves) for save in shelf.saves for root in save.member.roots}
    found: list[list[str]] = [[] for _ in shelves]
    for link, target in links.items():
        for root in owners.keys() & _upwards(target):
            found[owners[root]].append(link)
    return [replace(shelf, links=tuple(own)) for shelf, own in zip(shelves, found, strict=True)]


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.sep


def _recognise(files: list[SeenFile], named: Globs, homes: tuple[str, ...]) -> list[Series]:
    """Where the names leave a doubt, the first save's contents may settle it."""
    found = recognise(files, named=named, homes=homes)
    doubted = {file.path for member in in_doubt(found) for file in member.files}
    state = set(filter(holds_state, doubted))
    data = set(filter(holds_data, doubted - state))
    if state or data:
        files = [file._replace(holds_state=file.path in state, holds_data=file.path in data) for file in files]
        return recognise(files, named=named, homes=homes)
    return found


def _with_stubs(all_series: list[Series], walked: Walk) -> list[Series]:
    """Adds the folders in which a save died before it held a model, since a trainer may still pick them."""
    roots = {root for series in all_series for member in series.members for root in member.roots}
    holders = {folder for root in roots for folder in _upwards(root)}
    by_kin = {_kin(series.members[0].path): at for at, series in enumerate(all_series) if series.is_numbered}
    stubs: dict[int, list[Member]] = {}
    for folder in sorted(walked.numbered_folders):
        name = read_name(_finished_name(folder))
        is_expected = _kin(folder) in by_kin or name.words & words.CHECKPOINT or _is_unfinished(folder)
        if folder in holders or not name.step or not is_expected or not roots.isdisjoint(_upwards(folder)):
            continue
        if files := _stub_files(folder):
            member = Member((folder,), files, name.step, is_whole=False)
            if (at := by_kin.setdefault(_kin(folder), len(all_series))) == len(all_series):
                all_series.append(Series(os.path.join(os.path.dirname(folder), name.pattern), (), is_certain=False))
            stubs.setdefault(at, []).append(member)
            roots.add(folder)
            walked.bytes_here |= {file.path: file.size for file in files if file.path not in walked.bytes_here}
    for at, added in stubs.items():
        series = all_series[at]
        members = sorted([*series.members, *added], key=lambda m: (m.written_at if series.is_named else 0, m.step))
        all_series[at] = replace(series, members=tuple(members))
    return all_series


def _upwards(path: str) -> Iterator[str]:
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def _kin(path: str) -> tuple[str, str]:
    return os.path.dirname(path), read_name(_finished_name(path)).key


def _is_unfinished(path: str) -> bool:
    return matches(UNFINISHED_NAMES, os.path.basename(path))


def _finished_name(path: str) -> str:
    name = os.path.basename(path)
    return name.removeprefix("tmp-").partition(".orbax-checkpoint-tmp")[0] if _is_unfinished(path) else name


def _stub_files(folder: str) -> tuple[SeenFile, ...]:
    """Nothing if it holds what may be a model in an unknown format, or cannot be read."""
    try:
        files = [SeenFile(folder, 0, os.stat(folder).st_mtime)]
        if _is_unfinished(folder):
            paths = [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]
        else:
            paths = [os.path.join(folder, name) for name in os.listdir(folder)]
            if not all(matches(_NO_MODEL, os.path.basename(path)) for path in paths):
                return ()
        statuses = map(os.lstat, paths)
        files += [SeenFile(path, status.st_size, status.st_mtime) for path, status in zip(paths, statuses, strict=True)]
    except OSError:
        return ()
    return tuple(files)


def _shelf(series: Series, walked: Walk, verify: Progress | None, damage: RecordedDamage | None) -> Shelf:
    are_single_files = all(len(member.files) == 1 and member.path == member.files[0].path for member in series.members)
    saves = []
    for member in series.members:
        found = inspect_save(member.roots, verify=verify)
        if found.state == "whole" and not member.is_whole:
            found = _second_opinion(found, member, are_single_files)
        if found.state == "whole" and not found.is_checked and _is_short_of_previous(member, walked):
            reason = "it is smaller than before an overwrite that was not seen to finish"
            found = Inspection("broken", reason, found.layout, is_proven=False)
        if damage and found.state != "broken" and (lost := damage.among(file.path for file in member.files)):
            reason = f"{os.path.basename(lost['path'])} {'lost' if lost['certain'] else 'may have lost'} data"
            found = Inspection("broken", f"{reason} as it was written", found.layout, is_proven=lost["certain"])
        size_here = sum(walked.bytes_here.get(file.path, 0) for file in member.files)
        saves.append(Save(replace(member, is_whole=found.state == "whole"), found, size_here))
    return Shelf(replace(series, members=tuple(save.member for save in saves)), tuple(saves))


def _is_short_of_previous(member: Member, walked: Walk) -> bool:
    places = ((file.size, *os.path.split(file.path)) for file in member.files)
    return any(size < walked.ours.get(os.path.join(at, f".{name}{PREVIOUS_SUFFIX}"), 0) for size, at, name in places)


def _second_opinion(found: Inspection, member: Member, are_single_files: bool) -> Inspection:
    """For a save that has less than the others of its series. Contents overrule that where they can vouch for it."""
    if member.files[0].path == member.path and os.path.isdir(member.path):
        return Inspection("broken", "it holds no model")
    if (found.layout and found.layout.is_folder and found.layout.marks_its_end) or (
        are_single_files and found.is_checked
    ):
        return found
    reason = "it is smaller than the others" if are_single_files else "it has less in it than the others"
    return Inspection("broken", reason, found.layout, is_proven=False)


def _is_rolling(shelf: Shelf) -> bool:
    """Whether its one name is of the kind that a run overwrites as it goes, like `last.ckpt`."""
    name = read_name(os.path.basename(shelf.saves[0].path))
    if name.words & {"best", "final"}:
        return False
    return bool(name.words & (words.CHOSEN | words.CHECKPOINT) or (shelf.layout and shelf.layout.is_folder))


def _shows_state(shelf: Shelf) -> bool:
    name = read_name(os.path.basename(shelf.saves[0].path))
    return bool(shelf.layout or name.words & (words.STATE | words.CHOSEN) or name.suffix in words.CHECKPOINT_SUFFIXES)

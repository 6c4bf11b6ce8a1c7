"""The saves in a folder, each with its state, and which one to resume from."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from elbowroom.checkpoints import Checkpoint, SeenFile, Series, recognise, words
from elbowroom.checkpoints.contents import contents_of
from elbowroom.checkpoints.drift import Drift
from elbowroom.checkpoints.formats import Progress, read_file
from elbowroom.checkpoints.globs import Globs
from elbowroom.checkpoints.inspected import InspectedSeries
from elbowroom.checkpoints.inspection import Inspection, inspect_save
from elbowroom.checkpoints.layouts import UNFINISHED_NAMES, matches
from elbowroom.checkpoints.names import PREVIOUS_SUFFIX, read_name
from elbowroom.checkpoints.signs import in_doubt
from elbowroom.errors import ElbowroomError
from elbowroom.inventory.damage import RecordedDamage
from elbowroom.inventory.walk import Walk, walk
from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.text import is_within

Verifier = Callable[[int], AbstractContextManager[Progress]]  # given how many bytes there are to read

_NO_MODEL = "*.json|*.txt|*.md|*.jinja|*.yaml|.tmp*"  # what a framework writes before the weights


@dataclass(frozen=True)
class Inventory:
    """A folder's saves, and what else takes its room."""

    folder: str  # a real path, like all in here
    given: str  # as the user spelled it
    mount: Mount
    all_series: tuple[InspectedSeries, ...]
    bytes_here: dict[str, int]  # by file of a save; 0 for one that was spilled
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
        """A path by way of the folder as it was given, so that it works from where the user is."""
        if path == self.folder:
            return self.given
        if not is_within(path, self.folder):
            return path
        inner = path[len(self.folder) :].lstrip(os.sep)
        if self.given == os.curdir and not inner.startswith("-"):
            return inner
        return os.path.join(self.given, inner)

    def size_here(self, saves: Iterable[Checkpoint]) -> int:
        return sum(self.bytes_here.get(file.path, 0) for save in saves for file in save.files)

    @cached_property
    def resume_from(self) -> Checkpoint | None:
        """The save to go on from. That is no exported or best model, though one is often the newest file."""
        running = [each for each in self.all_series if each.series.is_numbered or _is_rolling(each)]
        running = [each for each in running if each.series.is_certain or _shows_state(each)] or running
        others = [each for each in self.all_series if not each.series.pattern.endswith(".safetensors")]
        newest = [each.newest for each in running or others if each.newest]
        return max(newest, key=lambda save: (save.written_at, save.step), default=None)


def take_inventory(given: str, globs: Sequence[str] = (), verifier: Verifier | None = None) -> Inventory:
    """Walks a folder and inspects its saves. It only reads."""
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
    saves = [save for series in all_series for save in series.members]
    with verifier(sum(save.size_bytes for save in saves)) if verifier else nullcontext() as progress:
        found = {save.path: _inspect(save, walked, progress, damage) for save in saves}
    inspected = tuple(
        InspectedSeries(series, lambda save: found[save.path], links)
        for series, links in zip(all_series, _links_into(all_series, walked.links), strict=True)
    )
    rest = Counter(walked.bytes_under)
    for file in (file for save in saves for file in save.files):
        rest[file.path[len(top) :].lstrip(os.sep).partition(os.sep)[0]] -= walked.bytes_here.get(file.path, 0)
    others = tuple((os.path.join(top, name), size) for name, size in rest.most_common() if size > 0)
    spelled = given.rstrip(os.sep) or os.sep
    large_files, unreadable = tuple(walked.large_files), tuple(walked.unreadable)
    return Inventory(top, spelled, mount, inspected, walked.bytes_here, others, large_files, walked.ours, unreadable)


def _links_into(all_series: list[Series], links: dict[str, str]) -> list[list[str]]:
    owners = {root: at for at, series in enumerate(all_series) for save in series.members for root in save.roots}
    found: list[list[str]] = [[] for _ in all_series]
    for link, target in links.items():
        for root in owners.keys() & _upwards(target):
            found[owners[root]].append(link)
    return found


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.sep


def _recognise(files: list[SeenFile], named: Globs, homes: tuple[str, ...]) -> list[Series]:
    """The series among the files. Where names leave a doubt, the contents of the first saves may settle it."""
    found = recognise(files, named=named, homes=homes)
    seen = {file.path: contents_of(read_file(file.path).pickled) for save in in_doubt(found) for file in save.files}
    if any(map(any, seen.values())):
        files = [file._replace(contents=seen.get(file.path, file.contents)) for file in files]
        found = recognise(files, named=named, homes=homes)
    return [Drift().settled(series) for series in found]


def _with_stubs(all_series: list[Series], walked: Walk) -> list[Series]:
    """Adds the folders in which a save died before it held a model, since a trainer may still pick them."""
    roots = {root for series in all_series for member in series.members for root in member.roots}
    holders = {folder for root in roots for folder in _upwards(root)}
    by_kin = {_kin(series.members[0].path): at for at, series in enumerate(all_series) if series.is_numbered}
    stubs: dict[int, list[Checkpoint]] = {}
    for folder in sorted(walked.numbered_folders):
        name = read_name(_finished_name(folder))
        is_expected = _kin(folder) in by_kin or name.words & words.CHECKPOINT or is_unfinished(folder)
        if folder in holders or not name.step or not is_expected or not roots.isdisjoint(_upwards(folder)):
            continue
        files = _stub_files(folder)
        # `step_700/` with only a JSON file may be an evaluation between two saves.
        if len(files) == 1 or (files and (name.words & words.CHECKPOINT or is_unfinished(folder))):
            member = Checkpoint((folder,), files, name.step, is_whole=False)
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


def is_unfinished(path: str) -> bool:
    return matches(UNFINISHED_NAMES, os.path.basename(path))


def _finished_name(path: str) -> str:
    name = os.path.basename(path)
    return name.removeprefix("tmp-").partition(".orbax-checkpoint-tmp")[0] if is_unfinished(path) else name


def _stub_files(folder: str) -> tuple[SeenFile, ...]:
    """The files of a dead save. None if it holds what may be a model in an unknown format, or cannot be read."""
    try:
        files = [SeenFile(folder, 0, os.stat(folder).st_mtime)]
        if is_unfinished(folder):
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


def _inspect(save: Checkpoint, walked: Walk, verify: Progress | None, damage: RecordedDamage | None) -> Inspection:
    found = inspect_save(save.roots, verify=verify)
    if found.state == "unknown" and found.may_resume and _is_short_of_previous(save, walked):
        reason = "it is smaller than before an overwrite that was not seen to finish"
        return Inspection("unknown", reason, found.layout, is_suspect=True)
    lost = damage.among(file.path for file in save.files) if damage and found.state != "broken" else None
    if not lost:
        return found
    name = os.path.basename(lost["path"])
    if lost["certain"]:
        return Inspection("broken", f"{name} lost data as it was written", found.layout)
    return Inspection("unknown", f"{name} may have lost data as it was written", found.layout, is_suspect=True)


def _is_short_of_previous(member: Checkpoint, walked: Walk) -> bool:
    places = ((file.size, *os.path.split(file.path)) for file in member.files)
    return any(size < walked.ours.get(os.path.join(at, f".{name}{PREVIOUS_SUFFIX}"), 0) for size, at, name in places)


def _is_rolling(inspected: InspectedSeries) -> bool:
    """Whether its one name is of the kind that a run overwrites as it goes, like `last.ckpt`."""
    name = read_name(os.path.basename(inspected.saves[0].path))
    if name.words & {"best", "final"}:
        return False
    return bool(name.words & (words.CHOSEN | words.CHECKPOINT) or (inspected.layout and inspected.layout.is_folder))


def _shows_state(inspected: InspectedSeries) -> bool:
    name = read_name(os.path.basename(inspected.saves[0].path))
    return bool(
        inspected.layout or name.words & (words.STATE | words.CHOSEN) or name.suffix in words.CHECKPOINT_SUFFIXES
    )

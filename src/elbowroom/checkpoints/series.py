"""Groups files into series. Pure: it looks at no disk."""

import math
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from elbowroom.checkpoints import words
from elbowroom.checkpoints.globs import Globs
from elbowroom.checkpoints.layouts import NUMBERED_PIECES, layout_of, matches
from elbowroom.checkpoints.model import Checkpoint, SeenFile, Series
from elbowroom.checkpoints.names import Name, may_hold_state, read_name, split_suffix
from elbowroom.checkpoints.signs import (
    SHORTEST_STRIDE,
    are_checkpoints,
    are_named_by_step,
    count_time,
    has_layout,
    may_be_successive,
)
from elbowroom.checkpoints.wholeness import Draft, judge

_NOT_THE_JOBS = frozenset({".cache", "site-packages", "dist-packages", "__pycache__", ".git"})
_CACHED_TENSOR = re.compile(r"(?<![a-z])(?<!consumed_)(?:embed|embedding|feat|feature|batch|sample)s?(?![a-z])")

_Placed = tuple[str, SeenFile]  # the path of the file or folder that is the save, and a file of it


def may_be_checkpoint(path: str) -> bool:
    """False for a file that `recognise` would ignore whatever else it is given, unless the user has named it."""
    folder, _, name = path.rpartition(os.sep)
    steps = _step_folders(folder)
    return steps is not None and (bool(steps) or _may_be_piece(name))


def recognise(
    files: Iterable[SeenFile],
    *,
    settled_before: float = math.inf,
    named: Globs | None = None,
    homes: Collection[str] = (),
) -> list[Series]:
    """The series among `files`. A save that was last written after `settled_before` may still gain files.

    What `named` matches in one folder is one series. `homes` are the job's own folder and the mount points.
    """
    found: list[Series] = []
    if named and named.patterns:
        placed = [(named.save_holding(file.path), file) for file in files]
        files = [file for root, file in placed if not root]
        found += _named_series([(root, file) for root, file in placed if root], named, settled_before)
    for folder, drafts in _grouped(files):
        if not _are_items(drafts):
            found.append(_series(folder, drafts, settled_before, homes))
    return sorted(found, key=lambda series: series.pattern)


def _grouped(files: Iterable[SeenFile]) -> Iterator[tuple[str, list[Draft]]]:
    """The saves whose names differ only in their numbers, oldest first, with the folder that they are in."""
    grouped: dict[tuple[str, str, bool], dict[tuple[object, ...], Draft]] = {}
    for root, file in _place(files):
        parent, _, base = root.rpartition(os.sep)
        name, is_folder = read_name(base), root != file.path
        parent_key, parent_part = _without_ranks(parent)
        drafts = grouped.setdefault((parent_key, name.key, is_folder), {})
        draft = drafts.get((name.step, name.metrics)) or Draft(name.step, is_folder)
        drafts[name.step, name.metrics] = draft
        draft.add(root, name, file, "/".join([parent_part, name.part, *_inner_part(root, file, name.step)]))
    for (parent, _, _), by_step in grouped.items():
        yield parent, sorted(by_step.values(), key=lambda draft: (draft.step, draft.written_at))


def _series(folder: str, drafts: list[Draft], settled_before: float, homes: Collection[str]) -> Series:
    members = _members(drafts, settled_before)
    name = drafts[0].roots[members[0].path]
    are_saves = _look_like_saves(folder, drafts, homes)
    is_certain = are_saves and (count_time(drafts) or are_named_by_step(drafts))
    pattern, needs_weights = folder + os.sep + name.pattern, are_saves and not is_certain
    return Series(pattern, members, is_certain, is_ranked=bool(name.metrics), needs_weights=needs_weights)


def _named_series(placed: list[_Placed], named: Globs, settled_before: float) -> Iterator[Series]:
    """The series that `--checkpoints` names, one to a folder.

    Matches with the same numbers are one save. Saves go by time, since a later run may have begun again at 0.
    """
    grouped: dict[str, dict[tuple[int, ...], list[_Placed]]] = {}
    for root, file in placed:
        parent, _, base = root.rpartition(os.sep)
        name = read_name(base)
        step = name.numbers or (zlib.crc32(os.fsencode(name.key)),)  # every save needs a number to be known by
        grouped.setdefault(parent, {}).setdefault(step, []).append((root, file))
    for parent, by_step in grouped.items():
        has_pieces = any(len({root for root, _ in pieces}) > 1 for pieces in by_step.values())
        drafts = []
        for step, pieces in by_step.items():
            drafts.append(draft := Draft(step, any(root != file.path for root, file in pieces)))
            for root, file in pieces:
                name = read_name(os.path.basename(root))
                draft.add(root, name, file, "/".join([name.part * has_pieces, *_inner_part(root, file, step)]))
        drafts.sort(key=lambda draft: (draft.written_at, draft.step))
        members = _members(drafts, settled_before)
        pattern = min(os.path.basename(named.pattern_of(member.path) or "") for member in members)
        scores = {name.scores for draft in drafts for name in draft.roots.values()}
        yield Series(parent + os.sep + pattern, members, is_certain=True, is_ranked=len(scores) > 1, is_named=True)


def newest_whole(all_series: Iterable[Series]) -> Checkpoint | None:
    """The save to resume from. One numbered file under an unknown name is too little to go by."""
    members = [
        member
        for series in all_series
        if len(series.members) > 1 or _names_state(series.members[0])
        for member in series.members
        if member.is_whole
    ]
    return max(members, key=lambda member: (member.written_at, member.step), default=None)


def _names_state(member: Checkpoint) -> bool:
    return member.path != member.files[0].path or read_name(os.path.basename(member.path)).says_state


@lru_cache(maxsize=16384)
def _step_folders(folder: str) -> tuple[str, ...] | None:
    """The folders on this path that are numbered like saves, outermost first. None where no checkpoint can be."""
    parent, _, base = folder.rpartition(os.sep)
    if not base:
        return ()
    outer = _step_folders(parent)
    name = read_name(base)
    if outer is None or base in _NOT_THE_JOBS:
        return None
    if name.words & words.UNFINISHED and name.words & words.CHECKPOINT and any(map(str.isdecimal, base)):
        return None  # it gets its real name once it is whole
    is_step = name.counts_time or (name.counts_saves and (base.isdecimal() or bool(name.words & words.STATE)))
    return (*outer, folder) if is_step and not name.is_data else outer


def _is_state_file(file_name: str) -> bool:
    if not may_hold_state(file_name) or _CACHED_TENSOR.search(file_name):
        return False  # the commonest names of cached tensors, of which there may be thousands
    name = read_name(file_name)
    if name.is_data or name.words & words.UNFINISHED:
        return False
    return name.says_state or (name.suffix in words.TENSOR_SUFFIXES and bool(name.step or name.words & words.CHOSEN))


def _may_be_piece(file_name: str) -> bool:
    return file_name == ".metadata" or file_name.startswith("random_states_") or _is_state_file(file_name)


def _place(files: Iterable[SeenFile]) -> Iterator[_Placed]:
    """Puts each file into the outermost numbered folder that is one save, or else by its own name."""
    by_folder = _by_step_folder(files, depth=0)
    loose = by_folder.pop("", [])
    pending = [(folder, inside, 1) for folder, inside in by_folder.items()]
    while pending:
        folder, inside, depth = pending.pop()
        if _is_one_save(folder, inside):
            yield from ((folder, file) for file in inside)
        else:
            deeper = _by_step_folder(inside, depth)
            loose += deeper.pop("", [])
            pending += [(inner, its_files, depth + 1) for inner, its_files in deeper.items()]
    yield from _place_loose([file for file in loose if _may_be_piece(os.path.basename(file.path))])


def _by_step_folder(files: Iterable[SeenFile], depth: int) -> dict[str, list[SeenFile]]:
    """Groups files by the numbered folder at this depth of their paths. Those with none go under an empty name."""
    groups: dict[str, list[SeenFile]] = {}
    for file in files:
        folders = _step_folders(file.path.rpartition(os.sep)[0])
        if folders is not None:
            groups.setdefault(folders[depth] if depth < len(folders) else "", []).append(file)
    return groups


def _place_loose(files: list[SeenFile]) -> Iterator[_Placed]:
    """Places the files outside numbered saves. A framework's folder, such as `last/`, is one save under any name."""
    bases: dict[str, set[str]] = {}
    for file in files:
        folder, _, base = file.path.rpartition(os.sep)
        bases.setdefault(folder, set()).add(base)
    saves = {folder for folder, inside in bases.items() if layout_of(os.path.basename(folder), inside)}
    for file in files:
        folder, _, base = file.path.rpartition(os.sep)
        if folder in saves and not read_name(base).counts_time and not read_name(base).words & words.CHOSEN:
            yield folder, file
        elif _is_state_file(base):
            yield file.path, file


def _is_one_save(folder: str, files: list[SeenFile]) -> bool:
    """Whether a folder is a save, not a folder of results or one with a series in it, like `iter_2/checkpoint-500/`."""
    name = read_name(os.path.basename(folder))
    paths = {file.path[len(folder) + 1 :] for file in files}
    bases = {path.rpartition(os.sep)[2] for path in paths}
    is_orbax = bool(bases & words.ORBAX_FILES)
    if not name.words and not is_orbax:
        return False  # `3/model.pt` may as well be a seed or a fold
    says_checkpoint = bool(name.words & words.CHECKPOINT or name.suffix in words.CHECKPOINT_SUFFIXES)
    if others := _numbered_otherwise(paths, name.step):
        own_files = {path for path in paths if os.sep not in path}
        if layout_of(os.path.basename(folder), own_files):
            return True
        return _are_its_pieces(others, own_files, says_checkpoint=says_checkpoint)
    file_names = [read_name(base) for base in bases if may_hold_state(base)]
    if is_orbax or any(other.says_state for other in file_names):
        return True
    is_only_begun = all(base.startswith(".tmp") for base in bases)
    return says_checkpoint and (is_only_begun or any(not other.is_data for other in file_names))


def _are_its_pieces(others: set[tuple[Name, bool]], own_files: set[str], *, says_checkpoint: bool) -> bool:
    """Whether what bears other numbers inside a folder belongs to the folder's own save."""
    if says_checkpoint and [is_folder for _, is_folder in others] == [True]:
        return True  # `checkpoint-800/global_step799/`
    names = [read_name(base) for base in own_files if may_hold_state(base)]
    has_own_state = any(name.says_state and not name.step and not name.words & words.CHOSEN for name in names)
    may_be_saves = any(is_folder or other.counts_time for other, is_folder in others)
    return has_own_state and (says_checkpoint or not may_be_saves)


def _numbered_otherwise(inner_paths: set[str], step: tuple[int, ...]) -> set[tuple[Name, bool]]:
    """What is named like a save of another step, within a folder, and whether each is a folder itself."""
    found = (each for path in inner_paths for each in _named_like_saves(path))
    return {(name, is_folder) for name, is_folder in found if not set(name.step) <= set(step)}


@lru_cache(maxsize=1024)  # every save of a series has the same paths in it
def _named_like_saves(inner_path: str) -> list[tuple[Name, bool]]:
    folder, _, base = inner_path.rpartition(os.sep)
    names = [(read_name(os.path.basename(inner)), True) for inner in _step_folders(os.sep + folder) or ()]
    if may_hold_state(base):
        names.append((read_name(base), False))
    return [(name, is_folder) for name, is_folder in names if name.counts_time or name.words & words.CHECKPOINT]


@lru_cache(maxsize=1024)
def _without_ranks(folder: str) -> tuple[str, str]:
    """`out/rank_3` gives `out/rank_*` and `rank_3`: the folders of all ranks hold one series."""
    parent, separator, base = folder.rpartition(os.sep)
    name = read_name(base)
    is_rank = name.has_ranks and not name.step and "rank" in name.words and name.words <= words.RANK | words.FILLER
    return (parent + separator + name.pattern, base) if is_rank else (folder, "")


def _inner_part(root: str, file: SeenFile, step: tuple[int, ...]) -> list[str]:
    """Its path within the save, spelled so that it is the same in every save."""
    *folders, base = file.path[len(root) :].split(os.sep)
    plain = [read_name(piece).part if read_name(piece).counts_time else piece for piece in folders[1:]]
    return [_without_step(piece, step) for piece in (*plain, base)] if base else []


def _without_step(piece: str, step: tuple[int, ...]) -> str:
    """A name within a save, without the save's own number: DeepSpeed puts `global_step500/` in `checkpoint-500/`."""
    for number in step:
        if str(number) in piece and _repeats(piece, step):
            return read_name(piece).part
    return piece


def _repeats(piece: str, step: tuple[int, ...]) -> bool:
    if matches(NUMBERED_PIECES, piece):
        return False
    name = read_name(piece)
    return (name.counts_time or bool(name.words & words.CHECKPOINT)) and set(name.step) <= set(step)


def _are_items(drafts: list[Draft]) -> bool:
    """Whether these are data, like `17.pt` and `graph_17.pt`, whose numbers do not advance like a step counter's."""
    name = next(iter(drafts[0].roots.values()))
    if drafts[0].is_folder or not name.step or name.counts_time or (name.says_state and name.words):
        return False
    strides = {new.step[-1] - old.step[-1] for old, new in pairwise(drafts)}
    return not strides or min(strides) < SHORTEST_STRIDE or len(strides) > 2


def _members(drafts: list[Draft], settled_before: float) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint(tuple(sorted(draft.roots)), tuple(sorted(draft.files)), draft.step, is_whole)
        for draft, is_whole in zip(drafts, judge(drafts, settled_before), strict=True)
    )


def _look_like_saves(parent: str, drafts: list[Draft], homes: Collection[str]) -> bool:
    if drafts[0].is_folder and any(map(_is_more_than_a_save, drafts)):
        return False
    return may_be_successive(parent, drafts) and are_checkpoints(parent, drafts, homes)


def _is_more_than_a_save(draft: Draft) -> bool:
    if not any(name.words for name in draft.roots.values()) and not draft.file_names & words.ORBAX_FILES:
        return True
    others = _numbered_otherwise(draft.inner_paths, draft.step)
    inner_saves = {name.step for name, is_folder in others if is_folder or name.counts_time}
    return len(inner_saves) > 1 or (bool(others) and not has_layout(draft)) or _holds_results(draft)


def _holds_results(draft: Draft) -> bool:
    """Whether a folder such as `epoch_3/` has predictions beside its model, which makes it more than a checkpoint."""
    if any(name.words & words.CHECKPOINT for name in draft.roots.values()) or draft.file_names & words.ORBAX_FILES:
        return False
    return any(
        split_suffix(base)[1] in words.RESULT_SUFFIXES or (may_hold_state(base) and read_name(base).is_data)
        for base in draft.file_names
        if not (base == "data.pt" and has_layout(draft))  # where verl's loader had got to
    )

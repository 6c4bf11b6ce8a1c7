"""The evidence that a series holds checkpoints, without which nothing is deleted from it.

It takes two things: that the numbers count the saves of one training, and that the files are a model's state.
`model_epoch3.pt` says both. `model_3.pt` may as well be a shard or one of an ensemble, and `step_100.pt` predictions.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise

from elbowroom.checkpoints import words
from elbowroom.checkpoints.layouts import layout_of
from elbowroom.checkpoints.model import Checkpoint, Series
from elbowroom.checkpoints.names import Name, may_hold_state, read_name
from elbowroom.checkpoints.wholeness import Draft

SHORTEST_STRIDE = 5  # of a step counter, as opposed to an index
_SIMILAR_SIZE = 1.25
_LOOKED_INTO = 4  # saves of a series
_GENERATION = re.compile(r"[a-z]+\.(?:0|[1-9][0-9]*)\.[a-z0-9]+")  # `model.7.pth`, numbered as rotated files are


def may_be_successive(folder: str, drafts: list[Draft]) -> bool:
    """Whether nothing speaks against these being one save after another."""
    names = _names(drafts)
    if not all(name.step and name.counts_saves and not name.words & words.CHOSEN for name in names):
        return False
    if any(old.step == new.step or _began_at(old) > _began_at(new) for old, new in pairwise(drafts)):
        return False  # the numbers do not follow time
    if count_time(drafts) or _self_numbered(drafts):
        return True
    if not drafts[0].is_folder and _may_be_pieces(folder, drafts):
        return False
    says_checkpoint = _say_checkpoint(drafts)
    if _advance_evenly(drafts):
        return says_checkpoint or _are_of_one_size(drafts)
    is_generation = all(_GENERATION.fullmatch(os.path.basename(root)) for draft in drafts for root in draft.roots)
    has_optimizer = any(name.words & words.OPTIMIZER for name in names) and len(drafts[0].roots) > 1
    return says_checkpoint or ((is_generation or has_optimizer) and _are_of_one_size(drafts))


def count_time(drafts: list[Draft]) -> bool:
    """Whether the names, the counters in the files or a framework's layout say that the numbers count saves."""
    names = _names(drafts)
    if all(name.counts_time or name.metrics for name in names):
        return True
    numbers = _self_numbered(drafts)
    if len(numbers) > 2 or (numbers and numbers[1] - numbers[0] >= SHORTEST_STRIDE):
        return True  # the best epochs of two folds are often 1 and 2 by chance
    is_frameworks_name = _say_checkpoint(drafts) or not names[0].words
    return drafts[0].is_folder and is_frameworks_name and any(map(has_layout, drafts))


def are_named_by_step(drafts: list[Draft]) -> bool:
    """Whether they are named like `checkpoint-500`, `checkpoint-1000`, and no counter in the files could say more."""
    has_counters = any(file.contents.counters for draft in drafts for file in draft.files)
    return _say_checkpoint(drafts) and not has_counters and _advance_evenly(drafts)


def are_checkpoints(folder: str, drafts: list[Draft], homes: Collection[str]) -> bool:
    """Whether the files are a model's state.

    `homes` are folders whose names say nothing of what is in them: where the job runs, and mount points.
    """
    names = _names(drafts)
    if not drafts[0].is_folder and not _may_be_state_files(drafts):
        return False
    are_checkpoint_folders = _say_checkpoint(drafts) and drafts[0].is_folder
    place = _place(folder, homes)
    if place and _is_for_results(place):  # `predictions/checkpoint-500/` is only named after one
        return are_checkpoint_folders and _hold_state(drafts)
    if are_checkpoint_folders:
        return True
    may_count_models = not all(name.counts_time for name in names) and not _advance_evenly(drafts)
    if may_count_models and _is_among_several(folder, homes):
        return False
    if _say_checkpoint(drafts) or all(map(_says_model, names)) or _hold_state(drafts):
        return True
    holds_data = any(file.contents.holds_data for draft in drafts for file in draft.files)
    return not holds_data and (place is None or _suits_saves(place))


def _may_be_state_files(drafts: list[Draft]) -> bool:
    """Whether their names say so, or else their contents: `resampler_epoch3.pt` is whatever it holds."""
    names = _names(drafts)
    if all(name.says_state and name.words for name in names):
        return True
    holds_state = any(file.contents.holds_state for draft in drafts for file in draft.files)
    return holds_state and all(name.counts_time for name in names)


def _suits_saves(place: Name) -> bool:
    """Whether a folder is named for saves, or for nothing in particular. `outputs/step_100.pt` may be just that."""
    neutral = (words.PLACES - words.DATA) | words.RUNS
    return bool(place.words & (words.STATE | words.SAVES)) or place.words <= neutral


def in_doubt(all_series: Iterable[Series]) -> Iterator[Checkpoint]:
    """The oldest saves of each series whose contents could tip the balance, either way."""
    for series in all_series:
        if series.is_numbered and not series.is_named:
            oldest = series.members[0]
            is_bare = oldest.path == oldest.files[0].path and not _says_model(read_name(os.path.basename(oldest.path)))
            if is_bare or not series.is_certain:
                yield from series.members[:_LOOKED_INTO]


def has_layout(draft: Draft) -> bool:
    root = next(iter(draft.roots))
    return layout_of(os.path.basename(root), draft.inner_paths if draft.is_folder else None) is not None


def _names(drafts: list[Draft]) -> list[Name]:
    return [name for draft in drafts for name in draft.roots.values()]


def _say_checkpoint(drafts: list[Draft]) -> bool:
    return all(name.words & words.CHECKPOINT for name in _names(drafts))


def _began_at(draft: Draft) -> float:
    return min(file.written_at for file in draft.files)


def _self_numbered(drafts: list[Draft]) -> list[int]:
    """The numbers of those that record an epoch or step, if for each that is its own number, or next to it.

    Shards record one and the same.
    """
    counters = [{number for file in draft.files for number in file.contents.counters} for draft in drafts]
    known = [(draft.step[0], own) for draft, own in zip(drafts, counters, strict=True) if own]
    are_own = any(
        all(
            old + offset in old_counters - new_counters and new + offset in new_counters - old_counters
            for (old, old_counters), (new, new_counters) in pairwise(known)
        )
        for offset in (-1, 0, 1)
    )
    return [number for number, _ in known] if are_own and len(known) > 1 else []


def _may_be_pieces(folder: str, drafts: list[Draft]) -> bool:
    """Whether the files lie in the folder of one step, or each came from a process of its own, as from ranks."""
    around = read_name(os.path.basename(folder))
    if around.counts_time or (around.step and "checkpoint" in around.words):
        return True
    count_by_one = any(new.step[-1] - old.step[-1] < 2 for old, new in pairwise(drafts))
    writers = [{file.writer for file in draft.files} - {0} for draft in drafts]
    has_own_writers = all(writers) and sum(map(len, writers)) == len(set().union(*writers))
    # Two numbers are an epoch and its updates, unless the second counts by one.
    return count_by_one and (has_own_writers or len(drafts[0].step) > 1)


def _are_of_one_size(drafts: list[Draft]) -> bool:
    """Whether the sizes are alike. `model_128.pt` and `model_256.pt` may be models of different widths."""
    sizes = [draft.size_bytes for draft in drafts[:-1] if draft.is_finished]
    sizes += [drafts[-1].size_bytes] if sizes and drafts[-1].size_bytes > sizes[-1] else []
    return all(max(pair) <= min(pair) * _SIMILAR_SIZE for pair in pairwise(sizes))


def _says_model(name: Name) -> bool:
    return bool(name.words & (words.STATE | words.ARCHITECTURE)) or name.suffix in words.CHECKPOINT_SUFFIXES


def _hold_state(drafts: list[Draft]) -> bool:
    """Whether any one of them shows a model's state, since the newest may be only begun."""
    return any(
        any(file.contents.holds_state for file in draft.files)
        or any(may_hold_state(base) and _says_model(read_name(base)) for base in draft.file_names)
        or has_layout(draft)
        for draft in drafts
    )


def _advance_evenly(drafts: list[Draft]) -> bool:
    strides = [new.step[-1] - old.step[-1] for old, new in pairwise(drafts)]
    if not strides or (stride := min(strides)) < SHORTEST_STRIDE:
        return False
    regular = [draft.step[-1] for draft in drafts[:-1]]  # the last save of a run comes when it ends
    return any(regular) and all(number % stride == 0 for number in regular)


def _place(folder: str, homes: Collection[str]) -> Name | None:
    """The nearest folder whose name says anything, which `run3` and `rank_0` do not."""
    while folder.strip(os.sep) and folder not in homes:
        folder, _, base = folder.rpartition(os.sep)
        name = read_name(base)
        telling = frozenset(word for word in name.words if len(word) > 1 or not word.isascii())
        if telling - words.RUNS:
            return name._replace(words=telling)
    name = read_name(os.path.basename(folder))
    return name if _is_for_results(name) else None


def _is_among_several(folder: str, homes: Collection[str]) -> bool:
    """Whether a number may count models here, as in `ensemble/checkpoints/` but not in `ensemble/member_2/`."""
    while folder.strip(os.sep) and folder not in homes:
        folder, _, base = folder.rpartition(os.sep)
        if read_name(base).words & words.SEVERAL_MODELS:
            return True
        if any(map(str.isdecimal, base)):
            break
    return False


def _is_for_results(place: Name) -> bool:
    """Whether a folder is like `val_predictions` or `ensemble`, unlike `outputs`, `image_classifier` or `batch_32`."""
    if place.words & words.SEVERAL_MODELS:
        return True
    return place.last_word in words.DATA - words.PLACES and not place.words & (words.STATE | words.SAVES)

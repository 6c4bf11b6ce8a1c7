"""Decides which saves of a series are whole."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from elbowroom.checkpoints.model import SeenFile
from elbowroom.checkpoints.names import Name

_SHARD = re.compile(r"\d+-of-(\d+)")
_HASH = re.compile(r"[0-9a-f]{16,}|(?<=tfevents)\..*")
_END_MARKS = frozenset({"trainer_state.json", ".metadata", "commit_success.txt"})
SAME_SIZE = 0.98
_SAME_SIZE_IF_DOUBTFUL = 0.9999  # names and counters inside a checkpoint move its size by a few bytes


@dataclass
class Draft:
    """A member while its files are being gathered."""

    step: tuple[int, ...]
    is_folder: bool
    roots: dict[str, Name] = field(default_factory=dict)
    files: list[SeenFile] = field(default_factory=list)
    parts: set[str] = field(default_factory=set)  # its files, named so that they compare equal between members
    size_bytes: int = 0
    written_at: float = 0.0

    def add(self, root: str, name: Name, file: SeenFile, part: str) -> None:
        self.roots[root] = name
        self.files.append(file)
        self.parts.add(_without_hashes(part) if self.is_folder else part)
        self.size_bytes += file.size
        self.written_at = max(self.written_at, file.written_at)

    @property
    def is_finished(self) -> bool:
        return all(file.is_finished for file in self.files)

    @property
    def file_names(self) -> set[str]:
        return {part.rpartition("/")[2] for part in self.parts}

    @property
    def inner_paths(self) -> set[str]:
        starts = [root + "/" for root in self.roots]
        return {file.path[len(start) :] for file in self.files for start in starts if file.path.startswith(start)}


@lru_cache(maxsize=1024)  # every save of a series has the same parts
def _without_hashes(part: str) -> str:
    return _HASH.sub("*", part)


def judge(drafts: list[Draft], settled_before: float) -> list[bool]:
    """Whether each of a series' members, oldest first, is whole."""
    counts = Counter(part for draft in drafts for part in draft.parts)
    usual = {part for part, count in counts.items() if count * 2 > len(drafts) - 1}
    if len(drafts) == 2 and not drafts[1].is_finished:
        usual &= drafts[0].parts  # the temporary files of a save under way are not missing from the other
    verdicts: list[bool] = []
    reference: Draft | None = None
    for draft, later in zip(drafts, [*drafts[1:], None], strict=True):
        has_its_parts = draft.parts >= usual and not _lacks_its_end(draft)
        is_over = draft.is_finished and (later is not None or _is_last_one_over(draft, reference, settled_before))
        is_whole = has_its_parts and is_over and draft.size_bytes > 0 and _is_full_size(draft, reference, later)
        verdicts.append(is_whole)
        reference = draft if is_whole else reference
    return verdicts


def _lacks_its_end(draft: Draft) -> bool:
    names = draft.file_names
    if draft.is_folder and draft.step and "training_args.bin" in names and "trainer_state.json" not in names:
        return True  # the Hugging Face Trainer writes it last
    if any(name.endswith(".distcp") for name in names) and ".metadata" not in names:
        return True
    shards = Counter(
        (_SHARD.sub("", part), int(match[1]))
        for part in draft.parts
        if "-of-" in part and (match := _SHARD.search(part))
    )
    return any(count < total for (_, total), count in shards.items())


def _is_full_size(draft: Draft, earlier: Draft | None, later: Draft | None) -> bool:
    """Whether a save is large enough. One that is smaller than the last counts only if the next is as small."""
    share = _SAME_SIZE_IF_DOUBTFUL if any(file.is_doubtful for file in draft.files) else SAME_SIZE
    if earlier and draft.size_bytes >= earlier.size_bytes * share:
        return True
    if later and later.is_finished:
        is_first_and_sound = not earlier and share == SAME_SIZE  # an optimizer's state comes with the second save
        return draft.size_bytes >= later.size_bytes * (0.25 if is_first_and_sound else share)
    return not earlier and (share == SAME_SIZE or (later is not None and draft.size_bytes >= later.size_bytes))


def _is_last_one_over(draft: Draft, earlier: Draft | None, settled_before: float) -> bool:
    """Whether the newest save will gain no more files. One of several files may be between two of them."""
    if draft.written_at < settled_before:
        return True
    if earlier:
        return draft.parts >= earlier.parts
    has_pieces = draft.is_folder or any(name.has_ranks for name in draft.roots.values())
    return not has_pieces or bool(draft.file_names & _END_MARKS)

"""What recognition takes and gives."""

import os
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from elbowroom.checkpoints.names import read_name


class Contents(NamedTuple):
    """What the keys in a file's pickle say of it."""

    holds_state: bool = False  # a model's or an optimizer's
    holds_data: bool = False  # it is a torch file in which nothing is named as in a model
    counters: frozenset[int] = frozenset()  # the epochs and steps that it records


class SeenFile(NamedTuple):
    """A file that may belong to a save."""

    path: str
    size: int
    written_at: float = 0.0  # Unix time of its last change
    is_finished: bool = True  # closed, and no write to it has failed
    is_doubtful: bool = False  # closed, but perhaps because its writer died; only a sibling's size can vouch for it
    writer: int = 0  # a process id, where known
    contents: Contents = Contents()  # where they were looked at


@dataclass(frozen=True)
class Checkpoint:
    """One save: a file, a folder, or the per-rank files or folders of one step."""

    roots: tuple[str, ...]  # those files or folders
    files: tuple[SeenFile, ...]  # only those given to `recognise`; a folder may hold others
    step: tuple[int, ...]  # the numbers in its name; empty for `last.ckpt`
    is_whole: bool  # finished, and it has what its siblings have; only an inspection can prove it

    @property
    def path(self) -> str:
        return self.roots[0]

    @property
    def file_names(self) -> set[str]:
        return {file.path.rpartition(os.sep)[2] for file in self.files}

    @cached_property
    def size_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def written_at(self) -> float:
        return max(file.written_at for file in self.files)

    @property
    def is_the_jobs(self) -> bool:
        """Whether a process of the running job wrote it."""
        return any(file.writer for file in self.files)


@dataclass(frozen=True)
class Series:
    """Saves under numbered names, or under one name (`last.ckpt`), which makes one member and is never certain."""

    pattern: str  # `/data/models/model.*.pth`
    members: tuple[Checkpoint, ...]  # oldest first
    is_certain: bool  # successive states of one training. **Nothing may be deleted from a series without this**
    is_ranked: bool = False  # the names hold a metric, so an old member may be the best one
    is_named: bool = False  # by `--checkpoints`, which makes it certain
    is_ranked_by_job: bool = False  # which has deleted a save while it kept an older one
    needs_weights: bool = False  # the names would suit an ensemble too, so only `Drift` can make it certain

    @property
    def is_numbered(self) -> bool:
        return bool(self.members[0].step)

    @cached_property
    def score_ranges(self) -> list[tuple[float, float]]:
        """The lowest and the highest of each result that the names hold."""
        scores = [read_name(os.path.basename(member.path)).scores for member in self.members]
        columns = [[score for score in column if score is not None] for column in zip_longest(*scores)]
        return [(min(column), max(column)) for column in columns]

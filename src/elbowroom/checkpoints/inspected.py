"""A series together with what the disk says of it: all that `retention` goes by, apart from the caller's situation."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from elbowroom.checkpoints import contents
from elbowroom.checkpoints.formats import read_file
from elbowroom.checkpoints.inspection import Inspection
from elbowroom.checkpoints.layouts import Layout
from elbowroom.checkpoints.model import Checkpoint, Series
from elbowroom.checkpoints.pointers import Pointers, lightning_pickle
from elbowroom.checkpoints.wholeness import SAME_SIZE

_COMPARED_FILES = 8  # of a save


class InspectedSeries:
    """A series whose saves are each read when first asked for, and only once: to open one calls off its deletion."""

    def __init__(self, series: Series, inspect: Callable[[Checkpoint], Inspection], links: Iterable[str] = ()) -> None:
        self.series = series
        self.saves = series.members  # oldest first
        self._inspect = inspect
        self._found: dict[str, Inspection] = {}
        self._hides_best: dict[str, bool] = {}
        self.look_around(links)

    def look_around(self, links: Iterable[str]) -> None:
        """Forgets what pointed to the saves. `links` are the symlinks that are known of, however far away."""
        self._links = list(links)
        self._pointers: Pointers | None = None

    @property
    def pointers(self) -> Pointers:
        self._pointers = self._pointers or Pointers(self.series, self._links, self.newest)
        return self._pointers

    def found(self, save: Checkpoint) -> Inspection:
        if save.path not in self._found:
            found = self._inspect(save)
            is_odd = found.may_resume and not save.is_whole
            self._found[save.path] = self._beside_the_others(save, found) if is_odd else found
        return self._found[save.path]

    def _beside_the_others(self, save: Checkpoint, found: Inspection) -> Inspection:
        """The state of a save that shows no damage itself, but has less than the others of its series."""
        if save.files[0].path == save.path and os.path.isdir(save.path):
            return Inspection("broken", "it holds no model")
        is_one_file = all(len(other.files) == 1 for other in self.saves)
        if is_one_file and found.is_self_contained:
            return found
        reason = "it is smaller than the others" if is_one_file else "it has less in it than the others"
        unknown = replace(found, state="unknown", reason=reason, optimizer_files=())
        if not (found.layout and found.layout.is_folder and found.layout.marks_its_end):
            return replace(unknown, is_suspect=found.state == "unknown" or not is_one_file)
        whole_bytes = next((other.size_bytes for other in reversed(self.saves) if other.is_whole), 0)
        return found if save.size_bytes >= whole_bytes * SAME_SIZE else unknown

    @cached_property
    def newest(self) -> Checkpoint | None:
        """The last one that a job may resume from, which need not be proved whole."""
        return next((save for save in reversed(self.saves) if self.found(save).may_resume), None)

    @cached_property
    def layout(self) -> Layout | None:
        return next(filter(None, (self.found(save).layout for save in reversed(self.saves))), None)

    @cached_property
    def best(self) -> Checkpoint | None:
        """The save that a trainer, a link or a state file calls the best, if just one is called so."""
        if not self.series.is_numbered:
            return None
        source = self.layout.best if self.layout else ""
        named = []
        for save in self.saves:
            pointer = os.path.basename(self.pointers.link_to(save) or self.pointers.file_naming(save) or "")
            if self.is_pickled_as_best(save) or (pointer and pointer == source) or "best" in pointer.lower():
                named.append(save)
        return named[0] if len(named) == 1 else None

    def is_pickled_as_best(self, save: Checkpoint) -> bool:
        return os.path.basename(save.path) == self._pickled_best

    @cached_property
    def _pickled_best(self) -> str | None:
        layout = self.newest and self.found(self.newest).layout
        if not (self.newest and layout and layout.name == "Lightning"):
            return None
        return os.path.basename(os.fsdecode(contents.best_path(lightning_pickle(self.newest.path)) or b""))

    def hides_the_best(self, save: Checkpoint) -> bool:
        if save.path not in self._hides_best:
            is_ckpt = save.path.endswith(".ckpt")
            self._hides_best[save.path] = is_ckpt and contents.hides_the_best(lightning_pickle(save.path))
        return self._hides_best[save.path]

    @cached_property
    def are_parts(self) -> bool:
        """Whether the oldest and the newest hold different tensors, as the parts of one model do."""
        if not self.newest or self.newest is self.saves[0]:
            return False
        old, new = _tensors_of(self.saves[0]), _tensors_of(self.newest)
        return 2 * len(old & new) < min(len(old), len(new))


def _tensors_of(save: Checkpoint) -> set[str]:
    """The names of its model's tensors. A save of many files gives none, as it is no part of another."""
    paths = [file.path for file in save.files if "optim" not in file.path.removeprefix(os.path.dirname(save.path))]
    readings = map(read_file, paths if len(paths) <= _COMPARED_FILES else ())
    return {name for reading in readings for name in reading.tensors or contents.tensor_names(reading.pickled)}

"""Decides which saves `--keep` and `--thin` may delete from. Runs, `room DIR`, notices and forecasts all ask here.

It touches no disk itself: an `InspectedSeries` tells what the saves hold, and a `Situation` who else may want them.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple

from elbowroom.checkpoints.names import PREVIOUS_SUFFIX, is_chosen, read_name

if TYPE_CHECKING:
    from elbowroom.checkpoints.inspected import InspectedSeries
    from elbowroom.checkpoints.model import Checkpoint, Series

Action = Literal["delete", "thin"]
FLAGS: dict[Action, str] = {"delete": "--keep", "thin": "--thin"}
NO_OPTIMIZER = "no file in them is known to hold only optimizer state; --keep N deletes whole saves"

_UNCERTAIN = "nothing shows that these are successive saves of one training; if they are"
_PARTS = "they hold different tensors, as the parts of one model do; if they are saves of one training"


class Cut(NamedTuple):
    """One deletion."""

    action: Action
    inspected: InspectedSeries
    save: Checkpoint
    roots: tuple[str, ...]  # the whole save, or its optimizer state
    staying: tuple[Checkpoint, ...]  # the saves that make it dispensable
    tree: Mapping[str, os.stat_result] = {}  # all that is under the roots, as it was when it was judged


class Spared(NamedTuple):
    """A save or a series that stays, and why."""

    path: str  # of a save, or the pattern of a series
    reason: str


class Situation(ABC):
    """What a caller knows besides the saves' contents. The defaults are those of one who watches no job."""

    @abstractmethod
    def shown(self, path: str) -> str: ...

    @abstractmethod
    def naming(self, pattern: str) -> str:
        """How the user would name a series with `--checkpoints`."""

    @abstractmethod
    def listed(self, cut: Cut) -> Cut:
        """The cut with its tree. Raises OSError."""

    @abstractmethod
    def against_files(self, cut: Cut) -> str | None:
        """Why one of the files must stay, whatever it holds: it is a stranger's, say, or has another name."""

    @abstractmethod
    def may_be_unfinished(self, cut: Cut) -> bool:
        """Whether a job may yet complete a save that is not whole."""

    def blind_spot(self) -> str | None:
        """Why a read or a link may have gone unseen."""
        return None

    def gone_back_to(self, series: Series) -> Sequence[Checkpoint]:
        """The saves that the job has read after a newer one was whole."""
        return ()

    def is_held_best(self, save: Checkpoint) -> bool | None:
        """What the running trainer says, if it says anything."""
        return None


def plan(inspected: InspectedSeries, action: Action, count: int, situation: Situation) -> Iterator[Cut | Spared]:
    """What may go so that the newest `count` stay, and what stays nonetheless. Oldest first, each when asked for."""
    reason = _why_no_use(inspected, action) or against_series(inspected, action, situation)
    if not (reason or inspected.series.is_named) and inspected.are_parts:
        reason = f"{_PARTS}: {situation.naming(inspected.series.pattern)}"
    if reason:
        yield Spared(inspected.series.pattern, reason)
        return
    for cut in surplus(inspected, action, count):
        try:
            cut = situation.listed(cut)
            reason = _against_cut(cut, situation)
        except OSError as error:
            reason = f"it cannot be read ({error.strerror})"
        yield Spared(cut.save.path, reason) if reason else cut


def objection(cut: Cut, situation: Situation) -> str | None:
    """Judges a cut of an earlier plan again."""
    return against_series(cut.inspected, cut.action, situation) or _against_cut(cut, situation)


def surplus(inspected: InspectedSeries, action: Action, count: int) -> Iterator[Cut]:
    """What would go if nobody wanted it: the saves before the newest `count` proved ones, and the proved broken."""
    staying = tuple(islice(_counted(inspected, action), count))
    older_count = inspected.saves.index(staying[-1]) if len(staying) == count else 0
    for save in inspected.saves[:older_count]:
        roots = inspected.found(save).optimizer_files if action == "thin" else save.roots
        if roots:
            yield Cut(action, inspected, save, roots, staying)
    if action == "delete" and staying:
        for save in inspected.saves[older_count:]:
            if inspected.found(save).state == "broken":
                yield Cut(action, inspected, save, save.roots, staying)


def against_pattern(series: Series) -> str | None:
    """What the names alone have against deleting from a series. Where it has a `;`, `--checkpoints` settles it."""
    if not series.is_certain:
        return _UNCERTAIN
    if series.is_ranked_by_job:
        return "the job deletes them out of order, so it seems to keep its best ones, and may need any of them"
    if series.is_ranked and not series.is_named:
        return "the names hold a metric, so an old one may be the best; to spare only the extremes"
    return None


def _counted(inspected: InspectedSeries, action: Action) -> Iterator[Checkpoint]:
    """The saves that count as kept, newest first. For `--keep`, so do thinned ones older than a whole one."""
    has_whole = False
    for save in reversed(inspected.saves):
        state = inspected.found(save).state
        has_whole = has_whole or state == "whole"
        if state == "whole" or (state == "thinned" and action == "delete" and has_whole):
            yield save
    if action == "delete" and all(inspected.found(save).state == "thinned" for save in inspected.saves):
        yield from reversed(inspected.saves)


def _why_no_use(inspected: InspectedSeries, action: Action) -> str | None:
    if not any(_counted(inspected, action)):
        last = inspected.saves[-1]
        return f"none is proved whole ({os.path.basename(last.path)}: {inspected.found(last).reason})"
    if action == "thin" and not any(inspected.found(save).optimizer_files for save in reversed(inspected.saves)):
        return NO_OPTIMIZER
    return None


def against_series(inspected: InspectedSeries, action: Action, situation: Situation) -> str | None:
    """What the names and the job's doings have against deleting from it at all. It opens none of the older saves."""
    series = inspected.series
    if reason := against_pattern(series):
        return f"{reason}: {situation.naming(series.pattern)}" if ";" in reason else reason
    if reason := situation.blind_spot():
        return reason
    # Thinning leaves every model, so it does not matter there that the job loads old ones.
    read = situation.gone_back_to(series) if action == "delete" else ()
    if not all(_why_chosen(inspected, save, situation) for save in read):
        return "the job has read them back"
    return None


def _against_cut(cut: Cut, situation: Situation) -> str | None:
    inspected, save, series = cut.inspected, cut.save, cut.inspected.series
    if reason := _why_chosen(inspected, save, situation):
        return reason
    if save in situation.gone_back_to(series):
        return "the job has read it back"
    if series.is_ranked and _has_extreme_score(series, save):
        return "its name holds the lowest or the highest result"
    if situation.is_held_best(save) is None and inspected.hides_the_best(save):
        return "Lightning saved only its weights, so nothing tells whether it is the best"
    if series.is_named and _may_be_the_latest(cut):
        return "it has the highest number"
    if not inspected.found(save).is_sound and situation.may_be_unfinished(cut):
        return f"it is not whole ({inspected.found(save).reason}), but a job may still be writing it"
    for path in cut.tree:
        if path.endswith(PREVIOUS_SUFFIX):
            return f"it holds {os.path.basename(path)}, which may be the only whole version of that file"
    return situation.against_files(cut)


def _why_chosen(inspected: InspectedSeries, save: Checkpoint, situation: Situation) -> str | None:
    if link := inspected.pointers.link_to(save):
        return f"{situation.shown(link)} links to it"
    if situation.is_held_best(save) or inspected.is_pickled_as_best(save):
        return "the trainer holds it to be the best"
    if _is_named_as_chosen(inspected.series, save):
        return "it is named as the best, last or final one"
    pointer = inspected.pointers.file_naming(save)
    if not pointer or (pointer.startswith(save.path + os.sep) and inspected.found(save).state == "broken"):
        return None
    return f"{situation.shown(pointer)} points to it"


def _is_named_as_chosen(series: Series, save: Checkpoint) -> bool:
    """Whether its own name, its folder's or a file's in it says best, last or final."""
    parent = os.path.basename(os.path.dirname(save.path)).lower()
    if parent.startswith("best") or parent in ("last", "latest", "final"):
        return True
    if any(is_chosen(os.path.basename(root)) for root in save.roots):
        return True
    # A file that a later save holds too, such as DeepSpeed's `latest`, singles out none, unless it says `best`.
    marks = filter(is_chosen, save.file_names)
    return any("best" in name.lower() or not _is_in_a_later_save(series, save, name) for name in marks)


def _is_in_a_later_save(series: Series, save: Checkpoint, file_name: str) -> bool:
    later = takewhile(lambda other: other.roots != save.roots, reversed(series.members))
    return any(file_name in other.file_names for other in later)


def _has_extreme_score(series: Series, save: Checkpoint) -> bool:
    """Whether it is the lowest or the highest by any metric in its name: nothing says whether more is better."""
    ranges = zip(read_name(os.path.basename(save.path)).scores, series.score_ranges, strict=False)
    return any(lowest < highest and score in (lowest, highest) for score, (lowest, highest) in ranges)


def _may_be_the_latest(cut: Cut) -> bool:
    """Whether no whole save has a higher number. Times order a named series, but copying a folder shuffles them."""
    inspected, save = cut.inspected, cut.save
    if any(other.is_the_jobs for other in cut.staying):  # the job's own saves are surely later
        return False
    if inspected.found(save).state == "broken" or not _has_number(save):
        return False
    higher = (other for other in inspected.saves if other.step > save.step and _has_number(other))
    return not any(inspected.found(other).state == "whole" for other in higher)


def _has_number(save: Checkpoint) -> bool:
    return bool(read_name(os.path.basename(save.path)).numbers)

"""Dry runs of `--keep` and `--thin`, so that what is announced or advised is what would be done."""

import os
import shlex
from collections.abc import Iterable
from itertools import islice

from elbowroom.checkpoints import Series, may_be_checkpoint
from elbowroom.checkpoints.retention import FLAGS, Action, Cut, Spared, plan
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.prune.situation import RunSituation
from elbowroom.supervisor.remedies.safety.objections import Objections

_MOST_TRIED = 50  # if none of so many saves may go, it is the same with the rest
_OFFERED_COUNTS: dict[Action, tuple[int, ...]] = {"thin": (1,), "delete": (2, 1)}  # the first that frees enough
_EFFECTS: dict[Action, str] = {
    "thin": "deletes the optimizer state of the oldest of {}, and keeps every model",
    "delete": "deletes the oldest of {}",
}


def count_for(action: Action, options: Options) -> int:
    """How many of the newest saves stay as they are; 0 without the flag."""
    return (options.keep if action == "delete" else options.thin) or 0


def dry_run(objections: Objections, series: Series, action: Action) -> Cut | Spared | None:
    """The first cut with a count of 1, or else the first reason against. None with too few saves."""
    situation, refusal = RunSituation(objections), None
    for outcome in islice(plan(situation.inspected(series), action, 1, situation), _MOST_TRIED):
        if isinstance(outcome, Cut):
            return outcome
        refusal = refusal or outcome
    return refusal


def would_cut(run: Run, objections: Objections, series: Series, action: Action) -> bool:
    """Whether the flag would delete from a series, once that has saves enough."""
    mount = run.mounts.holding(series.members[0].path).point
    try:
        return not isinstance(run.loop.on_mount(mount, lambda: dry_run(objections, series, action)), Spared)
    except OSError:
        return False


def deleting_commands(
    run: Run, hold: HeldCall, all_series: list[Series], objections: Objections, short_bytes: int
) -> list[str]:
    """The lines of a hold notice for each flag that would free enough."""

    def is_here(series: Series) -> bool:
        files = (run.files.get(save.files[0].path) for save in series.members)
        return any(file and file.mount == hold.mount for file in files)

    situation, lines = RunSituation(objections), []
    here = [situation.inspected(series) for series in all_series if is_here(series)]
    for action, counts in _OFFERED_COUNTS.items():
        if count_for(action, run.options):
            continue
        for count in counts:
            outcomes = (outcome for inspected in here for outcome in plan(inspected, action, count, situation))
            if first := _first_of_enough(outcomes, short_bytes):
                effect = _EFFECTS[action].format(run.short(first.inspected.series.pattern))
                lines.append(f"or: elbowroom room {run.id} {FLAGS[action]} {count} ({effect})")
                break
    if not lines and not run.options.checkpoints and may_be_checkpoint(hold.path):
        folder = os.path.dirname(here[0].saves[0].path if here else hold.path)
        listing = f"elbowroom checkpoints {shlex.quote(run.short(folder))}"
        lines.append(f"if earlier runs left saves here, --keep with --checkpoints can delete them; see: {listing}")
    return lines


def bytes_of(cut: Cut) -> int:
    return sum(file.size for file in cut.save.files if file.path in cut.tree)


def _first_of_enough(outcomes: Iterable[Cut | Spared], short_bytes: int) -> Cut | None:
    first = None
    for cut in (outcome for outcome in outcomes if isinstance(outcome, Cut)):
        first, short_bytes = first or cut, short_bytes - bytes_of(cut)
        if short_bytes <= 0:
            return first
    return None

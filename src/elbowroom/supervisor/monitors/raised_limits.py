"""Says that the library has raised a soft limit, and keeps verdicts from advising what has been done already."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elbowroom.limits.rlimits import RAISED_ON_DEMAND, read_rlimits
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import Part

if TYPE_CHECKING:
    from elbowroom.diagnosis.verdict import Verdict
    from elbowroom.supervisor.core.run import Run

_LIMIT_BEHIND = {"open-files": "nofile", "processes": "nproc"}
_CEILINGS = {"nofile": "the hard limit in Python, and 1,024 in other programs", "nproc": "the hard limit"}


class RaisedLimits(Part):
    """Tells the user, once for each limit."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.LIMIT:
            flag, things = RAISED_ON_DEMAND[event.path]
            self.run.say_once(
                f"raised {event.path}",
                f"the job reached its soft limit of {int(event.other):,} {things} (ulimit {flag}), so the limit was"
                f" raised; it can go as far as {_CEILINGS[event.path]}",
            )


def _is_highest(soft: int | None, hard: int | None) -> bool:
    """The library stops one short of a hard limit on open files; see native/core/rlimits.c."""
    return soft == hard or (hard is not None and soft == hard - 1)


def with_own_limits(verdict: Verdict, pid: int) -> Verdict:
    """The verdict without advice to raise a limit that is at its highest in the process, which is dying of it."""
    from dataclasses import replace

    name = _LIMIT_BEHIND.get(verdict.cause)
    soft, hard = (read_rlimits(pid), read_rlimits(pid, hard=True)) if name else ({}, {})
    if name is None or name not in soft or name not in hard or not _is_highest(soft[name], hard[name]):
        return verdict
    flag, _ = RAISED_ON_DEMAND[name]
    fixes = [fix for fix in verdict.fixes if "ulimit -H" not in fix]
    if (count := hard[name]) is None:
        return replace(verdict, fixes=fixes)
    evidence = [*verdict.evidence, f"ulimit {flag} was at its hard limit, {count:,}"]
    where = "limits.conf, a systemd unit, or the container's --ulimit"
    return replace(verdict, evidence=evidence, fixes=[*fixes, f"Have the hard limit raised where it is set: {where}."])

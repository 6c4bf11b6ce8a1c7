"""Names the files that lost data on a network or FUSE mount, whatever became of the job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from elbowroom.text import counted, short_path

if TYPE_CHECKING:
    from elbowroom.diagnosis.verdict import Verdict
    from elbowroom.journal.reader import Journal
    from elbowroom.journal.records import Cause, DamagedFile

_NAMED = 50
_CAUSES: dict[str, tuple[Cause, str]] = {
    "ENOSPC": ("disk", "it was full"),
    "EDQUOT": ("quota", "your quota was used up"),
    "EFBIG": ("file-size", "a file grew too large"),
}


def damage_lines(files: Sequence[DamagedFile], cwd: str | None, most: int, run: str | None = None) -> list[str]:
    if not files:
        return []
    return [_summary(files), *(f"  {line}" for line in _names(files, cwd, most, run))]


def _summary(files: Sequence[DamagedFile]) -> str:
    first = files[0]
    lost = "lost" if all(file["certain"] for file in files) else "may have lost"
    why = _CAUSES[first["errno"]][1]
    return (
        f"{counted(len(files), 'file')} {lost} data: {first['mount']} accepted writes and refused them later, as {why}"
    )


def _names(files: Sequence[DamagedFile], cwd: str | None, most: int, run: str | None) -> list[str]:
    lines = [
        f"{'damaged' if file['certain'] else 'perhaps damaged'}, do not use: {short_path(file['path'], cwd)}"
        for file in files[:most]
    ]
    if len(files) > most:
        lines.append(f"and {len(files) - most:,} more; this lists them all: elbowroom status {run} --json")
    return lines


def with_damage(verdict: Verdict, journals: Sequence[Journal], *, has_failed: bool) -> Verdict:
    """Makes lost data the verdict of a job that has not failed, and more evidence in that of one that has."""
    from dataclasses import replace  # every run loads this module, and few get here

    files = list({file["path"]: file for journal in journals for file in journal.damaged}.values())
    if not files:
        return verdict
    start = journals[0].start
    names = _names(files, start.get("cwd"), _NAMED, start.get("run"))
    if has_failed:
        return replace(verdict, evidence=[*verdict.evidence, _summary(files), *names])
    first = files[0]
    return replace(
        verdict,
        cause=_CAUSES[first["errno"]][0],
        confidence="certain" if any(file["certain"] for file in files) else "likely",
        mount=first["mount"],
        path=first["path"],
        summary=_summary(files),
        evidence=[*names, verdict.summary.replace("the job succeeded", "the job exited with 0 all the same")],
        fixes=[
            f"make room on {first['mount']}, and write them again: they may have their full size, with zeros inside"
        ],
    )

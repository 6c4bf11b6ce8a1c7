"""`explain DIR` and `explain model.pt`: a verdict from what is on the disk."""

import contextlib
import os
import shlex
from functools import partial
from typing import get_args

from elbowroom.checkpoints import Checkpoint, may_be_checkpoint
from elbowroom.checkpoints.inspection import State, inspect_save
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.errors import ElbowroomError
from elbowroom.inventory.advice import making_room, resuming, room_in
from elbowroom.inventory.listing import Inventory, take_inventory
from elbowroom.libc import leave_outer_guard
from elbowroom.text import counted, is_within
from elbowroom.units import format_size

_TOLD_SAVES = 5


def explain_folder(given: str) -> Verdict | None:
    """The verdict on a folder's saves; None if it holds none."""
    leave_outer_guard()
    inventory = take_inventory(given)
    found = {save: inspected.found(save) for inspected in inventory.all_series for save in inspected.saves}
    if not found:
        return None
    room, point = room_in(inventory), inventory.mount.point
    broken = sorted((save for save in found if found[save].seems_broken), key=lambda save: -save.written_at)
    states = [each.state for each in found.values()]
    tally = ", ".join(f"{states.count(state):,} {state}" for state in get_args(State) if state in states)
    size = format_size(inventory.size_here(found))
    evidence = [f"{inventory.shown(save.path)}: {found[save].reason}" for save in broken[:_TOLD_SAVES]]
    evidence += [f"{counted(len(found), 'save')} ({tally}), {size} in all", f"{point} has {room}"]
    verdict = partial(Verdict, mount=point, evidence=evidence)
    if not broken:
        summary = f"No save in {inventory.given} {'is seen to be' if 'unknown' in states else 'is'} broken."
        is_full = inventory.resume_from is not None and room.free_bytes < inventory.resume_from.size_bytes
        if is_full:
            summary += f" But {point} has no room for another."
        return verdict(cause="none", confidence="likely", summary=summary, fixes=_fixes(inventory, is_full=is_full))
    latest, shown = broken[0], inventory.shown(broken[0].path)
    if _was_cut_off_by_room(inventory, latest, room.free_bytes):
        return verdict(
            cause="quota" if room.is_quota else "disk",
            pattern="checkpoints",
            confidence="likely",
            path=latest.path,
            summary=f"The last save, {shown}, is broken, and {point} has no room for a whole one.",
            fixes=_fixes(inventory, is_full=True),
            also_possible=["truncated-file"],
        )
    return verdict(
        cause="truncated-file",
        confidence="certain" if found[latest].state == "broken" else "unknown",
        path=latest.path,
        summary=f"{shown} is broken. The folder does not show why; the log of the job that wrote it may.",
        fixes=_fixes(inventory, is_full=False),
    )


def _was_cut_off_by_room(inventory: Inventory, broken: Checkpoint, free_bytes: int) -> bool:
    """Whether it ends its series, and a whole save would not fit. A failed save may have removed its temporary file."""
    for inspected in inventory.all_series:
        if inspected.saves[-1] is broken:
            return free_bytes < max(save.size_bytes for save in inspected.saves)
    return False


def _fixes(inventory: Inventory, *, is_full: bool) -> list[str]:
    fixes = [_sentence(resuming(inventory))] if inventory.resume_from else []
    fixes += [_going_back(path, copy) for path, copy in sorted(inventory.kept_copies.items())[:_TOLD_SAVES]]
    if is_full and (command := making_room(inventory)):
        fixes.append(f"Make room: {command}")
    return fixes


def explain_save(given: str) -> Verdict:
    leave_outer_guard()
    try:
        with open(given, "rb"):
            size = format_size(os.path.getsize(given))
    except OSError as error:
        raise ElbowroomError(f"cannot read {given}: {error.strerror}") from None
    found, folder = inspect_save([given]), os.path.dirname(given) or os.curdir
    path = os.path.join(os.path.realpath(folder), os.path.basename(given))
    evidence = [f"it has {size}" + (f", and was written by {found.layout.name}" if found.layout else "")]
    if not found.seems_broken:
        if found.state == "unknown":
            summary = f"Nothing shows that {given} is cut short, but its format has no end that could be checked."
            return Verdict(cause="none", confidence="unknown", path=path, summary=summary, evidence=evidence)
        evidence.append(f"only its structure was read; for CRCs: elbowroom checkpoints {shlex.quote(folder)} --verify")
        return Verdict(cause="none", confidence="likely", path=path, summary=f"{given} is whole.", evidence=evidence)
    fixes = ["Fetch or copy the file again, or resume from the checkpoint before it."]
    if (around := _around(path, folder)) is not None:
        evidence.append(f"{around.mount.point} has {room_in(around)}")
        fixes = [_sentence(resuming(around))] if around.resume_from else fixes
        if path in around.kept_copies:
            fixes = [_going_back(path, around.kept_copies[path]), *(fixes if around.resume_from else [])]
    return Verdict(
        cause="truncated-file",
        confidence="certain" if found.state == "broken" else "unknown",
        path=path,
        summary=f"{found.reason}. The code that reads it is not at fault.",
        evidence=evidence,
        fixes=fixes,
    )


def _around(path: str, folder: str) -> Inventory | None:
    """The inventory of the folder that holds the file's series, if it is part of one."""
    if not may_be_checkpoint(path):
        return None
    with contextlib.suppress(ElbowroomError):
        inventory = take_inventory(folder)
        for save in (save for inspected in inventory.all_series for save in inspected.saves):
            if not any(is_within(path, root) for root in save.roots):
                continue
            if is_within(inventory.folder, save.path):  # the folder is one save, and its series lies above
                return take_inventory(os.path.relpath(os.path.dirname(save.path)))
            return inventory
    return None


def _going_back(path: str, copy: str) -> str:
    return f"Go back to the bytes from before it was overwritten: {shlex.join(['mv', copy, path])}"


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]

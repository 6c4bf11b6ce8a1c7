"""`elbowroom checkpoints`: which saves in a folder are whole, and what else takes the disk."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.text import counted, is_within, printable
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint
    from elbowroom.checkpoints.inspected import InspectedSeries
    from elbowroom.inventory.listing import Inventory

_TOLD_OTHERS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default=os.curdir, metavar="DIR", help="where to look, at any depth (default: here)")
    add("--latest", action="store_true", help="print only the save to resume from; exit 1 if there is none")
    add("--verify", action="store_true", help="also read every file that has CRCs, and check them")
    add("--json", action="store_true", help="print it as JSON")


def run(args: argparse.Namespace) -> int:
    if not args.folder:
        raise UsageError("the folder is an empty string; is a variable unset?")
    from elbowroom.cli.progress import progress_bar
    from elbowroom.inventory.listing import take_inventory
    from elbowroom.libc import leave_outer_guard

    leave_outer_guard()
    inventory = take_inventory(args.folder, verifier=partial(progress_bar, on_stderr=True) if args.verify else None)
    if not args.latest:
        print(json.dumps(_as_json(inventory), indent=2) if args.json else "\n".join(map(printable, _lines(inventory))))
        return 0
    if not inventory.resume_from:
        hint = "; without --latest, this tells of a copy from before an overwrite" * bool(inventory.kept_copies)
        raise ElbowroomError(f"{inventory.given} has no whole checkpoint to resume from{hint}")
    path = inventory.shown(inventory.resume_from.path)
    if args.json or sys.stdout.isatty():
        print(json.dumps(path) if args.json else printable(path))
    else:  # a script needs the very bytes
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    return 0


def _lines(inventory: Inventory) -> Iterator[str]:
    from elbowroom.inventory.advice import left_behind, making_room, resuming, room_in

    place = f"on {inventory.mount.point} ({room_in(inventory)})"
    numbered = [each for each in inventory.all_series if each.series.is_numbered]
    for inspected in numbered:
        layout = inspected.layout.name if inspected.layout else "numbered saves"
        size = format_size(inventory.size_here(inspected.saves))
        yield f"{inventory.shown(inspected.series.pattern)}   {layout}, {size} {place}"
        yield from _table([_row(os.path.basename(save.path), inventory, inspected, save) for save in inspected.saves])
    if singles := [(each, save) for each in inventory.all_series if each not in numbered for save in each.saves]:
        size = format_size(inventory.size_here(save for _, save in singles))
        yield f"saves without a number, {size}" + ("" if numbered else f" {place}")
        yield from _table([_row(inventory.shown(save.path), inventory, each, save) for each, save in singles])
    if not inventory.all_series:
        yield f"no checkpoints in {inventory.given}, {place}"
    if others := inventory.others:
        yield f"other files, {format_size(sum(size for _, size in others))}"
        rows = [(inventory.shown(path) + os.sep * os.path.isdir(path), size) for path, size in others[:_TOLD_OTHERS]]
        if rest := others[_TOLD_OTHERS:]:
            rows.append((f"{len(rest):,} more", sum(size for _, size in rest)))
        yield from _table([(name, size, "") for name, size in rows])
    if unreadable := inventory.unreadable:
        yield f"{counted(len(unreadable), 'path')} could not be read, such as {inventory.shown(unreadable[0])}"
    yield from left_behind(inventory)
    if inventory.all_series:
        yield resuming(inventory)
    if command := making_room(inventory):
        yield f"make room: {command}"


def _row(name: str, inventory: Inventory, inspected: InspectedSeries, save: Checkpoint) -> tuple[str, int, str]:
    found = inspected.found(save)
    if found.seems_broken:
        return name, save.size_bytes, f"{found.state.upper()}: {found.reason}"
    notes = [f"unknown ({found.reason})" if found.state == "unknown" else found.state]
    if inspected.series.is_numbered:
        notes += _marks(inspected, save)
    if inventory.size_here([save]) < save.size_bytes and any(os.path.islink(file.path) for file in save.files):
        notes.append("spilled")
    return name, save.size_bytes, ", ".join(notes)


def _marks(inspected: InspectedSeries, save: Checkpoint) -> Iterator[str]:
    """What singles a save out from its series."""
    link, naming = inspected.pointers.link_to(save), inspected.pointers.file_naming(save)
    if save is inspected.best:
        yield "best"
    elif link:
        yield f"linked from {os.path.basename(link)}"
    elif naming and not is_within(naming, save.path):
        yield f"named in {os.path.basename(naming)}"
    if save is inspected.newest:
        yield "newest"


def _table(rows: list[tuple[str, int, str]]) -> Iterator[str]:
    cells = [(printable(name), format_size(size), note) for name, size, note in rows]
    name_width, size_width = (max(len(cell[at]) for cell in cells) for at in (0, 1))
    for name, size, note in cells:
        yield f"  {name:{name_width}}  {size:>{size_width}}  {note}".rstrip()


def _as_json(inventory: Inventory) -> dict[str, Any]:
    from elbowroom.inventory.advice import room_in

    room, latest = room_in(inventory), inventory.resume_from
    return {
        "folder": inventory.folder,
        "mount": inventory.mount.point,
        "free_bytes": room.free_bytes,
        "total_bytes": room.total_bytes,
        "latest": inventory.shown(latest.path) if latest else None,
        "series": [
            {
                "pattern": inventory.shown(inspected.series.pattern),
                "layout": inspected.layout.name if inspected.layout else None,
                "saves": [
                    {
                        "path": inventory.shown(save.path),
                        "bytes": save.size_bytes,
                        "state": inspected.found(save).state,
                        "reason": inspected.found(save).reason or None,
                        "best": save is inspected.best,
                    }
                    for save in inspected.saves
                ],
            }
            for inspected in inventory.all_series
        ],
        "other": [{"path": inventory.shown(path), "bytes": size} for path, size in inventory.others],
        "unreadable": list(map(inventory.shown, inventory.unreadable)),
    }

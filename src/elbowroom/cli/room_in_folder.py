"""`elbowroom room DIR`: shows how it would make room in a folder that no job is using, asks, and does it."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from elbowroom.cli.progress import progress_bar
from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.fileops.spill_store import check_spill_folder, why_short_lived
from elbowroom.inventory.advice import left_behind, resuming, room_in
from elbowroom.inventory.carry_out import Executor
from elbowroom.inventory.listing import Inventory, take_inventory
from elbowroom.inventory.plan import FolderPlan, Planner, Step
from elbowroom.inventory.users import users_in
from elbowroom.libc import leave_outer_guard
from elbowroom.limits.mounts import mount_of, read_mounts
from elbowroom.limits.quota import nearest_folder
from elbowroom.limits.suggest import spill_obstacle, writable_bytes
from elbowroom.supervisor.options import parse_glob, parse_keep, parse_spill
from elbowroom.text import counted, printable
from elbowroom.units import format_size


def run(args: argparse.Namespace) -> int:
    if args.keep is None and args.thin is None and not args.spill:
        raise UsageError("say how to make room in the folder: --thin N, --keep N or --spill DIR")
    args.spill = [os.path.realpath(parse_spill(folder)) for folder in args.spill]
    leave_outer_guard()
    inventory, plan = _planned(args)
    for folder in sorted({step.spill_folder for step in plan.steps} - {""}):
        if reason := why_short_lived(folder):
            print(printable(f"warning: {folder} may not last: {reason}"))
    for line in _lines(inventory, plan):
        print(printable(line), flush=True)
    if not plan.steps:
        if plan.is_blocked:
            raise ElbowroomError(f"a live job is using {inventory.given}, so nothing was changed")
        print("nothing to do" if inventory.all_series else f"nothing to do: no checkpoints in {inventory.given}")
        return 0
    if not args.yes:
        _ask()
        # The answer may have taken hours, in which a job was started, a link was made or a save was damaged.
        still_planned = {(step.action, step.roots) for step in _planned(args)[1].steps}
        if any((step.action, step.roots) not in still_planned for step in plan.steps):
            raise ElbowroomError(f"nothing was changed, since that plan no longer fits {inventory.given}; ask again")
    return _carry_out(inventory, plan, args.checkpoints)


def _planned(args: argparse.Namespace) -> tuple[Inventory, FolderPlan]:
    keep = 0 if args.keep is None else parse_keep(args.keep)
    thin = 0 if args.thin is None else parse_keep(args.thin, "--thin")
    inventory = take_inventory(args.run, [parse_glob(pattern) for pattern in args.checkpoints])
    if args.checkpoints and not any(each.series.is_named for each in inventory.all_series):
        raise ElbowroomError(f"--checkpoints matches nothing in {inventory.given}; it starts from the current folder")
    free_bytes = room_in(inventory).free_bytes
    planner = Planner(inventory, users_in(inventory.folder), free_bytes, only_named=bool(args.checkpoints))
    return inventory, planner.plan(keep=keep, thin=thin, spill_room=_spill_room(inventory, args.spill))


def _spill_room(inventory: Inventory, folders: list[str]) -> dict[str, int]:
    """The free bytes of each spill folder. It makes none of them, since the user has yet to agree."""
    room = {}
    for folder in folders:
        if os.path.lexists(folder):
            check_spill_folder(folder)
        existing, away = nearest_folder(folder), mount_of(folder, read_mounts())
        is_same = os.stat(existing).st_dev == os.stat(inventory.folder).st_dev
        if reason := "it is on the same filesystem" if is_same else spill_obstacle(inventory.mount, away):
            raise UsageError(f"cannot spill from {inventory.given} to {folder}: {reason}")
        room[folder] = writable_bytes(existing)
    return room


def _lines(inventory: Inventory, plan: FolderPlan) -> Iterator[str]:
    rows: list[tuple[str, str, str]] = []
    rows += [(step.action, step.path, f"{format_size(step.freed_bytes):>6}  {_note(step)}") for step in plan.steps]
    rows += [("leave", path, reason) for path, reason in plan.spared.items()]
    names = [printable(inventory.shown(path)) for _, path, _ in rows]
    width = max(map(len, names), default=0)
    for (action, _, note), name in zip(rows, names, strict=True):
        yield f"{action:6}  {name:{width}}  {note}".rstrip()
    yield from left_behind(inventory)
    if plan.steps:
        yield f"this frees {format_size(plan.freed_bytes)} on {inventory.mount.point} ({room_in(inventory)})"


def _note(step: Step) -> str:
    if not step.cut:
        return f"to {step.spill_folder}"
    if step.action == "thin":
        return "its optimizer state; the model stays"
    found = step.cut.inspected.found(step.cut.save)
    return f"BROKEN: {found.reason}" if found.state == "broken" else ""


def _ask() -> None:
    """Asks to go ahead, but only at a terminal: in a script, a line meant for something else could pass for a yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise ElbowroomError("nothing was changed, since there is no terminal to ask at; to go ahead, add --yes")
    print("go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise ElbowroomError("nothing was changed")


def _carry_out(inventory: Inventory, plan: FolderPlan, patterns: list[str]) -> int:
    spills = [step for step in plan.steps if step.action == "spill"]
    for folder in {step.spill_folder for step in spills}:
        check_spill_folder(folder)
    problems, freed_bytes = [], 0
    with (
        progress_bar(sum(step.freed_bytes for step in spills)) as bar,
        contextlib.closing(Executor(inventory.folder, bar)) as executor,
    ):
        for step, problem in executor.take(plan.steps):
            if problem:
                problems.append(f"cannot {step.action} {inventory.shown(step.path)}: {problem}")
            else:
                freed_bytes += step.freed_bytes
    for problem in problems:
        print(printable(f"elbowroom: {problem}"), file=sys.stderr)
    failed = f", but {counted(len(problems), 'step')} failed" if problems else ""
    print(printable(f"freed {format_size(freed_bytes)}{failed}; {inventory.mount.point} has {room_in(inventory)}"))
    if inventory.all_series:
        print(printable(resuming(take_inventory(inventory.given, list(map(parse_glob, patterns))))))
    return 1 if problems else 0

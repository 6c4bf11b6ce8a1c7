"""`elbowroom room`: shows what a job has written, allows it a remedy or ends its wait, or makes room in a folder."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.journal import give_up_reasons
from elbowroom.journal.runs import StoredRun, find_run, list_runs
from elbowroom.supervisor.client import RunClient
from elbowroom.supervisor.options import parse_glob, parse_keep, parse_spill
from elbowroom.text import counted, printable

if TYPE_CHECKING:
    from elbowroom.protocol.messages import GiveUpMessage, HoldsReply, RoomMessage

_CHOICES = "give any of --spill DIR, --thin N, --keep N and --checkpoints GLOB, or else --give-up"
_NAMED_NODES = 3
_WATCH_S = 10.0  # a long copy goes on by itself
_STEADY_S = 0.5  # a job that needs more room is held again at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN|DIR", help="a run's id or name (default: the only live one), or a folder")
    add("--spill", metavar="DIR", action="append", default=[], help="when room runs out, move the run's files here")
    add("--keep", metavar="N", help="when room runs out, delete the run's old checkpoints down to the newest N")
    add("--thin", metavar="N", help="when room runs out, drop the optimizer state of all but the newest N checkpoints")
    add(
        "--checkpoints",
        metavar="GLOB",
        action="append",
        default=[],
        help="treat what matches as checkpoints, even if this run did not write them",
    )
    add("--give-up", action="store_true", help="stop waiting for room, so that the job's write fails")
    add("--yes", action="store_true", help="in a folder, go ahead without asking")


def run(args: argparse.Namespace) -> int:
    if args.run and not args.give_up and _is_folder(args.run):
        if sys.platform != "linux":
            raise ElbowroomError("making room in a folder needs Linux; `elbowroom checkpoints` works here")
        from elbowroom.cli import room_in_folder

        return room_in_folder.run(args)
    allows = bool(args.spill or args.checkpoints or args.keep is not None or args.thin is not None)
    if args.give_up and allows:
        raise UsageError(_CHOICES)
    if args.give_up:
        return _give_up(args.run)
    return _allow(args) if allows else _show(args.run)


def _give_up(reference: str | None) -> int:
    stored = _live_run(reference)
    request: GiveUpMessage = {"type": "give_up", "reason": give_up_reasons.ROOM_COMMAND}
    held = sum(reply["held"] for reply in _ask(stored, RunClient(stored.paths), request))
    print(f"run {stored.id}: " + (f"gave up on {counted(held, 'held call')}" if held else "nothing is being held"))
    return 0


def _allow(args: argparse.Namespace) -> int:
    spill = [parse_spill(folder) for folder in args.spill]
    keep = None if args.keep is None else parse_keep(args.keep)
    thin = None if args.thin is None else parse_keep(args.thin, "--thin")
    globs = [parse_glob(pattern) for pattern in args.checkpoints]
    stored = _live_run(args.run)
    client = RunClient(stored.paths)
    if client.near:  # the others try the folders themselves, where they are
        _ask(stored, RunClient(client.near), {"type": "room"})  # so that no folder is made for a run that refuses
        _check_spill_folders(spill)
    may_grow = bool(client.far or stored.name or len(stored.paths) > 1)
    message: RoomMessage = {"type": "room", "spill": spill, "keep": keep, "thin": thin, "checkpoints": globs}
    replies = _ask(stored, client, message, lasting=may_grow)
    if globs:
        print(printable(f"run {stored.id} now takes {' and '.join(globs)} for its checkpoints"), flush=True)
    allowed = [f"spill to {folder}" for folder in spill]
    if thin:
        allowed.append(f"delete the optimizer state of all but the newest {thin}")
    if keep:
        allowed.append(f"delete down to the newest {keep}")
    if allowed:
        print(printable(f"run {stored.id} may now {' and '.join(allowed)} when room runs out"), flush=True)
    return _watch(client) if any(reply["held"] for reply in replies) else 0


def _show(reference: str | None) -> int:
    if reference is None and not any(stored.is_live for stored in list_runs()):
        raise UsageError(f"no run is live; name a folder, or for a live run {_CHOICES}")
    stored = _live_run(reference)
    if not _print_largest(RunClient(stored.paths)):
        print(f"run {stored.id} has not finished writing any file")
    print(f"delete or move what the job will not read again, or {_CHOICES}")
    return 0


def _print_largest(client: RunClient) -> bool:
    """Prints the job's largest files, and returns whether there were any."""
    try:
        replies = client.ask({"type": "largest"})
    except OSError:  # the other nodes cannot be asked, which matters only to a request that changes something
        replies = RunClient(client.near).ask({"type": "largest"})
    listings = [(path, reply["lines"]) for path, reply in replies.items() if reply.get("lines")]
    for path, lines in listings[:_NAMED_NODES]:
        node = [f"on {_nodes(client, [path])}:"] if len(replies) > 1 else []
        print(*map(printable, node + lines), sep="\n", flush=True)
    if unlisted := [path for path, _ in listings[_NAMED_NODES:]]:
        print(printable(f"not shown: {_nodes(client, unlisted)}"))
    return bool(listings)


def _is_folder(reference: str) -> bool:
    """Whether the argument means a folder. A live run that is named after its output folder comes first."""
    known = (stored for stored in list_runs() if reference in (stored.id, stored.name, stored.start.get("slurm_job")))
    return (os.sep in reference or os.path.isdir(reference)) and not any(stored.is_live for stored in known)


def _live_run(reference: str | None) -> StoredRun:
    live = [stored for stored in list_runs() if stored.is_live]
    named = [stored for stored in live if reference == stored.id]
    named = named or [stored for stored in live if reference in (None, stored.name, stored.start.get("slurm_job"))]
    if len(named) > 1:
        choices = ", ".join(stored.id + (f" ({stored.name})" if stored.name else "") for stored in named)
        raise UsageError(f"several runs are live, so say which: {choices}")
    if named:
        return named[0]
    if reference is None:
        raise ElbowroomError("no run is live; `elbowroom status` lists those that have ended")
    stored = find_run(reference)
    if not stored.is_live:
        raise ElbowroomError(f"run {stored.id} has ended")
    return stored


def _ask(
    stored: StoredRun, client: RunClient, message: RoomMessage | GiveUpMessage, *, lasting: bool = False
) -> list[HoldsReply]:
    try:
        replies = client.ask(message, lasting=lasting)
    except OSError as error:
        problem = f"cannot leave a request for the other nodes in {stored.folder}: {error.strerror}"
        raise ElbowroomError(f"{problem}; run this on {_nodes(client, client.far)}") from None
    if not replies:
        raise ElbowroomError(f"run {stored.id} has ended")
    if failed := [path for path, reply in replies.items() if "held" not in reply]:
        client.withdraw()
        where = f" on {_nodes(client, failed)}" if client.far or len(replies) > 1 else ""
        others = "; the other nodes have done it" if len(failed) < len(replies) else ""
        reason = replies[failed[0]].get("refused", "it does not answer")
        raise ElbowroomError(f"run {stored.id} cannot do that{where}: {reason}{others}")
    return list(replies.values())


def _nodes(client: RunClient, paths: list[Path]) -> str:
    nodes = sorted({str(client.starts[path].get("node")) for path in paths})
    more = f" and {len(nodes) - _NAMED_NODES:,} more" if len(nodes) > _NAMED_NODES else ""
    return ", ".join(nodes[:_NAMED_NODES]) + more


def _check_spill_folders(folders: list[str]) -> None:
    from elbowroom.fileops.spill_store import check_spill_folder, why_short_lived

    for folder in folders:
        check_spill_folder(folder)
        if reason := why_short_lived(folder):
            print(printable(f"warning: {os.path.realpath(folder)} may not last: {reason}"))


def _watch(client: RunClient) -> int:
    """Stays until the job has gone on, or it is clear why it has not."""
    began = changed = time.monotonic()
    state = "working"
    while True:
        held = [reply for reply in client.holds() if reply.get("held")]
        seen = "going" if not held else "working" if any(reply.get("working") for reply in held) else "stuck"
        if seen != state:
            state, changed = seen, time.monotonic()
        if state != "working" and time.monotonic() - changed > _STEADY_S * (3 if client.far else 1):
            break
        if time.monotonic() - began > _WATCH_S:
            print("room is being made; see the job's own output for the result")
            return 0
        time.sleep(0.05)
    if state == "going":
        print("the job is no longer held")
        return 0
    _print_largest(client)
    problems = dict.fromkeys(problem for reply in held for problem in reply.get("problems", ()))
    raise ElbowroomError("the job is still held: " + ("; ".join(problems) or "it has no file that could be moved"))

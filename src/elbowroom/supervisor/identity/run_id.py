"""Which run this supervisor belongs to, and where in it.

The supervisors of one job agree on a run id with no lock and no message. It is a hash of what they all know, and from
the second job with that key onwards a count: `7f3a9c01`, `7f3a9c01-2`. A supervisor joins the latest such run unless it
shows itself to be an earlier job's, and otherwise takes the next count. Two that start together come to the same id
whichever is first.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from elbowroom import __version__
from elbowroom.journal import runs
from elbowroom.journal.liveness import HEARTBEAT_S, SILENT_S, is_live, is_local, process_identity, seen_at
from elbowroom.journal.reader import FORMAT, read_start
from elbowroom.journal.secrets import redact_command
from elbowroom.supervisor.identity.membership import Membership, read_membership
from elbowroom.supervisor.options import Options

if TYPE_CHECKING:
    from elbowroom.journal.records import Start

_LATE_S = 3 * HEARTBEAT_S  # how long after the last sign of life an empty seat can still be taken
_LATE_TASK_S = 86400.0
_TOGETHER_S = 5.0  # supervisors that know nothing but a name, and never ran at the same time


class Identity(NamedTuple):
    """A supervisor's run, its place in it, and its journal's name."""

    run: str
    node: str
    member: Membership
    journal_name: str

    @property
    def name(self) -> str | None:
        return self.member.name

    @property
    def rank(self) -> int | None:
        return self.member.rank

    @property
    def may_have_peers(self) -> bool:
        return self.member.key is not None

    @property
    def is_on_cluster(self) -> bool:
        """Whether another node may read this supervisor's journal, or send it mail."""
        return self.may_have_peers or "SLURM_JOB_ID" in os.environ


def identify(name: str | None, command: Sequence[str] = ()) -> Identity:
    member, node = read_membership(name, command, os.environ), socket.gethostname()
    host = node.replace(os.sep, "_")
    if member.key is None:
        return Identity(_new_run_id(), node, member, f"{host}-{os.getpid()}.jsonl")
    # Containers can have both their host name and their process ids in common.
    tag = member.seat or os.urandom(2).hex()
    return Identity(shared_run_id(member, host, command), node, member, f"{host}-{os.getpid()}.{tag}.jsonl")


def _new_run_id() -> str:
    while True:
        run_id = os.urandom(3).hex()
        if not any(os.path.exists(home / "runs" / run_id) for home in runs.homes()):
            return run_id


def shared_run_id(member: Membership, node: str, command: Sequence[str]) -> str:
    import zlib

    stem = f"{zlib.crc32(ascii(member.key).encode()):08x}"
    if member.is_pooled:
        return stem
    counts = sorted(_counts(stem))
    if member.has_only_name:
        return _named_run_id(stem, max(counts, default=1), member, node, command)
    # The tasks of a step may each run several supervisors in a row, and be at different points of that row.
    for count in counts if member.is_exact else counts[-1:]:
        if _is_open(runs.journal_paths(_run_id(stem, count)), member, node):
            return _run_id(stem, count)
    return _run_id(stem, max(counts, default=0) + 1)


def _named_run_id(stem: str, latest: int, member: Membership, node: str, command: Sequence[str]) -> str:
    """A name alone joins one supervisor of each host, and only those that have a folder or a command in common."""
    for count in itertools.count(latest):
        run_id = _run_id(stem, count)
        paths = runs.journal_paths(run_id)
        if _is_open(paths, member, node) and _is_related(paths, command) and _take_seat(run_id, node):
            break
    return run_id


def _is_related(paths: list[Path], command: Sequence[str]) -> bool:
    start = read_start(paths[0]) if paths else {}
    return not start or start.get("cwd") == current_folder() or start.get("command") == redact_command(command)


def _take_seat(run_id: str, node: str) -> bool:
    """Claims the host's place in a run. Of a sweep's jobs that start at the same instant, only one makes the file."""
    folder = runs.home() / "runs" / run_id
    with contextlib.suppress(OSError):
        runs.home().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        (folder / f"{node}{runs.SEAT}").touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # the home is full or read-only, so the journals in a spare home have to tell
        return not any(path.name.rpartition("-")[0] == node for path in runs.journal_paths(run_id))
    return True


def _run_id(stem: str, count: int) -> str:
    return stem if count == 1 else f"{stem}-{count}"


def _counts(stem: str) -> set[int]:
    counts = set()
    for home in runs.homes():
        with contextlib.suppress(OSError):
            tails = [name[len(stem) + 1 :] or "1" for name in os.listdir(home / "runs") if name.startswith(stem)]
            counts |= {int(tail) for tail in tails if tail.isdecimal()}
    return counts


def _is_open(paths: list[Path], member: Membership, node: str) -> bool:
    if not paths:  # another node has just made the folder
        return True
    if member.size and len(paths) >= member.size:
        return False
    if member.seat:
        is_taken = any(path.name.endswith(f".{member.seat}.jsonl") for path in paths)
        return not is_taken and _was_seen_within(_LATE_TASK_S if member.is_exact else _LATE_S, paths)
    # With no rank to go by, the host is the seat, except that supervisors which run side by side on it share it.
    if here := [path for path in paths if path.name.rpartition("-")[0] == node]:
        return any(_runs_here(path) for path in here)
    if member.size:
        return _was_seen_within(_LATE_S, paths)
    if any(is_live(path, silent_s=SILENT_S) for path in paths):
        return True
    return all(time.time() - read_start(path).get("t", 0) < _TOGETHER_S for path in paths)


def _was_seen_within(seconds: float, paths: list[Path]) -> bool:
    return any(time.time() - seen_at(path) < seconds for path in paths)


def _runs_here(path: Path) -> bool:
    start = read_start(path)
    if not start:  # its first line is being written
        return time.time() - seen_at(path) < _TOGETHER_S
    return is_local(start.get("identity")) and is_live(path)


def start_record(identity: Identity, command: Sequence[str], options: Options, wait_s: float) -> Start:
    return {
        "format": FORMAT,
        "version": __version__,
        "run": identity.run,
        "name": identity.name,
        "node": identity.node,
        "rank": identity.rank,
        "seat": identity.member.seat,
        "pooled": identity.member.is_pooled,
        "pid": os.getpid(),
        "identity": process_identity(os.getpid()),
        "command": redact_command(command),
        "cwd": current_folder(),
        "options": {
            "wait_s": None if math.isinf(wait_s) else wait_s,
            "spill": options.spill,
            "keep": options.keep,
            "observe": options.observe,
        },
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }


def current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None

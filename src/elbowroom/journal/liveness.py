"""Whether the supervisor that writes a journal is still there."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from elbowroom.journal.padded import records_end
from elbowroom.journal.reader import parse_line, read_start
from elbowroom.limits.procfs import START_TIME, STATE, stat_fields

if TYPE_CHECKING:
    from elbowroom.journal.records import ExitRecord

HEARTBEAT_S = 60  # a supervisor touches its journal this often, which is all that other nodes can see of it
SHARED_HEARTBEAT_S = 5  # in a run that may have other nodes
SILENT_S = 4 * SHARED_HEARTBEAT_S  # such a node is most likely gone by then; nothing is changed on the strength of it


def process_identity(pid: int) -> str | None:
    """`<boot>/<pid namespace>/<start time>`, which tells a process from a later one with its id; None once it ended."""
    fields = stat_fields(pid)
    if not fields or fields[STATE] == b"Z":
        return None
    try:
        return f"{_process_space()}/{int(fields[START_TIME])}"
    except OSError:
        return None


def _process_space() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read(8)}/{os.stat('/proc/self/ns/pid').st_ino}"


def is_local(identity: str | None) -> bool:
    """Whether a recorded process identity belongs to this boot and container, so that its pid means something."""
    try:
        return identity is not None and identity.startswith(_process_space() + "/")
    except OSError:
        return False


def is_on_this_machine(identity: str | None) -> bool:
    """Whether a recorded process identity belongs to this boot, in whatever container."""
    try:
        return identity is not None and identity.startswith(_process_space().partition("/")[0] + "/")
    except OSError:
        return False


def seen_at(journal_path: Path) -> float:
    """The Unix time of a supervisor's last record or heartbeat; 0 when its journal cannot be read."""
    try:
        with journal_path.open("rb") as file:  # NFS asks the server on an open, but answers a stat from its cache
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0.0


def read_exit(journal_path: Path) -> ExitRecord | None:
    """The `exit` record, for which only the journal's end is read. Raises OSError."""
    with journal_path.open("rb") as file:
        file.seek(max(0, records_end(file) - 65536))
        tail = [parse_line(line) for line in file if b'"exit"' in line]
    return next((record for record in tail if record and record["k"] == "exit"), None)


def is_live(journal_path: Path, *, silent_s: float = 3 * HEARTBEAT_S) -> bool:
    try:
        if read_exit(journal_path):
            return False
    except OSError:
        return False
    start = read_start(journal_path)
    if "pid" in start and is_local(start.get("identity")):
        return process_identity(start["pid"]) == start["identity"]
    return time.time() - seen_at(journal_path) < silent_s

"""Finds the jobs that are using a folder: live runs by their records, and other programs by their open files."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom.journal.runs import StoredRun, list_runs
from elbowroom.limits.procfs import DELETED, PARENT, OpenFile, all_pids, open_files, stat_fields
from elbowroom.text import is_within


class User(NamedTuple):
    """A run or a process that uses a path."""

    path: str  # what it has open, or was told to use
    who: str
    only_reads: bool = False  # which protects that file, and not the saves around it


def users_in(folder: str) -> list[User]:
    """Those who use something under a real path."""
    found = [*_live_runs(), *_holders()]
    return [user for user in dict.fromkeys(found) if is_within(user.path, folder)]


def _live_runs() -> Iterator[User]:
    for stored in list_runs():
        if stored.is_live and not _is_around_us(stored):
            who = f"run {stored.id} is using it; make room through the run: elbowroom room {stored.id}"
            yield from (User(path, who) for path in _paths_of(stored))


def _is_around_us(stored: StoredRun) -> bool:
    """Whether this command is part of that run, as when a job script clears up before its trainer starts."""
    return stored.start.get("pid") in _ancestors() and not any(journal.last("save") for journal in stored.journals)


def _paths_of(stored: StoredRun) -> Iterator[str]:
    for journal in stored.journals:
        yield from (record["path"] for record in journal.all("save"))
        yield from (record["path"] for record in journal.all("hold"))
        yield from filter(None, (record.get("folder") for record in journal.all("progress")))
        # A resumed run has recorded nothing until its first save, but its command says where it resumes from.
        for argument in journal.start.get("command", [])[1:]:
            with contextlib.suppress(OSError, ValueError):
                path = os.path.join(journal.start.get("cwd") or os.sep, argument.rpartition("=")[2])
                if argument.rpartition("=")[2] and os.path.exists(path) and not path.endswith((".py", ".sh")):
                    yield os.path.realpath(path)


def _holders() -> Iterator[User]:
    """The processes with open files, except the shell that started this command and the rest of its pipeline."""
    ours = _ancestors()
    our_outputs = (file.target for file in open_files(os.getpid()) if file.fd in (1, 2))
    our_pipes = {target for target in our_outputs if target.startswith("pipe:")}
    for pid in (pid for pid in all_pids() if pid not in ours):
        files = list(open_files(pid))
        if not any(file.fd == 0 and file.target in our_pipes for file in files):
            named = (file for file in files if file.target.startswith(os.sep) and not file.target.endswith(DELETED))
            yield from (_as_user(pid, file) for file in named)


def _as_user(pid: int, file: OpenFile) -> User:
    if file.is_for_writing():
        return User(file.target, f"process {pid} is writing {file.target}")
    return User(file.target, f"process {pid} has {os.path.basename(file.target)} open", only_reads=True)


def _ancestors() -> set[int]:
    found, pid = set(), os.getpid()
    while pid not in found and (fields := stat_fields(pid)):
        found.add(pid)
        pid = int(fields[PARENT])
    return found

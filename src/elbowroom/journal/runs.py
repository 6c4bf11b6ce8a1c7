"""Where runs are kept: `<home>/runs/<run id>/`, with one journal for each supervisor of the run."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from elbowroom.errors import ElbowroomError
from elbowroom.journal.liveness import is_live
from elbowroom.journal.reader import Journal, read_journal, read_start

if TYPE_CHECKING:
    from elbowroom.journal.records import Start

KEPT_RUNS = 100
KEPT_DAYS = 90
# These lie beside the journals; see docs/internals/formats.md.
SIDE_FILES = REQUEST, REPLY, TROUBLE, NOTIFIED, SEAT = ".request", ".reply", ".trouble", ".notified", ".seat"
_ALWAYS_KEPT_S = 86400  # so that a sweep of a thousand short runs can still be explained the next morning


def home() -> Path:
    if chosen := os.environ.get("ELBOWROOM_HOME"):
        return Path(os.path.expanduser(chosen)).absolute()
    if (usual := Path(_state_folder(), "elbowroom")).is_absolute():
        return usual
    # No HOME and no passwd entry. Docker sets HOME=/ for such a user, whose records then go to a spare home.
    return Path("/.local/state/elbowroom")


def _state_folder() -> str:
    """The user's folder for programs' state. On Linux it is spelled out, since platformdirs takes long to import."""
    if sys.platform != "linux":
        import platformdirs

        return platformdirs.user_state_dir()
    chosen = os.environ.get("XDG_STATE_HOME", "")
    if os.path.isabs(chosen):
        return chosen
    if os.path.isabs(os.environ.get("HOME", "")):
        return os.path.expanduser("~/.local/state")
    import pwd

    try:
        return os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".local/state")
    except KeyError:
        return ""


def temporary_folders() -> list[Path]:
    """This user's own temporary folder in each of the usual places. They need not exist."""
    if not hasattr(os, "getuid"):
        return []
    parents = dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"])
    return [Path(parent, f"elbowroom-{os.getuid()}").absolute() for parent in parents]


def spare_homes() -> list[Path]:
    """Where records go when the home is read-only or full. Each home has its own, so that it lists only its runs."""
    name = f"home-{zlib.crc32(os.fsencode(os.path.realpath(home()))):08x}"
    return [folder / name for folder in temporary_folders()]


def is_private(folder: Path) -> bool:
    """Whether a folder is this user's alone. Where anyone can write, someone else may have made it first."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000


def homes() -> list[Path]:
    return [home(), *(spare for spare in spare_homes() if is_private(spare.parent))]


def _common_parents() -> list[Path]:
    """Where release 0.1.0 put a run that its home could not take. All homes shared these, so none lists them."""
    return [folder / "runs" for folder in temporary_folders() if is_private(folder)]


def journal_paths(run_id: str) -> list[Path]:
    return _journals_in([folder / "runs" / run_id for folder in homes()])


def _journals_in(folders: list[Path]) -> list[Path]:
    # A journal that moved to a spare home is the more complete copy, so the later folder wins.
    found = {name: folder for folder in folders for name in names_in(folder) if name.endswith(".jsonl")}
    return [found[name] / name for name in sorted(found)]


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class StoredRun:
    """A run's folder of journals, which are read when they are first needed."""

    def __init__(self, run_id: str, folder: Path, *, has_one_folder: bool = False) -> None:
        self.id = run_id
        self.folder = folder
        self._has_one_folder = has_one_folder  # the other homes are known to have nothing of it

    @cached_property
    def paths(self) -> list[Path]:
        """Its journals, in whichever home each is: a node whose journal had to move is still part of its run."""
        if self._has_one_folder:
            return _journals_in([self.folder])
        paths = _journals_in([self.folder, *(folder / "runs" / self.id for folder in homes())])
        copies = {path.name: path for path in _journals_in([parent / self.id for parent in _common_parents()])}
        return [_fuller(path, copies.get(path.name)) for path in paths]

    @cached_property
    def start(self) -> Start:
        """The `start` record of one of its journals: enough to list the run without reading it."""
        for path in self.paths:
            if start := read_start(path):
                return start
        return {}

    @cached_property
    def journals(self) -> list[Journal]:
        """One journal for each node or rank, in the order in which they started."""
        return sorted(map(read_journal, self.paths), key=lambda journal: journal.start.get("t", 0))

    @property
    def name(self) -> str | None:
        return self.start.get("name")

    @property
    def is_live(self) -> bool:
        return any(map(is_live, self.paths))


def _fuller(path: Path, copy: Path | None) -> Path:
    """The copy, if it is of the same journal. Another home's run may have the same id and name, but not this start."""
    return copy if copy and read_start(copy) == read_start(path) else path


def _all_runs() -> list[StoredRun]:
    folders: dict[str, list[Path]] = {}
    for parent in (each / "runs" for each in homes()):
        for run_id in names_in(parent):
            folders.setdefault(run_id, []).append(parent / run_id)
    in_common = {run_id for parent in _common_parents() for run_id in names_in(parent)}
    return [
        StoredRun(run_id, found[-1], has_one_folder=len(found) == 1 and run_id not in in_common)
        for run_id, found in folders.items()
    ]


def list_runs(containing: bytes = b"") -> list[StoredRun]:
    """Every recorded run, oldest first. With `containing`, only those whose first line has that text."""
    wanted = [run for run in _all_runs() if not containing or containing in _first_lines(run.folder)]
    return sorted((run for run in wanted if run.start), key=lambda run: run.start["t"])


def _first_lines(folder: Path) -> bytes:
    lines = b""
    for name in names_in(folder):
        if name.endswith(".jsonl"):
            with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
                lines += file.readline()
    return lines


def find_run(reference: str | None) -> StoredRun:
    """The run with this id, or the latest with this name or Slurm job id; the latest of all for None."""
    return find_attempts(reference)[-1]


def find_attempts(reference: str | None) -> list[StoredRun]:
    """As `find_run`, but every run with this name or Slurm job id, oldest first."""
    runs = list_runs()
    if matching := runs[-1:] if reference is None else _known_as(reference, runs):
        return matching
    if not runs:
        raise ElbowroomError(f"no runs are recorded in {home()}; start one with: elbowroom run -- COMMAND")
    raise ElbowroomError(f"no run has the id or name {reference!r}; `elbowroom status` lists them")


def _known_as(reference: str, runs: list[StoredRun]) -> list[StoredRun]:
    return (
        [run for run in runs if run.id == reference]
        or [run for run in runs if run.name == reference]
        or [run for run in runs if run.start.get("slurm_job") == reference]
        or _unlisted(reference)
    )


def _unlisted(run_id: str) -> list[StoredRun]:
    """A run that only its id leads to: it lies in a common folder, or its `start` record is damaged."""
    parents = [*_common_parents(), *(folder / "runs" for folder in homes())]
    runs = [StoredRun(run_id, parent / run_id) for parent in parents if run_id in names_in(parent)]
    return [run for run in runs if any(journal.records for journal in run.journals)]


def prune(folder: Path) -> None:
    """Deletes the records of ended runs beyond the newest KEPT_RUNS, and those older than KEPT_DAYS."""
    now, runs_folder = time.time(), folder / "runs"
    ages = []
    for run_id in names_in(runs_folder):
        with contextlib.suppress(OSError):
            ages.append((now - os.stat(f"{runs_folder}/{run_id}").st_mtime, run_id))
    for position, (age_s, run_id) in enumerate(sorted(ages)):
        allowed_s = KEPT_DAYS * 86400 if position < KEPT_RUNS else _ALWAYS_KEPT_S
        if age_s > allowed_s:
            with contextlib.suppress(OSError):
                _delete_if_ended(StoredRun(run_id, runs_folder / run_id), before=now - allowed_s)


def _delete_if_ended(run: StoredRun, before: float) -> None:
    if any(path.stat().st_mtime >= before for path in run.paths) or run.is_live:
        return
    for name in names_in(run.folder):
        if name.endswith((".jsonl", *SIDE_FILES)):
            (run.folder / name).unlink()
    run.folder.rmdir()

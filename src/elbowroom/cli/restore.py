"""`elbowroom restore`: brings spilled files home."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
from typing import TYPE_CHECKING

from elbowroom.errors import ElbowroomError
from elbowroom.journal.runs import StoredRun, find_attempts, home, list_runs
from elbowroom.text import counted, printable
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.fileops.restore_all import Restoration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="RUN|DIR",
        help="a run's id (default: the latest run), a name for all runs of that name, "
        "a job's output folder, or a spill folder",
    )


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise ElbowroomError("restore needs Linux; elsewhere, cp -RL copies a folder with its spilled files")
    from elbowroom.cli.progress import progress_bar
    from elbowroom.fileops import left_in_shm
    from elbowroom.fileops.restore_all import Restoration
    from elbowroom.libc import leave_outer_guard

    leave_outer_guard()  # a guarded process does not see the links
    is_folder = args.source is not None and os.path.isdir(args.source)
    with contextlib.closing(Restoration()) as work:
        shm_stores = []
        if not is_folder:
            attempts = _ended_attempts(args.source)
            # The newest first, since what is back in /dev/shm is not replaced.
            shm_stores = [store for stored in reversed(attempts) for store in _shm_stores_of(stored)]
            work.add_stores(dict.fromkeys(store for stored in attempts for store in _stores_of(stored)))
        elif left_in_shm.is_store(os.path.realpath(args.source)):
            shm_stores = [os.path.realpath(args.source)]
        else:
            work.add_folder(os.path.realpath(args.source), _recorded_stores())
        shm_count, problems = _put_back(shm_stores)
        work.problems += problems
        work.prepare()
        if shortages := work.shortages():
            lines = [
                f"{point} has {format_size(free)} free, and {format_size(need)} is needed"
                for point, need, free in shortages
            ]
            work.sort_out_unlinked()
            _report(work, has_spoken=True)
            raise ElbowroomError(f"{'; '.join(lines)}. Nothing was moved; make room, or restore one folder at a time")
        with progress_bar(work.total_bytes) as progress:
            try:
                work.bring_all(progress)
            except KeyboardInterrupt:
                print("interrupted; every file is whole. Run it again to go on")
                raise
        _report(work, has_spoken=shm_count > 0)
        return 1 if work.problems else 0


def _put_back(stores: list[str]) -> tuple[int, list[str]]:
    """How many files release 0.2.0 kept there for /dev/shm, and why any of them stays."""
    from elbowroom.fileops import left_in_shm
    from elbowroom.supervisor.shm.links import remove_stale_links

    files = [(store, *names) for store in dict.fromkeys(stores) for names in left_in_shm.kept_files(store)]
    if files:
        with contextlib.suppress(OSError):
            remove_stale_links()
    problems = []
    for store, kept, path in files:
        try:
            left_in_shm.put_back(store, kept, path)
        except OSError as error:
            problems.append(f"{path} stays in {kept}: {error.strerror}")
    if len(files) > len(problems):
        print(f"put {counted(len(files) - len(problems), 'file')} back in /dev/shm")
    return len(files), problems


def _ended_attempts(reference: str | None) -> list[StoredRun]:
    try:
        attempts = find_attempts(reference)
    except ElbowroomError as error:
        raise ElbowroomError(f"{error}. A folder works without a record: elbowroom restore OUTPUT_DIR") from None
    if live := [stored for stored in attempts if stored.is_live]:
        raise ElbowroomError(f"run {live[0].id} is still running; restore its files once it has ended")
    return attempts


def _shm_stores_of(stored: StoredRun) -> list[str]:
    from elbowroom.fileops import left_in_shm

    recorded = [record["path"] for journal in stored.journals for record in journal.all("shm_store")]
    # A damaged record could name any folder, and all its files would be moved.
    recorded = [path for path in recorded if left_in_shm.is_store(path) and os.path.basename(path) == stored.id]
    return recorded or [left_in_shm.store_in(str(home()), stored.id)]


def _recorded_stores() -> list[str]:
    """The stores of all runs that have ended. A record that is no use is passed over, as none is needed."""
    from elbowroom.fileops.spill_store import is_store

    stores = []
    with contextlib.suppress(OSError, ElbowroomError):
        for stored in list_runs():
            with contextlib.suppress(OSError, ElbowroomError):
                stores += [] if stored.is_live else _stores_of(stored)
    return list(filter(is_store, stores))


def _stores_of(stored: StoredRun) -> list[str]:
    return [record["path"] for journal in stored.journals for record in journal.all("spill_store")]


def _report(work: Restoration, *, has_spoken: bool) -> None:
    from elbowroom.fileops.restore_all import abridged

    lines = []
    if work.restored:
        lines.append(f"brought {counted(work.restored, 'file')} ({format_size(work.restored_bytes)}) home")
    elif not work.problems and not has_spoken:
        lines.append("there are no spilled files to move back")
    if work.kept:
        kept = f"{counted(len(work.kept), 'file')} ({format_size(sum(file.size_bytes for file in work.kept))})"
        lines.append(f"{kept} kept in the spill folder, since a moved or copied link may still lead there:")
        lines += abridged([f"  {f.target} ({format_size(f.size_bytes)}, was {f.origin})" for f in work.kept])
        lines.append("if the links were moved, copied or are not mounted here, restore the folder that they are in;")
        lines.append("delete these files only if nothing needs them, since each may be the only copy")
        if idle := work.idle_stores():
            lines.append(f"  rm -r {shlex.join(idle)}")
        elif work.deletable() and not _can_ask():
            lines.append("  on a terminal, this command offers to delete them")
    if unlisted := work.unlisted():
        lines.append("left in the spill folder, since its manifest does not list them:")
        lines += abridged([f"  {path}" for path in unlisted])
    for line in lines:
        print(printable(line))
    _offer_deletion(work)
    for problem in abridged(work.problems):
        print(f"elbowroom: {printable(problem)}", file=sys.stderr)


def _can_ask() -> bool:
    return os.isatty(0) and os.isatty(1)


def _offer_deletion(work: Restoration) -> None:
    """Asks whether to delete the kept targets: only the user can tell a deleted link from a moved one."""
    if not (work.deletable() and _can_ask()):
        return
    with contextlib.suppress(EOFError):
        answer = input(f"delete {counted(len(work.deletable()), 'kept file')} for good? [y/N] ")
        if answer.strip().lower() in ("y", "yes"):
            count, size_bytes = work.delete_kept()
            print(f"deleted {counted(count, 'file')} ({format_size(size_bytes)}) from the spill folder")

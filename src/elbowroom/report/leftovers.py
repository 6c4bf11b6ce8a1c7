"""What a run left in other places than the job put it, or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from elbowroom.fileops.left_in_shm import aside_of
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import RemedyRecord
from elbowroom.limits.mounts import SHM
from elbowroom.report.timeline import remedies_done
from elbowroom.text import counted
from elbowroom.units import format_size

_MOST_NAMED = 10


def leftovers(run_id: str, journals: Sequence[Journal]) -> list[str]:
    """Says it in sentences. The folders are read now, since `restore` may have emptied them after the run."""
    lines = [line for journal in journals for line in _elsewhere(journal)]
    if lines:
        lines.append(f"`elbowroom restore {run_id}` moves them back. To copy the output before that, use cp -RL.")
    lines += [line for journal in journals for line in _set_aside(journal)]
    done = [record for journal in journals for record in remedies_done(journal)]
    lines += _deleted(done, "delete", "--keep deleted {} ({}).")
    lines += _deleted(done, "thin", "--thin deleted the optimizer state of {} ({}).")
    return lines


def _elsewhere(journal: Journal) -> Iterator[str]:
    for store in dict.fromkeys(record["path"] for record in journal.all("spill_store")):
        if not os.path.isdir(os.path.dirname(store)):
            yield f"Files were spilled to {store}, which could not be reached from the machine that made this page."
        elif files := _total(Path(store).glob("*/*")):  # the manifest lies a level higher
            yield f"Spilled to {store}: {files}."
    for store in dict.fromkeys(record["path"] for record in journal.all("shm_store")):
        if files := _total(Path(store).rglob("*")):
            yield f"Kept in {store}, for lack of room in {SHM}: {files}."


def _set_aside(journal: Journal) -> Iterator[str]:
    for store in dict.fromkeys(aside_of(record["path"]) for record in journal.all("shm_store")):
        if files := _total(Path(store).rglob("*")):
            yield f"Kept in {store}, since a program may have taken only a link out of {SHM}: {files}."


def _total(paths: Iterable[Path]) -> str | None:
    sizes = []
    with contextlib.suppress(OSError):  # a live run may delete one
        for path in paths:
            sizes += [path.stat().st_size] if path.is_file() else []
    return f"{counted(len(sizes), 'file')} ({format_size(sum(sizes))})" if sizes else None


def _deleted(done: list[RemedyRecord], action: str, sentence: str) -> list[str]:
    sizes = [record["bytes"] for record in done if record["action"] == action]
    return [sentence.format(counted(len(sizes), "checkpoint"), format_size(sum(sizes)))] if sizes else []

"""`elbowroom plan`: sizes a whole run from a short one, or from a folder of checkpoints."""

import argparse
import contextlib
import json
import os
import re
import socket
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from elbowroom.checkpoints import SeenFile
from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.forecast.folders import replay_folder
from elbowroom.forecast.needs import ResourceNeed, RunPlan
from elbowroom.forecast.plans import make_plan
from elbowroom.forecast.rates import spread
from elbowroom.journal.abridged import MOST_IN_FULL
from elbowroom.journal.reader import Journal, parse_line, read_journal
from elbowroom.journal.records import DiskRecord, DiskSample
from elbowroom.journal.runs import find_run
from elbowroom.limits.mounts import mount_of, read_mounts, room_at
from elbowroom.limits.probes import latest_answers
from elbowroom.limits.quota import QuotaUnknown, nearest_folder, read_quota
from elbowroom.text import counted
from elbowroom.units import format_duration, format_size, parse_duration

_TIMEOUT_S = 10.0
_MOST_SAVES = 10**9
_LONGEST_S = 100 * 365 * 86400.0
_KIND = re.compile(rb'"k": ?"(\w+)"')
_SAMPLE_KINDS = (b"disk", b"memory", b"processes", b"shm", b"gpu")
_SAMPLES_IN_ALL, _LEAST_SAMPLES = 10_000, 16  # of each kind: over all nodes, and of one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="RUN|DIR",
        help="a run's id or name (default: the latest), or a folder of checkpoints",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--saves", metavar="N", help="how many checkpoints the whole run saves, if its trainer has not said"
    )
    length.add_argument("--duration", metavar="TIME", help="how long the whole run takes, such as 48h")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    if args.saves is not None and not (args.saves.isdecimal() and 1 <= float(args.saves) <= _MOST_SAVES):
        raise UsageError(f"--saves takes how many checkpoints the whole run saves, 1 or more, not {args.saves!r}")
    saves = None if args.saves is None else int(args.saves)
    duration_s = None if args.duration is None else parse_duration(args.duration)
    if duration_s is not None and not 0 < duration_s <= _LONGEST_S:
        raise UsageError(f"--duration takes the whole run's length, such as 48h, not {args.duration!r}")
    plan = _plan(args.source, saves, duration_s)
    if args.json:
        print(json.dumps(plan.to_dict(), indent=2))
    else:
        _show(plan)
    return 0 if plan.fits else 1


def _plan(source: str | None, saves: int | None, duration_s: float | None) -> RunPlan:
    try:
        stored = find_run(source)  # before a folder of the same name, since a run knows more
    except ElbowroomError as error:
        if source is None:
            raise ElbowroomError(f"{error}; or name a folder of checkpoints") from None
        if not os.path.isdir(source):
            raise ElbowroomError(
                f"{source!r} is neither a folder nor a run's id or name; `elbowroom status` lists the runs"
            ) from None
        return _plan_folder(os.path.realpath(source), saves, duration_s)
    if len(stored.paths) <= MOST_IN_FULL:
        return make_plan(stored.journals, saves=saves, duration_s=duration_s, room_now=_room_now)
    most_samples = max(_LEAST_SAMPLES, _SAMPLES_IN_ALL // len(stored.paths))
    journals = [read_journal(stored.paths[0]), *(_read_thinned(path, most_samples) for path in stored.paths[1:])]
    plan = make_plan(journals, saves=saves, duration_s=duration_s, room_now=_room_now)
    if any(journal.has_gaps for journal in journals[1:]):
        plan.notes.append("with so many nodes only some of their samples were read, so a brief peak may be missed")
    return plan


def _read_thinned(path: Path, most_samples: int) -> Journal:
    """Reads every save and event, but of each kind of sample only so many, evenly spaced. `has_gaps` if fewer."""
    with path.open("rb") as file:
        lines = file.readlines()
    numbers_by_kind = defaultdict(list)
    for number, line in enumerate(lines):
        kind = _KIND.search(line)
        numbers_by_kind[kind and kind[1]].append(number)
    numbers_by_kind.pop(b"files", None)  # the longest records, of which a plan reads none
    count = sum(map(len, numbers_by_kind.values()))
    for sample_kind in _SAMPLE_KINDS:
        numbers_by_kind[sample_kind] = spread(numbers_by_kind[sample_kind], most_samples)
    wanted = sorted(chain.from_iterable(numbers_by_kind.values()))
    records = list(filter(None, (parse_line(lines[number]) for number in wanted)))
    return Journal(records, path, has_gaps=len(wanted) < count)


def _plan_folder(folder: str, saves: int | None, duration_s: float | None) -> RunPlan:
    os.scandir(folder).close()  # an unreadable folder is an error, not an empty one
    files, sample = list(_files_under([folder])), _sample(folder)
    journal, is_paced = replay_folder(files, sample)
    if not journal.records:
        raise ElbowroomError(f"too little evidence: {folder} holds no whole checkpoint")
    if duration_s is not None and not is_paced:
        raise ElbowroomError(
            f"too little evidence: the times of the files in {folder} do not say how often it saves (were they "
            "copied?); use --saves"
        )
    available = sample["free_bytes"] + sum(file.size for file in _files_under([folder], follow_links=False))
    plan = make_plan(
        [journal], saves=saves, duration_s=duration_s, room_now=lambda *_: int(available), is_paced=is_paced
    )
    plan.notes.append("to size RAM, GPUs and /dev/shm too, plan from a short `elbowroom run`")
    return plan


def _files_under(roots: Iterable[str], *, follow_links: bool = True) -> Iterator[SeenFile]:
    """Each file once, however many names it has. A link that leads to another filesystem is a spilled file."""
    seen = set()
    for root in roots:
        walked = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
        for path in sorted(walked) if os.path.isdir(root) else [root]:
            with contextlib.suppress(OSError):
                status = own = os.lstat(path)
                if follow_links and stat.S_ISLNK(own.st_mode) and (target := os.stat(path)).st_dev != own.st_dev:
                    status = target
                if stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_ino or path) not in seen:
                    seen.add((status.st_dev, status.st_ino or path))
                    yield SeenFile(path, status.st_size, status.st_mtime)


def _sample(folder: str) -> DiskSample:
    mount, room = mount_of(folder, read_mounts()), room_at(folder)
    free_bytes = room.free_bytes
    with contextlib.suppress(QuotaUnknown):
        if (quota := read_quota(folder, mount)) and quota.free_bytes is not None:
            free_bytes = min(free_bytes, quota.free_bytes)
    return DiskSample(
        mount=mount.point,
        fstype=mount.fstype,
        total_bytes=room.total_bytes,
        free_bytes=free_bytes,  # within the quota
        total_inodes=None,
        free_inodes=None,
        quota_bytes=None,
        quota_free_bytes=None,
        quota_inodes=None,
        quota_free_inodes=None,
        run_bytes=0,
        run_files=0,
    )


def _room_now(recorded: DiskRecord, node: str | None, checkpoints: set[str], other_bytes: int) -> int | None:
    """None where this machine does not have that filesystem, or it does not answer."""

    def measure() -> Iterator[int]:
        sample = _sample(nearest_folder(min(checkpoints, default=recorded["mount"])))
        if (sample["mount"], sample["fstype"]) == (recorded["mount"], recorded["fstype"]):
            left = sum(file.size for file in _files_under(checkpoints, follow_links=False))
            # The run's other files are not listed in its journal. They are taken to be there while its checkpoints are.
            yield sample["free_bytes"] + (left + other_bytes if left else 0)

    if node not in (None, socket.gethostname()):
        return None
    answer: int | None = latest_answers([measure], _TIMEOUT_S)[0]
    return answer


def _show(plan: RunPlan) -> None:
    from elbowroom.cli.terminal import columns, line, show

    length = [counted(plan.saves, "save")] if plan.saves is not None else []
    length += [f"about {format_duration(plan.duration_s)}"] if plan.duration_s else []
    verdict = ("fits", "bold green") if plan.fits else ("does not fit", "bold red")
    rows = [[line((title, "dim")) for title in ("", "needs", "available", "")]]
    for need in plan.needs:
        gap = need.need_bytes - need.available_bytes
        fits = ("fits", "green") if need.fits else (f"{format_size(gap)} short" if gap > 1 else "too little", "red")
        rows.append(
            [
                line(_place(need)),
                line(format_size(need.need_bytes)),
                line(format_size(need.available_bytes)),
                line(fits),
            ]
        )
    lines = [line(f"A run of {', '.join(length)} ", verdict, "."), line(), *columns(rows, indent=2)]
    for need in plan.needs:
        if need.fixes:
            lines += [
                line(),
                line(f"To fit in {_place(need)}{', do one of these' * (len(need.fixes) > 1)}:"),
                *(line(f"  {fix}") for fix in need.fixes),
            ]
    notes = [f"{_place(need)}: {note}" for need in plan.needs for note in need.notes] + plan.notes
    show(lines + ([line()] if notes else []) + [line((f"Note: {note}.", "dim")) for note in notes])


def _place(need: ResourceNeed) -> str:
    return (need.mount or ("the GPU" if need.resource == "gpu" else "RAM")) + (f" on {need.node}" if need.node else "")

"""`elbowroom check`: the limits that df and free hide."""

import argparse
import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from rich.text import Text

from elbowroom.cli.terminal import columns, line, show
from elbowroom.errors import UsageError
from elbowroom.limits.nvml import Card
from elbowroom.limits.rlimits import NAMES
from elbowroom.limits.survey import MemorySurvey, Survey, SurveyedPath, take_survey
from elbowroom.limits.traps import Trap, find_traps, output_places
from elbowroom.text import counted
from elbowroom.units import format_size, parse_size

_TIMEOUT_S = 0.5
_TIMEOUT_WITH_NEED_S = 5.0  # a batch script would rather wait for a slow quota server than hear "unknown"
_MOST_PATHS = 200  # each takes a process and a descriptor

_UNKNOWN = ("unknown", "yellow")
_ROLE_NAMES = {"path": "path", "cwd": "working folder", "tmp": "temporary files", "shm": "shared memory"}
_RLIMIT_NAMES = {
    "nofile": "open files",
    "fsize": "file size",
    "as": "address space",
    "nproc": "processes",
    "memlock": "locked memory",
    "data": "data",
}
_LIMITED_BY = {
    "disk": "",
    "quota": " within your quota",
    "memory": " of RAM, where its files are kept",
    "inodes": ", since no more files can be made",
    "read-only": ", since it is read-only",
    "permissions": ", since you may not write there",
}


@dataclass(frozen=True)
class RoomCheck:
    """Whether the size given with `--need` fits at one path."""

    path: str
    mount: str
    need_bytes: int
    available_bytes: int | None
    limited_by: str | None
    fits: bool | None  # None: no known limit refuses it, but one could not be read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="where the job will write; need not exist yet")
    parser.add_argument("--need", metavar="SIZE", help="exit 1 unless this much fits in each PATH (default: here)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    need_bytes = None if args.need is None else parse_size(args.need)
    if "" in args.paths:
        raise UsageError("a PATH is an empty string; is a variable unset?")
    if len(args.paths) > _MOST_PATHS:
        raise UsageError(f"check takes at most {_MOST_PATHS} paths; name the folders that hold them")
    try:
        os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working folder has been deleted; cd to one that exists") from None
    survey = take_survey(args.paths, _TIMEOUT_S if need_bytes is None else _TIMEOUT_WITH_NEED_S)
    traps = find_traps(survey)
    needs = [] if need_bytes is None else [_weigh(survey, place, need_bytes) for place in output_places(survey)]
    if args.json:
        print(json.dumps(_as_json(survey, traps, needs), indent=2))
    else:
        show([*_machine_lines(survey), *_mount_lines(survey), *_trap_lines(survey, traps), *map(_need_line, needs)])
    # A mount that does not answer fails too. An unreadable quota does not, or no job on NFS could ever start.
    return int(any(need.fits is False or need.available_bytes is None for need in needs))


def _weigh(survey: Survey, place: SurveyedPath, need_bytes: int) -> RoomCheck:
    available, limited_by = survey.usable(place) or (None, None)
    fits = None
    if available is not None and available < need_bytes:
        fits = False
    elif available is not None and not place.quota_unknown:
        fits = True
    return RoomCheck(place.path, place.mount.point, need_bytes, available, limited_by, fits)


def _machine_lines(survey: Survey) -> list[Text]:
    limited = [
        f"{_RLIMIT_NAMES[name]} {value:,}"
        if name in ("nofile", "nproc")
        else f"{_RLIMIT_NAMES[name]} {format_size(value)}"
        for name, value in survey.rlimits.items()
        if value is not None
    ]
    if len(limited) < len(NAMES):
        limited.append("others unlimited" if limited else "unlimited")
    return columns(
        [
            [line(("platform", "bold")), line(survey.platform)],
            [line(("memory", "bold")), line(_memory_text(survey.memory) if survey.memory else _UNKNOWN)],
            *_gpu_rows(survey.gpus),
            [line(("ulimit", "bold")), line(", ".join(limited) if survey.rlimits else _UNKNOWN)],
        ]
    )


def _gpu_rows(cards: list[Card] | None) -> list[list[Text]]:
    if cards is None:
        return [[line(("GPUs", "bold")), line(_UNKNOWN, " (the driver did not answer in time)")]]
    rows = []
    for card in cards:
        free = f"{format_size(card.total_bytes - card.used_bytes)} of {format_size(card.total_bytes)} free"
        users = f"; in use by {counted(len(card.users), 'process', 'processes')}" if card.users else ""
        rows.append([line((f"GPU {card.index}", "bold")), line(f"{free} ({card.name}){users}")])
    return rows


def _memory_text(memory: MemorySurvey) -> str:
    swap = memory.reading.swap_free_bytes
    source = "the whole machine's"
    if memory.kind != "host":
        kind = "past which a job is slowed" if memory.reading.is_throttled else "here"
        source = f"the limit {kind}; the machine has {format_size(memory.host_bytes)}"
    if memory.slurm_bytes:
        source = f"the job's --mem in Slurm; the machine has {format_size(memory.host_bytes)}"
    overflow = f"elbowroom can move more to {memory.overflow_folder}"
    if not memory.overflow_folder:
        overflow = f"elbowroom cannot move memory to disk: {memory.why_no_overflow}"
    return (
        f"{format_size(memory.free_bytes)} of {format_size(memory.slurm_bytes or memory.reading.limit_bytes)} free "
        f"({source}), {format_size(swap) + ' of' if swap else 'no'} swap; {overflow}"
    )


def _mount_lines(survey: Survey) -> list[Text]:
    # Two folders of one mount can be in different projects or filesets, with different room.
    groups: dict[object, list[SurveyedPath]] = {}
    for place in survey.places:
        quota = place.quota and (place.quota.limit_bytes, place.quota.limit_inodes)
        key = (place.mount.point, place.room and place.room.total_bytes, quota, place.quota_unknown)
        groups.setdefault(key, []).append(place)
    rows = iter(columns([_place_row(place) for places in groups.values() for place in places], indent=2))
    lines = [line()]
    for places in groups.values():
        lines += [*_mount_heading(places[0]), *(next(rows) for _ in places)]
    return lines


def _mount_heading(place: SurveyedPath) -> list[Text]:
    mount, room, quota = place.mount, place.room, place.quota
    heading = line((mount.point, "bold"), f" ({mount.fstype}{', read-only' if mount.read_only else ''}): ")
    if room is None:
        return [heading + line(_UNKNOWN, f" ({place.room_unknown})")]
    inodes = "any number of files" if room.free_inodes is None else f"{room.free_inodes:,} more files"
    heading += line(f"{format_size(room.free_bytes)} of {format_size(room.total_bytes)} free, room for {inodes}")
    if place.quota_unknown:
        return [heading, line("  quota: ", _UNKNOWN, f" ({place.quota_unknown})")]
    if quota is None:
        return [heading + ", no quota"]
    parts = []
    if quota.limit_bytes is not None:
        parts.append(f"{format_size(quota.free_bytes or 0)} of {format_size(quota.limit_bytes)} free")
    if quota.limit_inodes is not None:
        parts.append(f"room for {quota.free_inodes:,} more files, of {quota.limit_inodes:,}")
    return [heading, line("  quota: ", (", ".join(parts), "bold"))]


def _place_row(place: SurveyedPath) -> list[Text]:
    where = line(place.path if place.real_path == place.path else f"{place.path} -> {place.real_path}")
    if place.exists is False:
        where += line((" (not made yet)", "dim"))
    elif place.size_bytes is not None:
        where += line((f" ({'' if place.size_is_complete else 'at least '}{format_size(place.size_bytes)})", "dim"))
    return [line(f"{place.cache.name} cache" if place.cache else _ROLE_NAMES[place.role]), where]


def _trap_lines(survey: Survey, traps: list[Trap]) -> list[Text]:
    lines = [line()]
    for trap in traps:
        lines += [line(("! ", "bold yellow"), trap.text), line(("  fix: ", "dim"), trap.fix)]
    scans = {"files left behind in /dev/shm": survey.stale_segments, "deleted files held open": survey.deleted_files}
    if unread := [name for name, found in scans.items() if found is None]:
        lines.append(line(" and ".join(unread), ": ", _UNKNOWN))
    if not traps:
        has_gaps = unread or survey.memory is None or any(place.quota_unknown for place in survey.places)
        lines.append(line("no problems found in what could be read" if has_gaps else ("no problems found", "green")))
    return lines


def _need_line(need: RoomCheck) -> Text:
    size = format_size(need.need_bytes)
    if need.available_bytes is None or need.limited_by is None:
        return line(f"whether {size} fits in {need.path} is ", _UNKNOWN, ": its room cannot be read")
    available = f"{format_size(need.available_bytes)} available{_LIMITED_BY[need.limited_by]}"
    if need.fits is None:
        hidden = f": {available}, but a quota that cannot be read may refuse it"
        return line(f"whether {size} fits in {need.path} is ", _UNKNOWN, hidden)
    if need.fits:
        return line((f"{size} fits", "bold green"), f" in {need.path}: {available}")
    short = format_size(need.need_bytes - need.available_bytes)
    return line((f"{size} does not fit", "bold red"), f" in {need.path}: {available}; {short} short")


def _as_json(survey: Survey, traps: list[Trap], needs: list[RoomCheck]) -> dict[str, Any]:
    memory, answers = survey.memory, {need.fits for need in needs}
    return {
        "platform": survey.platform,
        "memory": memory
        and {
            "kind": memory.kind,
            "limit_bytes": memory.slurm_bytes or memory.reading.limit_bytes,
            "free_bytes": memory.free_bytes,
            "swap_free_bytes": memory.reading.swap_free_bytes,
            "host_bytes": memory.host_bytes,
            "overflow_folder": memory.overflow_folder,
        },
        "gpus": survey.gpus and [_gpu_as_json(card) for card in survey.gpus],
        "rlimits": survey.rlimits,
        "places": [_place_as_json(survey, place) for place in survey.places],
        "stale_segments": survey.stale_segments and [asdict(segment) for segment in survey.stale_segments],
        "deleted_files": survey.deleted_files and [asdict(file) for file in survey.deleted_files],
        "traps": [asdict(trap) for trap in traps],
        "needs": [asdict(need) for need in needs],
        "fits": False if False in answers else True if answers == {True} else None,
    }


def _gpu_as_json(card: Card) -> dict[str, Any]:
    users = [{"pid": pid, "bytes": size} for pid, size in card.users.items()]
    free_bytes = card.total_bytes - card.used_bytes
    return {
        "gpu": card.index,
        "name": card.name,
        "total_bytes": card.total_bytes,
        "free_bytes": free_bytes,
        "users": users,
    }


def _place_as_json(survey: Survey, place: SurveyedPath) -> dict[str, Any]:
    room = dict.fromkeys(("total_bytes", "free_bytes", "total_inodes", "free_inodes"))
    return {
        "role": place.role,
        "cache": place.cache and place.cache.name,
        "path": place.path,
        "real_path": place.real_path,
        "exists": place.exists,
        "writable": place.writable,
        "mount": place.mount.point,
        "fstype": place.mount.fstype,
        **(place.room._asdict() if place.room else room),
        "quota": "unknown" if place.quota_unknown else place.quota and place.quota._asdict(),
        "available_bytes": (survey.usable(place) or (None,))[0],
        "unknown": place.room_unknown or place.quota_unknown,
    }

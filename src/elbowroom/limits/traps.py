"""The known ways in which a machine surprises a training job, each with its fix."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from elbowroom.limits.mounts import SHM, Capacity
from elbowroom.limits.platform import is_databricks_workspace, shm_fix, short_lived
from elbowroom.limits.quota import Quota
from elbowroom.limits.rlimits import RAISED_ON_DEMAND
from elbowroom.limits.survey import Survey, SurveyedPath
from elbowroom.text import counted
from elbowroom.units import GIB, MIB, format_size

_USUAL_SHM_BYTES = 8 << 30  # there is no job to measure
_SMALL_SHM_BYTES = GIB // 2  # one loader with 4 workers keeps 8 batches there
_CACHE_ROOM_BYTES = 20 * 10**9  # about one 8B-parameter model
_NEARLY_FULL_SHARE = 0.05
_NEARLY_FULL_BYTES = 10 * 10**9  # 5% of a cluster's filesystem is still terabytes
_NEARLY_FULL_INODES = 50_000
_FEW_HANDLES = 1024


@dataclass(frozen=True)
class Trap:
    """A problem that `check` reports, and its fix."""

    id: str
    text: str
    fix: str


def find_traps(survey: Survey) -> list[Trap]:
    rules = (_unanswered, _nearly_full, _shm, _deleted_files, _tmpdir, _caches, _output_folders, _rlimits)
    return list(dict.fromkeys(trap for rule in rules for trap in rule(survey)))


def _unanswered(survey: Survey) -> Iterator[Trap]:
    for place in survey.places:
        if place.room_unknown:
            yield Trap(
                "unreadable",
                f"{place.mount.point if place.mount.is_remote else place.path} cannot be read: {place.room_unknown}",
                "check the path and its mount before a job depends on it",
            )


def _nearly_full(survey: Survey) -> Iterator[Trap]:
    seen = set()
    for place in survey.places:
        room, quota, point = place.room, place.quota, place.mount.point
        if room is None or place.mount.read_only or (point, room.total_bytes, quota) in seen:
            continue
        seen.add((point, room.total_bytes, quota))
        yield from _little_room(point, room, is_shm=place.role == "shm")
        if quota:
            yield from _little_quota(point, quota)


def _is_low(free: int | None, total: int | None, plenty: int) -> bool:
    return free is not None and total is not None and free < min(total * _NEARLY_FULL_SHARE, plenty)


def _little_room(point: str, room: Capacity, *, is_shm: bool) -> Iterator[Trap]:
    if _is_low(room.free_bytes, room.total_bytes, _NEARLY_FULL_BYTES):
        text = f"{point} is nearly full: {format_size(room.free_bytes)} of {format_size(room.total_bytes)} free"
        if is_shm:
            yield Trap("full-shm", text + "; locks and loader batches need it", f"see whose it is: ls -lS {SHM}")
        else:
            command = f"du -xh --max-depth=2 {shlex.quote(point)} | sort -h | tail"
            yield Trap("nearly-full", text, f"find what is large: {command}")
    if _is_low(room.free_inodes, room.total_inodes, _NEARLY_FULL_INODES):
        text = f"{point} has room for only {counted(room.free_inodes or 0, 'more file')}, whatever df -h shows"
        command = f"du -x --inodes --max-depth=2 {shlex.quote(point)} | sort -n | tail"
        yield Trap("few-inodes", text, f"find the folders with many files: {command}")


def _little_quota(point: str, quota: Quota) -> Iterator[Trap]:
    if _is_low(quota.free_bytes, quota.limit_bytes, _NEARLY_FULL_BYTES):
        text = f"your quota on {point} has {format_size(quota.free_bytes or 0)} left, whatever df shows"
        yield Trap("quota", text, "delete or move files of yours there, or ask for a larger quota")
    if _is_low(quota.free_inodes, quota.limit_inodes, _NEARLY_FULL_INODES):
        text = f"your quota on {point} allows only {counted(quota.free_inodes or 0, 'more file')}"
        yield Trap("quota", text, "pack small files into archives, or ask for a larger file quota")


def _shm(survey: Survey) -> Iterator[Trap]:
    for place in survey.places:
        if place.role != "shm" or place.room is None:
            continue
        fix = f"{shm_fix(survey.platform, _USUAL_SHM_BYTES)}; under elbowroom run the cap does not matter"
        if not place.exists:
            yield Trap("small-shm", f"{SHM} does not exist; locks and loader workers need it", fix)
        elif 0 < place.room.total_bytes <= _SMALL_SHM_BYTES:
            size = f"{place.room.total_bytes / MIB:.0f} MiB"  # binary, as it was set and as people know it
            yield Trap("small-shm", f"{SHM} holds only {size}; loader workers pass their batches through it", fix)
    stale = survey.stale_segments or []
    if total := sum(segment.size_bytes for segment in stale):
        patterns = sorted({segment.pattern for segment in stale})
        names = " -o ".join(f"-name {shlex.quote(pattern)}" for pattern in patterns)
        names = rf"\( {names} \)" if len(patterns) > 1 else names
        yield Trap(
            "stale-segments",
            f"{SHM} has {counted(len(stale), 'stale segment')} of yours, {format_size(total)} in all, "
            "that no process here is using",
            f"while no job of yours runs on this host: find {SHM} -maxdepth 1 -uid {os.geteuid()} {names} -delete",
        )


def _deleted_files(survey: Survey) -> Iterator[Trap]:
    for place in survey.places:
        held = [file for file in survey.deleted_files or [] if file.mount == place.mount.point]
        if not held or place.room is None:
            continue
        # Every healthy loader keeps deleted segments open, so in /dev/shm only a large share is news.
        size = place.room.total_bytes
        notable = size / 2 if place.mount.point == SHM else min(size / 100, 10**8)
        if (total := sum(file.size_bytes for file in held)) >= notable:
            largest = held[0]
            yield Trap(
                "deleted-open",
                f"{format_size(total)} of {place.mount.point} is in {counted(len(held), 'deleted file')} still held "
                f"open, which du cannot see; the largest is {largest.path}",
                f"the room comes back when process {largest.pid} ({largest.program}) closes it or ends",
            )


def _tmpdir(survey: Survey) -> Iterator[Trap]:
    if asked := survey.unusable_tmpdir:
        used = next(place for place in survey.places if place.role == "tmp")
        yield Trap(
            "tmpdir",
            f"TMPDIR is {asked.path}, which {'cannot be written' if asked.exists else 'does not exist'}; "
            f"Python silently uses {used.path} instead",
            f"mkdir -p {shlex.quote(asked.path)}" if asked.writable else "point TMPDIR at a folder that you can write",
        )


def _caches(survey: Survey) -> Iterator[Trap]:
    def room_bytes(place: SurveyedPath) -> int:
        return (survey.usable(place) or (0, ""))[0]

    cramped: dict[str, list[SurveyedPath]] = {}
    for place in survey.places:
        if place.cache and place.room and room_bytes(place) < _CACHE_ROOM_BYTES:
            cramped.setdefault(place.mount.point, []).append(place)
    lasting = [place for place in survey.places if place.role in ("path", "cwd") and not place.mount.is_memory]
    roomiest = max(lasting, key=room_bytes, default=None)
    for point, places in cramped.items():
        left = min(map(room_bytes, places))
        is_better = roomiest is not None and room_bytes(roomiest) > 2 * left
        target = os.path.join(roomiest.path, "cache") if roomiest and is_better else "/a/larger/disk"
        caches = [place.cache for place in places if place.cache]
        settings = [f"{cache.variable}={shlex.quote(os.path.join(target, _slug(cache.name)))}" for cache in caches]
        yield Trap(
            "small-cache-disk",
            f"downloads ({', '.join(cache.name for cache in caches)}) are cached on "
            f"{'the system disk' if point == os.sep else point}, where only {format_size(left)} can be written",
            f"export {' '.join(settings)}",
        )


def _slug(name: str) -> str:
    return name.lower().replace("hugging face", "huggingface").replace(" ", "-")


def _output_folders(survey: Survey) -> Iterator[Trap]:
    for place in survey.places:
        if place.role in ("path", "cwd") and is_databricks_workspace(place.real_path):
            yield Trap(
                "databricks-workspace",
                f"{place.path} is in a Databricks workspace, where a file cannot pass 500 MB, whatever df shows",
                "save to a volume (/Volumes/...), or to /local_disk0 and copy from there",
            )
    for place in output_places(survey):
        if place.writable is False:
            reason = "is on a read-only mount" if place.mount.read_only else "is not writable by you"
            yield Trap("not-writable", f"{place.path} {reason}", "save elsewhere")
        elif place.mount.fstype in ("vfat", "msdos"):
            yield Trap("file-size", f"{place.path} is on FAT, where a file cannot pass 4 GiB", "save elsewhere")
        elif place.role == "path" and (why := short_lived(place.real_path, place.mount, survey.platform)):
            yield Trap("short-lived", f"{place.path} may not last: {why}", "keep results on storage that lasts")


def output_places(survey: Survey) -> list[SurveyedPath]:
    """Where the job is going to write: the paths that were given, or else the working folder."""
    given = [place for place in survey.places if place.role == "path"]
    return given or [place for place in survey.places if place.role == "cwd"]


def _rlimits(survey: Survey) -> Iterator[Trap]:
    def trap(name: str, flag: str, text: str) -> Trap:
        return Trap("rlimit", f"ulimit {flag} {text}", _rlimit_fix(survey, name, flag))

    limits = {name: value for name, value in survey.rlimits.items() if value is not None}
    if "fsize" in limits:
        yield trap("fsize", "-f", f"stops any file at {format_size(limits['fsize'])}")
    for name, flag in (("as", "-v"), ("data", "-d")):
        if name in limits:
            size = format_size(limits[name])
            yield trap(name, flag, f"allows a process to map {size}, and CUDA maps far more than it uses")
    for name, (flag, things) in RAISED_ON_DEMAND.items():
        if name in limits and limits[name] < _FEW_HANDLES:
            yield trap(name, flag, f"allows only {limits[name]} {things}, which loader workers use up")


def _rlimit_fix(survey: Survey, name: str, flag: str) -> str:
    hard = survey.hard_rlimits.get(name)
    if hard == survey.rlimits[name]:
        return "it is a hard limit: raise it where it is set"
    fix = f'ulimit -S {flag} "$(ulimit -H {flag})"'
    if name in RAISED_ON_DEMAND:
        fix += "; elbowroom run raises it when the job needs more" + (f", up to {hard:,}" if hard else "")
    return fix

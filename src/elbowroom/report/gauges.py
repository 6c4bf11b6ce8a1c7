"""How full each resource is, and which files are growing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from elbowroom.forecast.history import History
from elbowroom.forecast.projection import Projection, project
from elbowroom.journal.records import DiskRecord, DiskSample, FileGroup, GpuWarningRecord, MemoryWarningRecord
from elbowroom.limits.mounts import SHM
from elbowroom.report.state import Node

Resource = Literal["disk", "quota", "inodes", "shm", "memory", "gpu"]

_NOTABLE_INODES = 0.5  # the share in use from which inodes are worth a bar


@dataclass(frozen=True)
class ResourceGauge:
    """How full one resource is. `used`, `limit` and `by_run` count files for inodes, and bytes otherwise."""

    resource: Resource
    mount: str | None
    used: int
    limit: int
    by_run: int | None
    sampled: float
    seconds_left: float | None = None
    saves_left: int | None = None
    short_bytes: int | None = None
    lifted_bytes: int | None = None
    overflowed_bytes: int | None = None  # to disk; from a GPU, to host RAM
    gpu: int | None = None


@dataclass(frozen=True)
class Grower:
    """A group of the run's files, and how much it grew within `window_s`."""

    pattern: str
    mount: str
    count: int
    bytes: int
    grew_bytes: int
    window_s: float


class Room(NamedTuple):
    """What is free on a mount, and out of how much."""

    free: int
    total: int
    is_quota: bool


def tightest_room(sample: DiskSample, unit: Literal["bytes", "inodes"]) -> Room | None:
    """The disk's room or the quota's, whichever is less, by a `disk` record."""
    disk: tuple[int | None, int | None]
    if unit == "bytes":
        disk = sample["free_bytes"], sample["total_bytes"]
        quota = sample["quota_free_bytes"], sample["quota_bytes"]
    else:
        disk = sample["free_inodes"], sample["total_inodes"]
        quota = sample["quota_free_inodes"], sample["quota_inodes"]
    rooms = [(*disk, False), (*quota, True)]
    return min((Room(free, total, kind) for free, total, kind in rooms if total and free is not None), default=None)


def gauges(node: Node) -> list[ResourceGauge]:
    cards = sorted({sample["gpu"] for sample in node.journal.all("gpu")})
    found = [*_mount_gauges(node), _shm_gauge(node), _memory_gauge(node), *(_gpu_gauge(node, gpu) for gpu in cards)]
    return [gauge for gauge in found if gauge]


def _mount_gauges(node: Node) -> Iterator[ResourceGauge]:
    """The gauges of each mount, beginning with the one that the run has written most to."""
    projections = project(History(node.journal.records)) if node.is_live else []
    ahead = {(each.mount, each.resource): each for each in projections}
    latest = {sample["mount"]: sample for sample in node.journal.all("disk")}
    for mount, sample in sorted(latest.items(), key=lambda pair: -pair[1]["run_bytes"]):
        if room := tightest_room(sample, "bytes"):
            gauge = _mount_gauge("quota" if room.is_quota else "disk", sample, room, sample["run_bytes"])
            yield _with_projection(gauge, ahead.get((mount, "disk")), node)
        if room := tightest_room(sample, "inodes"):
            gauge = _mount_gauge("inodes", sample, room, sample["run_files"])
            gauge = _with_projection(gauge, ahead.get((mount, "inodes")), node)
            if gauge.seconds_left is not None or gauge.used >= gauge.limit * _NOTABLE_INODES:
                yield gauge


def _mount_gauge(resource: Resource, sample: DiskRecord, room: Room, by_run: int) -> ResourceGauge:
    return ResourceGauge(resource, sample["mount"], room.total - room.free, room.total, by_run, sample["t"])


def _with_projection(gauge: ResourceGauge, ahead: Projection | None, node: Node) -> ResourceGauge:
    if not ahead:
        return gauge
    silent_s = node.until - node.journal.records[-1]["t"]
    seconds_left = None if ahead.seconds_left is None else max(0, ahead.seconds_left - silent_s)
    return replace(gauge, seconds_left=seconds_left, saves_left=ahead.saves_left, short_bytes=ahead.short_bytes)


def _shm_gauge(node: Node) -> ResourceGauge | None:
    """Like RAM's and a GPU's, this gauge shows the peak once the run has ended and given its memory back."""
    shm = node.journal.last("shm")
    if not node.is_live:
        shm = max(node.journal.all("shm"), key=lambda each: each["run_bytes"] + each["lifted_bytes"], default=None)
    if not shm or not shm["total_bytes"]:
        return None
    used, total = shm["total_bytes"] - shm["free_bytes"], shm["total_bytes"]
    return ResourceGauge("shm", SHM, used, total, shm["run_bytes"], shm["t"], lifted_bytes=shm["lifted_bytes"])


def _memory_gauge(node: Node) -> ResourceGauge | None:
    memory, overflow = node.journal.last("memory"), node.journal.last("overflow")
    if not memory:
        return None
    return ResourceGauge(
        resource="memory",
        mount=None,
        used=memory["used_bytes" if node.is_live else "peak_bytes"],
        limit=memory["limit_bytes"],
        by_run=None,
        sampled=memory["t"],
        seconds_left=_seconds_left(node.journal.last("memory_warning"), node),
        overflowed_bytes=overflow["bytes" if node.is_live else "peak_bytes"] if overflow else None,
    )


def _gpu_gauge(node: Node, gpu: int) -> ResourceGauge:
    samples = node.journal.all("gpu", gpu=gpu)
    sample = samples[-1] if node.is_live else max(samples, key=lambda each: each["used_bytes"])
    reports = {report["pid"]: report for report in node.journal.all("gpu_job", gpu=gpu)}.values()
    return ResourceGauge(
        resource="gpu",
        mount=None,
        used=sample["used_bytes"],
        limit=sample["total_bytes"],
        by_run=sample["run_bytes"],
        sampled=sample["t"],
        seconds_left=_seconds_left(node.journal.last("gpu_warning", gpu=gpu), node),
        overflowed_bytes=sum(report["host_bytes" if node.is_live else "peak_host_bytes"] for report in reports),
        gpu=gpu,
    )


def _seconds_left(warning: MemoryWarningRecord | GpuWarningRecord | None, node: Node) -> float | None:
    """What is left of the time that the warning foretold."""
    if not (node.is_live and warning and warning["eta_s"]):
        return None
    left_s = warning["t"] + warning["eta_s"] - node.until
    return left_s if left_s > 0 else None


def growers(node: Node) -> list[Grower]:
    """The run's groups of files, by how much each grew over about the latter half of the run so far."""
    listings = node.journal.all("files")
    if not listings:
        return []
    earlier = [listing for listing in listings[:-1] if listing["t"] <= (node.began + node.until) / 2]
    since, groups_then = (earlier[-1]["t"], earlier[-1]["groups"]) if earlier else (node.began, [])

    def shape(group: FileGroup) -> str:  # `model.1.pth` becomes `model.*.pth` once there is a second
        return re.sub(r"\d+", "*", group["pattern"])

    before = {shape(group): group["bytes"] for group in groups_then}
    found = [
        Grower(
            group["pattern"],
            group["mount"],
            group["count"],
            group["bytes"],
            grew_bytes=group["bytes"] - before.get(shape(group), 0),
            window_s=node.until - since,
        )
        for group in listings[-1]["groups"]
    ]
    return sorted(found, key=lambda grower: (-max(0, grower.grew_bytes), -grower.bytes))

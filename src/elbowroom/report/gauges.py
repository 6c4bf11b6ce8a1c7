"""How full each resource is, and which files are growing."""

import re
from dataclasses import dataclass
from typing import Literal

from elbowroom.forecast import outlook
from elbowroom.journal.records import DiskSample, FileGroup
from elbowroom.limits.mounts import SHM
from elbowroom.report.state import Node

Resource = Literal["disk", "quota", "inodes", "shm", "memory", "gpu"]

_NOTABLE_INODES = 0.5  # the share in use from which inodes are worth a bar


@dataclass(frozen=True)
class Gauge:
    """`used`, `limit` and `by_run` count files for inodes, and bytes otherwise."""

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
    pattern: str
    mount: str
    count: int
    bytes: int
    grew_bytes: int
    window_s: float


def tightest_room(sample: DiskSample, unit: Literal["bytes", "inodes"]) -> tuple[int, int, bool] | None:
    """What is free, out of how much, and whether it is the quota that says so, by a `disk` record."""
    rooms: list[tuple[int | None, int | None, bool]]
    if unit == "bytes":
        rooms = [(sample["free_bytes"], sample["total_bytes"], False)]
        rooms.append((sample["quota_free_bytes"], sample["quota_bytes"], True))
    else:
        rooms = [(sample["free_inodes"], sample["total_inodes"], False)]
        rooms.append((sample["quota_free_inodes"], sample["quota_inodes"], True))
    return min(((free, total, is_quota) for free, total, is_quota in rooms if total and free is not None), default=None)


def gauges(node: Node) -> list[Gauge]:
    journal = node.journal
    outlooks = {(each.mount, each.resource): each for each in outlook(journal)} if node.is_live else {}
    silent_s = node.until - journal.records[-1]["t"]
    found = []
    latest = {sample["mount"]: sample for sample in journal.all("disk")}
    for mount, sample in sorted(latest.items(), key=lambda pair: -pair[1]["run_bytes"]):
        for unit in ("bytes", "inodes"):
            if not (room := tightest_room(sample, unit)):
                continue
            free, total, is_quota = room
            ahead = outlooks.get((mount, "disk" if unit == "bytes" else "inodes"))
            seconds_left = None if not ahead or ahead.seconds_left is None else max(0, ahead.seconds_left - silent_s)
            if unit == "bytes" or seconds_left is not None or total - free >= total * _NOTABLE_INODES:
                found.append(
                    Gauge(
                        resource="inodes" if unit == "inodes" else "quota" if is_quota else "disk",
                        mount=mount,
                        used=total - free,
                        limit=total,
                        by_run=sample["run_bytes"] if unit == "bytes" else sample["run_files"],
                        sampled=sample["t"],
                        seconds_left=seconds_left,
                        saves_left=ahead.saves_left if ahead else None,
                        short_bytes=ahead.short_bytes if ahead else None,
                    )
                )
    # Both are given back when the job ends, so the last sample of an ended run says nothing.
    shm, memory = journal.last("shm"), journal.last("memory")
    if not node.is_live:
        shm = max(journal.all("shm"), key=lambda each: each["run_bytes"] + each["lifted_bytes"], default=None)
    if shm and shm["total_bytes"]:
        used, total = shm["total_bytes"] - shm["free_bytes"], shm["total_bytes"]
        found.append(Gauge("shm", SHM, used, total, shm["run_bytes"], shm["t"], lifted_bytes=shm["lifted_bytes"]))
    if memory:
        warning = journal.last("memory_warning") if node.is_live else None
        left_s = warning["t"] + warning["eta_s"] - node.until if warning and warning["eta_s"] else 0
        used, limit = memory["used_bytes"] if node.is_live else memory["peak_bytes"], memory["limit_bytes"]
        overflow = journal.last("overflow")
        on_disk = overflow["bytes" if node.is_live else "peak_bytes"] if overflow else None
        seconds_left = left_s if left_s > 0 else None
        found.append(Gauge("memory", None, used, limit, None, memory["t"], seconds_left, overflowed_bytes=on_disk))
    return found + [_gpu_gauge(node, gpu) for gpu in sorted({sample["gpu"] for sample in node.journal.all("gpu")})]


def _gpu_gauge(node: Node, gpu: int) -> Gauge:
    samples = node.journal.all("gpu", gpu=gpu)
    sample = samples[-1] if node.is_live else max(samples, key=lambda each: each["used_bytes"])
    reports = {report["pid"]: report for report in node.journal.all("gpu_job", gpu=gpu)}.values()
    warning = node.journal.last("gpu_warning", gpu=gpu) if node.is_live else None
    left_s = warning["t"] + warning["eta_s"] - node.until if warning and warning["eta_s"] else 0
    return Gauge(
        resource="gpu",
        mount=None,
        used=sample["used_bytes"],
        limit=sample["total_bytes"],
        by_run=sample["run_bytes"],
        sampled=sample["t"],
        seconds_left=left_s if left_s > 0 else None,
        overflowed_bytes=sum(report["host_bytes" if node.is_live else "peak_host_bytes"] for report in reports),
        gpu=gpu,
    )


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

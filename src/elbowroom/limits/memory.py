"""The memory limit that really binds a process: the least over its cgroup and its ancestors, or the host's."""

import os
import sys
from typing import Literal, NamedTuple

from elbowroom.limits.mounts import read_mounts
from elbowroom.text import is_within

MemoryKind = Literal["cgroup-v1", "cgroup-v2", "host"]


class MemoryReading(NamedTuple):
    """The use of memory at one moment, and its limit."""

    limit_bytes: int
    used_bytes: int  # what cannot be reclaimed; page cache is left out, since a healthy job fills its limit with it
    anon_bytes: int
    shmem_bytes: int
    swap_free_bytes: int  # swap that this process may still use
    oom_kills: int | None  # a running count; None where the kernel keeps none
    host_free_bytes: int = sys.maxsize  # what the machine has available, which may be less than the limit leaves
    locked_file_bytes: int = 0  # the part of `used_bytes` that is files locked in RAM
    unlisted_bytes: int = 0  # kernel memory that the gauge's file does not show, and `used_bytes` therefore leaves out
    is_throttled: bool = False  # the limit is `memory.high`, past which the kernel stalls the job rather than kill it

    @property
    def headroom_bytes(self) -> int:
        """What can still be had before a kill or a stall."""
        left = self.limit_bytes - self.used_bytes - self.unlisted_bytes
        return max(0, min(left, self.host_free_bytes)) + self.swap_free_bytes


class MemorySource(NamedTuple):
    """The cgroup or machine whose limit binds, and the files that tell of its use."""

    kind: MemoryKind
    limit_bytes: int
    folder: str | None  # of the cgroup whose limit binds
    root: str = "/"
    kills_file: str | None = None
    levels: tuple[str, ...] = ()  # the process's cgroup and its ancestors, innermost first; any may limit its swap
    is_throttled: bool = False

    def read(self) -> MemoryReading:
        """Reads a few small files. Raises OSError once the cgroup is gone."""
        host = _read_host(self.root)
        kills = _read_fields(self.kills_file).get("oom_kill") if self.kills_file else None
        available = host.get("MemAvailable", host["MemFree"] + host.get("Cached", 0))
        if self.folder is None:
            used = host["MemTotal"] - available
            anon, shmem = host.get("AnonPages", used), host.get("Shmem", 0)
            swap_free = host["SwapFree"] and min(host["SwapFree"], self._swap_left_on_levels())
            return MemoryReading(self.limit_bytes, used, anon, shmem, swap_free, kills, available)
        stats = _read_fields(f"{self.folder}/memory.stat")
        pages = sum(stats[name] for name in self._page_fields(stats))
        if self.kind == "cgroup-v2":
            anon, shmem, unlisted = stats["anon"], stats.get("shmem", 0), 0
        else:
            anon = stats["total_rss"]
            # Old kernels do not count shmem, but keep it on the lists of anonymous pages.
            listed = stats.get("total_active_anon", 0) + stats.get("total_inactive_anon", 0)
            shmem = stats.get("total_shmem", max(0, listed - anon))
            # One figure has it all, with the cached names of a data set's million files, which the kernel gives back.
            # Only what exceeds the whole machine's caches of that kind is sure to stay.
            kernel = _read_number(f"{self.folder}/memory.kmem.usage_in_bytes") or 0
            unlisted = max(0, kernel - host.get("SReclaimable", 0))
        locked = stats.get("total_unevictable", stats.get("unevictable", 0))
        return MemoryReading(
            self.limit_bytes,
            pages + sum(stats[name] * sign for name, sign in _kernel_fields(stats).items()),
            anon,
            shmem,
            host["SwapFree"] and min(host["SwapFree"], self._swap_allowed(stats)),
            kills,
            available,
            locked_file_bytes=max(0, min(pages - anon - shmem, locked)),
            unlisted_bytes=unlisted,
            is_throttled=self.is_throttled,
        )

    def gauge(self) -> tuple[str, dict[str, int]]:
        """A file, and how many bytes of headroom each unit of up to six of its fields is worth. For fast polling.

        In a cgroup they add up to minus `used_bytes`."""
        if self.folder is None:
            # Swap that a cgroup limits is left out, since this file does not show what is left under that limit.
            swap = {"SwapFree:": 1024} if self._swap_left_on_levels() == sys.maxsize else {}
            return os.path.join(self.root, "proc/meminfo"), {"MemAvailable:": 1024} | swap
        stat = f"{self.folder}/memory.stat"
        stats = _read_fields(stat)
        signs = dict.fromkeys(self._page_fields(stats), 1) | _kernel_fields(stats)
        return stat, {f"{name} ": -sign for name, sign in signs.items()}

    @property
    def counts_host_kills(self) -> bool:
        """Whether `oom_kills` is the whole machine's count."""
        return bool(self.kills_file and self.kills_file.endswith("proc/vmstat"))

    def _page_fields(self, stats: dict[str, int]) -> list[str]:
        """The kernel's lists hold each page once, while a locked page of the heap is both `anon` and `unevictable`."""
        prefix, anon = ("", "anon") if self.kind == "cgroup-v2" else ("total_", "rss")
        has_lists = f"{prefix}active_anon" in stats and f"{prefix}inactive_anon" in stats
        names = ("active_anon", "inactive_anon") if has_lists else (anon, "shmem")
        return [prefix + name for name in (*names, "unevictable") if prefix + name in stats]

    def _swap_allowed(self, stats: dict[str, int]) -> int:
        # With a swappiness of 0 the kernel swaps when the machine runs out, but not when a cgroup does.
        if self.kind == "cgroup-v2":
            is_off = _read_number(os.path.join(self.root, "proc/sys/vm/swappiness")) == 0
            return 0 if is_off else self._swap_left_on_levels()
        # It is the swappiness of the pages' own cgroup that counts.
        settings = (_read_number(f"{level}/memory.swappiness") for level in (*self.levels, self.folder))
        if next((value for value in settings if value is not None), None) == 0:
            return 0
        with_swap = stats.get("hierarchical_memsw_limit", sys.maxsize)
        return max(0, with_swap - self.limit_bytes - stats.get("total_swap", 0))

    def _swap_left_on_levels(self) -> int:
        """By the limits of cgroup v2. Past `swap.high` the job is stalled."""
        left = sys.maxsize
        for level in self.levels:
            for name in ("max", "high"):
                if (limit := _read_number(f"{level}/memory.swap.{name}")) is not None:
                    left = min(left, max(0, limit - (_read_number(f"{level}/memory.swap.current") or 0)))
        return left


def _kernel_fields(stats: dict[str, int]) -> dict[str, int]:
    """What the kernel holds for a v2 cgroup and cannot give back, as fields to add or subtract."""
    if "kernel" in stats:  # since Linux 5.18
        signs = {"kernel": 1, "slab_reclaimable": -1, "sock": 1}
    else:
        signs = {"kernel_stack": 1, "slab_unreclaimable": 1, "pagetables" if "pagetables" in stats else "sock": 1}
    return {name: sign for name, sign in signs.items() if name in stats}


def find_memory(pid: int | str = "self", root: str = "/") -> MemorySource:
    """The source of the limit that binds a process. `root` is where proc and sys are looked for."""
    host_bytes = _read_host(root)["MemTotal"]
    kind, folders = _cgroup_folders(pid, root)
    limit_name, kills_name = (
        ("memory.max", "memory.events") if kind == "cgroup-v2" else ("memory.limit_in_bytes", "memory.oom_control")
    )
    # A kill is counted in the victim's own cgroup, whichever limit caused it. The host's counter is everyone's.
    counters = [*(f"{folder}/{kills_name}" for folder in folders), os.path.join(root, "proc/vmstat")]
    kills_file = next(filter(os.path.exists, counters), None)

    # Of equal limits the outermost binds first, since it counts the most usage.
    limits = [(_read_number(f"{folder}/{limit_name}"), folder) for folder in reversed(folders)]
    throttles = [(_read_number(f"{folder}/memory.high"), folder) for folder in reversed(folders) if kind == "cgroup-v2"]
    if kind == "cgroup-v1" and os.path.exists(stat := f"{folders[0]}/memory.stat"):
        limits.append((_read_fields(stat).get("hierarchical_memory_limit"), folders[0]))  # ancestors out of view
    binding = [(limit, folder) for limit, folder in (*limits, *throttles) if limit is not None and limit < host_bytes]
    binding = [pair for pair in binding if os.path.exists(f"{pair[1]}/memory.stat")]  # a sandbox may leave it out
    if not binding:
        return MemorySource("host", host_bytes, None, root, kills_file, tuple(folders))
    limit_bytes, folder = min(binding, key=lambda pair: pair[0])
    return MemorySource(
        kind, limit_bytes, folder, root, kills_file, tuple(folders), (limit_bytes, folder) not in limits
    )


def _cgroup_folders(pid: int | str, root: str) -> tuple[MemoryKind, list[str]]:
    """The process's memory cgroup and its visible ancestors, innermost first."""
    try:
        with open(os.path.join(root, f"proc/{pid}/cgroup"), errors="surrogateescape") as file:
            rows = [line.rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return "host", []
    paths = {controller: row[2] for row in rows if len(row) == 3 for controller in row[1].split(",")}
    # A hybrid system has a "0::" line too, while memory stays on v1.
    on_v1 = "memory" in paths
    path = paths.get("memory" if on_v1 else "")
    for mount in reversed(read_mounts(os.path.join(root, "proc/self/mountinfo"))):
        has_memory = mount.fstype == "cgroup" and "memory" in mount.options.split(",")
        if path and (has_memory if on_v1 else mount.fstype == "cgroup2") and is_within(path, mount.root):
            top = os.path.join(root, mount.point.lstrip("/"))
            names = [name for name in path[len(mount.root) :].split("/") if name]
            if ".." not in names:
                folders = [os.path.join(top, *names[:depth]) for depth in range(len(names), -1, -1)]
                return "cgroup-v1" if on_v1 else "cgroup-v2", folders
    return "host", []


def _read_host(root: str) -> dict[str, int]:
    """/proc/meminfo, in bytes."""
    if sys.platform != "linux":
        return _host_off_linux()
    return {name: kib * 1024 for name, kib in _read_fields(os.path.join(root, "proc/meminfo")).items()}


def _host_off_linux() -> dict[str, int]:
    import psutil

    memory = psutil.virtual_memory()
    return {"MemTotal": memory.total, "MemFree": memory.available, "SwapFree": psutil.swap_memory().free}


def _read_fields(path: str) -> dict[str, int]:
    with open(path, "rb", buffering=0) as file:
        rows = [line.split() for line in file.read().decode().splitlines()]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _read_number(path: str) -> int | None:
    """None for "max", and for a file that is not there."""
    try:
        with open(path) as file:
            return int(file.read())
    except (OSError, ValueError):
        return None

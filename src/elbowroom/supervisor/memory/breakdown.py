"""Splits the job's memory into parts that add up: the main process, workers' private pages, batches, and the rest.

Resident sizes cannot be summed, since forked workers share most pages with their parent. Proportional sizes miss the
queued batches, which are descriptors that nobody has mapped.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import time
from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from elbowroom.limits.mounts import SHM
from elbowroom.limits.procfs import FLAGS, PARENT, open_files, stat_fields
from elbowroom.limits.rlimits import read_rlimits

if TYPE_CHECKING:
    from elbowroom.journal.records import AddressSpaceRecord, ProcessesRecord
    from elbowroom.limits.memory import MemorySource
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.memory.loaders import Loaders
    from elbowroom.supervisor.tracking.disks import Disks

_SIZE = re.compile(rb"\n(\w+):\s+(\d+) kB")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_NEAR_ADDRESS_LIMIT = 0.9
_LIMITED_SIZES: dict[Literal["as", "data"], bytes] = {"as": b"VmPeak", "data": b"VmData"}
_LISTED_WORKERS = 16
_MINOR_FAULTS = 7  # its position in `stat_fields`
_SIBLING_RATIO = 5
_LIFTED_PREFIX = "/memfd:elbowroom-segment"

_Segments = dict[tuple[int, int], tuple[int, bool]]  # by device and inode: the bytes, and whether it was lifted


@dataclass
class _Process:
    """What /proc says of one process."""

    pid: int
    parent: int
    is_fork: bool
    faults: int  # a fork takes one for each page that it copies
    sizes: dict[bytes, int]  # of /proc/PID/status

    @property
    def anon(self) -> int:
        return self.sizes.get(b"RssAnon", 0)


class Split:
    """Makes the splits, and remembers between them what is slow to count."""

    def __init__(self, run: Run, disks: Disks, loaders: Loaders) -> None:
        self._run, self._disks, self._loaders = run, disks, loaders
        self._shared: dict[int, tuple[float, int]] = {}  # by pid: when its shared pages were last counted, and how many
        self._inherited: dict[int, int] = {}  # by pid: the most that a fork can have had from its parent

    def measure(
        self, source: MemorySource, pids: list[int], allowance_s: float
    ) -> tuple[ProcessesRecord, AddressSpaceRecord | None] | None:
        """A `processes` record, and an `address_space` one if a process is near that limit. None if the job is ending.

        `allowance_s` is the CPU time for counting shared pages; forks that it does not reach are taken to be like
        their siblings."""
        processes = {process.pid: process for process in map(_read_process, pids) if process and process.anon}
        workers = self._loaders.worker_pids & processes.keys()
        if not processes or any(processes[pid].parent not in processes for pid in workers):
            return None
        shared = self._shared_with_parent(processes, allowance_s)
        # The figures that move fastest are read last and together.
        for process in processes.values():
            process.sizes = _sizes(f"/proc/{process.pid}/status")
        if any(not process.anon for process in processes.values() if not process.is_fork):
            return None  # its pages are still being freed, and would be nobody's
        reading, backlog = source.read(), self._loaders.backlog_bytes()
        private = {pid: max(0, process.anon - shared.get(pid, 0)) for pid, process in processes.items()}
        forks = {pid for pid in shared if processes[pid].parent in processes and pid not in self._loaders.owner_pids}
        workers |= forks
        main = max(private.keys() - workers, key=private.__getitem__)

        copied, kept_for_parents = self._copies([processes[pid] for pid in forks], processes, shared)
        for pid, size in kept_for_parents.items():
            private[pid] -= size
        # Old pages of a parent that has rewritten them are its doing, though only the forks still map them.
        old_pages = self._stranded(processes, shared) + sum(kept_for_parents.values())
        in_ram, lifted = self._shared_memory(processes, is_host=source.folder is None)
        in_ram = min(in_ram, reading.shmem_bytes)
        queued = min(in_ram, backlog + self._loaders.in_hand_bytes())
        own_bytes = _sizes("/proc/self/status").get(b"RssAnon", 0)
        siblings = _siblings(processes, private)
        split: ProcessesRecord = {
            "k": "processes",
            "used_bytes": reading.used_bytes,
            "main_bytes": old_pages + private[main],
            "workers_bytes": sum(private[pid] for pid in workers),
            "queued_bytes": queued,
            "shared_bytes": in_ram - queued + reading.locked_file_bytes,
            "other_bytes": own_bytes + sum(private[pid] for pid in private.keys() - workers - {main}),
            "workers": len(workers),
            "each_worker_bytes": sorted((private[pid] for pid in workers), reverse=True)[:_LISTED_WORKERS],
            "copied_bytes": copied,
            "lifted_bytes": min(lifted, in_ram),
            "backlog_bytes": backlog,
            "allocated_bytes": sum(process.sizes.get(b"VmData", 0) for process in processes.values()),
            "siblings": len(siblings),
            "siblings_bytes": sum(siblings),
            "largest_sibling_bytes": max(siblings, default=0),
        }
        largest = address_space_of(max(processes.values(), key=lambda process: process.sizes.get(b"VmSize", 0)).pid)
        is_near = largest and largest["size_bytes"] > _NEAR_ADDRESS_LIMIT * largest["limit_bytes"]
        return split, largest if is_near else None

    def _shared_with_parent(self, processes: dict[int, _Process], allowance_s: float) -> dict[int, int]:
        """For each fork of a living process, its anonymous pages that are not its alone."""
        forks = [process for process in processes.values() if process.is_fork and process.parent in processes]
        family = {process.pid for process in forks} | {process.parent for process in forks}
        self._shared = {pid: entry for pid, entry in self._shared.items() if pid in family}
        began, deadline = time.monotonic(), time.thread_time() + allowance_s
        fresh: dict[int, list[int]] = {}
        # This walks the page tables, at 13 to 21 ms a GB, and holds up the process's own mmap calls meanwhile.
        for fork in sorted(forks, key=lambda process: self._shared.get(process.pid, (0.0, 0))):
            if fresh and time.thread_time() > deadline:
                break
            if fork.parent not in fresh:
                self._shared[fork.parent] = (began, _shared_anon(processes[fork.parent]))
            self._shared[fork.pid] = (began, _shared_anon(fork))
            fresh.setdefault(fork.parent, []).append(self._shared[fork.pid][1])
        shared = {}
        for fork in forks:
            counted_at, size = self._shared.get(fork.pid, (0.0, min(fork.anon, processes[fork.parent].anon)))
            if counted_at != began and (siblings := fresh.get(fork.parent)):
                typical = sum(siblings) // len(siblings)
                size = min(size, typical)  # what is shared only ever shrinks
            shared[fork.pid] = size
        return shared

    def _copies(
        self, forks: list[_Process], processes: dict[int, _Process], shared: dict[int, int]
    ) -> tuple[int, dict[int, int]]:
        """What the forks have copied themselves, and for each the pages that became its own by its parent's writes."""
        known, self._inherited = self._inherited, {}
        copied, left_behind = 0, {}
        for fork in forks:
            inherited = self._inherited[fork.pid] = known.get(fork.pid, min(fork.anon, processes[fork.parent].anon))
            unshared = max(0, min(inherited, fork.anon) - shared[fork.pid])
            own = min(unshared, fork.faults * mmap.PAGESIZE)
            copied += own
            left_behind[fork.pid] = unshared - own
        return copied, left_behind

    def _stranded(self, processes: dict[int, _Process], shared: dict[int, int]) -> int:
        """Pages that the parent has rewritten or freed since it forked, whose old copies the forks still share."""
        most: dict[int, int] = {}
        for pid, size in shared.items():
            most[processes[pid].parent] = max(size, most.get(processes[pid].parent, 0))
        return sum(max(0, size - self._shared.get(parent, (0.0, size))[1]) for parent, size in most.items())

    def _shared_memory(self, processes: dict[int, _Process], *, is_host: bool) -> tuple[int, int]:
        """All that the job has in RAM outside its processes' own pages, and how much of that was lifted."""
        segments: _Segments = {}
        for pid in (*processes, os.getpid()):  # the supervisor keeps the lifted segments that have names
            _add_open_segments(pid, segments)
        self._add_named_segments(processes, segments, is_host=is_host)
        samples = list(self._disks.latest.values())
        files = sum(sample["run_bytes"] for sample in samples if sample["fstype"] in ("tmpfs", "ramfs"))
        # A shared anonymous mapping has no descriptor, and shows only in the size of those who map it.
        mapped = max(process.sizes.get(b"RssShmem", 0) for process in processes.values())
        total = max(mapped, files + sum(size for size, _ in segments.values()))
        return total, sum(size for size, is_lifted in segments.values() if is_lifted)

    def _add_named_segments(self, pids: Container[int], segments: _Segments, *, is_host: bool) -> None:
        with contextlib.suppress(OSError), os.scandir(SHM) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    maker = entry.name.split("_")[1] if entry.name.startswith("torch_") else ""
                    # Under a cgroup, what is not the job's is cut off by the cgroup's own figure.
                    is_recent = status.st_uid == os.geteuid() and status.st_ctime >= self._run.started
                    if (is_recent and not is_host) or (maker.isdecimal() and int(maker) in pids):
                        segments[status.st_dev, status.st_ino] = (status.st_blocks * 512, False)


def _siblings(processes: dict[int, _Process], private: dict[int, int]) -> list[int]:
    """The sizes of the processes that work side by side, however they were started: the heaviest generation."""
    generations: dict[int, list[int]] = {}
    for pid, size in private.items():
        depth = 0
        while (pid := processes[pid].parent) in processes and depth < len(processes):
            depth += 1
        generations.setdefault(depth, []).append(size)
    # A pool has helpers beside its workers, such as multiprocessing's resource tracker.
    alike = [[size for size in sizes if size * _SIBLING_RATIO > max(sizes)] for sizes in generations.values()]
    return max((sizes for sizes in alike if len(sizes) > 1), key=sum, default=[])


def _add_open_segments(pid: int, segments: _Segments) -> None:
    for file in open_files(pid):
        if file.target.startswith((f"{SHM}/", "/memfd:")):
            with contextlib.suppress(OSError):
                status = file.stat()
                is_lifted = file.target.startswith(_LIFTED_PREFIX)
                segments[status.st_dev, status.st_ino] = (status.st_blocks * 512, is_lifted)


def _sizes(path: str) -> dict[bytes, int]:
    """The fields of a /proc file that are sizes, in bytes. Empty for a process that has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return {name: int(kib) * 1024 for name, kib in _SIZE.findall(file.read())}
    except OSError:
        return {}


def _read_process(pid: int) -> _Process | None:
    if not (fields := stat_fields(pid)):
        return None
    is_fork = bool(int(fields[FLAGS]) & _FORKED_WITHOUT_EXEC)
    return _Process(pid, int(fields[PARENT]), is_fork, int(fields[_MINOR_FAULTS]), _sizes(f"/proc/{pid}/status"))


def _shared_anon(process: _Process) -> int:
    pages = _sizes(f"/proc/{process.pid}/smaps_rollup")
    if not pages:  # before Linux 4.14
        return process.anon
    # Private_Dirty includes shared memory that no other process has mapped, such as a batch being made.
    mapped = _sizes(f"/proc/{process.pid}/status").get(b"RssShmem", 0)
    alone = max(0, 2 * pages.get(b"Pss_Shmem", mapped) - mapped)
    private = min(pages[b"Private_Dirty"] - alone, pages.get(b"Pss_Anon", pages[b"Anonymous"]))
    return max(0, pages[b"Anonymous"] - max(0, private))


def address_space_of(pid: int) -> AddressSpaceRecord | None:
    """The process's size, against the limit that it is nearest to. None if it has none."""
    limits, sizes = read_rlimits(pid), _sizes(f"/proc/{pid}/status")
    near = [
        (limit - sizes[field], name, limit, sizes[field])
        for name, field in _LIMITED_SIZES.items()
        if (limit := limits.get(name)) and field in sizes
    ]
    if not near:
        return None
    _, name, limit, size = min(near)
    return {
        "k": "address_space",
        "pid": pid,
        "rlimit": name,
        "limit_bytes": limit,
        "size_bytes": size,
        "resident_bytes": sizes[b"VmRSS"],
    }

"""Every limit that could kill the job for its memory, in the form in which the mover watches them."""

import contextlib
import mmap
import os

from elbowroom.limits.memory import MemoryReading, MemorySource
from elbowroom.limits.other_killers import polled_slurm_limit, ray_share
from elbowroom.limits.procfs import RESIDENT_PAGES, all_pids, stat_fields
from elbowroom.protocol.paging import ALL_MEMBERS
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.mover.ledger import Limit, margin_bytes

_Gauge = tuple[str, tuple[tuple[str, int], ...]]

_SEARCH_S = 1.0
_PROCESS_BYTES = 192 << 10  # a small Python's page tables and kernel stack, which cgroup v1 does not list
_STEPS = 8  # in a margin: figures that drift are rounded to these, so that the mover is seldom disturbed


class JobLimits:
    """Service thread only."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_ray = "RAY_RAYLET_PID" in os.environ or "RAY_JOB_ID" in os.environ
        self._workers: dict[int, tuple[int, int]] = {}
        self._is_of_slurm_job: dict[int, bool] = {}
        self._source: MemorySource | None = None
        self._gauges: tuple[_Gauge, ...] = ()  # of the source, and of the machine
        self._slurm_bytes: int | None = None
        self._slurm_others_bytes = 0
        self._search_at = 0.0

    @property
    def kernel_share(self) -> float:
        """The share of the kernel's limit that the job can really use."""
        return ray_share() if self._has_ray else 1.0

    def add_worker(self, pid: int, kill_bytes: int, pause_bytes: int) -> None:
        self._workers[pid] = (kill_bytes, pause_bytes)

    def current(self, source: MemorySource, reading: MemoryReading, now: float, *, has_moved: bool) -> list[Limit]:
        if source != self._source:
            self._source, self._gauges = source, (_use_of(source), _use_of(source._replace(folder=None)))
            self._slurm_bytes = polled_slurm_limit(source.limit_bytes)
        if now >= self._search_at:
            self._search_at = now + _SEARCH_S
            self._search(reading)
        base_bytes = _rounded(reading.unlisted_bytes, source.limit_bytes) if source.folder else source.limit_bytes
        member_bytes = _PROCESS_BYTES if source.kind == "cgroup-v1" else 0
        limits = [Limit(int(self.kernel_share * source.limit_bytes), base_bytes, *self._gauges[0], 0, member_bytes)]
        if source.folder:  # the machine may have less left than the cgroup allows
            limits.append(Limit(source.limit_bytes, source.limit_bytes, *self._gauges[1]))
        if self._slurm_bytes:
            others_bytes = _rounded(self._slurm_others_bytes, self._slurm_bytes)
            limits.append(Limit(self._slurm_bytes, others_bytes, pid=ALL_MEMBERS))
        # A rescued worker that stayed past Dask's pause would never be given work again.
        limits += [Limit(sizes[has_moved], pid=pid) for pid, sizes in self._workers.items()]
        return limits

    def _search(self, reading: MemoryReading) -> None:
        self._workers = {pid: sizes for pid, sizes in self._workers.items() if stat_fields(pid)}
        if not self._has_ray and reading.used_bytes > reading.limit_bytes / 8:
            self._has_ray = any(_program_of(pid) == b"raylet\n" for pid in self._run.processes.pids())
        if self._slurm_bytes:
            self._slurm_others_bytes = self._count_slurm_others()

    def _count_slurm_others(self) -> int:
        """The resident sizes of the Slurm job's processes that the mover does not count: other ranks, and our own."""
        self._is_of_slurm_job = {pid: self._belongs_to_slurm_job(pid) for pid in all_pids()}
        counted = {pid for pid, _ in self._run.shared.paging.ports()}
        others = [stat_fields(pid) for pid, belongs in self._is_of_slurm_job.items() if belongs and pid not in counted]
        return sum(int(fields[RESIDENT_PAGES]) for fields in others if fields) * mmap.PAGESIZE

    def _belongs_to_slurm_job(self, pid: int) -> bool:
        if pid in self._is_of_slurm_job:
            return self._is_of_slurm_job[pid]
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            return b"SLURM_JOB_ID=" + os.environb.get(b"SLURM_JOB_ID", b"?") in file.read().split(b"\0")
        return False


def _use_of(source: MemorySource) -> _Gauge:
    """The source's gauge, turned from room into use. Swap is no room here: a cgroup may ration it, and zram's is
    RAM."""
    path, weights = source.gauge()
    return path, tuple((name, -weight) for name, weight in weights.items() if not name.startswith("Swap"))


def _program_of(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read()
    return b""


def _rounded(size_bytes: int, limit_bytes: int) -> int:
    step_bytes = max(1, margin_bytes(limit_bytes) // _STEPS)
    return round(size_bytes / step_bytes) * step_bytes

"""Notices the kernel's count of out-of-memory kills rising, and whether the victim was the job's."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from elbowroom.journal.records import OomKillRecord
    from elbowroom.limits.memory import MemoryReading, MemorySource
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.core.run import Run

_ALWAYS_RECORDED = 20
_LIST_ANYWAY_S = 5.0
_AGAIN_S = 1800.0
_TIGHT_SHARE = 0.8


class Kills:
    """Follows the kill counter, and keeps a recent list of the job's processes to find the victim in."""

    def __init__(self, run: Run, source: MemorySource, reading: MemoryReading) -> None:
        self._run, self._source = run, source
        self._counter = reading.oom_kills
        self.count = None if reading.oom_kills is None else 0
        self._recorded = 0
        self._alive: list[int] = []
        self._listed = (-math.inf, 0)  # when, and the memory in use then
        self._told_at = -math.inf

    @property
    def is_news(self) -> bool:
        """Whether kills are still few enough for each to be recorded whatever the journal's budget."""
        return self._recorded <= _ALWAYS_RECORDED

    def follow(self, source: MemorySource, reading: MemoryReading) -> None:
        if source.kills_file != self._source.kills_file:
            self._counter = reading.oom_kills
        self._source = source

    def job_is_alive(self) -> bool:
        return _fate(self._run.job_pid) == "alive"

    def poll(self, reading: MemoryReading, workers: Collection[int], end: JobEnd | None = None) -> bool:
        """Whether there was a kill since the last poll. `workers` are the loaders', as last seen alive."""
        was_killed = self._note_kill(reading, workers, end)
        # A Pool collects its dead worker at once, so only a recent list shows that one has gone.
        now, (listed_at, listed_bytes) = time.monotonic(), self._listed
        has_moved = abs(reading.used_bytes - listed_bytes) > reading.headroom_bytes / 10
        if was_killed or has_moved or now - listed_at > _LIST_ANYWAY_S:
            self._listed = (now, reading.used_bytes)
            with contextlib.suppress(OSError):
                self._alive = self._run.processes.pids()
        return was_killed

    def _note_kill(self, reading: MemoryReading, workers: Collection[int], end: JobEnd | None) -> bool:
        before, self._counter = self._counter, reading.oom_kills
        if before is None or reading.oom_kills is None or reading.oom_kills <= before:
            return False
        self.count = (self.count or 0) + reading.oom_kills - before
        victim, pid = self._victim(workers, self._alive, end)
        self._recorded += victim is not None
        kill: OomKillRecord = {
            "k": "oom_kill",
            "count": reading.oom_kills - before,
            "victim": victim,
            "pid": pid,
            "counter": "host" if self._source.counts_host_kills else "cgroup",
        }
        self._run.record(kill, essential=victim is not None and self.is_news)
        was_tight = self._listed[1] > _TIGHT_SHARE * reading.limit_bytes
        # The machine's counter also rises for other people's processes, while one of the job's ends in good order.
        is_ours = pid or not self._source.counts_host_kills or was_tight
        if victim in ("worker", "process") and is_ours and not end:
            self._tell(victim, pid)
        return True

    def _tell(self, victim: str, pid: int | None) -> None:
        """Tells the user at once, since the rest of the job may hang rather than fail."""
        if time.monotonic() - self._told_at < _AGAIN_S:
            return
        self._told_at = time.monotonic()
        what = "a data loader worker" if victim == "worker" else "a process of the job"
        lines = [
            f"the kernel killed {what} (pid {pid}) for lack of memory"
            if pid
            else f"the kernel killed a process for lack of memory just as {what} vanished"
        ]
        if victim == "process":
            lines.append("  the job may now hang if it waits for that process's work, as a multiprocessing.Pool would")
            lines.append(f"  if it makes no progress, end it; `elbowroom explain {self._run.id}` says what would fit")
        self._run.say(*lines)
        self._run.record(
            {"k": "memory_warning", "text": "\n".join(lines), "level": "killed", "eta_s": None, "checkpoint": None},
            essential=True,
        )

    def _victim(
        self, workers: Collection[int], others: Collection[int], end: JobEnd | None
    ) -> tuple[Literal["job", "worker", "process"] | None, int | None]:
        job = self._run.job_pid
        if _fate(job) == "killed" or (end and end.signal == signal.SIGKILL):
            return "job", job
        fates = {pid: _fate(pid) for pid in (*workers, *others, *self._run.processes.pids()) if pid != job}
        if killed := next((pid for pid, fate in fates.items() if fate == "killed"), None):
            return "worker" if killed in workers else "process", killed
        # Its parent has collected it already, and others may have ended since, so the exact one is not known.
        gone = {pid for pid, fate in fates.items() if fate == "gone"}
        if gone & set(workers):
            return "worker", None
        if gone:
            return "process", None
        return ("job", job) if _fate(job) == "gone" and not (end and end.code is not None) else (None, None)


def _fate(pid: int) -> str:
    """One of alive, killed, ended and gone. SIGKILL stays pending until the process's parent has collected it."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            status = file.read()
        pending = int(status.partition(b"\nShdPnd:")[2].split(None, 1)[0], 16)
    except (OSError, IndexError):
        return "gone"
    if pending >> (signal.SIGKILL - 1) & 1:
        return "killed"
    return "ended" if b"\nState:\tZ" in status else "alive"

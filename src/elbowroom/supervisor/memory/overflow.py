"""The supervisor's side of memory that is moved to disk: where to, how much, and what the user is told.

The moving itself is done by another process; see supervisor/mover/.
"""

from __future__ import annotations

import contextlib
import math
import os
from typing import TYPE_CHECKING

from elbowroom.errors import UsageError
from elbowroom.limits.mounts import read_mounts, room_at, usable_bytes
from elbowroom.limits.overflow_disk import find_overflow_folder, why_unfit
from elbowroom.supervisor.core.preload import why_no_library
from elbowroom.supervisor.memory.job_limits import JobLimits
from elbowroom.supervisor.memory.overflow_strain import Strain
from elbowroom.supervisor.memory.overflow_tuning import Tuning
from elbowroom.supervisor.mover.handle import Mover
from elbowroom.supervisor.mover.ledger import Ledger, margin_bytes
from elbowroom.supervisor.options import OVERFLOW_OFF, Options
from elbowroom.units import format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import OverflowRecord, Record
    from elbowroom.limits.memory import MemoryReading, MemorySource
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.disks import Disks

_SURVEY_S = 2.0
_FEWEST_SAVES = 2


def _why_not_made(folder: str) -> str | None:
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError:
        return "it is not a folder"
    except OSError as error:
        return f"it cannot be made ({error.strerror})"
    return None


def _find_folder(options: Options) -> tuple[str | None, str | None]:
    """The folder, or why there is none. Raises UsageError for a chosen one that will not do."""
    if options.observe or options.overflow == OVERFLOW_OFF:
        return None, "--observe changes nothing" if options.observe else "--overflow is off"
    if options.overflow and (reason := _why_not_made(options.overflow) or why_unfit(options.overflow, read_mounts())):
        raise UsageError(f"memory cannot overflow to {options.overflow}: {reason}")
    if reason := why_no_library():
        return None, reason
    return find_overflow_folder(options.overflow, options.spill)


class Overflow:
    """Service thread only, except `take_room`."""

    def __init__(self, run: Run, disks: Disks) -> None:
        self.folder, self._why_not = _find_folder(run.options)
        self.limits = JobLimits(run)
        self._run = run
        self._disks = disks
        self._mover: Mover | None = None
        self._ledger = Ledger()  # all zeros until there is a mover
        self._strain = Strain(run)
        self._tuning = Tuning()
        self._mount = run.mounts.holding(self.folder).point if self.folder else None
        self._free_bytes = room_at(self.folder).free_bytes if self.folder else 0
        self._room_bytes = self._free_bytes // 2
        self._save_bytes: dict[str, int] = {}  # by series, on the overflow's mount
        self._saves_left = _FEWEST_SAVES
        self._survey_at = 0.0
        self._recorded: tuple[float, OverflowRecord | None] = (-math.inf, None)

    def start(self, source: MemorySource, reading: MemoryReading) -> None:
        """Forks the mover. This comes before the job starts, and before the supervisor has threads."""
        if not self.folder:
            return
        limits = self.limits.current(source, reading, 0.0, has_moved=False)
        try:
            self._mover = Mover(self._run.shared, self.folder, limits, self._free_bytes // 2, self._most_bytes())
        except OSError as error:
            self.folder, self._why_not = None, f"its helper process could not start ({error.strerror})"
            return
        self._ledger = self._mover.ledger
        self._room_bytes = min(self._room_bytes, self._ledger.most_bytes)
        self._run.processes.strangers.add(self._mover.pid)

    def _most_bytes(self) -> int | None:
        """The most that may go to disk.

        Half of a pod's ephemeral storage. Kubernetes does not see nameless files, so nothing else would bound them.
        """
        if not self.folder or "KUBERNETES_SERVICE_HOST" not in os.environ:
            return None
        from elbowroom.limits.other_killers import ephemeral_storage_limit
        from elbowroom.limits.platform import short_lived

        limit_bytes = ephemeral_storage_limit()
        is_ephemeral = short_lived(self.folder, self._run.mounts.holding(self.folder), "kubernetes")
        return limit_bytes // 2 if limit_bytes and is_ephemeral else None

    @property
    def has_moved(self) -> bool:
        return bool(self._ledger.peak_disk_bytes)

    def is_catching(self, reading: MemoryReading) -> bool:
        """Whether the job can be expected to live past its limit."""
        ledger = self._ledger
        has_room = bool(self._mover) and self._room_bytes > 0 and not ledger.refusals
        return has_room and not ledger.obstacle and reading.headroom_bytes > margin_bytes(reading.limit_bytes) / 4

    def what_happens_next(self) -> str:
        """A line for a warning about memory."""
        if not self.folder:
            return f"it cannot overflow to disk: {self._why_not}"
        if self._ledger.refusals:
            return f"{self.folder} has no room for more of it"
        if self._obstacle:
            return f"a process's memory cannot be moved to disk, because {self._obstacle}"
        return f"at the limit, memory that is not in use moves to {self.folder}, up to {format_size(self._room_bytes)}"

    def advice(self, mount: str) -> list[str]:
        """A line for the notice about a call that is held on `mount`."""
        if not (self._ledger.disk_bytes and mount == self._mount):
            return []
        size = format_size(self._ledger.disk_bytes)
        return [f"{size} there is the job's memory, which has overflowed; next time, name another disk: --overflow DIR"]

    def take_room(self, size_bytes: int) -> str | None:
        """The folder, if it has room to spare for a shared segment of that size."""
        if not self._mover or self._run.options.observe or size_bytes > self._room_bytes:
            return None
        self._room_bytes -= size_bytes
        self._survey_at = 0.0
        return self.folder

    def on_record(self, record: Record) -> None:
        if record["k"] == "save" and record["mount"] == self._mount:
            self._save_bytes[record["series"]] = record["bytes"]
        elif record["k"] == "progress" and record["saves_left"] is not None:
            most = record["save_limit"] + 1 if record["save_limit"] else math.inf
            self._saves_left = int(max(_FEWEST_SAVES, min(record["saves_left"], most)))

    def poll(self, source: MemorySource, reading: MemoryReading, now: float) -> None:
        ledger = self._ledger
        if self._mover:
            if self.has_moved and (stretch := self._strain.poll(ledger, self._room_bytes, self._enough_bytes, now)):
                self._tuning.add(stretch)
            first, *others = self.limits.current(source, reading, now, has_moved=self.has_moved)
            self._mover.set_limits([first._replace(cache_bytes=self._tuning.cache_bytes(first.limit_bytes)), *others])
            self._mover.set_read_ahead(self._tuning.read_ahead)
            if now >= self._survey_at:
                is_wanted = self.has_moved or reading.headroom_bytes < reading.limit_bytes / 2
                self._survey_at = now + (_SURVEY_S if is_wanted else 15 * _SURVEY_S)
                self._survey()
            self._tell()
        if ledger.stops or reading.headroom_bytes < 2 * margin_bytes(reading.limit_bytes):
            self._record(now)

    def _survey(self) -> None:
        """Works out how much of the disk moved memory may take.

        It may have half of the room that there would be without it, and none that the next saves need.
        """
        assert self._mount
        ledger = self._ledger
        with contextlib.suppress(OSError):
            sample = self._disks.sample(self._mount)
            usable = self._free_bytes = usable_bytes(sample)
            for_saves = self._saves_left * sum(self._save_bytes.values())
            self._room_bytes = max(0, min((usable - ledger.disk_bytes) // 2, usable - for_saves))
            ledger.floor_bytes = sample["free_bytes"] - self._room_bytes
            self._room_bytes = min(self._room_bytes, ledger.most_bytes - ledger.disk_bytes)

    def _tell(self) -> None:
        ledger, run = self._ledger, self._run
        if self.has_moved:
            full = f"{format_size(ledger.used_bytes)} of {format_size(ledger.limit_bytes)}"
            run.say_once(
                "overflow",
                f"RAM is nearly full ({full}), so parts of the job's memory that are not in use go to disk in "
                f"{self.folder}. The results stay the same.",
            )
        if ledger.refusals:
            run.say_once(
                "overflow full",
                f"{self.folder} has no room to spare for more of the job's memory, so the job may be killed. "
                "Free some room there.",
            )
        if ledger.bug:
            bug, ledger.bug = ledger.bug.decode(errors="replace"), b""
            run.say_once("overflow bug", f"internal error ({bug.splitlines()[-1]}); a move failed, the job goes on")
            run.record({"k": "bug", "traceback": bug})

    @property
    def _obstacle(self) -> str | None:
        return self._ledger.obstacle.decode(errors="replace") or None

    @property
    def _enough_bytes(self) -> int:
        """The limit under which nothing would have been moved."""
        ledger = self._ledger
        needed_bytes = max(ledger.needed_bytes, ledger.used_bytes)
        return int((needed_bytes + margin_bytes(needed_bytes)) / self.limits.kernel_share)

    def _record(self, now: float, *, last: bool = False) -> None:
        ledger = self._ledger
        record: OverflowRecord = {
            "k": "overflow",
            "folder": self.folder,
            "mount": self._mount,
            "why_not": self._why_not,
            "bytes": ledger.disk_bytes,
            "peak_bytes": ledger.peak_disk_bytes,
            "enough_bytes": self._enough_bytes,
            "ran_out": bool(ledger.refusals),
            "cost_s": round(self._strain.cost_s(ledger), 1),
            "stops": ledger.stops,
            "longest_stop_s": ledger.longest_stop_ms / 1000,
            "obstacle": self._obstacle,
        }
        recorded_at, recorded = self._recorded
        is_news = not recorded or _news_in(recorded) != _news_in(record)
        if record != recorded and (last or is_news or now - recorded_at >= max(0.2, self._run.age_s / 300)):
            self._recorded = (now, record)
            self._run.record(record, essential=last or is_news)

    def stop(self) -> None:
        if self._mover:
            self._mover.finish()

    def finish(self, now: float, *, has_failed: bool) -> None:
        self.stop()
        self._tell()
        if has_failed or self.has_moved:
            self._record(now, last=True)
        if self.has_moved and not has_failed:
            cost = format_duration(max(0.1, self._strain.cost_s(self._ledger)))
            self._run.say(
                f"the job finished with up to {format_size(self._ledger.peak_disk_bytes)} of its memory on disk, which "
                f"cost about {cost}. With {format_size(self._enough_bytes)} of RAM it would have needed none."
            )


def _news_in(record: OverflowRecord) -> tuple[object, ...]:
    return bool(record["peak_bytes"]), record["ran_out"], record.get("obstacle")

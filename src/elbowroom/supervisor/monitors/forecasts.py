"""Records how long the run is, and warns when a mount is going to fill. It never stops the job."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.supervisor.core.part import Part

if TYPE_CHECKING:
    from elbowroom.forecast.alarms import Alarms
    from elbowroom.forecast.history import History
    from elbowroom.forecast.projection import Projection
    from elbowroom.journal.records import Record
    from elbowroom.protocol.messages import Message, ProgressMessage, Reply
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.holds.holds import Holds
    from elbowroom.supervisor.tracking.disks import Disks

_KINDS = frozenset({"disk", "save", "drop", "progress", "slurm", "hold", "resume", "failure"})
_FIRST_FORECAST_S = 10.0  # without a save, nothing can be said before this; short jobs never load the model
_LEAST_INTERVAL_S = 1.0  # saves that come faster leave no time in between
_SAMPLES_APART_S = 2.0
_RECHECK_S = 0.08  # long enough for `Saves` to record a deletion that has only just been reported


class Forecasts(Part):
    """Feeds the run's records to the forecast, and passes on its warnings."""

    def __init__(
        self,
        run: Run,
        disks: Disks,
        holds: Holds,
        make_room: Callable[[str, int], None] | None = None,
        would_prune: Callable[[str], tuple[bool, bool]] = lambda pattern: (False, False),
        would_spill: Callable[[str], bool] = lambda mount: False,
    ) -> None:
        """`make_room` takes a mount and the bytes that its next save needs."""
        self._make_room, self._would_prune, self._would_spill = make_room, would_prune, would_spill
        self._prepared: dict[str, tuple[str, int]] = {}  # by mount: the save after which room was last asked for
        self.run = run
        self._disks, self._holds = disks, holds
        self._alarms: Alarms | None = None
        self._unread: list[Record] = []
        self._is_rechecking = False

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "progress" and isinstance(message.get("at"), float):
            self._record_progress(message)
        return None

    def _record_progress(self, message: ProgressMessage) -> None:
        """The values come from a trainer's own attributes, which may hold anything."""
        mount = None
        if (staging := _text(message.get("staging"))) is not None:
            with contextlib.suppress(TimeoutError):
                real_path = self.run.loop.on_mount(staging, partial(os.path.realpath, staging))
                mount = self._disks.watch(os.path.join(real_path, ""))
        self.run.record(
            {
                "k": "progress",
                "source": _text(message.get("source")),
                "folder": _text(message.get("folder")),
                "at": message["at"],
                "step": _number(message.get("step")),
                "total_steps": _number(message.get("total_steps")),
                "saves_left": _number(message.get("saves_left")),
                "save_limit": _number(message.get("save_limit")),
                "inherited": _number(message.get("inherited")),
                "ends_at": _number(message.get("ends_at")),
                "staging_mount": mount,
            }
        )

    def on_record(self, record: Record) -> None:
        if record["k"] in _KINDS:
            self._unread.append(record)
            is_urgent = record["k"] in ("save", "drop")
            self.run.loop.tick_soon(self, 0.0 if is_urgent else _SAMPLES_APART_S)

    def tick(self, now: float) -> float:
        if not self._alarms and self.run.age_s < _FIRST_FORECAST_S and not any(r["k"] == "save" for r in self._unread):
            return _FIRST_FORECAST_S - self.run.age_s
        from elbowroom.forecast.alarms import Alarms

        alarms = self._alarms = self._alarms or Alarms()
        for record in self._unread:
            alarms.add(record)
        self._unread.clear()
        if (quiet_s := alarms.quiet_until - time.time()) > 0:
            return quiet_s
        held = {hold.mount for hold in self._holds.waiting.values()}
        due = [found for found in alarms.due(time.time()) if found.mount not in held]
        if due and not self._is_rechecking:
            self._is_rechecking = True
            return _RECHECK_S
        self._is_rechecking = False
        for found in due:
            alarms.told(found)
            self._warn(found, has_quota=alarms.history.mounts[found.mount].has_quota)
        if self.run.options.spill:
            self._prepare_next_saves(alarms.history, held)
        return math.inf

    def _prepare_next_saves(self, history: History, held: set[str]) -> None:
        from elbowroom.forecast.projection import project

        for found in project(history):
            trend, main = found.trend, found.trend.main
            if not main or found.saves_left != 0 or found.resource != "disk" or found.mount in held:
                continue
            is_slow = main.interval_s is None or main.interval_s >= _LEAST_INTERVAL_S
            if self._make_room and is_slow and self._prepared.get(found.mount) != (main.pattern, main.done):
                self._prepared[found.mount] = (main.pattern, main.done)
                need_bytes = trend.demand(max(trend.now, main.last_at + (main.interval_s or 0.0)))
                self._make_room(found.mount, math.ceil(need_bytes))

    def _warn(self, found: Projection, *, has_quota: bool) -> None:
        from elbowroom.forecast.wording import causes, headline

        lines = [headline(found, has_quota=has_quota), f"  {causes(found, self.run.short)}", f"  {self._advice(found)}"]
        self.run.say(*lines)
        self.run.record(
            {
                "k": "forecast",
                "mount": found.mount,
                "text": "\n".join(lines),
                "resource": found.resource,
                "saves_left": found.saves_left,
                "seconds_left": found.seconds_left,
                "short_bytes": found.short_bytes,
            }
        )

    def _advice(self, found: Projection) -> str:
        options = self.run.options
        if options.observe:
            return "make room before then: under --observe the job gets the error"
        can_thin, can_keep = self._can_prune(found)
        can_spill = found.resource == "disk" and self._would_spill(found.mount)  # a link takes an inode too
        if can_spill and (folder := self._spill_folder_for(found.mount)):
            return f"when it is full, --spill moves this run's oldest files to {folder}; see that it has room"
        if options.keep and can_keep:
            return f"when it is full, --keep deletes the oldest checkpoints that it safely can, down to {options.keep}"
        if options.thin and can_thin:
            return "when it is full, --thin deletes old optimizer state, which only slows the growth; every model stays"
        if options.on_full:
            return "when it is full, your --on-full command runs"
        return self._advice_without_remedy(can_spill=can_spill, can_keep=can_keep)

    def _can_prune(self, found: Projection) -> tuple[bool, bool]:
        main = found.trend.main
        is_piling_up = main and main.is_numbered and (main.limit is None or main.limit > 1)
        return self._would_prune(main.pattern) if main and is_piling_up else (False, False)

    def _advice_without_remedy(self, *, can_spill: bool, can_keep: bool) -> str:
        flags = [flag for flag, would_help in (("--spill DIR", can_spill), ("--keep N", can_keep)) if would_help]
        remedy = f", or: elbowroom room {self.run.id} {' or '.join(flags)}" if flags else ""
        otherwise = "the job waits when it is full" if self._holds.wait_s else "the job gets the error"
        return f"make room before then{remedy}; otherwise {otherwise}"

    def _spill_folder_for(self, point: str) -> str | None:
        """The first spill folder that the remedy would not refuse."""
        from elbowroom.limits.suggest import folder_obstacle

        home = self.run.mounts.holding(point)
        for folder in self.run.options.spill:
            with contextlib.suppress(OSError):
                device = self.run.loop.on_mount(point, partial(os.stat, point)).st_dev
                if not self.run.loop.on_mount(folder, partial(folder_obstacle, home, device, folder)):
                    return folder
        return None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) else None

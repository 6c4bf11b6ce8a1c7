"""Records what the job's processes report of their GPUs, and tells the user what is news."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from elbowroom.diagnosis.gpu import describe_rescue, find_growth
from elbowroom.units import format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.diagnosis.gpu import Growth
    from elbowroom.journal.records import GpuJobRecord, GpuLevel
    from elbowroom.supervisor.core.run import Run

_TOLD_SPIKES = 3
_KEPT_REPORTS = 400
_SETTLING_STEPS = 12  # after a shortage is found to last, before its cost is worth telling


@dataclass
class _Process:
    """What one process has reported, and what has been said about it."""

    reports: list[GpuJobRecord] = field(default_factory=list)
    recorded_at: float = 0.0
    roomy_lost_s: float = 0.0  # what had been lost when it was last at full speed
    is_told: bool = False  # of the shortage that it is in
    lasting_since: tuple[float, int] | None = None  # the time and the step, until it has been told


class GpuNotices:
    """Decides what to tell the user about the GPU's memory."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._processes: dict[int, _Process] = {}
        self._spikes = 0
        self._warned: set[tuple[GpuLevel, int]] = set()

    def on_report(self, report: GpuJobRecord, free_bytes: int | None, held_bytes: int, checkpoint: str | None) -> None:
        process = self._processes.setdefault(report["pid"], _Process())
        report["t"] = time.time()
        has_changed = report["phase"] != (process.reports[-1]["phase"] if process.reports else "roomy")
        process.reports.append(report)
        if len(process.reports) > _KEPT_REPORTS:
            del process.reports[1:-1:2]
        self._record(process, report, has_changed)
        if has_changed:
            self._tell_change(process, report)
        if process.lasting_since and report["phase"] == "lasting":
            self._tell_cost(process, report, process.lasting_since)
        if growth := find_growth(process.reports):
            self._warn_of_growth(report, growth, free_bytes, held_bytes, checkpoint)

    def _record(self, process: _Process, report: GpuJobRecord, has_changed: bool) -> None:
        spacing_s = self._run.age_s / 60 * len(self._processes)  # so that a month's reports fit in the journal
        if has_changed or report["t"] - process.recorded_at >= min(spacing_s, self._run.age_s / 10):
            process.recorded_at = report["t"]
            is_rare = report["phase"] == "gave-up" or self._spikes < _TOLD_SPIKES
            self._run.record(report, essential=has_changed and is_rare)

    def _tell_change(self, process: _Process, report: GpuJobRecord) -> None:
        gpu = f"GPU {report['gpu']}"
        if report["phase"] == "rescued":
            self._spikes += 1
            process.is_told = self._spikes <= _TOLD_SPIKES
            if process.is_told:
                self._tell_rescue(report)
        elif report["phase"] == "lasting":
            process.lasting_since = (report["t"], report["step"] or 0)
        elif report["phase"] == "gave-up":
            self._warn(
                "gave-up",
                report,
                f"{gpu} stays full, and with host RAM standing in the job is {report['slowdown']:.1f} times as slow."
                f" That has cost {format_duration(report['lost_s'])}, so the job now gets its out-of-memory error.",
                "  To let it go on slowly instead, run it with --wait forever.",
            )
        else:
            lost_s, process.roomy_lost_s = report["lost_s"] - process.roomy_lost_s, report["lost_s"]
            cost = f" The steps in between took {format_duration(lost_s)} longer than usual." if lost_s else ""
            if process.is_told:
                self._run.say(f"{gpu} has room again, and the job is back at full speed.{cost * bool(report['step'])}")

    def _tell_rescue(self, report: GpuJobRecord) -> None:
        when = "" if report["step"] is None else f" after step {report['step']:,}"
        results = "; the results stay the same"
        if report["has_other_plans"]:
            results = ". cuDNN had already chosen leaner algorithms, as it would without elbowroom"
        stand_in = f"{format_size(report['host_bytes'])} of host RAM stands in for it"
        lines = [f"GPU {report['gpu']} is full{when}. {stand_in}{results}."]
        if self._spikes == _TOLD_SPIKES:
            lines.append("  Further short shortages are met in the same way, and summed up at the end.")
        self._warn("rescued", report, *lines)

    def _tell_cost(self, process: _Process, report: GpuJobRecord, since: tuple[float, int]) -> None:
        has_settled = report["step"] - since[1] >= _SETTLING_STEPS if report["step"] else report["t"] - since[0] > 5
        if has_settled and report["slowdown"]:
            process.lasting_since = None
            process.is_told = ("lasting", report["gpu"]) not in self._warned
            if process.is_told:
                self._warn(
                    "lasting",
                    report,
                    f"GPU {report['gpu']} stays full, so {format_size(report['host_bytes'])} stays in host RAM until"
                    f" there is room again. The job takes {max(1.0, report['slowdown']):.1f} times as long for now.",
                )

    def _warn_of_growth(
        self, report: GpuJobRecord, growth: Growth, free_bytes: int | None, held_bytes: int, checkpoint: str | None
    ) -> None:
        level: GpuLevel
        if report["phase"] == "lasting" and report["share_bytes"]:
            level, room_bytes, horizon_s = "share", report["share_bytes"] - held_bytes, math.inf
            fate = f"the {format_size(report['share_bytes'])} of host RAM that may stand in for it runs out"
        elif report["phase"] == "roomy" and free_bytes is not None:
            level, horizon_s = "growth", 2 * growth.seconds  # not much further ahead than it has been seen
            room_bytes = free_bytes + max(0, report["reserved_bytes"] - report["peak_bytes"])
            fate = "the card is full"
        else:
            return
        eta_s = max(0, room_bytes) / growth.bytes_a_second
        if eta_s < horizon_s and (level, report["gpu"]) not in self._warned:
            saved = f"The newest whole checkpoint is {self._run.short(checkpoint)}." if checkpoint else ""
            self._warn(
                level,
                report,
                f"the job's memory on GPU {report['gpu']} grows by {format_size(growth.bytes_a_step)} a step."
                f" If this continues, {fate} in about {format_duration(eta_s)}.",
                f"  Look for tensors that are kept from step to step. {saved}".rstrip(),
                eta_s=eta_s,
            )

    def _warn(self, level: GpuLevel, report: GpuJobRecord, *lines: str, eta_s: float | None = None) -> None:
        self._warned.add((level, report["gpu"]))
        self._run.say(*lines)
        text = "\n".join(lines)
        self._run.record(
            {"k": "gpu_warning", "gpu": report["gpu"], "level": level, "text": text, "eta_s": eta_s}, essential=True
        )

    def sum_up(self) -> None:
        last = [process.reports[-1] for process in self._processes.values()]
        for report in last:
            if report["peak_host_bytes"]:
                self._run.record(report, essential=True)
        if rescue := describe_rescue(last):
            self._run.say(f"{rescue[0]}. With that much more free on the card, the job would need none.")

"""Has room spared for programs that cannot be held, and names the files that they had open if a disk filled anyway."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.limits.mounts import usable_bytes
from elbowroom.limits.procfs import DELETED, open_files
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.units import KIB

if TYPE_CHECKING:
    from collections.abc import Mapping

    from elbowroom.journal.records import DiskSample, Record
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.disks import Disks

_POLL_S, _IDLE_S = 0.5, 1.0
_FULL_BYTES = 64 * KIB  # filesystems refuse a write before the last block is gone
_MOST_NAMED = 10
_NO_FILES = ("/dev/", "/proc/", "/sys/")


class UnseenWriters(Part):
    """Follows the open files of `programs`, which `BlindSpots` keeps up to date: each one's path, by process id."""

    def __init__(self, run: Run, disks: Disks, programs: Mapping[int, str]) -> None:
        self._run = run
        self._disks = disks
        self._programs = programs
        self._open: dict[str, dict[str, str]] = {}  # by mount and path: the program
        self._at_risk: dict[str, str] = {}

    def tick(self, now: float) -> float:
        self._find_open_files()
        for mount in self._open:
            with contextlib.suppress(OSError):
                self._note(self._disks.sample(mount))
        return _POLL_S if self._open else _IDLE_S

    def on_record(self, record: Record) -> None:
        if record["k"] == "save":  # from which the next one's size is known
            self._find_open_files()
        if (record["k"] == "hold" or record["k"] == "failure") and record["room"]:
            self._note(record["room"])  # by the last poll, as the full disk may have ended a program already
            self._find_open_files()
            self._note(record["room"])

    def _find_open_files(self) -> None:
        self._open = {}
        for pid, program in self._programs.items():
            for file in open_files(pid):
                path = file.target
                is_named = path.startswith("/") and not path.startswith(_NO_FILES) and not path.endswith(DELETED)
                if is_named and file.is_for_writing():
                    self._open.setdefault(self._disks.mount_of(path).point, {})[path] = os.path.basename(program)
        self._run.shared.spare_room_on(self._devices())

    def _devices(self) -> set[int]:
        devices = set()
        for mount, paths in self._open.items():
            with contextlib.suppress(OSError):
                devices |= self._run.loop.on_mount(mount, partial(_devices_of, list(paths)))
        return devices

    def on_switched_off(self) -> None:
        self._run.shared.spare_room_on(())

    def _note(self, sample: DiskSample) -> None:
        if sample["total_bytes"] and usable_bytes(sample) < _FULL_BYTES:
            self._at_risk |= self._open.get(sample["mount"], {})

    def finish(self, end: JobEnd) -> None:
        for program in sorted(set(self._at_risk.values())):
            paths = sorted(path for path, writer in self._at_risk.items() if writer == program)
            self._run.say(
                f"the disk was full while {program} ran, which cannot wait, so these files may be incomplete:",
                *(f"  {self._run.short(path)}" for path in paths[:_MOST_NAMED]),
                *([f"  and {len(paths) - _MOST_NAMED:,} more"] if len(paths) > _MOST_NAMED else []),
            )


def _devices_of(paths: list[str]) -> set[int]:
    """The files' own devices, since on an overlay they need not have the device of their mount."""
    devices = set()
    for path in paths:
        with contextlib.suppress(OSError):
            devices.add(os.stat(path).st_dev)
    return devices

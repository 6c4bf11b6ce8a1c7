"""The supervisor's side of the loaders' board: tells the gates the limit, and records what the loaders do."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

from elbowroom import libc
from elbowroom.injob import loader_board as at
from elbowroom.supervisor.mover.ledger import ahead_bytes, margin_bytes
from elbowroom.text import counted
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import LoaderRecord
    from elbowroom.limits.memory import MemoryReading, MemorySource
    from elbowroom.protocol.messages import LoaderSettings
    from elbowroom.supervisor.core.run import Run

_WORTH_TELLING_S = 1.0  # of waiting, summed over the workers
_SETTINGS = ("id", "rank", "workers", "prefetch_factor", "batch_size")
_MOST_LOADERS = 1000
_MARGIN_SHARE = 0.08  # of the limit, so that under a large one a job that peaks at 90% never meets the gate
_BEYOND_MOVER = 1.5  # since a batch can cost more than was expected


def most_margin_bytes(limit_bytes: int) -> int:
    """The room that a long queue leaves free. It is more than the mover wants, since a wait costs less than a move."""
    mover_bytes = margin_bytes(limit_bytes) + ahead_bytes(limit_bytes)
    return int(max(_MARGIN_SHARE * limit_bytes, _BEYOND_MOVER * mover_bytes))


class Loaders:
    """Reads the board. Its attributes are replaced and never changed in place, so any thread may read them."""

    def __init__(self, run: Run, source: MemorySource, reading: MemoryReading) -> None:
        self._run = run
        fd = libc.memory_file(f"{run.socket_name}-loaders")
        os.fchmod(fd, 0o600)
        self.environment = {at.VARIABLE: f"/proc/{os.readlink('/proc/self')}/fd/{fd}"}
        try:
            os.ftruncate(fd, at.BOARD_BYTES)
        except OSError:  # a tiny `ulimit -f`; the job gets no board, and its loaders are only watched
            os.close(fd)
            fd, self.environment = -1, {}
        self._board = at.LoaderBoard(fd)
        self.worker_pids: frozenset[int] = frozenset()  # with those of loaders that ended since the previous poll
        self.owner_pids: frozenset[int] = frozenset()
        self.can_back_off = False
        self._open: list[at.Slot] = []
        self._held_us: dict[int, tuple[int, int]] = {}  # by slot: when it was opened, and the waiting counted so far
        self._figures: dict[int, LoaderRecord] = {}
        self._recorded: dict[int, tuple[float, LoaderRecord]] = {}
        self.follow(source, reading)

    def follow(self, source: MemorySource, reading: MemoryReading) -> None:
        self._is_host = source.folder is None
        self._board.set_gauge(*source.gauge())
        self._publish(reading)

    def _publish(self, reading: MemoryReading) -> None:
        header = self._board.header
        header[at.MOST_MARGIN] = most_margin_bytes(reading.limit_bytes)
        header[at.ROOM_BASE] = 0 if self._is_host else reading.headroom_bytes + reading.used_bytes
        self._board.beat()

    def is_worker(self, pid: int) -> bool:
        """Asks the board itself, as `worker_pids` lacks a loader that has only just started. Any thread may call it."""
        return any(slot.words[at.STATE] != at.ENDED and pid in slot.column(at.PID) for slot in self._board.slots())

    def backlog_bytes(self) -> int:
        """The size of the batches that are made and not yet taken."""
        return sum(slot.ready_batches() * slot.words[at.BATCH_BYTES] for slot in self._open)

    def in_hand_bytes(self) -> int:
        """The size of the batch that each trainer is working on, and of those that workers are filling."""
        return sum((1 + sum(slot.column(at.BUSY))) * slot.words[at.BATCH_BYTES] for slot in self._open)

    def refresh(self, reading: MemoryReading, now: float) -> None:
        self._publish(reading)
        self._collect()
        for figures in self._figures.values():
            self._record(figures, now)
            if figures["held_s"] >= _WORTH_TELLING_S:
                self._run.say_once(
                    "loader held",
                    f"memory is short (the limit is {format_size(reading.limit_bytes)}), so the data loader prefetches"
                    " less; the results stay the same",
                    f"  {counted(figures['workers'], 'worker')} x prefetch_factor {figures['prefetch_factor']}"
                    f" x batches of {format_size(figures['batch_bytes'] or 0)}",
                )

    def _collect(self) -> None:
        were_open = {slot.number for slot in self._open}
        workers, now_open = set(), []
        for slot in self._board.slots():
            words = slot.words
            is_open = words[at.STATE] != at.ENDED and os.path.exists(f"/proc/{words[at.OWNER]}")
            is_new = words[at.OPENED_US] != self._held_us.get(slot.number, (0, 0))[0]
            if words[at.WORKERS] and (is_open or is_new or slot.number in were_open):
                self._add_up(slot)
                workers.update(slot.column(at.PID))
            if is_open:
                now_open.append(slot)
        self._open, self.worker_pids = now_open, frozenset(workers)
        self.owner_pids = frozenset(slot.words[at.OWNER] for slot in now_open)
        self.can_back_off = any(slot.words[at.GATED] and slot.ready_batches() > 1 for slot in now_open)
        active = {slot.words[at.LOADER_ID] for slot in now_open}
        for figures in self._figures.values():
            figures["active"] = figures["id"] in active or figures["batch_bytes"] is None

    def _add_up(self, slot: at.Slot) -> None:
        words = slot.words
        opened_us, counted_us = self._held_us.get(slot.number, (0, 0))
        held_us = sum(slot.column(at.HELD_US))
        self._held_us[slot.number] = (words[at.OPENED_US], held_us)
        new_s = max(0, held_us - (counted_us if opened_us == words[at.OPENED_US] else 0)) / 1e6
        before = self._figures.get(words[at.LOADER_ID])
        batch_bytes, making_bytes, held_s = (
            (before["batch_bytes"], before["making_bytes"], before["held_s"]) if before else (0, 0, 0.0)
        )
        self._keep(
            {
                "k": "loader",
                "id": words[at.LOADER_ID],
                "rank": None if words[at.RANK] < 0 else words[at.RANK],
                "workers": words[at.WORKERS],
                "prefetch_factor": words[at.PREFETCH],
                "batch_size": words[at.BATCH_SIZE] or None,
                "batch_bytes": max(words[at.PEAK_BATCH_BYTES], batch_bytes or 0),
                "making_bytes": max(words[at.PEAK_COST_BYTES], making_bytes or 0),
                "held_s": round(held_s + new_s, 3),
                "gated": bool(words[at.GATED]),
                "active": True,
            }
        )

    def _keep(self, figures: LoaderRecord) -> None:
        self._figures[figures["id"]] = figures
        if len(self._figures) > _MOST_LOADERS:
            oldest = next(iter(self._figures))
            del self._figures[oldest]
            self._recorded.pop(oldest, None)

    def watch_only(self, settings: LoaderSettings | None) -> None:
        """Notes a loader that is not on the board, of which only the settings are known."""
        if isinstance(settings, dict) and all(isinstance(settings.get(name, ""), int | None) for name in _SETTINGS):
            self._keep(
                {
                    "k": "loader",
                    "id": settings["id"],
                    "rank": settings["rank"],
                    "workers": settings["workers"],
                    "prefetch_factor": settings["prefetch_factor"],
                    "batch_size": settings["batch_size"],
                    "batch_bytes": None,
                    "making_bytes": None,
                    "held_s": 0,
                    "gated": False,
                    "active": True,
                }
            )

    def _record(self, figures: LoaderRecord, now: float, *, last: bool = False) -> None:
        recorded_at, recorded = self._recorded.get(figures["id"], (-math.inf, None))
        if figures == recorded:
            return
        has_grown = (figures["batch_bytes"] or 0) > 1.1 * ((recorded and recorded["batch_bytes"]) or 0)
        if last or has_grown or now - recorded_at >= max(2.0, self._run.age_s / 20):
            self._recorded[figures["id"]] = (now, figures.copy())
            self._run.record(figures, essential=last)

    def finish(self, now: float) -> None:
        self._board.header[at.HEARTBEAT_MS] = 0  # opens the gates of whatever goes on running
        self._collect()
        for figures in list(self._figures.values())[-64:]:
            self._record(figures, now, last=True)

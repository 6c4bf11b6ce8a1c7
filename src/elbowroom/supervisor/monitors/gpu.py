"""Watches the GPUs that the job uses, and lends host RAM to the rescue, which runs in the job (injob/gpu_guard.py)."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from elbowroom.supervisor.core.part import Part

if TYPE_CHECKING:
    from elbowroom.journal.records import GpuErrorRecord, GpuJobRecord, GpuRecord, Record
    from elbowroom.limits.nvml import Card
    from elbowroom.protocol.messages import GpuJoinReply, Message
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.monitors.gpu_notices import GpuNotices
    from elbowroom.supervisor.monitors.gpu_share import HostShare

_SAMPLE_S = 1.0
_RECORD_ANYWAY_S = 300.0


class Gpus(Part):
    """Samples the cards, and records what the job's processes report about them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._sampler: threading.Thread | None = None
        self._cards: list[Card] = []
        self._reporters: dict[int, set[int]] = {}  # the processes that say they use each card, by its index
        self._recorded: dict[int, tuple[float, int]] = {}
        self._share: HostShare | None = None
        self._notices: GpuNotices | None = None
        self._checkpoint: str | None = None
        self._last_error: GpuErrorRecord | None = None  # if it was over the journal's budget

    def tick(self, now: float) -> float:
        if not self._sampler:
            self._sampler = threading.Thread(target=self._sample_forever, name="gpu", daemon=True)
            self._sampler.start()
        if not self._share:
            return math.inf
        self._share.forget_ended()
        self._share.allow(self._share_bytes(self._share.held_bytes))
        return _SAMPLE_S

    def on_record(self, record: Record) -> None:
        if record["k"] == "checkpoint":
            self._checkpoint = record["path"]

    def on_message(self, message: Message, pid: int) -> GpuJoinReply | None:
        if message["type"] == "gpu_join":
            return self._join(pid)
        if message["type"] == "gpu_job":
            self._on_report(cast("GpuJobRecord", self._as_record(dict(message), pid)))
        elif message["type"] == "gpu_error":
            error = cast("GpuErrorRecord", self._as_record(dict(message), pid))
            self._last_error = None if self.run.record(error) else error
        return None

    def finish(self, end: JobEnd) -> None:
        if self._last_error:
            self.run.record(self._last_error, essential=True)
        if self._notices and not end.failed:
            self._notices.sum_up()

    def on_switched_off(self) -> None:
        if self._share:
            self._share.allow(0)

    # The rescue

    def _join(self, pid: int) -> GpuJoinReply | None:
        from elbowroom.supervisor.monitors.gpu_share import HostShare

        if self.run.options.gpu_overflow == 0 or self.run.options.observe:
            return None
        self._share = self._share or HostShare(f"{self.run.socket_name}-gpu")
        self.run.loop.tick_soon(self, self.tick(time.monotonic()))
        slot = self._share.join(pid)
        return {"board": self._share.path, "slot": slot, "wait_s": self.run.options.wait_s} if slot else None

    def _share_bytes(self, held_bytes: int) -> int:
        from elbowroom.limits.memory import find_memory
        from elbowroom.supervisor.monitors.gpu_share import default_share_bytes

        if self.run.options.gpu_overflow is not None:
            return self.run.options.gpu_overflow
        source = find_memory(self.run.job_pid or "self")
        return default_share_bytes(source.read(), held_bytes, has_limit=source.kind != "host")

    def _as_record(self, fields: dict[str, Any], pid: int) -> dict[str, Any]:
        """Turns a process's report into a record.

        torch numbers only the cards that the job may use. The user is told the number that nvidia-smi shows.
        """
        uuid = fields.pop("uuid")
        if card := next((card for card in self._cards if card.uuid == uuid), None):
            fields["gpu"] = card.index
            self._reporters.setdefault(card.index, set()).add(pid)
        share_bytes = self._share.share_bytes if self._share else None
        return {"k": fields.pop("type"), **fields, "pid": pid, "share_bytes": share_bytes}

    def _on_report(self, report: GpuJobRecord) -> None:
        from elbowroom.supervisor.monitors.gpu_notices import GpuNotices

        self._notices = self._notices or GpuNotices(self.run)
        card = next((card for card in self._cards if card.index == report["gpu"]), None)
        free_bytes = card.total_bytes - card.used_bytes if card else None
        self._notices.on_report(report, free_bytes, self._share.held_bytes if self._share else 0, self._checkpoint)

    # The cards

    def _sample_forever(self) -> None:
        """Samples the cards.

        On a thread of its own, since NVML can be slow. It ends at once on a machine without a card.
        """
        time.sleep(_SAMPLE_S / 2)  # a short job need not pay for the import
        from elbowroom.limits.nvml import read_cards

        while self.is_on and (cards := read_cards()):
            with contextlib.suppress(OSError):
                pids = set(self.run.processes.pids()) if any(card.users for card in cards) else set()
                self.run.loop.post(partial(self._on_cards, cards, pids))
            time.sleep(_SAMPLE_S)

    def _on_cards(self, cards: list[Card], pids: set[int]) -> None:
        self._cards, now = cards, time.monotonic()
        for card in cards:
            own = [size for pid, size in card.users.items() if pid in pids]
            if not (own or self._reporters.get(card.index, set()) & pids):
                continue
            recorded_at, recorded_bytes = self._recorded.get(card.index, (-math.inf, 0))
            has_changed = abs(card.used_bytes - recorded_bytes) > card.total_bytes / 500
            if now - recorded_at >= (self.run.age_s / 60 if has_changed else _RECORD_ANYWAY_S):
                self._recorded[card.index] = (now, card.used_bytes)
                sample: GpuRecord = {
                    "k": "gpu",
                    "gpu": card.index,
                    "name": card.name,
                    "total_bytes": card.total_bytes,
                    "used_bytes": card.used_bytes,
                    "run_bytes": sum(own) if own else None,
                    "others": {str(pid): size for pid, size in card.users.items() if own and pid not in pids},
                }
                self.run.record(sample)

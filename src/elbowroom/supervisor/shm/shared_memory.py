"""Answers the job's requests to lift what the real /dev/shm cannot hold, and follows each name until the job ends."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from elbowroom.limits.memory import find_memory
from elbowroom.limits.mounts import SHM, room_at
from elbowroom.limits.platform import shm_fix
from elbowroom.protocol import requests
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.server import Client
from elbowroom.supervisor.shm.backings import Backings, DiskOffer, Lifted, is_known_segment
from elbowroom.supervisor.shm.clean_up import Segments, is_private
from elbowroom.supervisor.shm.links import lifted_links, link_at, remove_stale_links
from elbowroom.supervisor.shm.promises import untouched_bytes
from elbowroom.units import MIB, format_size

_RECOUNT_S = 1.0
_TRIES = 3


class FileSpill(Protocol):
    """What spills the files, as opposed to the segments; see remedies/spill/shm.py."""

    def offer(self, path: str, size_bytes: int, answer: Callable[[DiskOffer | None], None]) -> None: ...
    def keep_segments(self, segments: list[tuple[str, int]]) -> None: ...
    def holds(self, path: str) -> bool: ...
    def on_event(self, event: Event) -> None: ...
    def tick(self) -> float: ...
    def finish(self) -> list[str]: ...


class SharedMemory(Part):
    """Keeps the offers and the lifted names. `on_request`, `hung_up` and `is_lifted` run on the server's thread."""

    def __init__(
        self, run: Run, disk_folder_for: Callable[[int, int], str | None], make_spill: Callable[[Run], FileSpill]
    ) -> None:
        self.run = run
        self._segments = Segments(run)
        self._backings = Backings(run, self._segments, disk_folder_for)
        self._make_spill = make_spill
        self._spill: FileSpill | None = None
        self._lock = threading.Lock()
        self._offered: dict[Client, DiskOffer | None] = {}  # None until the job has its answer
        self._named: dict[int, Lifted] = {}
        self._last_lines: list[str] = []
        self._lifts = 0
        self._used_at_start: int | None = None
        self._recorded = (-math.inf, (0, 0, 0))
        self._recounted = (-math.inf, 0)
        for _ in range(_TRIES):  # the job's first segment may come before the first tick
            with contextlib.suppress(OSError):
                self._find_device()

    def _find_device(self) -> None:
        if self._used_at_start is None:
            device = os.stat(SHM).st_dev
            if device != os.stat(os.path.dirname(os.path.realpath(SHM))).st_dev:
                self.run.shared.shm_device = device
            room = room_at(SHM)
            self._used_at_start = room.total_bytes - room.free_bytes

    @property
    def has_names(self) -> bool:
        with self._lock:
            return any(map(_may_be_linked, self._named.values()))

    def is_lifted(self, request: requests.Request) -> bool:
        return bool(self._spill and self._spill.holds(request.path))

    def on_request(self, client: Client, request: requests.Request) -> None:
        if request.type == requests.RequestType.LIFT:
            with self._lock:
                self._offered[client] = None
            if is_known_segment(request) and not request.flags & requests.UNCHECKED:
                self._offer_memory(client, request)
            else:
                self.run.loop.post(lambda: self._offer_after_checks(client, request))
        elif request.type == requests.RequestType.RECOUNT:
            self.run.loop.post(lambda: self._recount(client))
        elif request.type == requests.RequestType.RELEASE:
            self._release(request.fd)
        elif request.type == requests.RequestType.DONE:
            self._end_offer(client, is_used=True)
            self._announce(request)

    def hung_up(self, client: Client) -> None:
        self._end_offer(client, is_used=False)

    def _recount(self, client: Client) -> None:
        self.run.loop.assert_here()
        page, now = self.run.shared, time.monotonic()
        promised_bytes = page.shm_promised_bytes
        counted_at, counted_bytes = self._recounted
        if promised_bytes != counted_bytes or now - counted_at > _RECOUNT_S:
            with contextlib.suppress(OSError):
                self.run.loop.catch_up(everything=False)
                untouched = untouched_bytes(self._segments.names(), self.run.processes.pids())
                page.shm_settled_bytes = promised_bytes - untouched
                self._recounted = (now, promised_bytes)
        requests.answer(client.connection, requests.NOTED)

    def _offer_after_checks(self, client: Client, request: requests.Request) -> None:
        self.run.loop.drain()
        try:
            may_move = self._backings.may_move(client.pid, request)
        except OSError:
            may_move = False
        if not may_move:
            self._answer(client, None)
        elif self._backings.is_segment(request):
            self._offer_memory(client, request)
        else:
            size_bytes = request.size_bytes + request.need_bytes
            self._spilling().offer(request.path, size_bytes, partial(self._answer, client))

    def _spilling(self) -> FileSpill:
        self._spill = self._spill or self._make_spill(self.run)
        return self._spill

    def _offer_memory(self, client: Client, request: requests.Request) -> None:
        place = None
        with contextlib.suppress(OSError):
            if lifted := self._backings.back_segment(client.pid, request):
                spare_path = f"{SHM}/.elbowroom{lifted.link_text.replace('/', '-')}"
                place = DiskOffer(lifted.link_text, spare_path, partial(self._on_lifted, lifted))
        self._answer(client, place)

    def _answer(self, client: Client, place: DiskOffer | None) -> None:
        """Answers with the place, or a refusal, from any thread."""
        with self._lock:
            is_waiting = client in self._offered
            if is_waiting:
                self._offered[client] = place
        if place and not is_waiting:
            place.on_outcome(False)
        elif place:
            requests.answer(client.connection, requests.PLACE + os.fsencode(f"{place.link_text}\0{place.spare_path}"))
        elif is_waiting:
            requests.answer(client.connection, requests.FAIL)

    def _end_offer(self, client: Client, *, is_used: bool) -> None:
        with self._lock:
            place = self._offered.pop(client, None)
        if place and not is_used:  # it may have been killed at any point of the move
            with contextlib.suppress(OSError):
                os.unlink(place.spare_path)
        if place:
            place.on_outcome(is_used)

    def _on_lifted(self, lifted: Lifted, is_used: bool) -> None:
        with self._lock:
            self._named[lifted.slot] = lifted
        if not lifted.path or not (is_used or _may_be_linked(lifted)):
            self._release(lifted.slot)

    def _release(self, slot: int, only: Lifted | None = None) -> None:
        """Closes a slot. `only` is for a caller who saw it some time ago, since slots are used again."""
        with self._lock:
            if only and self._named.get(slot) is not only:
                return
            lifted = self._named.pop(slot, None)
        if lifted and lifted.folder:  # the server's thread must not wait for a disk
            self.run.loop.post(partial(self._backings.in_turn, lifted.folder, lifted.discard))
        elif lifted:
            lifted.discard()

    def _announce(self, request: requests.Request) -> None:
        if request.flags & requests.OPTIONAL:
            return
        self._lifts += 1
        if self._lifts == 1:
            self.run.loop.post(lambda: self._say_first_lift(request))

    def _say_first_lift(self, request: requests.Request) -> None:
        # The job has only begun to ask. Shared memory counts as memory, so it can never use more than its limit.
        state, size_bytes = "is too small for this job", request.need_bytes
        with contextlib.suppress(OSError):
            room = room_at(SHM)
            state = f"({format_size(room.total_bytes)}) {state if room.free_bytes else 'is full'}"
            limit_bytes = min(find_memory(pid).limit_bytes for pid in ("self", self.run.job_pid))  # it may have ended
            size_bytes = max(limit_bytes, room.total_bytes + request.need_bytes)
        self.run.record({"k": "lift", "path": request.path, "size_bytes": request.need_bytes}, essential=True)
        self.run.say(
            f"{SHM} {state}, so what does not fit is kept elsewhere in RAM, or on disk if it is a file; "
            f"lasting fix: {shm_fix(self.run.platform, size_bytes)}"
        )
        with contextlib.suppress(OSError):
            remove_stale_links()

    def on_event(self, event: Event) -> None:
        self._segments.on_event(event)
        if self._spill:
            self._spill.on_event(event)
        if event.kind == EventKind.RENAME and self._named and event.path.startswith(f"{SHM}/"):
            self.run.loop.tick_soon(self, 0.1)

    def tick(self, now: float) -> float:
        with contextlib.suppress(OSError):  # the next tick tries again
            self._find_device()
            if not self.run.shared.shm_device:
                return math.inf
            self._sweep()
            self._sample(now)
        return min(1.0 + len(self._named) / 1000, self._spill.tick() if self._spill else math.inf)

    def _sweep(self) -> None:
        """Follows names that were renamed, and lets go of those that another job or program has removed."""
        with self._lock:
            named = list(self._named.values())
        missing = [lifted for lifted in named if not _may_be_linked(lifted)]
        paths = _paths_by_link() if missing else {}
        for lifted in missing:
            if lifted.link_text in paths:
                lifted.path, lifted.missed_sweeps = paths[lifted.link_text][-1], 0
                continue
            lifted.missed_sweeps += 1
            if lifted.missed_sweeps > 1:  # a listing can miss a rename once
                self._release(lifted.slot, only=lifted)

    def _sample(self, now: float, *, last: bool = False) -> None:
        room = room_at(SHM)
        lifted_bytes = self._segment_bytes()
        run_bytes = max(0, room.total_bytes - room.free_bytes - (self._used_at_start or 0))
        recorded_at, recorded = self._recorded
        figures = (run_bytes // MIB, lifted_bytes // MIB, self._lifts)
        is_due = now - recorded_at >= min(300.0, self.run.age_s / 300) or figures[0] > 1.25 * recorded[0]
        if math.isinf(recorded_at) or (figures != recorded and (is_due or last)):
            self._recorded = (now, figures)
            self.run.record(
                {
                    "k": "shm",
                    "total_bytes": room.total_bytes,
                    "free_bytes": room.free_bytes,
                    "run_bytes": run_bytes,
                    "lifted_bytes": lifted_bytes,
                    "lifts": self._lifts,
                }
            )

    def _segment_bytes(self) -> int:
        """What the lifted segments take. Only its folder's thread closes a slot on disk, so that needs no lock."""
        with self._lock:
            segments = list(self._named.values())
            total = _allocated_bytes([each.slot for each in segments if not each.folder])
        for folder in {each.folder for each in segments if each.folder}:
            slots = [each.slot for each in segments if each.folder == folder]
            total += self.run.loop.on_mount(folder, partial(_allocated_bytes, slots))
        return total

    def finish(self, end: JobEnd) -> None:
        if not self.run.shared.shm_device:
            return
        with contextlib.suppress(OSError):
            self._sample(time.monotonic(), last=True)
        try:
            if not self.run.options.observe:
                self._hand_over_segments(end)
        finally:
            self._last_lines = self._spill.finish() if self._spill else []

    def _hand_over_segments(self, end: JobEnd) -> None:
        """What would have outlived a roomy run goes into the real /dev/shm if it fits by now, and is spilled if not."""
        with self._lock:
            named, self._named = list(self._named.values()), {}
        paths = _paths_by_link() if named else {}
        slots = {path: lifted.slot for lifted in named for path in paths.get(lifted.link_text, [])}
        with contextlib.suppress(OSError):
            self._segments.remove_stranded(end, slots)
        too_large = []
        for path, slot in slots.items():
            if is_private(path):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            elif os.path.lexists(path) and not _moves_into_shm(slot, path):
                too_large.append((path, slot))
        if too_large:
            self._spilling().keep_segments(too_large)

    def close(self) -> None:
        if self._last_lines:
            self.run.say(*self._last_lines)


def _moves_into_shm(slot: int, path: str) -> bool:
    from elbowroom.fileops.restore import copy_into_shm

    try:
        copy_into_shm(slot, path)
    except OSError:
        return False
    return True


def _allocated_bytes(fds: list[int]) -> int:
    return sum(os.fstat(fd).st_blocks * 512 for fd in fds)


def _may_be_linked(lifted: Lifted) -> bool:
    try:
        return link_at(lifted.path) == lifted.link_text
    except OSError:
        return True


def _paths_by_link() -> dict[str, list[str]]:
    """The names of each link's text: the job may have renamed a link, or given it several names."""
    for _ in range(_TRIES - 1):
        with contextlib.suppress(OSError):
            return _list_links()
    return _list_links()


def _list_links() -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for path, text in lifted_links():
        paths.setdefault(text, []).append(path)
    return paths

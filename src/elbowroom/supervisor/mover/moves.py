"""One move: stop the job, find its coldest memory, put that on disk until there is room, and let the job go on.

A window is replaced only when all of this holds:

    every thread of its process has been stopped since before the window was read     (stop.py)
    no device can write to it                                                         (pins.py)
    its file is on the disk, without an error                                         (transfer.py)
    the process has the filter, so that dropped pages will read as zeros              (raw_calls.py)
"""

import contextlib
import mmap
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property

from elbowroom.protocol.paging import Gauge, Paging
from elbowroom.supervisor.mover import pins
from elbowroom.supervisor.mover.accounts import Accounts
from elbowroom.supervisor.mover.agent import Agent
from elbowroom.supervisor.mover.brake import Brake
from elbowroom.supervisor.mover.ledger import Ledger, ReadAhead, margin_bytes
from elbowroom.supervisor.mover.memory import Mapping, detailed_mappings
from elbowroom.supervisor.mover.raw_calls import RawCalls
from elbowroom.supervisor.mover.stop import Process, Stop
from elbowroom.supervisor.mover.store import Origins
from elbowroom.supervisor.mover.transfer import DiskIsFull, Transfer
from elbowroom.supervisor.mover.windows import KEPT_FROM_FORKS, Ranking, Window, find_windows, trim, window_bytes
from elbowroom.units import MIB

_STEP_SHARE = 1 / 8  # of the limit: what a move frees, if its time allows
_LONGEST_S = 0.6
_LEAST_MOVING_S = 0.25  # however long the survey took
_TIMEOUT_S, _MOST_TIMEOUT_S = 0.4, 30.0  # for a thread that is deep in a system call
_MOST_UNFINISHED_BYTES = 64 * MIB
_HUGE_READER_BYTES = 32 * MIB  # of the limit for each process, or they would push out one another's read-ahead
_NO_HUGE_PAGES = 15  # madvise
_SPARE_MAPPINGS = 0.8  # the share of vm.max_map_count past which a process is left alone


class Moves:
    """What lasts from one move to the next."""

    def __init__(self, paging: Paging, ledger: Ledger, brake: Brake, folder: str) -> None:
        self.paging, self.ledger, self.brake, self.folder = paging, ledger, brake, folder
        self.origins = Origins()
        self.accounts = Accounts(paging, ledger, brake, self.origins)
        self.ranking = Ranking()
        self.raw_calls = RawCalls()
        self._timeout_s = _TIMEOUT_S
        self._read_ahead = ledger.read_ahead

    @cached_property
    def can_find_pins(self) -> bool:
        return pins.can_kernel_tell(self.folder)

    @cached_property
    def most_mappings(self) -> float:
        with open("/proc/sys/vm/max_map_count") as file:
            return _SPARE_MAPPINGS * int(file.read())

    def move(self, gauge: Gauge, is_short: bool, before_release: Callable[[], None]) -> None:
        """Stops the job, makes room if it is short, and lets it go on. The thread that pulled the brake calls it."""
        began, ledger = time.monotonic(), self.ledger
        stop = Stop(self.paging, self.brake.seized(), has_installed=self.raw_calls.is_in_use)
        try:
            stop.complete(self._timeout_s)
            with self.accounts.lock, contextlib.closing(_Move(self, stop, gauge, began)) as move:
                used_bytes = self.brake.read(gauge)
                if not ledger.peak_disk_bytes:
                    ledger.limit_bytes, ledger.used_bytes = gauge.limit_bytes, used_bytes
                move.survey()
                if self._read_ahead != move.read_ahead:
                    self._read_ahead = move.read_ahead
                    move.apply_read_ahead()
                if is_short:
                    move.make_room(used_bytes)
                    self._set_next_line(gauge, used_bytes)
                    if move.obstacle or move.has_moved:
                        ledger.obstacle = (move.obstacle or "").encode(errors="replace")[:199]
            before_release()
        finally:
            stop.release()
            stopped_ms = round(1000 * (time.monotonic() - began))
            ledger.stops += 1
            ledger.stopped_ms += stopped_ms
            ledger.longest_stop_ms = max(ledger.longest_stop_ms, stopped_ms)

    def _set_next_line(self, gauge: Gauge, before_bytes: int) -> None:
        """Sets the use at which the job is next stopped.

        A job that is still near the line may use half of what was freed, or else half of its room.
        """
        used_bytes = self.brake.read(gauge)
        gauge.highest_bytes = gauge.pace_bytes = 0
        freed_bytes = before_bytes - used_bytes
        is_near = used_bytes >= gauge.line_bytes - gauge.ahead_bytes
        is_stuck = is_near and freed_bytes < 2 * MIB
        step_bytes = max((gauge.limit_bytes - used_bytes) // 2, 2 * MIB) if is_stuck else freed_bytes // 2
        is_in_danger = used_bytes >= _danger_bytes(gauge)
        next_bytes = used_bytes + step_bytes if is_in_danger else min(used_bytes + step_bytes, _danger_bytes(gauge))
        gauge.raised_line_bytes = next_bytes if is_near else 0
        self._timeout_s = min(2 * self._timeout_s, _MOST_TIMEOUT_S) if is_stuck and is_in_danger else _TIMEOUT_S


def _danger_bytes(gauge: Gauge) -> int:
    """The use from which the job may be killed.

    Below this use, a move is only made to give the page cache more room.
    """
    return gauge.limit_bytes - margin_bytes(gauge.limit_bytes) - gauge.ahead_bytes


class _Move:
    """One stop of the job: its survey of the memory, and what it then puts on disk."""

    def __init__(self, moves: Moves, stop: Stop, gauge: Gauge, began: float) -> None:
        self._moves, self._gauge, self._began = moves, gauge, began
        self._processes = list(stop.processes.values())
        self._size_bytes = window_bytes(gauge.limit_bytes)
        self._agents: dict[Process, Agent] = {}
        self._held_bytes: dict[Process, int] = {}
        self._holes_left: dict[Process, int] = {}
        self._unprobed: dict[Process, list[Window]] = {}  # of those that may have pinned pages, coldest first
        self._windows: dict[Process, list[Window]] = {}
        self._moved: dict[Process, list[Mapping]] = {}  # as the survey found them
        self._pinned: set[Window] = set()
        is_crowded = len(self._processes) * _HUGE_READER_BYTES > gauge.limit_bytes
        self.read_ahead = moves.ledger.read_ahead
        if is_crowded and self.read_ahead == ReadAhead.HUGE:
            self.read_ahead = ReadAhead.USUAL
        self._transfer = Transfer(
            moves.folder, self._size_bytes, self.read_ahead, moves.ledger, moves.accounts, self._agent_of
        )

    @property
    def has_moved(self) -> bool:
        return self._transfer.has_placed

    @property
    def obstacle(self) -> str | None:
        """What has kept the most memory in RAM."""
        reasons = [(size, process.obstacle) for process, size in self._held_bytes.items() if process.obstacle]
        reasons.append((sum(window.size_bytes for window in self._pinned), "a device has pinned it"))
        size_bytes, reason = max(reasons)
        return reason if size_bytes > self._gauge.limit_bytes * _STEP_SHARE else None

    def survey(self) -> None:
        accounts = self._moves.accounts
        self._moved = {process: self._survey(process) for process in self._processes}
        accounts.pids = {process.pid for process in self._processes}
        accounts.count_at_stop([mapping for each in self._moved.values() for mapping in each], self._gauge)

    def apply_read_ahead(self) -> None:
        reset = mmap.MADV_NORMAL if self.read_ahead == ReadAhead.HUGE else _NO_HUGE_PAGES
        for process, moved in self._moved.items():
            for advice in (reset, self.read_ahead):
                self._advise(process, moved, advice)

    def make_room(self, used_bytes: int) -> None:
        gauge, moves = self._gauge, self._moves
        if gauge.pid:  # pages that were read back count in a resident size, and nothing else makes the kernel drop them
            for process in self._windows:
                clean = [each for each in self._moved[process] if each.resident_bytes and not each.anonymous_bytes]
                self._advise(process, clean, mmap.MADV_DONTNEED)
        groups = moves.ranking.coldest_first((w for each in self._windows.values() for w in each), self._size_bytes)
        for window in (window for group in groups for window in group if window.process in self._unprobed):
            self._unprobed[window.process].append(window)
        is_in_danger = used_bytes >= _danger_bytes(gauge) - self._size_bytes
        start_bytes = min(used_bytes, _danger_bytes(gauge) if is_in_danger else gauge.line_bytes - gauge.ahead_bytes)
        # For the page cache's sake, what the job keeps writing is moved only where forks can then share it.
        in_use = set() if is_in_danger else {w for group in groups if moves.ranking.has_returned(group) for w in group}
        try:
            self._move_until(deque(groups), start_bytes - int(_STEP_SHARE * gauge.limit_bytes), in_use)
        except DiskIsFull:
            moves.ledger.refusals += is_in_danger
            with contextlib.suppress(DiskIsFull):
                while self._transfer.finish_oldest():
                    pass

    def _survey(self, process: Process) -> list[Mapping]:
        """Finds the windows of a process that can be moved. Returns its mappings of moved memory in any case."""
        try:
            mappings = list(detailed_mappings(process.borrowed.tid if process.threads else process.pid))
            self._holes_left[process] = int(self._moves.most_mappings / 2 - len(mappings)) // 2
            self._held_bytes[process] = sum(mapping.anonymous_bytes for mapping in mappings)
            if not process.obstacle and self._gauge.pid in (process.pid, min(0, self._gauge.pid)):
                self._find_windows(process, mappings)
        except OSError:
            return []
        return [mapping for mapping in mappings if mapping.moved_name]

    def _find_windows(self, process: Process, mappings: list[Mapping]) -> None:
        devices = pins.Devices(process.borrowed.tid, mappings)
        if devices.obstacle:
            process.obstacle = devices.obstacle
        elif devices.may_pin and not self._moves.can_find_pins:
            process.obstacle = "it uses a device, and this kernel does not show which pages are pinned"
        elif len(mappings) > self._moves.most_mappings:
            process.obstacle = "it has nearly as many mappings as vm.max_map_count allows"
        else:
            self._windows[process] = find_windows(process, mappings, self._size_bytes, self._moves.origins)
            if devices.may_pin:  # a fork tells nothing of what is kept from it
                self._windows[process] = [each for each in self._windows[process] if not each.marks & KEPT_FROM_FORKS]
                self._unprobed[process] = []

    def _advise(self, process: Process, mappings: list[Mapping], advice: int) -> None:
        agent = self._agent_of(process) if mappings else None
        if agent:
            with contextlib.suppress(OSError):
                agent.advise([(mapping.start, mapping.end - mapping.start) for mapping in mappings], advice)

    def _move_until(self, groups: deque[list[Window]], goal_bytes: int, in_use: set[Window]) -> None:
        transfer = self._transfer
        deadline = max(self._began + _LONGEST_S, time.monotonic() + _LEAST_MOVING_S)
        safe_bytes = _danger_bytes(self._gauge) - 4 * self._size_bytes  # a longer stop is better than a kill
        while groups:
            used_bytes = self._moves.brake.read(self._gauge)
            room_bytes = self._gauge.limit_bytes - used_bytes
            wanted_bytes = goal_bytes if time.monotonic() < deadline else max(goal_bytes, safe_bytes)
            has_enough = used_bytes - transfer.promised_bytes <= wanted_bytes
            is_crowded = transfer.unfinished_bytes + self._size_bytes > min(room_bytes // 3, _MOST_UNFINISHED_BYTES)
            if (has_enough or is_crowded) and transfer.finish_oldest():
                continue
            if has_enough:
                return
            group = groups.popleft()
            unlike = self._begin(group, room_bytes - transfer.unfinished_bytes, must_share=group[0] in in_use)
            if unlike:
                groups.appendleft(unlike)
        while transfer.finish_oldest():
            pass

    def _begin(self, group: list[Window], room_bytes: int, *, must_share: bool) -> list[Window]:
        """Begins to copy a group. Returns those of its windows that hold other data than the first."""
        if must_share and len(group) == 1:
            return []
        movable = self._movable(group, room_bytes)
        if not movable:
            return []
        trim(movable)
        unlike = self._transfer.begin(movable, must_share=must_share)
        self._note_tried(window for window in movable if window not in unlike)
        return unlike

    def _note_tried(self, windows: Iterable[Window]) -> None:
        for window in windows:
            self._moves.ranking.note_tried(window)

    def _movable(self, group: list[Window], room_bytes: int) -> list[Window]:
        for window in group:
            while window in self._unprobed.get(window.process, ()):
                self._probe(window.process, room_bytes)
        return [window for window in group if window not in self._pinned and self._agent_of(window.process)]

    def _probe(self, process: Process, room_bytes: int) -> None:
        """Looks for pinned pages in the process's next windows: as many as there is room to copy."""
        unprobed = self._unprobed[process]
        count = max(1, min(room_bytes // 2, 512 * MIB) // self._size_bytes)
        asked, self._unprobed[process] = unprobed[:count], unprobed[count:]
        agent = self._agent_of(process)
        if not agent:
            return
        try:
            pinned = pins.find_pinned(agent, asked, set(self._windows[process]) - set(asked))
        except OSError as error:
            process.obstacle = f"its pinned pages could not be found ({error.strerror or 'it has ended'})"
            return
        self._pinned.update(pinned)
        self._note_tried(pinned)

    def _agent_of(self, process: Process) -> Agent | None:
        """The agent that carries out orders in a process; None once the process has an obstacle."""
        if process not in self._agents and not process.obstacle:
            self._agents[process] = agent = Agent(process)
            try:
                agent.start()
                listener = agent.install_filter(self._holes_left.get(process, 0))
                if listener is not None:
                    self._moves.raw_calls.add(listener)
            except OSError as error:
                process.obstacle = f"it could not be prepared for a move ({error.strerror or 'it has ended'})"
        return None if process.obstacle else self._agents[process]

    def close(self) -> None:
        self._transfer.close()
        for agent in self._agents.values():
            agent.close()

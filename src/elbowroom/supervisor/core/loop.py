"""The service thread, on which the parts run one at a time and which owns their state. It never touches a disk."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from elbowroom.protocol.shared_state import SharedState
from elbowroom.supervisor.core.files import FileTable
from elbowroom.supervisor.core.mounts import Mounts
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.pending_call import PendingCall

if TYPE_CHECKING:
    from elbowroom.protocol.messages import Message, Reply

T = TypeVar("T")

_IDLE_DRAIN_S, _BUSY_DRAIN_S = 0.25, 0.02
_CATCH_UP_S = 10.0
_AFTER_ERROR_S = 1.0


class Loop:
    """Runs the parts on the service thread. Any thread may call `post`, `ask`, `catch_up`, `on_mount` and `stop`."""

    def __init__(
        self, shared: SharedState, files: FileTable, mounts: Mounts, report_bug: Callable[[Exception, str], None]
    ) -> None:
        self.parts: list[Part] = []  # those that are on, in the order in which they are asked
        self._shared = shared
        self._files = files
        self._mounts = mounts
        self._report_bug = report_bug
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._due: dict[Part, float] = {}
        self._service_thread: int | None = None
        self._draining = False

    def assert_here(self) -> None:
        """Until the service thread starts, the parts belong to the thread that makes them."""
        assert self._service_thread in (None, threading.get_ident()), "not on the service thread"

    def on_mount(self, point: str, function: Callable[[], T]) -> T:
        """Calls a function that may block on a mount; see `Mounts.call`."""
        return self._mounts.call(point, function)

    def post(self, task: Callable[[], object]) -> None:
        """Runs `task` on the service thread."""
        self._tasks.put(task)

    def tick_soon(self, part: Part, within_s: float = 0.0) -> None:
        """Brings a part's next tick forward."""
        self.assert_here()
        self._due[part] = min(self._due.get(part, 0.0), time.monotonic() + within_s)

    def ask(self, function: Callable[[], T]) -> T:
        """What `function` returns or raises on the service thread. Raises TimeoutError if that thread is stuck."""
        if self._service_thread in (None, threading.get_ident()):
            return function()
        call = PendingCall(function)
        self.post(call.run)
        return call.result(_CATCH_UP_S)

    def catch_up(self, *, everything: bool = True) -> bool:
        """Tells `files` and the parts all that the job has reported so far. False if some of it is still unread."""
        head, deadline = self._shared.head, time.monotonic() + _CATCH_UP_S
        with contextlib.suppress(TimeoutError):
            while not self.ask(lambda: self._read_up_to(head, everything=everything)):
                if threading.get_ident() == self._service_thread or time.monotonic() > deadline:
                    return False
                time.sleep(_BUSY_DRAIN_S)  # a process is in the middle of a report, and those behind it have to wait
            return True
        return False

    def _read_up_to(self, head: int, *, everything: bool) -> bool:
        self.drain()
        self._files.refresh(everything=everything)
        return self._shared.tail >= head and not self._draining

    def each(self, call: Callable[[Part], T]) -> Iterator[T]:
        """The results of `call` on the parts, one at a time."""
        self.assert_here()
        for part in tuple(self.parts):
            try:
                result = call(part)
            except OSError:  # a mount's trouble, which may pass, and no fault of the part
                self.tick_soon(part, _AFTER_ERROR_S)
            except Exception as error:
                self._switch_off(part, error)
            else:
                yield result

    def tell(self, call: Callable[[Part], object]) -> None:
        for _ in self.each(call):
            pass

    def deliver(self, message: Message, pid: int) -> Reply | None:
        """Hands a message to every part, and returns the first reply. `pid` is 0 where no process here has sent it."""
        replies = list(self.each(lambda part: part.on_message(message, pid)))
        return next(filter(None, replies), None)

    def _switch_off(self, part: Part, error: Exception) -> None:
        self._report_bug(error, f"{type(part).__name__} is switched off")
        if part.is_on:
            self.parts.remove(part)
            part.is_on = False
            part.on_switched_off()

    def serve(self) -> None:
        """The service thread: delivers events, runs tasks and ticks, and returns after `stop`."""
        self._service_thread = threading.get_ident()
        self._mounts.protect_this_thread()
        while True:
            self._shared.silent = 0
            busy = self.drain() > 200
            self.tell(self._tick_if_due)
            next_tick = min((self._due.get(part, 0.0) for part in self.parts), default=math.inf)
            timeout_s = min(next_tick - time.monotonic(), _BUSY_DRAIN_S if busy else _IDLE_DRAIN_S)
            try:
                task = self._tasks.get(timeout=max(0.0, timeout_s))
            except queue.Empty:
                continue
            if task is None:
                return
            self._attempt(task)

    def stop(self) -> None:
        self._tasks.put(None)

    def run_tasks(self) -> None:
        """Runs what has been posted. For a part that waits in `finish` for a thread of its own."""
        while not self._tasks.empty():
            if task := self._tasks.get():
                self._attempt(task)

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            self._report_bug(error, "one request went unanswered")

    def _tick_if_due(self, part: Part) -> None:
        now = time.monotonic()
        if now >= self._due.get(part, 0.0):
            self._due[part] = math.inf
            self.tick_soon(part, part.tick(now))

    def drain(self) -> int:
        """Tells `files` and the parts of the job's events so far, without taking any sizes. Returns their number."""
        if self._draining or self._shared.head == self._shared.tail:
            return 0
        self._draining, count = True, 0
        listeners = [part for part in self.parts if type(part).on_event is not Part.on_event]
        try:
            for event in self._shared.events():
                count += 1
                if not self._files.apply(event) and not self._shared.remedies:
                    continue  # one more file of a crowd, which could matter only to a remedy
                for part in listeners:
                    try:
                        part.on_event(event)
                    except OSError:  # it may have missed a read or a link
                        self._shared.lost_events += 1
                    except Exception as error:
                        self._switch_off(part, error)
                        listeners = [other for other in listeners if other is not part]
        finally:
            self._draining = False
        return count

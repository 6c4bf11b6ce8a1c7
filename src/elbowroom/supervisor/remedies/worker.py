"""The one thread on which users' files are changed, so that no two remedies ever meet."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elbowroom.journal.records import RemedyDetails, RemedyFailedRecord, RemedyRecord
    from elbowroom.supervisor.core.run import Run

_BUDGET_BYTES, _BUDGET_S = 500_000, 30 * 86400.0  # at the start, and as much again in each such time
_RECORD_BYTES = 120  # besides its texts
_WORKING_S = 30.0


class Cancelled(Exception):
    """Nobody waits for this remedy any more."""


class Worker:
    """Runs tasks one at a time, and journals what they do.

    The service thread calls `submit` and `stop`, and may read `problems` and `stalled_s`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._maker = threading.current_thread()
        self._active_at = math.inf
        self._spent_bytes = 0
        self.is_stopping = False
        self.problems: list[str] = []  # what stood in the way of the latest remedy

    def assert_here(self) -> None:
        """Checks the thread. None may start before the job does, so until then its maker stands in."""
        assert threading.current_thread() is (self._thread or self._maker), "not on the worker's thread"

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def submit(self, task: Callable[[], object]) -> None:
        self._run.loop.assert_here()
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="remedies", daemon=True)
            self._thread.start()
        self._tasks.put(task)

    def _work(self) -> None:
        while task := self._tasks.get():
            self.made_progress()
            try:
                task()
            except OSError:  # a mount's trouble; whatever still needs doing is asked for again
                pass
            except Exception as error:
                self._run.report_bug(error, "a remedy was left out")
            self._active_at = math.inf

    def made_progress(self) -> None:
        self._active_at = time.monotonic()

    def progress_until(self, is_abandoned: Callable[[], bool]) -> Callable[[int], None]:
        """A function that takes the bytes dealt with, keeps the held calls waiting, and raises Cancelled in time."""

        def progress(count: int) -> None:
            if self.is_stopping or is_abandoned():
                raise Cancelled("the user gave up, or the job has ended")
            self.made_progress()
            if count:  # looking for room is no progress, or a queue of calls could keep one another waiting for ever
                self._run.shared.keep_waiting(_WORKING_S)

        return progress

    @property
    def stalled_s(self) -> float:
        return max(0.0, time.monotonic() - self._active_at)

    def stop(self, last_task: Callable[[], object], timeout_s: float) -> bool:
        """Waits for `last_task`. False if the worker is stuck before it, most likely on a hung mount: it never runs."""
        self.is_stopping = True
        decided = threading.Lock()  # whoever takes it first decides whether the task runs
        self.submit(lambda: decided.acquire(blocking=False) and last_task())
        self._tasks.put(None)
        while self._thread and self._thread.is_alive():
            if self.stalled_s >= timeout_s and decided.acquire(blocking=False):
                return False
            self._run.loop.run_tasks()
            self._thread.join(0.01)
        self._run.loop.run_tasks()
        return True

    def act(self, action: str, path: str, size_bytes: int, text: str, details: RemedyDetails | None = None) -> None:
        """Journals an action that is about to happen."""
        self.assert_here()
        record: RemedyRecord = {"k": "remedy", "action": action, "path": path, "bytes": size_bytes, "text": text}
        if action not in ("spill", "spill-open", "discard") or self._can_afford(2 * len(path) + len(text)):
            self._run.record({**record, **details} if details else record, durable=True)

    def failed(self, action: str, path: str, reason: object, count: int = 1) -> None:
        record: RemedyFailedRecord = {"k": "remedy_failed", "action": action, "path": path, "reason": str(reason)}
        if self._can_afford(len(path) + len(record["reason"])):
            self._run.record({**record, "count": count} if count > 1 else record, essential=True)

    def _can_afford(self, text_bytes: int) -> bool:
        """Whether the journal's budget allows a record. Safety rests on the manifest, which names every file."""
        spent_bytes = self._spent_bytes + text_bytes + _RECORD_BYTES
        if spent_bytes > _BUDGET_BYTES * (1 + self._run.age_s / _BUDGET_S):
            return False
        self._spent_bytes = spent_bytes
        return True

    def complain(self, text: str, key: str | None = None) -> None:
        """Tells the user once, however often the remedy is tried."""
        self.assert_here()
        if text not in self.problems:
            self.problems.append(text)
        self._run.say_once(key or text, text)

    def forget_problems(self) -> None:
        self.assert_here()
        self.problems = []

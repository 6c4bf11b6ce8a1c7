"""The supervisor's view of the mounts: which one holds a path, and how to ask one that may hang."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.supervisor.core.pending_call import PendingCall

T = TypeVar("T")

_TIMEOUT_S = 2.0


class _Runner:
    """The thread that makes the calls on one mount, in order."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[PendingCall[Any]] = queue.SimpleQueue()
        self.latest: PendingCall[Any] | None = None
        threading.Thread(target=self._run, name="mount", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.calls.get().run()


class Mounts:
    """The mount table, and a thread for each mount that may hang. Any thread may use it."""

    def __init__(self) -> None:
        self._table: list[Mount] = []  # replaced, never changed
        self._devices: set[int] = set()
        self._runners: dict[str, _Runner] = {}  # the protected thread's
        self._protected_thread: int | None = None

    def holding(self, real_path: str, device: int = 0) -> Mount:
        """The mount of a path. The table is read anew unless `device`, the file's, has been seen before."""
        if device not in self._devices or not device:
            with contextlib.suppress(OSError):  # the table as it was has to do, and the next call tries again
                self._table = read_mounts()
                self._devices.add(device)
        return mount_of(real_path, self._table)

    def protect_this_thread(self) -> None:
        self._protected_thread = threading.get_ident()

    def call(self, point: str, function: Callable[[], T], *, may_be_late: bool = False) -> T:
        """Runs a function that may block on the mount at `point`, and so must change none of the caller's state.

        The protected thread hands it to the mount's own thread, and gets TimeoutError if that takes too long. Until
        the mount answers again, further calls fail at once; those that `may_be_late` are still made, in their turn.
        """
        if threading.get_ident() != self._protected_thread:
            return function()
        if point not in self._runners:
            self._runners[point] = _Runner()
        runner, call = self._runners[point], PendingCall(function)
        is_stuck = runner.latest is not None and not runner.latest.done.is_set()
        if may_be_late or not is_stuck:
            runner.latest = call
            runner.calls.put(call)
        return call.result(0 if is_stuck else _TIMEOUT_S)

    def await_late_calls(self, point: str) -> None:
        """Gives a mount that was slow one more chance, since the calls that wait for it would end with the process."""
        runner = self._runners.get(point)
        if runner and runner.latest:
            runner.latest.done.wait(_TIMEOUT_S)

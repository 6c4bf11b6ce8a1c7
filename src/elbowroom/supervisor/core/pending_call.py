"""A call that one thread has another make. A `Future` would do, but imports logging, which adds 5 ms to a start."""

import errno
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingCall(Generic[T]):
    """A function, and in time its result."""

    _value: T

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._error: Exception | None = None
        self.done = threading.Event()

    def run(self) -> None:
        try:
            self._value = self._function()
        except Exception as error:
            self._error = error
        self.done.set()

    def result(self, timeout_s: float) -> T:
        """What the function returned or raised. Raises TimeoutError while it has done neither."""
        if not self.done.wait(timeout_s):
            raise TimeoutError(errno.ETIMEDOUT, "it does not answer")
        if self._error:
            raise self._error
        return self._value

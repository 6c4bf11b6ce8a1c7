"""Looks at many files on a mount's thread. They share calls, since handing one over costs more than a stat."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from elbowroom.supervisor.core.mounts import Mounts

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH_S, _BATCH_ITEMS = 0.25, 2000  # well within the time after which a mount is taken to hang


def look_in_batches(mounts: Mounts, point: str, look: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The result of `look` for each item. The list ends early if the mount stops answering."""
    results: list[Result] = []
    with contextlib.suppress(OSError):
        while len(results) < len(items):
            batch = items[len(results) : len(results) + _BATCH_ITEMS]
            results += mounts.call(point, partial(_look_for_a_while, look, batch))
    return results


def _look_for_a_while(look: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    results = []
    deadline = time.monotonic() + _BATCH_S
    for item in items:
        results.append(look(item))
        if time.monotonic() > deadline:
            break
    return results

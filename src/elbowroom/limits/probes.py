"""Asks questions that a dead file server would leave hanging, and stops waiting for them.

Each probe runs in a process of its own. A thread will not do: one that is stuck inside FUSE cannot be killed, and would
keep the whole process, with the pipe that its caller is reading, from ending.
"""

import contextlib
import os
import pickle
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from elbowroom.limits.procfs import STATE, stat_fields

Probe = Callable[[], Iterable[Any]]  # yields better and better answers

_LONGEST_BUSY_S = 10.0
_REAPING_S = 0.05

_unreaped: set[int] = set()  # probes that were killed; those that are stuck are tried again after each later call


def latest_answers(probes: Sequence[Probe], timeout_s: float) -> list[Any]:
    """The last thing that each probe yielded before it ended, failed or ran out of time; None where it gave nothing."""
    if not hasattr(os, "fork"):
        return _in_threads(probes, timeout_s)
    deadline = time.monotonic() + timeout_s
    received = [bytearray() for _ in probes]
    with selectors.PollSelector() as selector:
        for probe, answers in zip(probes, received, strict=True):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                _serve(probe, writing)
            os.close(writing)
            selector.register(reading, selectors.EVENT_READ, (pid, answers))
        _collect(selector, deadline)
    _reap()
    return [_last_whole(answers) for answers in received]


def _collect(selector: selectors.BaseSelector, deadline: float) -> None:
    """Reads what the probes send until each has ended or is out of time."""
    while waiting := list(selector.get_map().values()):
        is_over = _is_too_late(deadline, pids=[key.data[0] for key in waiting])
        ready = selector.select(0 if is_over else max(deadline - time.monotonic(), 0.02))
        for key, _ in ready:
            if chunk := os.read(key.fd, 1 << 20):
                key.data[1].extend(chunk)
            else:
                _dismiss(selector, key)
        if is_over and not ready:
            for key in waiting:
                _dismiss(selector, key)


def _is_too_late(deadline: float, pids: list[int]) -> bool:
    """A probe that is running gets longer: on a busy node it can be late merely because it is queued for a core."""
    late_s = time.monotonic() - deadline
    return late_s > _LONGEST_BUSY_S or (late_s > 0 and not any(map(_is_running, pids)))


def _serve(probe: Probe, pipe: int) -> NoReturn:
    try:
        # A probe that outlives us must hold nothing open that our caller is waiting on.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in {0, 1, 2} - {pipe}:
            os.dup2(nowhere, standard)
        with contextlib.suppress(OSError):
            listing = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
            for descriptor in set(map(int, os.listdir(listing))) - {0, 1, 2, pipe}:
                os.closerange(descriptor, descriptor + 1)  # unlike close, it ignores errors
        os.setpgid(0, 0)
        with open(pipe, "wb") as file:
            for answer in probe():
                data = pickle.dumps(answer)
                file.write(len(data).to_bytes(4, "big") + data)
                file.flush()
    finally:
        os._exit(0)


def _dismiss(selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
    selector.unregister(key.fd)
    os.close(key.fd)
    with contextlib.suppress(OSError):
        os.killpg(key.data[0], signal.SIGKILL)  # with any quota tool that it started
    _unreaped.add(key.data[0])


def _reap() -> None:
    deadline = time.monotonic() + _REAPING_S
    while _unreaped and time.monotonic() < deadline:
        time.sleep(0.001)
        for pid in list(_unreaped):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            _unreaped.discard(pid)


def _is_running(pid: int) -> bool:
    fields = stat_fields(pid)
    return bool(fields) and fields[STATE] == b"R"


def _last_whole(answers: bytearray) -> Any:
    last, position = None, 0
    while (end := position + 4 + int.from_bytes(answers[position : position + 4], "big")) <= len(answers):
        last, position = answers[position + 4 : end], end
    return pickle.loads(last) if last else None


def _in_threads(probes: Sequence[Probe], timeout_s: float) -> list[Any]:
    answers: list[Any] = [None] * len(probes)

    def serve(index: int) -> None:
        with contextlib.suppress(Exception):
            for answer in probes[index]():
                answers[index] = answer

    deadline = time.monotonic() + timeout_s
    threads = [threading.Thread(target=serve, args=(index,), daemon=True) for index in range(len(probes))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(answers)

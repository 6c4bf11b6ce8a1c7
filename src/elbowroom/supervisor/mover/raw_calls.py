"""Answers the filter of native/paging/filter.c, which hands over each madvise and mremap that bypasses the hooks.

A call on plain memory goes on to the kernel. One on moved memory is redone by the library, on the caller's own thread.
A stop withdraws the question, and the call is then made again. So no answer can be overtaken by a move.
"""

import bisect
import contextlib
import errno
import fcntl
import os
import select
import struct
import threading
import time
from typing import NamedTuple

from elbowroom.supervisor.mover.brake import seize
from elbowroom.supervisor.mover.memory import MOVED, ProcessMemory, find_port, mappings, read_port
from elbowroom.supervisor.mover.threads import Thread

_RECEIVE, _ANSWER, _IS_STILL_ASKED = 0xC0502100, 0xC0182101, 0x80082102
_QUESTION, _REPLY = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_GO_ON = 1
_KNOWN_S = 5.0  # too short for a process's id to go to another
_MOST_KNOWN = 4096
_SEIZE_TRIES = 50


class _Question(NamedTuple):
    """A system call that the filter has stopped, and that waits for an answer."""

    listener: int
    id: int
    tid: int
    number: int
    arguments: list[int]

    def is_open(self) -> bool:
        try:
            fcntl.ioctl(self.listener, _IS_STILL_ASKED, struct.pack("=Q", self.id))
        except OSError:
            return False
        return True

    def answer(self, error: int = 0) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.listener, _ANSWER, _REPLY.pack(self.id, 0, -error, 0 if error else _GO_ON))


class _Layout(NamedTuple):
    """Where a process had moved memory. While its port's generation stays, it can have less, but none elsewhere."""

    port_address: int | None
    generation: int | None
    starts: list[int]
    ends: list[int]
    read_at: float

    def overlaps(self, start: int, size_bytes: int) -> bool:
        index = bisect.bisect_right(self.ends, start)
        return index < len(self.starts) and self.starts[index] < start + size_bytes


class RawCalls:
    """Answers the system calls that the filter stops, so that dropped pages of moved memory read as zeros."""

    def __init__(self) -> None:
        self._listeners: set[int] = set()
        self._readable = select.epoll()
        self._layouts: dict[int, _Layout] = {}
        threading.Thread(target=self._serve, daemon=True).start()

    def add(self, listener: int) -> None:
        self._listeners.add(listener)
        self._readable.register(listener, select.EPOLLIN)

    @property
    def is_in_use(self) -> bool:
        return bool(self._listeners)

    def wait_until_unused(self) -> None:
        """Returns once every process that had a filter has ended."""
        while self._listeners:
            time.sleep(0.05)

    def _serve(self) -> None:
        try:
            while True:
                for listener, events in self._readable.poll():
                    if events & select.EPOLLIN:
                        self._take_question(listener)
                    elif events & select.EPOLLHUP:
                        self._readable.unregister(listener)
                        self._listeners.remove(listener)
                        os.close(listener)
        finally:
            os._exit(1)  # unanswered calls would hang, while those to a dead mover only fail

    def _take_question(self, listener: int) -> None:
        data = bytearray(_QUESTION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, data)
        except OSError:  # withdrawn
            return
        question_id, tid, number, *arguments = _QUESTION.unpack(data)
        question = _Question(listener, question_id, tid, number, arguments)
        try:
            layout = self._layout_for(question)
        except OSError:
            question.answer(errno.EPERM)
            return
        if layout.overlaps(*arguments[:2]):
            threading.Thread(target=_have_redone, args=(question, layout.port_address), daemon=True).start()
        else:
            question.answer()

    def _layout_for(self, question: _Question) -> _Layout:
        """Where a process has moved memory, from a cache.

        Reading a large process's mappings takes milliseconds, and glibc may ask thousands of times a second.
        """
        tid, now = question.tid, time.monotonic()
        pid = self._process_of(tid)
        known = self._layouts.get(pid)
        address = known.port_address if known else None
        port = read_port(tid, address) if address else None
        is_current = known and port and port.generation == known.generation and now - known.read_at < _KNOWN_S
        if known and is_current and not known.overlaps(*question.arguments[:2]):
            return known
        if not port:
            address = find_port(tid)
            port = read_port(tid, address) if address else None
        moved = [] if port and not port.generation else [each for each in mappings(tid, MOVED) if each.moved_name]
        starts, ends = [mapping.start for mapping in moved], [mapping.end for mapping in moved]
        layout = _Layout(address, port.generation if port else None, starts, ends, now)
        if len(self._layouts) >= _MOST_KNOWN:
            self._layouts.clear()
        if question.is_open():  # or else a move may have been half done
            self._layouts[pid] = layout
        return layout

    def _process_of(self, tid: int) -> int:
        """The process that a thread belongs to.

        Every thread asks once as it ends, and nothing waits for that, so a new one has to be answered quickly too.
        """
        with open(f"/proc/{tid}/status", "rb", buffering=0) as file:
            return int(file.read(512).partition(b"\nTgid:")[2].split()[0])


def _have_redone(question: _Question, port_address: int | None) -> None:
    """Has the job's thread redo its call through the library.

    Runs on a thread of its own, whose end lets the job's thread go in any case.
    """
    for _ in range(_SEIZE_TRIES if port_address else 0):
        if not question.is_open():
            return
        if seized := seize(question.tid):
            assert port_address
            _redirect(Thread(seized), question, port_address)
            return
        time.sleep(0.002)
    question.answer(errno.EPERM)


def _redirect(thread: Thread, question: _Question, port_address: int) -> None:
    deadline = time.monotonic() + 5
    while not thread.poll() and time.monotonic() < deadline:
        time.sleep(0.00005)
    call = thread.registers.call if thread.is_stopped and thread.registers.is_interrupted else None
    port = read_port(thread.tid, port_address)
    with contextlib.suppress(OSError, IndexError), contextlib.closing(ProcessMemory(thread.tid)) as memory:
        # A signal may have taken it elsewhere meanwhile.
        if port and call and (call.number, call.arguments[0]) == (question.number, question.arguments[0]):
            thread.registers.end_call(-errno.EPERM)
            if not thread.divert(memory, port, port.redo):
                thread.registers.restore()
        elif port and thread.is_stopped:
            thread.finish_short_call(memory, port)
    thread.release()

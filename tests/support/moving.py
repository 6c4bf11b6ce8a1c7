"""Runs jobs whose memory is moved to disk over and over, whatever the room."""

import os
import sys
import textwrap
from pathlib import Path

from support.jobs import python

FORCED = [sys.executable, Path(__file__).with_name("forced_moves.py")]
PRELUDE = """
import ctypes, mmap, os, sys, time
MIB = 1 << 20
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.mremap.restype = libc.syscall.restype = ctypes.c_long
def call(function, *arguments):
    return function(*map(ctypes.c_long, arguments))
def filled(size, value=7):
    address = call(libc.mmap, 0, size, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memset(address, value, size)
    return address
def holds(address, size, value):
    return ctypes.string_at(address, size) == bytes([value]) * size
def file_at(address):
    for line in open("/proc/self/maps"):
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if start <= address < end:
            return line.partition(".elbowroom-memory-")[2]
def await_move(*addresses):
    deadline = time.monotonic() + 30
    while not all(map(file_at, addresses)):
        assert time.monotonic() < deadline, "it was not moved"
        time.sleep(0.01)
def await_moves(count=3):
    for _ in range(count):
        await_move(filled(MIB) + MIB // 2)
"""


def start_moving(elbowroom, source, *arguments, flags=(), prefix=(), **options):
    job = python(PRELUDE + textwrap.dedent(source), *arguments)
    return elbowroom.spawn([*prefix, *FORCED, "run", *flags, "--", *job], **options)


def mover_of(supervisor_pid):
    """The one child that leads a session of its own."""
    children = Path(f"/proc/{supervisor_pid}/task/{supervisor_pid}/children").read_text().split()
    (pid,) = (pid for pid in map(int, children) if os.getsid(pid) == pid)
    return pid

"""Runs jobs whose memory is moved to disk over and over, whatever the room."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from support.jobs import python

FORCED = [sys.executable, Path(__file__).with_name("forced_moves.py")]
PRELUDE = """
import ctypes, mmap, os, sys, time
MIB = 1 << 20
MADVISE, MREMAP = (28, 25) if os.uname().machine == "x86_64" else (233, 216)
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
# A limit, and a job that races for it and checks its own data.
RACES = {
    "threads at full speed": (
        "300m",
        """
        import numpy, threading
        arrays = [numpy.empty(110 << 20, numpy.uint8) for _ in range(4)]
        threads = [threading.Thread(target=array.fill, args=(n + 1,)) for n, array in enumerate(arrays)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        assert all(array.min() == array.max() == n + 1 for n, array in enumerate(arrays))
        """,
    ),
    "one huge read": (
        "300m",
        """
        import tempfile
        with tempfile.TemporaryFile(dir=".") as file:
            file.writelines(bytes([n]) * (4 << 20) for n in range(105))
            file.seek(0)
            assert file.read()[:: 4 << 20] == bytes(range(105))
        """,
    ),
    "threads that grow buffers": (
        "300m",
        """
        import ctypes, threading
        libc, step, ends = ctypes.CDLL(None), 1 << 19, []
        libc.realloc.restype, libc.realloc.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_size_t)
        def grow():
            buffer = None
            for count in range(220):
                buffer = libc.realloc(buffer, (count + 1) * step)
                ctypes.memset(buffer + count * step, count, step)
            ends.append(b"".join(ctypes.string_at(buffer + count * step, 1) for count in range(220)))
        threads = [threading.Thread(target=grow) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        assert ends == [bytes(range(220))] * 4
        """,
    ),
    "48 processes": (
        "300m",
        """
        import multiprocessing
        def work(number):
            together.wait()
            data = bytearray([number]) * (10 << 20)
            together.wait()
            return data.count(number)
        together = multiprocessing.Barrier(48)
        with multiprocessing.Pool(48) as pool:
            assert pool.map_async(work, range(48), 1).get(100) == [10 << 20] * 48
        """,
    ),
    "a loader of six workers with 44 MB batches": (
        "700m",
        """
        import time, torch
        class Samples:
            def __len__(self):
                return 24 * 11
            def __getitem__(self, index):
                return torch.full((1 << 20,), float(index))
        for number, batch in enumerate(torch.utils.data.DataLoader(Samples(), 11, num_workers=6, prefetch_factor=4)):
            assert batch[:, -1].tolist() == list(range(11 * number, 11 * number + 11))
            time.sleep(0.03)
        """,
    ),
}


def build_stress(folder):
    source, program = Path(__file__).parents[1] / "memory/stress.c", folder / "stress"
    subprocess.run(["cc", "-O3", "-march=native", "-D_GNU_SOURCE", "-pthread", source, "-o", program], check=True)
    return program


def start_moving(elbowroom, source, *arguments, flags=(), prefix=(), **options):
    job = python(PRELUDE + textwrap.dedent(source), *arguments)
    return elbowroom.spawn([*prefix, *FORCED, "run", *flags, "--", *job], **options)


def mover_of(supervisor_pid):
    """The one child that leads a session of its own."""
    children = Path(f"/proc/{supervisor_pid}/task/{supervisor_pid}/children").read_text().split()
    (pid,) = (pid for pid in map(int, children) if os.getsid(pid) == pid)
    return pid

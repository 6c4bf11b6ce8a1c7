"""Finds pages that a device may write at any time. Moving one would lose that data without a sign.

No file in /proc shows them all: pages that CUDA has registered count neither as pinned nor as locked. But a fork shares
every private page except the pinned ones, which it copies at once. So after one, those are the pages that are not
shared.
"""

import contextlib
import mmap
import os
import re
import signal
import threading
import time
from collections.abc import Iterable, Sequence

from elbowroom import libc
from elbowroom.limits.procfs import open_files, status_fields
from elbowroom.protocol.paging import ORDER_RANGES
from elbowroom.supervisor.mover.agent import Agent, Range
from elbowroom.supervisor.mover.memory import OWN, PAGE, SHARED, Mapping, ProcessMemory
from elbowroom.supervisor.mover.store import ANONYMOUS, MemoryFile
from elbowroom.supervisor.mover.windows import Window

_NO_DEVICE = re.compile(r"/dev/(shm/|mqueue/|hugepages/|pts/|ptmx|tty|console|null|zero|full|u?random|fuse)")
# These drivers pin what they use. Others, such as AMD's, follow the page tables, and may write while the job is
# stopped. So do NVIDIA's on Grace, where the GPU reaches all memory.
_PINNING_DEVICE = re.compile(r"/dev/(infiniband/|gdrdrv)" + ("|/dev/nvidia" if os.uname().machine == "x86_64" else ""))
_TEST_PAGES, _TEST_TRIES = 256, 8


class Devices:
    """What may write to a stopped process's memory. With `obstacle` it must be left alone; with `may_pin`, probed."""

    def __init__(self, tid: int, mappings: Iterable[Mapping]) -> None:
        files = list(open_files(tid))
        mapped = {os.fsdecode(mapping.path) for mapping in mappings if mapping.path.startswith((b"/dev/", b"/[aio]"))}
        devices = {path for path in mapped if not _NO_DEVICE.match(path)}
        devices |= {file.target for file in files if _PINNING_DEVICE.match(file.target) or file.target == "/dev/kfd"}
        rings = [file.fd for file in files if file.target == "anon_inode:[io_uring]"]
        self.may_pin = bool(devices or rings) or not status_fields(tid).get("VmPin", "0").startswith("0")
        self.obstacle = None
        if others := sorted(path for path in devices if path.startswith("/dev/") and not _PINNING_DEVICE.match(path)):
            self.obstacle = f"it uses {others[0]}, which may write to its memory at any time"
        elif any(_has_requests(tid, fd) for fd in rings):
            self.obstacle = "it has io_uring requests under way"


def _has_requests(tid: int, ring_fd: int) -> bool:
    """Whether asynchronous I/O is under way.

    Such a request may complete, and write its data, between the copy and the swap.
    """
    with open(f"/proc/{tid}/fdinfo/{ring_fd}") as file:
        text = file.read()
    counts = re.findall(r"^(?:SqHead|CqTail):\s+(\d+)", text, re.MULTILINE)
    return len(counts) != 2 or counts[0] != counts[1] or "op=" in text


def find_pinned(agent: Agent, asked: Sequence[Window], others: Iterable[Window]) -> list[Window]:
    """Those of `asked` that have a pinned page. There has to be room in RAM for a copy of them all."""
    agent.fork_without(_merged(others))
    memory = asked[0].process.memory
    assert memory
    return [window for window in asked if OWN in memory.pages(window.start, window.end)]


def _merged(windows: Iterable[Window]) -> list[Range]:
    ranges: list[Range] = []
    for window in sorted(windows, key=lambda window: window.start):
        start = ranges.pop()[0] if ranges and sum(ranges[-1]) == window.start else window.start
        ranges.append((start, window.end - start))
    return sorted(ranges, key=lambda pair: -pair[1])[:ORDER_RANGES]


def can_kernel_tell(folder: str) -> bool:
    """Whether this kernel shows which pages are pinned.

    Tries it on pages of our own. process_vm_readv pins what it reads, and is kept at it by a target that is on disk.
    """
    with contextlib.suppress(OSError):
        return any(_forks_copy_pinned_pages(folder) for _ in range(_TEST_TRIES))
    return False


def _forks_copy_pinned_pages(folder: str) -> bool:
    """Whether a fork got its own copy of a pinned page. False also when the read was over before the fork."""
    size_bytes = _TEST_PAGES * PAGE
    source = mmap.mmap(-1, size_bytes + PAGE, mmap.MAP_PRIVATE)  # its last page is not read, and must come out shared
    source.write(b"s" * len(source))
    with contextlib.closing(MemoryFile(folder, memoryview(bytearray(b"t" * size_bytes)), 0, ANONYMOUS)) as file:
        file.sync()
        os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
        target = mmap.mmap(file.fd, size_bytes, mmap.MAP_PRIVATE)
    target.madvise(mmap.MADV_RANDOM)
    target[0] = 0
    start = libc.address_of(memoryview(source))
    arguments = (os.getpid(), start, libc.address_of(memoryview(target)), size_bytes)
    reader = threading.Thread(target=libc.read_process, args=arguments)
    reader.start()
    while not target[0] and reader.is_alive():  # its first byte arrives after it has pinned all its pages
        time.sleep(0)
    child = os.fork()
    if not child:
        time.sleep(10)
        os._exit(0)
    try:
        with contextlib.closing(ProcessMemory(os.getpid())) as memory:
            pages = memory.pages(start, start + len(source))
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        reader.join()
    return pages == bytes([OWN] * _TEST_PAGES + [SHARED])

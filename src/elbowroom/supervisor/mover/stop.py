"""Brings the whole job to a standstill, and lets it go again."""

import contextlib
import os
import time
from collections.abc import Iterable
from functools import partial

from elbowroom.limits.procfs import STATE, stat_fields, status_fields
from elbowroom.protocol.paging import PORT_THREADS, Paging, Port, Seized
from elbowroom.supervisor.mover.brake import seize
from elbowroom.supervisor.mover.memory import ProcessMemory, find_port, port_field, read_port
from elbowroom.supervisor.mover.threads import Thread

_REMAP_S = 2.0
_SEIZE_TRIES = 5  # another thread of the mover may be tracing it for a moment


class Process:
    """A process of the job that has the library. `obstacle` says why its memory must stay where it is."""

    def __init__(self, pid: int, port_address: int) -> None:
        self.pid = pid
        self.port_address = port_address
        self.threads: list[Thread] = []
        self.obstacle: str | None = None
        self.memory: ProcessMemory | None = None  # these two once any of its threads has stopped
        self.port = Port()

    @property
    def borrowed(self) -> Thread:
        """The thread that carries out the mover's orders: one that was running, if there is one."""
        return min(self.threads, key=lambda thread: (thread.registers.call is not None, thread.tid))


class Stop:
    """For the thread that pulled the brake. Programs without the library run on, since a stop could cut their calls
    short."""

    def __init__(self, paging: Paging, seized: Iterable[Seized], *, has_installed: bool) -> None:
        self._has_installed = has_installed  # whether any process has been given the filter
        self.processes: dict[int, Process] = {}
        self._paging = paging
        self._threads = {entry.tid: Thread(entry) for entry in seized}
        self._refusals: dict[int, int] = {}

    def complete(self, timeout_s: float) -> None:
        """Stops every thread of the job.

        Goes on until a round finds nothing new, since a thread that is not yet stopped can start another.
        """
        deadline = time.monotonic() + timeout_s
        self._find_announced()
        self._seize_threads()
        while self._await_threads(deadline) and time.monotonic() < deadline:
            has_found = self._find_announced() | self._find_children()
            if not self._seize_threads() and not has_found:
                break
        else:
            self._find_children()  # to learn which processes share their memory
        self._finish_remaps()
        for process in self.processes.values():
            self._examine(process)

    def _add(self, pid: int, address: int | None) -> bool:
        port = read_port(pid, address) if address and pid not in self.processes else None
        if address and port and port.mover_pid == os.getpid():
            self.processes[pid] = Process(pid, address)
            return True
        return False

    def _find_announced(self) -> bool:
        added = [self._add(pid, address) for pid, address in self._paging.ports()]
        return any(added)

    def _find_children(self) -> bool:
        """Finds the processes that a raw fork made, and those that are still starting."""
        has_found = False
        for parent in list(self.processes.values()):
            for pid in _children(parent):
                if pid in self.processes:
                    continue
                if _shares_memory(pid, parent):
                    parent.obstacle = "another process runs in its memory"
                else:
                    has_found |= self._add(pid, parent.port_address) or self._add(pid, find_port(pid))
        return has_found

    def _seize_threads(self) -> bool:
        """Asks the job's threads to stop. Returns whether one is still worth waiting for."""
        has_more = False
        for tid in [tid for pid in self.processes for tid in _living_threads(pid, self._threads)]:
            if tid in self._threads or self._refusals.get(tid, 0) >= _SEIZE_TRIES:
                continue
            has_more = True
            if seized := seize(tid):
                self._threads[tid] = Thread(seized)
            else:
                self._refusals[tid] = self._refusals.get(tid, 0) + 1
                time.sleep(0.001)
        return has_more

    def _await_threads(self, deadline: float) -> bool:
        waiting, pause_s = list(self._threads.values()), 0.00005
        while waiting := [thread for thread in waiting if not thread.poll()]:
            if time.monotonic() > deadline:
                return False
            if pause_s > 0.001:
                for thread in waiting:
                    thread.notice_if_zombie()
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.002)
        return True

    def _finish_remaps(self) -> None:
        """Lets threads that are inside an mremap finish it.

        Where several threads grow buffers, one of them is nearly always in the middle of an mremap.
        """
        deadline = time.monotonic() + _REMAP_S
        for process in self.processes.values():
            for tid in _remapping(process):
                thread = self._threads.get(tid)
                is_own = os.path.exists(f"/proc/{process.pid}/task/{tid}")  # a raw fork inherits its parent's entries
                if thread and thread.is_stopped and is_own:
                    with contextlib.suppress(OSError):
                        thread.run_while(partial(_is_remapping, process, tid), deadline)
        self._await_threads(min(deadline, time.monotonic() + 0.05))

    def _examine(self, process: Process) -> None:
        tids = _living_threads(process.pid, self._threads)
        process.threads = [self._threads[tid] for tid in tids if tid in self._threads and self._threads[tid].is_stopped]
        port = read_port(process.threads[0].tid, process.port_address) if process.threads else None
        if port:
            with contextlib.suppress(OSError):
                process.port, process.memory = port, ProcessMemory(process.borrowed.tid)
        process.obstacle = process.obstacle or self._obstacle(process, tids)

    def _obstacle(self, process: Process, tids: list[int]) -> str | None:
        if any(tid not in self._threads for tid in tids):
            is_traced = any(status_fields(tid).get("TracerPid", "0") != "0" for tid in tids if tid not in self._threads)
            return "a debugger or profiler is tracing it" if is_traced else "it has a thread that may not be stopped"
        if len(process.threads) < len(tids):
            return "it stayed in one system call for too long"
        if not process.memory:
            return "it has ended"
        if len(tids) > PORT_THREADS:
            return f"it has more than {PORT_THREADS:,} threads"
        if _is_confined(process, has_installed=self._has_installed):
            process.memory.close()
            process.memory = None  # so that nothing of ours runs in it
            return "it has a shadow stack or a seccomp filter of its own"
        port = process.port
        is_returning = any(thread.registers.needs_frame_of(port) for thread in process.threads)
        is_busy = port.is_busy or is_returning or not set(port.remapping).isdisjoint(tids)
        return "it was busy with an earlier move" if is_busy else None

    def release(self) -> None:
        for process in self.processes.values():
            if not process.memory:
                continue
            for thread in process.threads:
                if not thread.is_at_stub:
                    with contextlib.suppress(OSError, IndexError):
                        thread.finish_short_call(process.memory, process.port)
            process.memory.close()
        for thread in self._threads.values():
            thread.release()


def _remapping(process: Process) -> list[int]:
    port = read_port(process.pid, process.port_address)
    return [tid for tid in port.remapping if tid] if port else []


def _is_remapping(process: Process, tid: int) -> bool:
    return tid in _remapping(process)


def _is_confined(process: Process, *, has_installed: bool) -> bool:
    """Whether a detour could get it killed. It may have one filter more than the mover has, if that is a mover's."""
    status, own = status_fields(process.borrowed.tid), status_fields(os.getpid())
    filters = int(status.get("Seccomp_filters", 0)) - int(own.get("Seccomp_filters", 0))
    return "shstk" in status.get("x86_Thread_features", "") or filters > (has_installed or process.port.generation != 0)


def _living_threads(pid: int, known: dict[int, Thread]) -> list[int]:
    try:
        tids = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []
    return [tid for tid in tids if (tid in known and known[tid].is_stopped) or _is_alive(tid)]


def _is_alive(tid: int) -> bool:
    fields = stat_fields(tid)
    return bool(fields) and fields[STATE] not in (b"Z", b"X")


def _children(process: Process) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for tid in os.listdir(f"/proc/{process.pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/task/{tid}/children", "rb") as file:
                children += map(int, file.read().split())
    return children


def _shares_memory(pid: int, parent: Process) -> bool:
    """Whether a child shares its parent's memory.

    Writes a word into the parent's port, and looks for it in the child's. Docker forbids kcmp, which would tell.
    """
    if not read_port(pid, parent.port_address):
        return False
    word = os.urandom(8).hex().encode()
    with contextlib.suppress(OSError), contextlib.closing(ProcessMemory(parent.pid)) as memory:
        memory.write(parent.port_address + port_field("socket_name"), word)
    port = read_port(pid, parent.port_address)
    return bool(port and port.socket_name.startswith(word))

"""Says so, once, when the job runs a program whose writes the preload library cannot see."""

import contextlib
import os
import stat
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.preload import LIBRARY, WITNESS, why_no_library
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.sandboxes import say_shut_out
from elbowroom.supervisor.monitors.launchers import inside_out, is_launcher, partly_elsewhere

UNSEEN = "unseen"
_USER_CHANGERS = ("gosu", "su-exec")  # they write nothing, and what they start is spoken of in its turn
_PT_INTERP = 3


def why_unseen(program_path: str) -> str | None:
    """Why the library will not see a program's writes, going by the program's file."""
    name = os.path.basename(program_path)
    if name in _USER_CHANGERS:
        return None
    with contextlib.suppress(OSError, struct.error, ValueError), open(program_path, "rb") as file:
        status, header = os.fstat(file.fileno()), file.read(64)
        if not header.startswith(b"\x7fELF"):
            return None
        if header[4] != 2:
            return "it is a 32-bit program"
        if status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid():
            return "it runs as another user"
        if b".go.buildinfo" in _section_names(file.fileno(), header):
            return "Go programs do not write through libc"
        loader = _loader_path(file.fileno(), header)
        if loader is None and not name.startswith("ld-"):
            return "it is statically linked"
        if loader and b"ld-musl" in loader:
            return "it is linked to musl, not glibc"
    return None


def _section_names(fd: int, elf_header: bytes) -> bytes:
    table_at, entry_size, names_index = struct.unpack("=40xQ10xH2xH", elf_header)
    if not table_at:
        return b""
    names_at, names_size = struct.unpack("=24xQQ", os.pread(fd, 40, table_at + names_index * entry_size))
    return os.pread(fd, min(names_size, 65536), names_at)


def _loader_path(fd: int, elf_header: bytes) -> bytes | None:
    table_at, entry_size, entries = struct.unpack_from("=32xQ14xHH", elf_header)
    for index in range(entries):
        kind, path_at, path_size = struct.unpack("=I4xQ16xQ", os.pread(fd, 40, table_at + index * entry_size))
        if kind == _PT_INTERP:
            return os.pread(fd, min(path_size, 4096), path_at)
    return None


def _notice(program_path: str, reason: str) -> str:
    return f"cannot see what {os.path.basename(program_path)} writes ({reason}), so it will fail if a disk fills"


def blind_spot_notice(command: Sequence[str]) -> list[str]:
    """The notice about the job's first program, which may well be over before the job's processes are first listed."""
    if is_launcher(command):
        return inside_out(command)
    if notice := partly_elsewhere(command):
        return notice
    folders = [""] if os.sep in command[0] else os.get_exec_path()
    path = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, command[0]))), None)
    reason = path and why_unseen(path)
    return [_notice(command[0], reason)] if reason else []


class BlindSpots(Part):
    """Finds the job's running programs that the library is not in."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.running: dict[int, str] = {}  # their paths, by process id
        self._sightings: dict[tuple[int, str], int] = {}
        self._reasons: dict[str, str | None] = {}

    def tick(self, now: float) -> float:
        sightings = {}
        for pid in self.run.processes.pids():
            with contextlib.suppress(OSError):
                program = os.readlink(f"/proc/{pid}/exe")
                sightings[pid, program] = self._sightings.get((pid, program), 0) + 1
                # At the second sighting, so that a program that is still being loaded is not taken for an unseen one.
                if sightings[pid, program] != 2:
                    continue
                if self._cannot_reach_socket(pid):
                    self.run.has_unseen_programs = True
                    say_shut_out(self.run, pid, "it has a network namespace of its own")
                elif reason := self._why_unseen(pid, program):
                    self.run.has_unseen_programs = True
                    self.running[pid] = program
                    self.run.say_once(UNSEEN, _notice(program, reason))
        self._sightings = sightings
        for pid, _ in self.running.items() - sightings.keys():
            del self.running[pid]
        return min(3.0, 0.1 + self.run.age_s / 4)

    def _cannot_reach_socket(self, pid: int) -> bool:
        """An abstract socket belongs to one network namespace. A process of an inner run needs only that run's."""
        if os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            return False
        with open(f"/proc/{pid}/environ", "rb") as file:
            return self.run.socket_name.encode() in file.read()

    def _why_unseen(self, pid: int, program: str) -> str | None:
        if os.path.basename(program) == os.path.basename(WITNESS):  # an inner run's, which writes nothing
            return None
        if Path(f"/proc/{pid}/cmdline").read_bytes() == Path("/proc/self/cmdline").read_bytes():  # a probe of our own
            return None
        if program not in self._reasons:
            self._reasons[program] = self.run.loop.on_mount(
                self.run.mounts.holding(program).point, partial(why_unseen, program)
            )
        if self._reasons[program] or why_no_library():
            return self._reasons[program]
        with open(f"/proc/{pid}/maps", "rb") as file:
            maps = file.read()
        if os.path.basename(LIBRARY).encode() in maps or b"libc" not in maps:
            return None
        return "it was started without elbowroom's LD_PRELOAD"

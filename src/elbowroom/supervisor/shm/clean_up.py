"""The names that the job has made in /dev/shm, and which of them a crash has stranded."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator

from elbowroom.limits.mounts import SHM
from elbowroom.protocol.events import NEW_NAME, Event, EventKind
from elbowroom.supervisor.core.files import TRACKED_FILES
from elbowroom.supervisor.core.part import JobEnd
from elbowroom.supervisor.core.run import Run
from elbowroom.text import counted
from elbowroom.units import MIB, format_size

# Names that libraries make up for their own passing use, and that nobody could be meant to find afterwards. A user
# could well call a file or folder torch_2_1, so the short ones count only for what was made as a segment.
_TENSOR = r"torch_\d+_\d+(_\d+)?"
_PRIVATE_SEGMENT = rf"{_TENSOR}|sem\.(mp|loky)-[\w-]+|nccl-(\w{{6}}|shm-[\w-]+)"
_PRIVATE_FILE = r"pym-\d+-\w{8}|joblib_memmapping_folder_\d+_\w+(/.*)?"
# These may be left on purpose by a process that succeeds, but what a crash leaves under them is of use to nobody.
_SCRATCH = r"psm_[0-9a-f]{8}|__KMP_REGISTERED_LIB_[\d_]+|cuda\.shm\.[\w.]+"


def is_private_file(path: str) -> bool:
    """Whether the name alone makes it a segment."""
    return bool(re.fullmatch(f"{SHM}/({_PRIVATE_FILE})", path))


def is_private(segment_path: str) -> bool:
    return is_private_file(segment_path) or bool(re.fullmatch(f"{SHM}/({_PRIVATE_SEGMENT})", segment_path))


def is_scratch(segment_path: str) -> bool:
    return is_private(segment_path) or bool(re.fullmatch(f"{SHM}/({_SCRATCH})", segment_path))


def is_tensor(path: str) -> bool:
    return bool(re.fullmatch(f"{SHM}/{_TENSOR}", path))


class Segments:
    """Tracks the job's names. A segment was made by shm_open, sem_open or NCCL, or is a library's private file."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._from_events: dict[str, tuple[int, int]] = {}
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._succeeded: set[int] = set()

    def makers(self) -> dict[str, tuple[int, int]]:
        """The pid and inode behind each name that the job made as a segment."""
        return {f"{SHM}/{name}": (pid, inode) for name, pid, inode in self._run.shared.segments()} | self._from_events

    def names(self) -> set[str]:
        return self._files | self.makers().keys()

    def on_event(self, event: Event) -> None:
        is_new = event.kind == EventKind.WRITE and event.flags & NEW_NAME and event.path.startswith(f"{SHM}/")
        if event.kind == EventKind.SEGMENT or (is_new and is_private_file(event.path)):
            if len(self._from_events) < 5 * TRACKED_FILES:
                self._from_events[event.path] = (event.pid, event.inode)
        elif is_new and len(self._files) < TRACKED_FILES:
            self._files.add(event.path)
        elif event.kind in (EventKind.UNLINK, EventKind.RENAME):
            self._from_events.pop(event.path, None)
            self._files.discard(event.path)
            self._folders.discard(event.path)
            if event.other.startswith(f"{SHM}/") and len(self._files) < TRACKED_FILES:
                self._files.add(event.other)
        elif event.kind == EventKind.MKDIR and os.path.dirname(event.path) == SHM and is_private_file(event.path):
            self._folders.add(event.path)
        elif event.kind == EventKind.EXIT:
            self._succeeded.add(event.pid)
            if len(self._succeeded) > TRACKED_FILES:
                self._succeeded &= {pid for pid, _ in self.makers().values()}

    def remove_stranded(self, end: JobEnd, lifted_names: Collection[str]) -> None:
        """Removes what a crash left. One under the user's own name is only named: a restart may attach to it."""
        left: dict[str, int] = {}
        for path, inode in self._stranded(end):
            with contextlib.suppress(OSError):
                if path not in lifted_names and not _is_unused(path, inode):
                    continue
                if is_scratch(path):
                    os.unlink(path)
                elif path not in lifted_names:
                    left[path] = os.stat(path).st_blocks * 512
        self._tell_of(left)
        if end.failed and self._folders:
            import shutil

            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _stranded(self, end: JobEnd) -> Iterator[tuple[str, int]]:
        """The path and inode of each segment that its maker cannot have meant to leave."""
        makers = self.makers()
        running = set(self._run.processes.pids()) if makers else set()
        for path, (pid, inode) in sorted(makers.items()):
            if is_private(path):
                is_stranded = end.failed or pid not in running
            else:  # the job has to have failed too, since a Pool ends its workers by force
                is_stranded = end.failed and pid not in self._succeeded and pid not in running
            if is_stranded:
                yield path, inode

    def _tell_of(self, left: dict[str, int]) -> None:
        size_bytes = sum(left.values())
        if size_bytes >= MIB:
            others = f" and {counted(len(left) - 1, 'other')}" if len(left) > 1 else ""
            self._run.say(
                f"a process that failed left {max(left, key=left.__getitem__)}{others}; "
                f"that takes {format_size(size_bytes)} of RAM until you remove it"
            )


def _is_unused(path: str, inode: int) -> bool:
    from elbowroom.fileops.lease import is_open_elsewhere

    if os.lstat(path).st_ino != inode:
        return False
    if is_private(path):
        return True
    with open(path, "rb") as file:
        return not is_open_elsewhere(file.fileno())

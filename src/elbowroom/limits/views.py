"""How a process with mounts of its own sees the files that this one sees."""

import os
from collections.abc import Iterable

from elbowroom.limits.mounts import Mount, mount_of, read_mounts
from elbowroom.text import is_within

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")  # every sandbox mounts its own


class View:
    """A process's mounts beside ours. It reads only /proc, so it cannot hang. Raises OSError once that has ended."""

    def __init__(self, pid: int) -> None:
        self._theirs, self._ours = read_mounts(f"/proc/{pid}/mountinfo"), read_mounts()

    @property
    def has_proc(self) -> bool:
        return mount_of("/proc/self", self._theirs).fstype == "proc"

    @property
    def is_ours(self) -> bool:
        """Whether every path leads to the same file for both, with the same leave to write."""
        return _outline(self._theirs) == _outline(self._ours)

    def our_path(self, their_path: str) -> str | None:
        """Our path to their file; None if it cannot be reached from here, as on a tmpfs of the sandbox's own."""
        theirs = mount_of(their_path, self._theirs)
        on_disk = _rebased(their_path, theirs.point, theirs.root)
        paths = []
        for mount in self._ours:
            if mount.device == theirs.device and is_within(on_disk, mount.root):
                path = _rebased(on_disk, mount.root, mount.point)
                if mount_of(path, self._ours) is mount:
                    paths.append(path)
        return their_path if their_path in paths else next(iter(paths), None)


def _rebased(path: str, old_folder: str, new_folder: str) -> str:
    return os.path.normpath(os.path.join(new_folder, os.path.relpath(path, old_folder)))


def _outline(mounts: Iterable[Mount]) -> dict[str, tuple[str, str, bool]]:
    return {
        mount.point: (mount.device, mount.root, mount.read_only)
        for mount in mounts
        if not any(is_within(mount.point, folder) for folder in _KERNEL_FOLDERS)
    }

"""Which processes belong to the job, and what they have mapped."""

import os
import threading

from elbowroom.limits.procfs import PARENT, all_pids, mapped_files, stat_fields


class ProcessTree:
    """The descendants of one process. Each process on the machine is looked at once, so a scan is cheap."""

    def __init__(self, root: int, *, with_root: bool = False) -> None:
        self._root = root
        self._with_root = with_root
        self._members: set[int] = set()
        self._others = _strangers_so_far() if root == os.getpid() else set()
        self._lock = threading.Lock()
        self.strangers: set[int] = {os.getpid()}  # elbowroom's own processes

    def pids(self) -> list[int]:
        with self._lock:
            present = set(all_pids())
            self._members.add(self._root)
            self._others.discard(self._root)
            for pid in present - self._members - self._others:
                self._descends(pid)
            self._members &= present
            self._others &= present
            members = self._members - self.strangers
        return sorted(members if self._with_root else members - {self._root})

    def has(self, pid: int) -> bool:
        """Whether a process is the job's. It reads afresh, since the id may have been another's at the last scan."""
        while pid and pid != self._root:
            pid = parent_of(pid)
        return bool(pid)

    def _descends(self, pid: int) -> bool:
        if pid not in self._members and pid not in self._others:
            self._others.add(pid)
            parent = parent_of(pid)
            if parent and self._descends(parent):
                self._others.remove(pid)
                self._members.add(pid)
        return pid in self._members

    def mappers(self, device: int, inode: int) -> list[int]:
        """The job's processes that have a file mapped."""
        wanted = f" {os.major(device):02x}:{os.minor(device):02x} {inode} "
        return [pid for pid in self.pids() if any(mapped_files(pid, wanted))]


def _strangers_so_far() -> set[int]:
    """Every process there is, if this one has no child yet: none of them has to be looked at then."""
    present = set(all_pids())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return present
    return set()


def parent_of(pid: int) -> int:
    """The parent's id; 0 for a process that has ended."""
    fields = stat_fields(pid)
    return int(fields[PARENT]) if fields else 0

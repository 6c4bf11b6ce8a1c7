"""Whether memory can be moved to disk here, and to which."""

import contextlib
import os
import re
from collections.abc import Sequence

from elbowroom import libc
from elbowroom.limits.mounts import Mount, mount_of, read_mounts, room_at
from elbowroom.limits.procfs import status_fields

NAME_PREFIX = ".elbowroom-memory-"

# Those whose mapped pages are plain page cache. ZFS keeps a second copy of each, which no cgroup counts.
_TYPES = ("ext4", "xfs", "btrfs", "overlay")
_FIEMAP = 0xC020660B
_OLDEST_LINUX = (5, 8)  # for a seccomp listener on all threads, which can let a call go on and learns of their end
_PTRACE_INTERRUPT, _MAY_TRACE_ALL = 0x4207, 1 << 19


def why_unfit(folder: str, mounts: list[Mount]) -> str | None:
    """Why memory cannot go to a folder. It touches no network mount, so it cannot hang."""
    mount = mount_of(os.path.abspath(folder), mounts)
    if not mount.is_remote:
        mount = mount_of(os.path.realpath(folder), mounts)
    if mount.is_remote:
        return "it is network storage"
    if mount.is_memory or mount.source.startswith(("/dev/zram", "/dev/ram")):
        return "it is kept in RAM"
    if mount.fstype not in _TYPES:
        return f"{mount.fstype} is not a filesystem that memory is moved to"
    if not os.path.isdir(folder):
        return "it is not a folder"
    if not os.access(folder, os.W_OK | os.X_OK):
        return "it cannot be written"
    return "it is kept in RAM" if mount.fstype == "overlay" and not _has_blocks(folder) else None


def _has_blocks(folder: str) -> bool:
    """Whether a disk is under an overlay, which hides that: a tmpfs cannot say where a file's blocks are."""
    import fcntl

    path = os.path.join(folder, f"{NAME_PREFIX}{os.urandom(4).hex()}")
    with contextlib.suppress(OSError), open(path, "xb") as file:
        os.unlink(path)
        fcntl.ioctl(file, _FIEMAP, bytes(8) + (4096).to_bytes(8, "little") + bytes(16))
        return True
    return False


def _choose_folder(spill_folders: Sequence[str]) -> str | None:
    """The first fit spill folder, or else the roomiest of the temporary and working folders."""
    mounts = read_mounts()
    for folder in spill_folders:
        if not why_unfit(folder, mounts):
            return os.path.realpath(folder)
    best, best_bytes = None, 0
    for folder in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp", os.curdir]):
        with contextlib.suppress(OSError):
            is_local = not mount_of(os.path.abspath(folder), mounts).is_remote
            # By a margin, so that of two folders on one disk the temporary one is taken.
            if is_local and (free := room_at(folder).free_bytes) > 1.1 * best_bytes and not why_unfit(folder, mounts):
                best, best_bytes = os.path.realpath(folder), free
    return best


def find_overflow_folder(chosen: str | None, spill_folders: Sequence[str]) -> tuple[str | None, str | None]:
    """The folder, or else why there is none."""
    if reason := _why_no_overflow():
        return None, reason
    folder = os.path.realpath(chosen) if chosen else _choose_folder(spill_folders)
    return folder, None if folder else "no writable local disk was found (name one with --overflow DIR)"


def _why_no_overflow() -> str | None:
    """What keeps the job from being stopped and moved, whatever the disk."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if release < _OLDEST_LINUX or "user_notif" not in _setting("kernel/seccomp/actions_avail"):
        return "moving memory needs Linux 5.8 or later, with seccomp"
    scope = _setting("kernel/yama/ptrace_scope").strip()
    if scope == "3" or (scope == "2" and not int(status_fields(os.getpid()).get("CapEff", "0"), 16) & _MAY_TRACE_ALL):
        return f"the job cannot be stopped for a move, since kernel.yama.ptrace_scope is {scope}"
    try:
        libc.ptrace(_PTRACE_INTERRUPT, os.getpid())  # nothing is traced, so where it is allowed it finds no process
    except ProcessLookupError:
        return None
    except OSError:
        pass
    return "the job cannot be stopped for a move, since ptrace is forbidden here"


def _setting(name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/sys/{name}") as file:
        return file.read()
    return ""

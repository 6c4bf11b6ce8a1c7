"""Where files could be spilled to, and where they must not."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from elbowroom.limits.filesystems import BUCKET_TYPE, is_cluster_type
from elbowroom.limits.mounts import Mount, mount_of, read_mounts, room_at
from elbowroom.limits.platform import short_lived
from elbowroom.limits.probes import latest_answers
from elbowroom.limits.quota import QuotaUnknown, read_quota
from elbowroom.text import is_within

_TIMEOUT_S = 0.5
_MOST_MOUNTS = 24  # each takes a process
_PLACE_VARIABLES = ("SCRATCH", "WORK", "PROJECT", "PSCRATCH", "ARCHIVE", "STORE", "DATA")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/boot", "/etc", "/usr", "/snap", "/var/lib", "/var/log", "/var/spool")
_NO_STORAGE = ("autofs", "squashfs", "nsfs", "hugetlbfs", "rpc_pipefs", "fuse.portal", "fuse.gvfsd-fuse", "fuse.lxcfs")


def spill_obstacle(home: Mount, away: Mount) -> str | None:
    """Why files on one mount must not be spilled to the other, as far as the mount table shows."""
    if home == away or (home.source.startswith("/dev/") and home.source == away.source and not home.is_remote):
        return "it is on the same filesystem"
    if is_cluster_type(home.fstype) and not away.is_remote:
        return f"it is local to this node, so other nodes that use {home.point} would find dead links"
    return None


def folder_obstacle(home: Mount, device: int, folder: str) -> str | None:
    """The same for files of `device` and an existing folder. Raises OSError, and hangs when the folder's mount does."""
    if os.stat(folder).st_dev == device:
        return "it is on the same filesystem"
    return spill_obstacle(home, mount_of(os.path.realpath(folder), read_mounts()))


def writable_bytes(folder: str, quota_timeout_s: float = 5.0) -> int:
    """The room for one more file, within any quota that can be read. Raises OSError, and hangs when its mount does."""
    room = room_at(folder)
    limits = [room.free_bytes] if room.total_bytes else []  # ramfs and some FUSE filesystems have no size
    mount = mount_of(os.path.realpath(folder), read_mounts())
    inodes = [None if mount.fstype == BUCKET_TYPE else room.free_inodes]  # older rclones always say 0
    with contextlib.suppress(QuotaUnknown):
        if quota := read_quota(folder, mount, quota_timeout_s):
            limits += [] if quota.free_bytes is None else [quota.free_bytes]
            inodes.append(quota.free_inodes)
    return 0 if 0 in inodes else min(limits, default=1 << 62)


def suggest_spill_folder(mount_point: str, need_bytes: int, platform: str) -> tuple[str, int] | None:
    """The writable, lasting folder on another filesystem that has the most room, and its free bytes.

    None if there is none with `need_bytes`. Mounts that do not answer within half a second are passed over.
    """
    mounts = read_mounts()
    home = mount_of(mount_point, mounts)
    own_folders = [*filter(None, map(os.environ.get, _PLACE_VARIABLES)), os.path.expanduser("~")]
    user = os.environ.get("USER") or os.path.basename(own_folders[-1])
    choices = [[folder] for folder in dict.fromkeys(own_folders) if os.path.isabs(folder)]
    for mount in {mount.point: mount for mount in reversed(mounts) if _may_store(mount)}.values():
        if not spill_obstacle(home, mount):
            below = (user, f"users/{user}", f"user/{user}", f"home/{user}", "MyDrive", "")
            choices.append([os.path.join(mount.point, name) for name in below])
    probes = [partial(_first_usable, folders, home, mounts, platform) for folders in choices[:_MOST_MOUNTS]]
    usable = [answer for answer in latest_answers(probes, _TIMEOUT_S) if answer and answer[1] > need_bytes]
    return max(usable, key=lambda answer: answer[1] >> 24, default=None)  # between near equals, the user's own folder


def _may_store(mount: Mount) -> bool:
    is_system = mount.point == os.sep or any(is_within(mount.point, folder) for folder in _SYSTEM_FOLDERS)
    return not (is_system or mount.read_only or mount.is_memory or mount.fstype in _NO_STORAGE)


def _first_usable(folders: list[str], home: Mount, mounts: list[Mount], platform: str) -> Iterator[tuple[str, int]]:
    for folder in map(os.path.realpath, folders):
        mount = mount_of(folder, mounts)
        if spill_obstacle(home, mount) or short_lived(folder, mount, platform):
            continue
        is_writable = os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
        if is_writable and (room := room_at(folder)).total_bytes and os.stat(folder).st_dev != _device(home):
            yield folder, room.free_bytes  # the answer if the quota server is slow
            yield folder, writable_bytes(folder, _TIMEOUT_S)
            return


def _device(mount: Mount) -> int | None:
    try:
        return os.stat(mount.point).st_dev
    except OSError:  # a recorded run's mount may be gone
        return None

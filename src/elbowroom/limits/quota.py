"""Disk quotas, which statvfs and df do not show: a write can fail with EDQUOT on a disk that is nearly empty."""

import ctypes
import errno
import os
import struct
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

from elbowroom.limits.mounts import Mount, room_at
from elbowroom.limits.quota_usage import Allowance, QuotaUnanswered, QuotaUnknown, Usage, group_of_new_files, project_of

__all__ = ["Quota", "QuotaUnanswered", "QuotaUnknown", "is_cheap", "is_nfs", "nearest_folder", "read_quota", "tightest"]

TOOL_TIMEOUT_S = 5.0

_ASKED_BY_TOOL = ("lustre", "gpfs")
_USER, _GROUP, _PROJECT = range(3)
_SYS_QUOTACTL_FD = 443  # Linux 5.14; the same number on every architecture
_Q_GETQUOTA, _Q_XGETQSTAT = 0x800007, 0x5805


class Quota(NamedTuple):
    """The tightest of the user, group and project quotas. Each field is None where there is no such limit."""

    limit_bytes: int | None
    free_bytes: int | None
    limit_inodes: int | None
    free_inodes: int | None


def is_cheap(mount: Mount) -> bool:
    """Whether `read_quota` needs no subprocess or server there."""
    return mount.fstype not in _ASKED_BY_TOOL and not is_nfs(mount)


def is_nfs(mount: Mount) -> bool:
    return mount.fstype in ("nfs", "nfs4")


def read_quota(path: str, mount: Mount, timeout_s: float = TOOL_TIMEOUT_S) -> Quota | None:
    """The quota on new files at `path`, which need not exist yet; None when none applies. Raises QuotaUnknown."""
    if sys.platform != "linux":
        raise QuotaUnknown("quotas are read on Linux only")
    try:
        folder = nearest_folder(path)
        if is_nfs(mount):
            from elbowroom.limits.rquota import nfs_usage

            return tightest(nfs_usage(folder, mount, time.monotonic() + timeout_s))
        if not is_cheap(mount):
            from elbowroom.limits import quota_tools

            ask = quota_tools.lustre_usage if mount.fstype == "lustre" else quota_tools.gpfs_usage
            return tightest(ask(folder, mount, time.monotonic() + timeout_s))
        if mount.is_remote or mount.fstype == "zfs" or (mount.fstype == "btrfs" and _has_qgroups()):
            raise QuotaUnknown(f"{mount.fstype} does not show its quotas to users")
        return tightest([_kernel_usage(folder, mount, kind) for kind in _enforced_kinds(folder, mount)])
    except OSError as error:
        raise QuotaUnknown(error.strerror or str(error)) from error


def tightest(usages: Iterable[Usage]) -> Quota | None:
    listed = list(usages)
    limit_bytes, free_bytes = _least_room(usage[0] for usage in listed)
    limit_inodes, free_inodes = _least_room(usage[1] for usage in listed)
    if limit_bytes is None and limit_inodes is None:
        return None
    return Quota(limit_bytes, free_bytes, limit_inodes, free_inodes)


def _least_room(allowances: Iterable[Allowance]) -> tuple[int | None, int | None]:
    least = min((each for each in allowances if each.limit), key=lambda each: each.limit - each.used, default=None)
    return (least.limit, max(0, least.limit - least.used)) if least else (None, None)


def nearest_folder(path: str) -> str:
    """`path` if it is a folder, or else the closest folder above it that exists."""
    while not os.path.isdir(path) and path != (parent := os.path.dirname(path) or os.curdir):
        path = parent
    return path


def _has_qgroups() -> bool:
    return any(os.path.isdir(f"/sys/fs/btrfs/{name}/qgroups") for name in os.listdir("/sys/fs/btrfs"))


def _enforced_kinds(folder: str, mount: Mount) -> list[int]:
    """The kinds of quota that are enforced. A filesystem may count usage, and even store limits, without that."""
    try:
        (flags,) = struct.unpack_from("H", _quotactl(folder, mount, _Q_XGETQSTAT, _USER, 0), 2)
        return [kind for kind in (_USER, _GROUP, _PROJECT) if flags & (2 << 2 * kind)]
    except OSError:  # quotas are off, or the kernel is old, or a container forbids the call
        options = {option.partition("=")[0] for option in mount.options.split(",")}
        names = ({"quota", "usrquota", "usrjquota"}, {"grpquota", "grpjquota"}, {"prjquota"})
        return [kind for kind, enabling in enumerate(names) if options & enabling]


def _kernel_usage(folder: str, mount: Mount, kind: int) -> Usage:
    owner = os.geteuid() if kind == _USER else group_of_new_files(folder) if kind == _GROUP else project_of(folder)
    unlimited = Allowance(0, 0, 0, False)
    try:
        answer = _quotactl(folder, mount, _Q_GETQUOTA, kind, owner)
    except OSError as error:
        if kind == _PROJECT:  # only root may ask, but inside a project statvfs reports the project's limits
            return _project_usage(folder, mount)
        if error.errno in (errno.ESRCH, errno.ENOENT):  # switched off; XFS has no entry for this owner
            return unlimited, unlimited
        raise
    hard_kib, soft_kib, used, hard_inodes, soft_inodes, inodes, grace_end, inode_grace_end = struct.unpack_from(
        "8Q", answer
    )
    now = time.time()
    return (
        Allowance(used, soft_kib * 1024, hard_kib * 1024, 0 < grace_end <= now),
        Allowance(inodes, soft_inodes, hard_inodes, 0 < inode_grace_end <= now),
    )


def _project_usage(folder: str, mount: Mount) -> Usage:
    def allowance(total: int | None, free: int | None, whole: int | None) -> Allowance:
        limit = total if total and whole and total < whole else 0
        return Allowance(limit - (free or 0), 0, limit, False)

    inside, whole = room_at(folder), room_at(mount.point)
    return (
        allowance(inside.total_bytes, inside.free_bytes, whole.total_bytes),
        allowance(inside.total_inodes, inside.free_inodes, whole.total_inodes),
    )


def _quotactl(folder: str, mount: Mount, command: int, kind: int, owner: int) -> bytes:
    from elbowroom.libc import O_PATH  # here, since `plan` loads this module on other systems too

    libc = ctypes.CDLL(None, use_errno=True)
    answer = ctypes.create_string_buffer(256)
    request, who = ctypes.c_uint(command << 8 | kind), ctypes.c_uint(owner)
    descriptor = os.open(folder, O_PATH)
    try:
        failed = libc.syscall(ctypes.c_long(_SYS_QUOTACTL_FD), ctypes.c_long(descriptor), request, who, answer)
    finally:
        os.close(descriptor)
    code = ctypes.get_errno()
    if failed and code in (errno.ENOSYS, errno.EPERM) and mount.source.startswith("/"):
        failed = libc.quotactl(request, os.fsencode(mount.source), who, answer)  # the older call takes the device
        code = code if ctypes.get_errno() == errno.ENOENT and not os.path.exists(mount.source) else ctypes.get_errno()
    if failed:
        raise OSError(code, f"quotactl: {os.strerror(code)}")
    return answer.raw

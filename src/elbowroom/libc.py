"""The few Linux calls that the standard library lacks."""

import ctypes
import os
import struct
import sys
from functools import cache

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX_CALL = {"x86_64": 332, "aarch64": 291, "ppc64le": 383}  # glibc has a wrapper only since 2.28
_MEMFD_CALL = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_RENAMEAT2_CALL = {"x86_64": 316, "aarch64": 276, "ppc64le": 357}
_PIDFD_OPEN_CALL, _PIDFD_GETFD_CALL = 434, 438
_RENAME_EXCHANGE = 2
_MFD_CLOEXEC = 1
_IPC_PRIVATE = _IPC_RMID = 0
_FALLOC_FL_KEEP_SIZE = 1
_WRITE, _WAIT_WRITE_WAIT = 2, 7  # flags of sync_file_range
_PR_SET_CHILD_SUBREAPER = 36

# A Python has only the constants that its builder's glibc had, and portable builds (conda's, uv's) use old ones.
O_PATH: int = getattr(os, "O_PATH", 0o10000000)
O_TMPFILE: int = getattr(os, "O_TMPFILE", 0o20000000 | getattr(os, "O_DIRECTORY", 0))
SEEK_DATA: int = getattr(os, "SEEK_DATA", 3)
SEEK_HOLE: int = getattr(os, "SEEK_HOLE", 4)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _last_error(*path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), *path)


def born_ns(path: str) -> int:
    """When the file was created; 0 where the filesystem does not say, or the file is gone."""
    number = _STATX_CALL.get(os.uname().machine)
    result = ctypes.create_string_buffer(256)
    arguments = (ctypes.c_long(_AT_FDCWD), os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result)
    if not number or _libc().syscall(ctypes.c_long(number), *arguments) != 0:
        return 0
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", result)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0


def exchange_names(folder_fd: int, one: str, other: str) -> None:
    """Swaps two names in a folder in one step, with renameat2. ENOSYS on a machine whose call number is not known."""
    number = ctypes.c_long(_RENAMEAT2_CALL.get(os.uname().machine, -1))
    fd, flags = ctypes.c_long(folder_fd), ctypes.c_long(_RENAME_EXCHANGE)
    if _libc().syscall(number, fd, os.fsencode(one), fd, os.fsencode(other), flags) != 0:
        raise _last_error(one)


def set_aside(fd: int, offset: int, size_bytes: int) -> bool:
    """Takes disk blocks for later appends, leaving the file's length as it is."""
    fallocate = getattr(_libc(), "fallocate", None)
    return bool(fallocate and not fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_long(offset), ctypes.c_long(size_bytes)))


def sync_filesystem(fd: int) -> None:
    if _libc().syncfs(fd) != 0:
        raise _last_error()


def write_out(fd: int) -> None:
    """Hands a file's dirty pages to its filesystem and waits for them, without the sync of the disk that fsync adds."""
    if _libc().sync_file_range(fd, ctypes.c_long(0), ctypes.c_long(0), _WAIT_WRITE_WAIT) != 0:
        raise _last_error()


def start_writing_out(fd: int) -> None:
    """Begins what `write_out` does, and waits for nothing."""
    _libc().sync_file_range(fd, ctypes.c_long(0), ctypes.c_long(0), _WRITE)


def ptrace(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if _libc().ptrace(request, tid, ctypes.c_ulong(address), ctypes.c_ulong(data)) < 0:
        raise _last_error()


def read_process(pid: int, address: int, buffer_address: int, size_bytes: int) -> int:
    """Copies from another process's memory with process_vm_readv, and returns how many bytes, at most 2 GiB."""
    here, there = ((ctypes.c_size_t * 2)(start, size_bytes) for start in (buffer_address, address))
    one = ctypes.c_ulong(1)
    count: int = _libc().process_vm_readv(pid, here, one, there, one, ctypes.c_ulong(0))
    if count < 0:
        raise _last_error()
    return count


def copy_descriptor(pid: int, fd: int) -> int:
    """Another process's descriptor as one of ours, with pidfd_getfd."""
    process = _libc().syscall(ctypes.c_long(_PIDFD_OPEN_CALL), pid, 0)
    copy: int = _libc().syscall(ctypes.c_long(_PIDFD_GETFD_CALL), process, ctypes.c_int(fd), 0)
    error = ctypes.get_errno()
    if process >= 0:
        os.close(process)
    if copy < 0:
        raise OSError(error, os.strerror(error))
    return copy


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def is_same_memory(one: int, other: int, size_bytes: int) -> bool:
    """Compares at two addresses of this process. Python's own comparison copies, or goes byte by byte."""
    return not _libc().memcmp(ctypes.c_void_p(one), ctypes.c_void_p(other), ctypes.c_size_t(size_bytes))


def system_v_memory(size_bytes: int) -> tuple[int, memoryview]:
    """Shared memory that is no file, and its id. It goes away with the last process that has it."""
    libc = _libc()
    libc.shmat.restype = ctypes.c_long
    segment = libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size_bytes), 0o600)
    address = libc.shmat(segment, None, 0)
    libc.shmctl(segment, _IPC_RMID, None)
    if address == -1:
        raise OSError("no shared memory can be had")
    return segment, memoryview((ctypes.c_ubyte * size_bytes).from_address(address)).cast("B")


def memory_file(name: str) -> int:
    """os.memfd_create, which Pythons built for old systems (conda's among them) lack."""
    fd: int = _libc().syscall(ctypes.c_long(_MEMFD_CALL.get(os.uname().machine, -1)), name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error()
    return fd


def adopt_orphans() -> None:
    """Makes the job's orphans children of this process, so that they still count as part of the job."""
    _libc().prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), ctypes.c_ulong(0), ctypes.c_ulong(0), ctypes.c_ulong(0))


def leave_outer_guard() -> None:
    """Started by a guarded job, elbowroom must never be held itself, and has to see its own links."""
    if sys.platform == "linux" and (detach := getattr(_libc(), "elbowroom_detach", None)):
        detach()

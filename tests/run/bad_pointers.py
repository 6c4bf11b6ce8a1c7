"""Calls each hooked function with each of its pointers bad in turn, and prints how every call ended.

bad_pointers.py FOLDER [--writes] [--no-room]
"""

import ctypes
import errno
import json
import mmap
import os
import resource
import signal
import socket
import sys

# Words stand for good arguments: see `good_arguments`. Those in capitals are pointers.
SIGNATURES = {
    "open open64 __open_2 __open64_2": "FILE 0",
    "openat openat64 __openat_2 __openat64_2": "here FILE 0",
    "creat creat64 mkdir mkfifo": "NEW 448",
    "mkdirat": "here NEW 448",
    "fopen fopen64": "NEW MODE",
    "freopen freopen64": "NEW MODE STREAM",
    "fclose": "STREAM",
    "read": "in BUFFER 4",
    "pread pread64": "in BUFFER 4 0",
    "preadv preadv64": "in VECTOR 1 0",
    "preadv2 preadv64v2": "in VECTOR 1 0 0",
    "fread": "BUFFER 1 4 STREAM",
    "opendir": "FOLDER",
    "readdir readdir64": "LISTING",
    "mkstemp mkstemp64 mkdtemp": "TEMPLATE",
    "mkostemp mkostemp64 mkstemps mkstemps64": "TEMPLATE 0",
    "mkostemps mkostemps64": "TEMPLATE 0 0",
    "link symlink rename": "FILE NEW",
    "symlinkat": "FILE here NEW",
    "renameat": "here FILE here NEW",
    "linkat renameat2": "here FILE here NEW 0",
    "unlink remove": "FILE",
    "rmdir": "FOLDER",
    "unlinkat": "here FILE 0",
    "readlink": "LINK BUFFER 64",
    "readlinkat": "here LINK BUFFER 64",
    "__readlink_chk": "LINK BUFFER 64 64",
    "__readlinkat_chk": "here LINK BUFFER 64 64",
    "lstat lstat64": "LINK BUFFER",
    "__lxstat __lxstat64": "0 LINK BUFFER",
    "fstatat fstatat64": "here LINK BUFFER 256",
    "__fxstatat __fxstatat64": "0 here LINK BUFFER 256",
    "fstat fstat64": "folder BUFFER",
    "__fxstat __fxstat64": "0 folder BUFFER",
    "statx": "here LINK 256 2047 BUFFER",
    "realpath": "LINK BUFFER",
    "__realpath_chk": "LINK BUFFER 8192",
    "canonicalize_file_name": "LINK",
    "faccessat fchmodat": "here LINK 4 256",
    "fchownat": "here LINK -1 -1 256",
    "utimensat": "here LINK BUFFER 256",
    "lchmod": "LINK 448",
    "lchown": "LINK -1 -1",
    "lutimes": "LINK BUFFER",
    "lgetxattr": "LINK FILE BUFFER 64",
    "lsetxattr": "LINK FILE BUFFER 4 0",
    "llistxattr": "LINK BUFFER 64",
    "lremovexattr": "LINK FILE",
    "readdir_r readdir64_r": "LISTING BUFFER OFFSET",
    "getdents64": "folder BUFFER 4096",
    "scandir scandir64": "FOLDER OFFSET 0 0",
    "scandirat scandirat64": "here FOLDER OFFSET 0 0",
    "nftw nftw64": "FOLDER VISITOR 4 1",
    "fts_read fts64_read": "BUFFER",
    "fts_children fts64_children": "BUFFER 0",
    "execv execvp": "FILE BUFFER",
    "execve execvpe": "FILE BUFFER BUFFER",
    "posix_spawn posix_spawnp": "OFFSET FILE 0 0 BUFFER BUFFER",
    "execl execlp": "FILE SEGMENT 0",
    "execle": "FILE SEGMENT 0 BUFFER",
    "fexecve": "in BUFFER BUFFER",
    "system": "SEGMENT",
    "popen": "SEGMENT MODE",
    "truncate truncate64": "FILE 0",
    "write": "out BUFFER 4",
    "pwrite pwrite64": "out BUFFER 8192 0",
    "writev": "out VECTOR 2",
    "pwritev pwritev64": "out VECTOR 2 0",
    "pwritev2 pwritev64v2": "out VECTOR 2 0 0",
    "sendfile sendfile64": "out in OFFSET 4",
    "copy_file_range": "in OFFSET out OFFSET 4 0",
    "splice": "pipe 0 out OFFSET 4 0",
    "shm_open sem_open": "SEGMENT 0",
    "shm_unlink sem_unlink": "SEGMENT",
    "sem_close": "BUFFER",
    "sigaction": "15 BUFFER BUFFER",
    "recvmsg": "socket BUFFER 64",
    "msync": "BUFFER 64 4",
}
CALLS = {name: signature.split() for names, signature in SIGNATURES.items() for name in names.split()}
RETURN_POINTERS = ("fopen", "freopen", "opendir", "readdir", "mkdtemp", "sem_open", "popen", "fts")
RETURN_POINTERS += ("realpath", "__realpath", "canonicalize")
RETURN_COUNTS = ("write", "pwrite", "sendfile", "copy_file_range", "splice")

libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = libc.opendir.restype = ctypes.c_void_p


def bad_pointers():
    """`cut` and `half` begin in memory that can be read, and run into some that cannot."""
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = libc.mmap(None, 3 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    edge = start + mmap.PAGESIZE
    ctypes.memset(start, ord("x"), mmap.PAGESIZE)
    libc.mprotect(ctypes.c_void_p(edge), 2 * mmap.PAGESIZE, 0)
    return {"null": 0, "low": 1, "kernel": -1, "forbidden": edge, "cut": edge - 2, "half": edge - 4096}


def good_arguments():
    """Made for each call anew, in a folder of its own."""
    os.mkdir("folder")
    os.symlink("file", "link")
    with open("file", "w") as file:
        file.write("some text")
    reading, writing = os.pipe()
    os.write(writing, b"some text")
    buffer = ctypes.create_string_buffer(8192)
    return {
        "here": -100,
        "in": os.open("file", os.O_RDONLY),
        "out": os.open("out", os.O_WRONLY | os.O_CREAT),
        "pipe": reading,
        "socket": socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).detach(),
        "folder": os.open(".", os.O_RDONLY),
        "FILE": b"file",
        "FOLDER": b"folder",
        "LINK": b"link",
        "NEW": b"new",
        "MODE": b"w",
        "SEGMENT": b"/absent",
        "TEMPLATE": ctypes.create_string_buffer(b"tXXXXXX"),
        "BUFFER": buffer,
        "VECTOR": (ctypes.c_size_t * 4)(ctypes.addressof(buffer), 4, ctypes.addressof(buffer), 4),
        "OFFSET": (ctypes.c_long * 1)(),
        "VISITOR": libc.getpid,
        "STREAM": ctypes.c_void_p(libc.fopen(b"file", b"r")),
        "LISTING": ctypes.c_void_p(libc.opendir(b".")),
    }


def call(name, position, pointer):
    good = good_arguments()
    values = [good[word] if word in good else int(word) for word in CALLS[name]]
    values[position] = pointer
    if "--no-room" in sys.argv:  # the one lack of room that the kernel reports before it reads the data
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    function = libc[name]
    function.restype = ctypes.c_long if name.startswith(RETURN_POINTERS) else ctypes.c_int
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in values))
    if result == (0 if name.startswith(RETURN_POINTERS) else -1):
        return errno.errorcode.get(ctypes.get_errno(), "no result")
    return f"{result} bytes" if name.startswith(RETURN_COUNTS) else "done"


def outcome(folder, name, position, pointer):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.mkdir(folder)
            os.chdir(folder)
            os.write(writing, call(name, position, pointer).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    return "crash" if os.waitpid(pid, 0)[1] else answer


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pointers, outcomes = bad_pointers(), {}
    for name, words in CALLS.items():
        if "--writes" in sys.argv and "out" not in words:
            continue
        for position in (index for index, word in enumerate(words) if word.isupper()):
            for kind, pointer in pointers.items():
                if kind == "half" and not name.startswith(("write", "pwrite")):
                    continue
                case = f"{name} {position} {kind}"
                outcomes[case] = outcome(os.path.join(sys.argv[1], case), name, position, pointer)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

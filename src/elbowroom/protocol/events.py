"""What the preload library reports about files. The numbers match native/protocol.h."""

from typing import NamedTuple

from elbowroom.protocol.c_struct import Int64, Struct, UInt8, UInt16, UInt64, c_struct


class EventKind:
    """What an event tells. READ, MISSING, UNLINK, READLINK and LINK come only for base names that the run has written.

    These are plain numbers, since an enum's members take longer to look up, and each part does so for each event.
    """

    WRITE = 1  # opened for writing; `path` has its symlinks resolved
    READ = 2  # opened for reading, or for update with data in it
    MISSING = 3  # an open failed with ENOENT
    MKDIR = 4
    UNLINK = 5  # a file, link or folder was removed
    RENAME = 6  # `path` became `other`
    READLINK = 7  # a spilled file showed as the symlink that it is, since its data was out of reach
    LINK = 8  # `other` is now a hard link to `path`
    SYMLINK = 9  # `path` is now a symlink whose text is `other`
    SEGMENT = 10  # shm_open or sem_open made a name in the real /dev/shm
    EXIT = 11  # a process that made segments is exiting with status 0
    LIMIT = 12  # the soft limit that `path` names (nofile, nproc) was raised from the number in `other`
    UNSEEN = 13  # the job starts `path`, whose calls the library will not see; `other` is its pid, or 0


NEW_NAME = 1  # WRITE, RENAME: nothing had that name before
TWIN = 2  # UNLINK, RENAME: the symlink that lost its name had another, by a hard link
EXCHANGE = 4  # RENAME: the two names were swapped
FOLDER = 8  # RENAME: what moved is a folder
NO_LINK = 16  # UNLINK, RENAME: `path` was not a symlink
OVER_NO_LINK = 32  # RENAME: `other` was not a symlink
EMPTY = 64  # WRITE: the file has no bytes in it
MAPPABLE = 128  # WRITE: opened for reading too, as a shared mapping needs


@c_struct
class RawEvent(Struct):
    """An event as it lies in the ring, where the two paths follow it."""

    stamp: Int64
    kind: UInt8
    flags: UInt8
    path_bytes: UInt16
    other_bytes: UInt16
    unused: UInt16
    pid: Int64
    device: UInt64
    inode: UInt64
    born_ns: Int64


class Event(NamedTuple):
    """One thing that the job did. Paths have the links in their folders resolved; only WRITE follows a last one."""

    kind: int
    flags: int
    pid: int
    device: int  # `device`, `inode` and `born_ns` are set for WRITE and SEGMENT
    inode: int
    born_ns: int  # creation time, which tells a file from a later one with its inode number; 0 where not kept
    path: str
    other: str

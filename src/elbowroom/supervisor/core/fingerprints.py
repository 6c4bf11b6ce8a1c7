"""Recognises the files that the run created but no longer follows by name, at 8 bytes each."""

import struct
from collections import defaultdict

_BUCKETS = 1 << 12
_pack = struct.Struct("q").pack


class Fingerprints:
    """A set of files by device, inode and time of birth. Without the last, a later file could pass for one."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, device: int, inode: int, born_ns: int) -> None:
        if born_ns:
            self._buckets[inode % _BUCKETS] += _pack(hash((device, inode, born_ns)))

    def has(self, device: int, inode: int, born_ns: int) -> bool:
        return bool(born_ns) and _pack(hash((device, inode, born_ns))) in self._buckets.get(inode % _BUCKETS, b"")

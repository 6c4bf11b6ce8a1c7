"""Reads the structure of one file, to see whether it was cut short. A pickle is only ever searched, never loaded."""

import contextlib
import json
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from elbowroom.checkpoints import contents, streams, words
from elbowroom.checkpoints.names import split_suffix
from elbowroom.checkpoints.peeking import PeekedFile

Progress = Callable[[int], None]  # given each count of bytes read

ZEROS = "begins with zeros"
CUT_SHORT = "is cut short"
# The formats that list their tensors before they hold any. The others can end properly after a part of what was meant.
SELF_CONTAINED = ("torch", "old torch", "safetensors")

_HEAD_BYTES = 64
_SHORTEST_BYTES = 10  # in which a format can be told
_MOST_BYTES = 64 << 20  # of a header, a directory or a pickle
_CHUNK_BYTES = 1 << 20
_ZIP_END, _ZIP64_END, _ZIP_ENTRY = b"PK\5\6", b"PK\6\6", b"PK\1\2"
_ZIP_END_BYTES, _ZIP_ENTRY_BYTES = 22, 46
_ZIP64_END_BYTES = 56 + 20  # zip64's end record and its locator, which stand before the plain end record
_ZIP_COMMENT_BYTES = 0xFFFF
_PICKLE_START = re.compile(rb"\x80[\2-\5]")
_MOST_PICKLES = 10_000  # in one file
_MSGPACK_START = re.compile(rb"(?:[\x81-\x8f]|\xde..)[\xa1-\xbf]\w", re.DOTALL)  # a map with a text key
_OCDBT_FILE, _ZARR_CHUNK = re.compile(r"(?:^|/)d/[0-9a-f]{32}$"), re.compile(r"/[0-9.]+$")  # within an orbax save
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ELEMENT_TYPES = {
    1: "Byte Char Bool Untyped QInt8 QUInt8",
    2: "Half BFloat16 Short",
    4: "Float Int QInt32",
    8: "Double Long ComplexFloat",
    16: "ComplexDouble",
}
_ELEMENT_BYTES = {f"{name}Storage": size for size, names in _ELEMENT_TYPES.items() for name in names.split()}
_HDF5 = b"\x89HDF\r\n\x1a\n"
_LFS_POINTER = b"version https://git-lfs"
_SUFFIXES_WITH_HEADER = (*words.TENSOR_SUFFIXES, ".pkl", ".npz", ".weights.h5", ".json")  # a .bin may be raw data


class Reading(NamedTuple):
    """What a file's structure shows."""

    format: str | None  # None when its contents cannot say whether it is whole
    damage: str | None = None  # to follow its name: "is cut short"
    is_proven: bool = True  # the damage is such that no loader can read it
    pickled: bytes = b""  # of a file from torch.save
    tensors: frozenset[str] = frozenset()  # of a safetensors file


_DAMAGED_ZIP = Reading("zip", "has a damaged zip directory", is_proven=False)


def read_file(path: str) -> Reading:
    """The structure of a file, by its contents alone. One that cannot be read has no format."""
    with contextlib.suppress(OSError), PeekedFile(path) as file:
        return read_structure(file)
    return Reading(None)


def is_intact(path: str) -> bool | None:
    """Whether a file shows no damage. None for a format that cannot tell, and when the file cannot be read."""
    reading = read_file(path)
    return None if reading.format is None else reading.damage is None


def read_structure(file: PeekedFile, name: str = "") -> Reading:
    """Knows most formats by their first bytes, and JSON, msgpack and orbax's arrays by the name too."""
    head = file.read(0, _HEAD_BYTES)
    return _read_by_head(file, head, name) or _read_by_name(file, head, name) or _read_headless(head, name)


def _read_by_head(file: PeekedFile, head: bytes, name: str) -> Reading | None:
    if head.startswith(b"PK\3\4"):
        return _read_zip(file, head, name)
    if head[8:10] in (b'{"', b"{}", b"{") and int.from_bytes(head[:8], "little") <= _MOST_BYTES:
        return _read_safetensors(file, int.from_bytes(head[:8], "little"))
    if head.startswith(_HDF5):
        return _read_hdf5(file, head)
    if _PICKLE_START.match(head):
        return _read_old_torch(file) if _OLD_TORCH in head[:24] else _read_pickles(file)
    return None


def _read_by_name(file: PeekedFile, head: bytes, name: str) -> Reading | None:
    if _MSGPACK_START.match(head) and name and split_suffix(name)[1] in ("", ".msgpack"):
        return _read_records("msgpack", streams.skip_msgpack, file)
    if name.endswith(".ocdbt") or _OCDBT_FILE.search(name):
        return _read_ocdbt(file)._replace(is_proven=False)  # a loader reads only some of the nodes
    is_zarr = streams.ZSTD_START.startswith(head[:4]) and _ZARR_CHUNK.search(name)
    if is_zarr and file.read(file.size - 8, 8) != bytes(8):
        return _read_records("zarr", streams.skip_ocdbt, file)._replace(is_proven=False)
    if name.endswith((".json", "_METADATA")) and head.startswith((b"{", b"[")):
        return _read_json(file, head)
    return None


def _read_headless(head: bytes, name: str) -> Reading:
    """What is wrong with a file that lacks the header which its suffix promises."""
    if not head or not name.endswith(_SUFFIXES_WITH_HEADER):
        return Reading(None)
    may_be_tiny = name.endswith((".json", ".msgpack", ".pkl"))
    if (len(head) < _SHORTEST_BYTES and not may_be_tiny) or head == b"\x80":
        return Reading("unknown", CUT_SHORT)
    if not any(head):  # what a power cut leaves where the length reached the disk and the data did not
        return Reading("unknown", ZEROS)
    if head.startswith(_LFS_POINTER):
        return Reading("unknown", "is only a Git LFS pointer", is_proven=False)
    return Reading(None)


def crc_damage(file: PeekedFile, progress: Progress | None) -> str | None:
    """Reads all of a zip file, and checks its CRCs."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(file.stream()) as archive:
            # torch.serialization.set_crc32_options(False) writes zeros in their place.
            for entry in (entry for entry in archive.infolist() if entry.CRC):
                with archive.open(entry) as member:
                    while chunk := member.read(_CHUNK_BYTES):
                        if progress:
                            progress(len(chunk))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, struct.error):
        return "fails its CRC check"
    except RuntimeError:  # encrypted, or compressed in a way that Python cannot read
        return None
    return None


def _read_zip(file: PeekedFile, head: bytes, name: str) -> Reading:
    """Checks a zip's directory by hand, since zipfile takes longer over thousands of tensors than all the rest."""
    tail, at = _zip_tail(file)
    if at < 0:  # torch searches a few kB further back
        before = file.read(file.size - 2 * len(tail), min(len(tail), file.size - len(tail)))
        return Reading("zip", CUT_SHORT, is_proven=_ZIP_END not in before)
    ends_with_it = at + _ZIP_END_BYTES == len(tail)
    count, length, offset = struct.unpack_from("<HII", tail, at + 10)
    if at >= _ZIP64_END_BYTES and tail.startswith(_ZIP64_END, at - _ZIP64_END_BYTES):
        at -= _ZIP64_END_BYTES
        length, offset = struct.unpack_from("<QQ", tail, at + 40)
    start = file.size - len(tail) + at - length
    directory = file.read(start, min(length, _MOST_BYTES))
    has_entry = len(directory) >= _ZIP_ENTRY_BYTES and directory.startswith(_ZIP_ENTRY)
    if start < 0 or not has_entry or directory.count(_ZIP_ENTRY) < count:
        return _DAMAGED_ZIP
    if name.endswith(".distcp"):  # one archive after another
        return Reading("zips", None if ends_with_it else CUT_SHORT, is_proven=False)
    if start != offset:  # the same, or the cut came just after an archive that the file holds as data
        return Reading(None) if ends_with_it else Reading("zip", "seems to be cut short", is_proven=False)
    return _read_torch(file, head, directory, count)


def _zip_tail(file: PeekedFile) -> tuple[bytes, int]:
    """The last bytes of a zip file, and where in them its end record begins, or -1. A comment may follow that."""
    for reach in (_ZIP64_END_BYTES + _ZIP_END_BYTES, _ZIP64_END_BYTES + _ZIP_END_BYTES + _ZIP_COMMENT_BYTES):
        tail = file.read(file.size - reach, reach)
        at = tail.rfind(_ZIP_END, 0, max(0, len(tail) - _ZIP_END_BYTES + len(_ZIP_END)))
        if at >= _ZIP64_END_BYTES:
            break
    return tail, at


def _read_torch(file: PeekedFile, head: bytes, directory: bytes, entry_count: int) -> Reading:
    """Reads a whole zip file as torch's, if its first entry is `FOLDER/data.pkl`, stored uncompressed."""
    method, stored_bytes, name_bytes = struct.unpack_from("<H8xI4xH", directory, 10)
    folder, _, first = directory[_ZIP_ENTRY_BYTES : _ZIP_ENTRY_BYTES + name_bytes].rpartition(b"/")
    if method or not folder or first != b"data.pkl":
        return Reading("zip")
    if directory.count(folder + b"/") < entry_count:
        return _DAMAGED_ZIP
    pickled = file.read(30 + sum(struct.unpack_from("<HH", head, 26)), min(stored_bytes, _MOST_BYTES))
    lacks_tensors = _lacks_tensors(pickled, stored_count=directory.count(folder + b"/data/"))
    return Reading("torch", "lacks some of its tensors" if lacks_tensors else None, pickled=pickled)


def _lacks_tensors(pickled: bytes, stored_count: int) -> bool:
    """Whether the pickle names more storages than were stored. torch.save ends the archive even after an exception."""
    # Storages are numbered from 0, and a search for the next number is much quicker than a parse.
    next_key = b"%d" % stored_count
    spellings = (bytes([len(next_key)]) + next_key, struct.pack("<I", len(next_key)) + next_key)
    if next_key not in pickled or not any(spelling in pickled for spelling in spellings):
        return False
    return len({storage.key for storage in contents.storages_in(pickled)}) > stored_count


def _read_old_torch(file: PeekedFile) -> Reading:
    """Reads torch's format from before 1.6.

    It has five pickles, of which the fourth is the object. The storages follow in order of key, each after its length.
    """
    ends = []
    stream = file.stream()
    try:
        for _ in range(5):
            streams.skip_pickle(stream)
            ends.append(stream.tell())
    except EOFError:
        return Reading("old torch", CUT_SHORT)
    except ValueError:
        return Reading(None)
    pickled = file.read(ends[2], min(ends[3] - ends[2], _MOST_BYTES))
    keys = list(streams.pickled_values(file.read(ends[3], min(ends[4] - ends[3], _MOST_BYTES))))
    storages = {storage.key: storage for storage in contents.storages_in(pickled) if storage.kind in _ELEMENT_BYTES}
    if storages.keys() != set(keys):
        return Reading(None, pickled=pickled)
    ordered = [storages[str(key)] for key in keys]
    sizes = [8 + storage.length * _ELEMENT_BYTES[storage.kind] for storage in ordered]
    end = ends[4] + sum(sizes)
    if file.size < end:
        return Reading("old torch", CUT_SHORT, pickled=pickled)
    if ordered and int.from_bytes(file.read(end - sizes[-1], 8), "little") != ordered[-1].length:
        return Reading("old torch", "has a damaged tensor", is_proven=False, pickled=pickled)
    return Reading("old torch" if file.size == end else None, pickled=pickled)


def _read_pickles(file: PeekedFile) -> Reading:
    """Reads one pickle or several. joblib and others put raw data between the opcodes, but end on a STOP too."""
    has_stop = file.read(file.size - 1, 1) == b"."
    stream, end = file.stream(), 0
    for _ in range(_MOST_PICKLES):
        if not _PICKLE_START.match(stream.read(2)):
            break
        stream.seek(end)
        try:
            streams.skip_pickle(stream)
        except EOFError:
            return Reading("pickle", CUT_SHORT, is_proven=not (has_stop or end))
        except ValueError:
            return Reading(None) if has_stop else Reading("pickle", "seems to be cut short", is_proven=False)
        end = stream.tell()
    return Reading("pickle" if end == file.size else None)


def _read_records(format: str, skip: Callable[[BinaryIO], None], file: PeekedFile) -> Reading:
    if not file.size:
        return Reading(format, "is empty")
    stream = file.stream()
    try:
        skip(stream)
    except EOFError:
        return Reading(format, CUT_SHORT)
    except ValueError:
        return Reading(None)
    if stream.tell() < file.size:
        return Reading(None)
    return Reading(format, CUT_SHORT if stream.tell() > file.size else None)


def _read_ocdbt(file: PeekedFile) -> Reading:
    """Reads a file of orbax's store. The node that lists its arrays ends it, unless it was ended for being large."""
    tail = file.read(file.size - _ZIP_COMMENT_BYTES, _ZIP_COMMENT_BYTES)
    at = tail.rfind(streams.OCDBT_STARTS[1])
    if at >= 0 and at + int.from_bytes(tail[at + 4 : at + 12], "little") == len(tail):
        return Reading("ocdbt", None if any(tail[-4:]) else "lacks its checksum")
    reading = _read_records("ocdbt", streams.skip_ocdbt, file)
    holds_arrays = file.read(0, 4) == streams.ZSTD_START
    return Reading(None) if holds_arrays and not reading.damage and file.size < _MOST_BYTES else reading


def _read_safetensors(file: PeekedFile, header_bytes: int) -> Reading:
    if file.size < 8 + header_bytes:
        return Reading("safetensors", CUT_SHORT)
    try:
        tensors, data_bytes = _parse_safetensors(file.read(8, header_bytes))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return Reading("safetensors", "has a damaged header")
    end = 8 + header_bytes + data_bytes
    if file.size < end:
        return Reading("safetensors", CUT_SHORT, tensors=tensors)
    damage = "goes on past its last tensor" if file.size > end else None
    return Reading("safetensors", damage, is_proven=False, tensors=tensors)


@lru_cache(maxsize=8)  # every save of a model has the same header
def _parse_safetensors(header: bytes) -> tuple[frozenset[str], int]:
    ends = {name: int(each["data_offsets"][1]) for name, each in json.loads(header).items() if name != "__metadata__"}
    return frozenset(ends), max(ends.values(), default=0)


def _read_hdf5(file: PeekedFile, head: bytes) -> Reading:
    """Compares the size with the end that the superblock gives. Only a close or a flush brings that up to date."""
    if len(head) < _HEAD_BYTES:
        return Reading("hdf5", CUT_SHORT)
    version = head[8]
    width, at = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    if width != 8:
        return Reading(None)
    end = int.from_bytes(head[at + 16 : at + 24], "little")
    if file.size < end:
        return Reading("hdf5", CUT_SHORT)
    if file.size > end or (version == 3 and head[11] & 1):
        return Reading("hdf5", "was never closed", is_proven=False)
    # It has gaps by nature, so no hole shows that its end was never written.
    return Reading("hdf5" if any(file.read(file.size - 512, 512)) else None)


def _read_json(file: PeekedFile, head: bytes) -> Reading:
    # In an indented file only the last bracket starts a line. That saves parsing the Trainer's whole log.
    if head.startswith(b"{\n ") and file.read(file.size - 4, 4).rstrip().endswith(b"\n}"):
        return Reading("json")
    if file.size > _MOST_BYTES:
        return Reading(None)
    text = file.read(0, file.size).decode(errors="replace").rstrip()
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        # One that was edited by hand, or written with str(), is no JSON, but it is all there.
        is_cut = error.pos >= len(text) or error.msg.startswith("Unterminated") or not text.endswith(("}", "]"))
        return Reading("json", CUT_SHORT) if is_cut else Reading(None)
    except (ValueError, RecursionError):
        return Reading(None)
    return Reading("json")

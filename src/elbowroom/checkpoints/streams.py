"""Finds the end of formats that have no directory, by stepping from record to record. Nothing is ever unpickled.

Each `skip_` function starts at the file's position and leaves it after the last record, which may be past the end of
the file. It raises EOFError if more has to follow, and ValueError if it cannot tell.
"""

import contextlib
import io
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import BinaryIO, Literal

OCDBT_STARTS = (b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde", b"\x0c\xdb\x12\x34")  # a manifest, and two kinds of node
ZSTD_START = b"\x28\xb5\x2f\xfd"

_MOST_RECORDS = 1_000_000  # about a second
_LINE_BYTES = 1 << 20
_STOP, _FRAME, _TWO_LINES = b".", b"\x95", b"ci"
_UP_TO_NEWLINE = -1
_LENGTH_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}  # by pickletools' code for an argument that begins with its length

# By its first byte: the width of a msgpack item's length, the bytes that follow regardless, and what the length counts.
_BYTES, _ITEMS, _PAIRS = 0, 1, 2
_MSGPACK = {
    **{first + at: (1 << at, extra, _BYTES) for first, extra in ((0xC4, 0), (0xC7, 1), (0xD9, 0)) for at in range(3)},
    **{0xCA + at: (0, size, _BYTES) for at, size in enumerate((4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17))},
    **{0xA0 + size: (0, size, _BYTES) for size in range(32)},
    0xDC: (2, 0, _ITEMS),
    0xDD: (4, 0, _ITEMS),
    0xDE: (2, 0, _PAIRS),
    0xDF: (4, 0, _PAIRS),
}


def skip_pickle(file: BinaryIO) -> None:
    widths = _argument_widths()
    for _ in range(_MOST_RECORDS):
        opcode = file.read(1)
        if opcode == _STOP:
            return
        if opcode not in widths:
            raise ValueError if opcode else EOFError
        if widths[opcode]:
            _skip_argument(file, opcode, widths[opcode])


def _skip_argument(file: BinaryIO, opcode: bytes, width: int) -> None:
    if opcode == _FRAME:
        _skip_frame_unless_last(file)
    elif width > 0:
        file.seek(width, io.SEEK_CUR)
    elif width == _UP_TO_NEWLINE:
        for _ in range(2 if opcode in _TWO_LINES else 1):
            file.readline(_LINE_BYTES)
    else:
        file.seek(_number(file, _LENGTH_BYTES[width]), io.SEEK_CUR)


def pickled_values(pickled: bytes) -> Iterator[str | int | None]:
    """Its texts, names and integers in order, with None after each persistent id. Stops at damage."""
    import pickletools

    memo: dict[object, object] = {}
    last: object = None
    with contextlib.suppress(ValueError, OverflowError):
        for opcode, argument, _ in islice(pickletools.genops(pickled), _MOST_RECORDS):
            if opcode.name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = last
            elif opcode.name == "BINPERSID":
                yield None
            elif opcode.name not in ("PROTO", "FRAME", "STACK_GLOBAL"):
                last = memo.get(argument) if opcode.name.endswith("GET") else argument
                if isinstance(last, str | int):
                    yield last


def skip_msgpack(file: BinaryIO) -> None:
    pending = 1
    for _ in range(_MOST_RECORDS):
        first = _number(file, 1)
        width, extra_bytes, unit = _MSGPACK.get(first, (0, 0, _BYTES))
        length = _number(file, width, "big")
        if 0x80 <= first < 0xA0:
            length, unit = first & 0xF, _PAIRS if first < 0x90 else _ITEMS
        file.seek(extra_bytes + (length if unit == _BYTES else 0), io.SEEK_CUR)
        pending += length * unit - 1
        if not pending:
            return
    raise ValueError


def skip_ocdbt(file: BinaryIO) -> None:
    """Skips the compressed arrays and tree nodes that a file of orbax's store holds back to back."""
    while start := file.read(4):
        if start in OCDBT_STARTS:
            file.seek(max(0, _number(file, 8) - 12), io.SEEK_CUR)
        elif start == ZSTD_START:
            _skip_zstd_frame(file)
        else:
            raise EOFError if any(each.startswith(start) for each in (*OCDBT_STARTS, ZSTD_START)) else ValueError


def _skip_zstd_frame(file: BinaryIO) -> None:
    """Skips one frame, as RFC 8878 lays it out in section 3.1.1."""
    flags = _number(file, 1)
    is_one_segment = flags >> 5 & 1
    header_bytes = (not is_one_segment) + (0, 1, 2, 4)[flags & 3] + (is_one_segment, 2, 4, 8)[flags >> 6]
    file.seek(header_bytes, io.SEEK_CUR)
    is_last = 0
    while not is_last:
        block = _number(file, 3)
        if not block:
            raise ValueError
        is_last, is_one_byte = block & 1, block >> 1 & 3 == 1
        file.seek(1 if is_one_byte else block >> 3, io.SEEK_CUR)
    file.seek(4 if flags & 4 else 0, io.SEEK_CUR)


def _skip_frame_unless_last(file: BinaryIO) -> None:
    length = _number(file, 8)
    file.seek(max(0, length - 1), io.SEEK_CUR)
    if length and file.read(1) == _STOP:
        file.seek(-length, io.SEEK_CUR)


def _number(file: BinaryIO, width: int, order: Literal["little", "big"] = "little") -> int:
    data = file.read(width)
    if len(data) < width:
        raise EOFError
    number = int.from_bytes(data, order)
    if number >> 40:  # no length, and too far to seek to
        raise ValueError
    return number


@cache
def _argument_widths() -> dict[bytes, int]:
    import pickletools

    return {each.code.encode("latin-1"): each.arg.n if each.arg else 0 for each in pickletools.opcodes}

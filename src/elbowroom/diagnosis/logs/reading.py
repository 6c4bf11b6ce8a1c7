"""From a file as people have it (compressed, zipped, UTF-16, a notebook) to chunks of UTF-8."""

import codecs
import contextlib
import io
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from typing import IO, Any

from elbowroom.errors import ElbowroomError

CHUNK_BYTES = 1 << 20
_NOTEBOOK_BYTES = 8 << 20  # a larger notebook would not parse within the memory budget, and is read as text
_IMAGE = re.compile(rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{1000,}")
_SOURCE = re.compile(rb'"source": \[(?:\r?\n +".*)*')
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\x00": "lzma"} | {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
_ZIP = b"PK\x03\x04"
_WEIGHTS = ("data.pkl", ".pt", ".pth", ".ckpt", ".safetensors", ".npy", ".h5", ".bin")
_MOST_MEMBERS = 1000
_LOG_NAME = re.compile(r"(?i)(?:^|/)[^./]+$|\.(?:log|out|err|txt|ipynb|jsonl|std\w+|[oe]?\d+|gz|xz|bz2)$")
_NOT_LOGS = {
    _ZIP: "a zip archive inside another archive",
    b"\x28\xb5\x2f\xfd": "zstd data (try: zstdcat FILE | elbowroom explain -)",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF": "a PDF",
    b"\x7fELF": "a program or a core dump",
    b"\x89HDF": "an HDF5 file",
}
_CONTROLS = bytes(range(1, 7)) + bytes(range(14, 27)) + bytes(range(28, 32))


class NotText(ElbowroomError):
    """A file is binary."""


def read_logs(name: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    """The name and text of the file `name`, or of each log in it if it is a zip archive. `-` is standard input."""
    shown = "standard input" if name == "-" else name
    if name == "-" and sys.stdin is None:
        raise ElbowroomError("standard input is closed")
    with _reading(shown), contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        yield from read_stream(file, shown)


@contextlib.contextmanager
def _reading(name: str, *errors: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield
    except expected as error:
        raise ElbowroomError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def read_stream(file: IO[bytes], name: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    head = file.read(len(_ZIP))
    if head != _ZIP:
        yield name, _text(_Rewound(head, file), name)
        return
    import zipfile

    damage = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError  # RuntimeError asks for a password
    seekable = file if file.seekable() else io.BytesIO(head + file.read())
    with _reading(f"{name}, a zip archive or a checkpoint", *damage), zipfile.ZipFile(seekable) as archive:
        members = _logs_among(archive.namelist())
        if not members:
            raise ElbowroomError(f"{name} is a checkpoint, or a zip archive with no log in it")
        if len(members) > _MOST_MEMBERS:
            raise ElbowroomError(f"{name} holds over {_MOST_MEMBERS:,} files; unpack it, and name one job's logs")
        for member in members:
            with archive.open(member) as unpacked:
                yield member, _text(unpacked, f"{member} in {name}", *damage)


def _logs_among(names: list[str]) -> list[str]:
    if any(name.endswith(_WEIGHTS) for name in names):
        return []
    return [name for name in names if _LOG_NAME.search(name) and not name.startswith("__MACOSX/")]


def is_zipped_log(path: str) -> bool:
    """Whether the file is a whole zip archive with logs in it, and no checkpoint."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_logs_among(archive.namelist()))
    except (OSError, zipfile.BadZipFile):
        return False


def _text(file: "IO[bytes] | _Rewound", name: str, *errors: type[Exception]) -> Iterator[bytes]:
    with _reading(name, *errors):
        yield from _as_utf8(_decompressed(file, name), name)


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: "IO[bytes] | _Rewound") -> None:
        self._head, self._rest = head, rest

    def read(self, size: int) -> bytes:
        data, self._head = self._head[:size], self._head[size:]
        return data + self._rest.read(size - len(data))


def _decompressed(file: IO[bytes] | _Rewound, name: str) -> Iterator[bytes]:
    head = file.read(8)
    stream = _Rewound(head, file)
    kind = next((module for magic, module in _COMPRESSIONS.items() if head.startswith(magic)), None)
    if kind is None:
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        return
    module = import_module(kind)
    pending, total = bytearray(), 0
    try:
        with module.open(stream) as unpacked:
            while data := unpacked.read1(CHUNK_BYTES):
                pending += data
                total += len(data)
                if len(pending) >= CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        # A job that died while writing its log leaves the stream unfinished; what came before still counts.
        if not total:
            raise ElbowroomError(f"cannot read {name}: its {kind} data is damaged ({error})") from None
    yield bytes(pending)


def _has_words(data: bytes, encoding: str) -> bool:
    return re.search("[A-Za-z]{3}", data.decode(encoding, "replace")) is not None


def _as_utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Chunks of any usual encoding as UTF-8. Bad bytes pass; a file that is no text at all is refused."""
    head = next(chunks, b"")
    for magic, kind in _NOT_LOGS.items():
        if head.startswith(magic):
            raise NotText(f"{name} is not a text log: it is binary, {kind}")
    encoding = json.detect_encoding(head)
    # Without a byte order mark that goes by NULs, which may as well be a hole or Docker's framing.
    if encoding in ("utf-16", "utf-32") or (encoding.endswith(("le", "be")) and _has_words(head, encoding)):
        chunks = (text.encode() for text in codecs.iterdecode(chain([head], chunks), encoding, "replace"))
        head = next(chunks, b"")
    head = head.removeprefix(codecs.BOM_UTF8)
    sample = head.lstrip(b"\0")[:65536]  # a log that was rotated under its writer begins with a hole
    if len(sample) - len(sample.translate(None, _CONTROLS)) > max(len(sample) // 25, 4):
        raise NotText(f"{name} is not a text log: it is binary")
    yield from chain([head], chunks)


def notebook_outputs(chunks: Iterator[bytes]) -> tuple[list[tuple[int, str]], Iterator[bytes]]:
    """What each cell of a notebook printed, in the order of running, or else the chunks again. Code is no evidence."""
    head = next(chunks, b"")
    if not head.lstrip().startswith(b"{") or not (b'"cell_type"' in head or b'"nbformat"' in head):
        return [], chain([head], chunks)
    data = bytearray()
    for chunk in chain([head], chunks):
        data += _IMAGE.sub(b"n", chunk)  # an n keeps the JSON whole after a backslash
        if len(data) > _NOTEBOOK_BYTES:
            return [], chain([bytes(data)], chunks)
    try:
        cells = json.loads(data.decode(errors="replace"), strict=False)["cells"]
        ordered = sorted(enumerate(cells, 1), key=lambda each: each[1].get("execution_count") or math.inf)
        printed = [(number, "\n".join(map(_printed, cell.get("outputs", [])))) for number, cell in ordered]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return [], iter([_SOURCE.sub(lambda code: b"\n" * code[0].count(b"\n"), bytes(data))])  # cut short, or edited
    return [(number, text) for number, text in printed if text], iter([b"(no cell printed anything)"])


def _printed(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return "\n".join(output.get("traceback") or [f"{output.get('ename')}: {output.get('evalue')}"])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "")).rstrip("\n")

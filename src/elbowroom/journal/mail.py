"""Requests to a run's supervisors, through files in its folder: all that nodes share. No file has two writers.

A request is `<id>-<its JSON, quoted>.request`. That file is empty, since the home is often on the disk that is full;
only a request too long for a name is its content. Each supervisor answers in its own `<journal's name>.reply`.
"""

import contextlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

from elbowroom.journal.runs import REPLY, REQUEST

FORMAT = 1
_LONGEST_NAME = 255
_REPLY_BYTES = 32 << 10


def post(folder: Path, message: dict[str, Any]) -> Path:
    """Leaves a request, under a name that sorts in the order of posting. Raises OSError."""
    stem, text = f"{time.time_ns():x}{os.urandom(2).hex()}", json.dumps({"v": FORMAT, **message}, separators=(",", ":"))
    name = stem + "-" + quote(text.replace("|", "\\u007c").replace("/", "|"), safe='{}[]":,|') + REQUEST
    if len(name) <= _LONGEST_NAME:
        with contextlib.suppress(OSError):  # SMB and some others refuse these characters
            (folder / name).touch(0o600, exist_ok=False)
            return folder / name
    _publish(folder / f"{stem}-{REQUEST}", text)
    return folder / f"{stem}-{REQUEST}"


def id_of(request_name: str) -> str:
    return request_name.partition("-")[0]


def read_request(path: Path) -> dict[str, Any]:
    """The request; empty if it was withdrawn or is damaged, or a later release wrote it in a way of its own."""
    quoted = path.name.partition("-")[2].removesuffix(REQUEST)
    return _parse(unquote(quoted).replace("|", "/") if quoted else _read(path), "request")


def prepare_reply(journal_path: Path) -> None:
    """Takes the room for a reply now, since one is wanted when no room is left. Raises OSError."""
    _overwrite(journal_path.with_suffix(REPLY), b"\n" * _REPLY_BYTES)


def write_reply(journal_path: Path, reply: dict[str, Any]) -> None:
    """Overwrites the reply in place, with a checksum that tells a reader who came in between. Raises OSError."""
    text = json.dumps({"v": FORMAT, **reply}).encode()
    _overwrite(journal_path.with_suffix(REPLY), b"%08x %s\n" % (zlib.crc32(text), text))


def read_reply(journal_path: Path) -> dict[str, Any]:
    try:
        with journal_path.with_suffix(REPLY).open("rb") as file:
            checksum, _, text = file.readline().rstrip().partition(b" ")
    except OSError:
        return {}
    return _parse(text, "reply") if checksum == b"%08x" % zlib.crc32(text) else {}


def _overwrite(path: Path, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _parse(text: str | bytes, kind: Literal["request", "reply"]) -> dict[str, Any]:
    from elbowroom.protocol.messages import MailReply, RunMessage  # a run that gets no mail starts without them
    from elbowroom.protocol.shapes import checker

    try:
        parsed = json.loads(text)
        message: dict[str, Any] = checker(RunMessage if kind == "request" else MailReply, mends=False)(parsed)
    except (ValueError, RecursionError):
        return {}
    return message if parsed.get("v") == FORMAT else {}


def _publish(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}{REPLY}")
    try:
        _overwrite(draft, text.encode())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise

"""Users' text (file names, log lines, commands) made safe to show."""

import os
import re

_WIDEST_LINE = 150  # and "elbowroom: " before it
_WIDEST_WORD = 30  # a longer one is a path, which no break would shorten
_WORD = r"""(?:'[^']*'(?:"'"'[^']*')*|`[^`]*`|\S)\S*"""  # what is quoted stays in one piece


def printable(text: str) -> str:
    """`text` on one line, with control codes, direction overrides and undecodable bytes spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape(character) for character in text)


def folded(text: str) -> list[str]:
    """As `printable`, with a long line broken where a sentence or a clause ends."""
    text = printable(text)
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    lines = []
    while end := _fold_at(text):
        lines.append(text[:end])
        text = indent + text[end:].lstrip()
    return [*lines, text]


def _fold_at(text: str) -> int | None:
    if len(text) <= _WIDEST_LINE:
        return None
    ends: list[tuple[int, int]] = []  # how good a place it is, and where
    width = 0
    for word in re.finditer(_WORD, text):
        width += min(len(word[0]), _WIDEST_WORD) + 1
        if width > _WIDEST_LINE and ends:
            return max(ends)[1]
        if width > _WIDEST_LINE // 3 and (rank := {".": 3, ";": 3, ":": 2, ",": 1}.get(word[0][-1])):
            ends.append((rank, word.end()))
    return None


def _escape(character: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:  # how os.fsdecode carries a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode("ascii")


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it, going by the names alone."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def short_path(path: str, cwd: str | None) -> str:
    """`path` relative to `cwd` when it lies under it."""
    if cwd and cwd not in (os.sep, path) and is_within(path, cwd):
        return path[len(cwd) + 1 :]
    return path


def short_file(path: str, cwd: str | None) -> str:
    """As `short_path`, for a path that /proc gave for an open file, which may have no name."""
    name = short_path(path, cwd)
    return f"a nameless temporary file in {os.path.dirname(name) or os.curdir}" if name.endswith(" (deleted)") else name


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 file`, `16 files`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"

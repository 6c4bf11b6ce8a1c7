"""The patterns of `--checkpoints`, held against paths. Only `Globs.resolved` looks at a disk."""

import glob
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from elbowroom.checkpoints import words
from elbowroom.checkpoints.names import read_name

_WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?\[])\]")  # as glob.escape spells them


class Globs:
    """Absolute patterns, read as by a shell: `*` stays within a name and skips hidden ones, and `**` is any depth."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._split = [pattern.split(os.sep) for pattern in self.patterns]
        self._of_folder = lru_cache(maxsize=4096)(self.save_holding)

    @classmethod
    def resolved(cls, patterns: Iterable[str]) -> "Globs":
        """The patterns for real paths, which is how the job's files are known."""
        return cls(map(_with_real_start, patterns))

    def save_holding(self, path: str) -> str | None:
        """The outermost match that is this path or holds it."""
        if not self.patterns or not path:
            return None
        folder, _, base = path.rpartition(os.sep)
        return self._of_folder(folder) or (path if self.pattern_of(path) and _may_be_a_save(base) else None)

    def pattern_of(self, path: str) -> str | None:
        names = path.split(os.sep)
        return next((os.sep.join(pieces) for pieces in self._split if _matches(pieces, names)), None)


def as_glob(pattern: str) -> str:
    """A series' pattern, in which only `*` is a wildcard."""
    return "*".join(map(glob.escape, pattern.split("*")))


def _may_be_a_save(base: str) -> bool:
    """Whether a match can count as a save. `last.ckpt` and `checkpoint-8.tmp` match many a pattern, and cannot."""
    name = read_name(base)
    return not name.words & words.UNFINISHED and not (name.words & words.CHOSEN and not name.numbers)


def _matches(pieces: list[str], names: list[str]) -> bool:
    if "**" not in pieces:
        return len(pieces) == len(names) and all(map(_fits, reversed(pieces), reversed(names)))
    at = pieces.index("**")
    rests = (names[start:] for start in range(at, len(names)))
    return _matches(pieces[:at], names[:at]) and any(_matches(pieces[at + 1 :] or ["*"], rest) for rest in rests)


def _fits(piece: str, name: str) -> bool:
    return fnmatchcase(name, piece) and (piece.startswith(".") or not name.startswith("."))


def _with_real_start(pattern: str) -> str:
    pieces = pattern.split(os.sep)
    fixed = next((at for at, piece in enumerate(pieces) if _WILDCARD.search(_ESCAPED.sub("", piece))), len(pieces) - 1)
    start = _ESCAPED.sub(r"\1", os.sep.join(pieces[:fixed])) or os.sep
    return os.path.join(glob.escape(os.path.realpath(start)), *pieces[fixed:])

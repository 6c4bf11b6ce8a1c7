"""Tells a run's real output, whose loss is likely to end it, from the caches, logs and probes that it can do without.

It goes by names and sizes, and decides only how long a call waits.
"""

import os
import re
from fnmatch import fnmatchcase

from elbowroom.checkpoints import words
from elbowroom.limits.caches import known_caches
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.text import is_within

_LEAST_BYTES = 1_000_000
_LONGEST_LINES_BYTES = 16384  # of a log, in one write
_OPTIONAL_CACHES = ("pip", "CUDA")  # of the known ones; the other tools fail when they cannot store what they fetch
# A hidden folder, in which tools keep their settings and histories, or any name with the word in it.
_CACHE_NAME = re.compile(r"/\.[^/]*/|(?<![a-z])c?caches?(?![a-z])[^/]*/?", re.IGNORECASE)
_LOG_WORDS = frozenset({"log", "logs", "logfile", "stdout", "stderr"})
_LOG_SUFFIXES = frozenset({".out", ".err"})
_ARRAY_SUFFIXES = frozenset({".npy", ".npz", ".h5", ".hdf5", ".arrow", ".parquet"})
_BULK_SUFFIXES = words.TENSOR_SUFFIXES | _ARRAY_SUFFIXES | {".incomplete"}  # the hub's, of a download
_DATA_SUFFIXES = _BULK_SUFFIXES | words.GENERAL_SUFFIXES | words.RESULT_SUFFIXES


class Outputs:
    """Judges the files that the run writes on one mount."""

    def __init__(self, run: Run, mount: str) -> None:
        self._run = run
        self._mount = mount
        self._roots = sorted(filter(None, (mount, run.cwd)), key=len, reverse=True)
        home = os.path.expanduser("~")  # is left off, since it may be a symlink and the job's paths are resolved
        needed = [cache.path for cache in known_caches() if cache.name not in _OPTIONAL_CACHES]
        self._needed_caches = [path.removeprefix(home) + os.sep for path in needed]
        self._named_caches = [value for name, value in os.environ.items() if "CACHE" in name and os.path.isabs(value)]
        self._incidental_paths: set[str] = set()  # so that each of a large cache's files is judged once
        self._has_output = False

    def are_at_stake(self, hold: HeldCall) -> bool:
        """Whether the call is part of a checkpoint, or the run has had real output here, the held file included."""
        if not self._has_output:
            self._has_output = self._is_checkpoint(hold.path) or self._has_stored_output(hold)
        return self._has_output or hold.mapped  # whose error is a SIGBUS, which no job handles

    def _has_stored_output(self, hold: HeldCall) -> bool:
        output_bytes = self._held_output_bytes(hold)
        if output_bytes and self._is_result(hold.path):
            return True
        for file in self._run.files.written_since(self._run.started, self._mount):
            if file.path == hold.path or not file.size or file.path in self._incidental_paths:
                continue
            if self._is_incidental(file.path):
                self._incidental_paths.add(file.path)
                continue
            output_bytes += file.size
            if output_bytes >= _LEAST_BYTES or self._is_result(file.path):
                return True
        return output_bytes >= _LEAST_BYTES

    def _held_output_bytes(self, hold: HeldCall) -> int:
        suffixes = _suffixes(hold.path)
        is_probe = hold.call == "fallocate" and not suffixes & _BULK_SUFFIXES  # numpy begins a large array with one
        is_line = hold.appends and hold.need_bytes <= _LONGEST_LINES_BYTES
        is_log = is_line and not suffixes & _DATA_SUFFIXES and not self.cache_holding(hold.path)
        if is_probe or is_log or self._is_incidental(hold.path):
            return 0
        return hold.size_bytes + hold.need_bytes

    def _own_part(self, path: str) -> str:
        """The names of the mount and of the job's folder say nothing about one file."""
        root = next((root for root in self._roots if is_within(path, root)), "")
        return path[len(root) :]

    def _is_needed_cache(self, path: str) -> bool:
        return any(folder in path for folder in self._needed_caches)

    def cache_holding(self, path: str) -> str | None:
        """The outermost part of the path that names a cache, if any does."""
        start = len(path) - len(self._own_part(path))
        if found := _CACHE_NAME.search(path, start):
            return path[: found.end()]
        if self._is_needed_cache(path) or any(is_within(path, folder) for folder in self._named_caches):
            return os.path.dirname(path) + os.sep
        return None

    def _is_log(self, path: str) -> bool:
        """A folder's name says little, since many trainers keep their checkpoints in `logs`."""
        suffixes = _suffixes(path)
        if suffixes & _DATA_SUFFIXES:
            return False
        telling = self._own_part(path) if ".txt" in suffixes else os.path.basename(path)
        return bool(suffixes & _LOG_SUFFIXES or _words(telling) & _LOG_WORDS)

    def _is_incidental(self, path: str) -> bool:
        if self._is_log(path):
            return True
        if not self.cache_holding(path) or self._is_needed_cache(path):
            return False
        return not _suffixes(path) & _BULK_SUFFIXES and not self._is_checkpoint(path)

    def _is_checkpoint(self, path: str) -> bool:
        if any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in self._run.options.checkpoints):
            return True
        if self._is_log(path):
            return False
        suffixes, named = _suffixes(path), _words(self._own_part(path))
        if named & words.CHECKPOINT:
            return True
        says_state = suffixes & words.TENSOR_SUFFIXES or (suffixes & words.GENERAL_SUFFIXES and named & words.STATE)
        return bool(says_state) and not self.cache_holding(path)

    def _is_result(self, path: str) -> bool:
        """A file that is output however small it is."""
        return self._is_checkpoint(path) or (bool(_suffixes(path) & _DATA_SUFFIXES) and not self.cache_holding(path))


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def _suffixes(path: str) -> set[str]:
    """All of them, since a file is often written as `model.pt.tmp`."""
    return set(re.findall(r"\.[a-z0-9]+", os.path.basename(path).lower()))

"""Places that other programs share. Nothing in them is ever deleted, and only a cache's files may be moved."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

from elbowroom.fileops.companions import database_partners
from elbowroom.journal.runs import homes
from elbowroom.limits.caches import known_caches
from elbowroom.limits.mounts import SHM, Mount
from elbowroom.limits.platform import short_lived
from elbowroom.text import is_within

CACHE = "a shared cache"
_ENVIRONMENT, _PACKAGES = "a Python environment", "a cache that environments are linked from"
_NAMES = {"site-packages": _ENVIRONMENT, "dist-packages": _ENVIRONMENT, ".cache": CACHE, ".git": "a git repository"}
_MARKERS = {"pyvenv.cfg": _ENVIRONMENT, "conda-meta": _ENVIRONMENT, "CACHEDIR.TAG": CACHE}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRANSFORMERS_CACHE", "HUGGINGFACE_HUB_CACHE", "SENTENCE_TRANSFORMERS_HOME")
_HUB_PREFIXES = ("models--", "datasets--")  # Hugging Face's layout, wherever cache_dir= puts it
_PACKAGE_CACHES = ("uv", "conda")
_MOST_LISTED = 5000  # of a folder's entries; an environment has a package's record among the first few


def has_database_journal(path: str) -> bool:
    """SQLite looks for its journal beside the resolved file, and will not open a journal that is a link."""
    return any(map(os.path.lexists, database_partners(path)))


class ProtectedPlaces:
    """Tells which protected place a path is in. It remembers its answers, so each round of remedies needs its own."""

    def __init__(self, job_pids: Callable[[], Iterable[int]] = tuple) -> None:
        self._job_pids = job_pids
        self._answers: dict[str, str | None] = {os.sep: None}

    @cached_property
    def _roots(self) -> dict[str, str]:
        places = dict.fromkeys(filter(None, map(os.environ.get, _CACHE_VARIABLES)), CACHE)
        places |= {cache.path: _PACKAGES if cache.name in _PACKAGE_CACHES else CACHE for cache in known_caches()}
        places |= {target: _ENVIRONMENT for pid in self._job_pids() for target in _install_targets(pid)}
        roots = {os.path.realpath(os.path.expanduser(path)): kind for path, kind in places.items()}
        return roots | {os.path.realpath(home / "runs"): "elbowroom's records" for home in homes()} | {SHM: SHM}

    def holding(self, path: str) -> str | None:
        """What kind of protected place a real path is in, if any. A cache can hold a stricter one."""
        folder = os.path.dirname(path)
        if folder not in self._answers:
            outer = self.holding(folder)
            kinds = [outer] if outer not in (None, CACHE) else [outer, *self._kinds_of(folder)]
            self._answers[folder] = max(filter(None, kinds), key=lambda kind: kind != CACHE, default=None)
        return self._answers[folder]

    def _kinds_of(self, folder: str) -> Iterator[str | None]:
        name = os.path.basename(folder)
        yield _NAMES.get(name)
        yield from (kind for root, kind in self._roots.items() if is_within(folder, root))
        yield from (kind for marker, kind in _MARKERS.items() if os.path.lexists(os.path.join(folder, marker)))
        if name.startswith(_HUB_PREFIXES):
            yield CACHE
        if name.startswith("pip-target-") or _has_installed_packages(folder):  # pip stages in the first
            yield _ENVIRONMENT


def _has_installed_packages(folder: str) -> bool:
    """All that marks a folder which `pip install --target` has filled."""
    with contextlib.suppress(OSError):
        if os.stat(folder).st_nlink != 2:  # which says that it has no subfolders
            with os.scandir(folder) as entries:
                records = (entry.path for entry in islice(entries, _MOST_LISTED) if entry.name.endswith(".dist-info"))
                return any(os.path.lexists(os.path.join(record, "INSTALLER")) for record in records)
    return False


def _install_targets(pid: int) -> list[str]:
    """Where this process is installing packages, since their files may get there before their records."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        words = os.fsdecode(command.read()).replace("\0--target=", "\0--target\0").split("\0")
        if "install" in words and any(os.path.basename(word).startswith(("pip", "-mpip")) for word in words):
            targets = [value for flag, value in pairwise(words) if flag in ("-t", "--target")]
            with open(f"/proc/{pid}/environ", "rb") as environment:
                variables = (entry.partition("=") for entry in os.fsdecode(environment.read()).split("\0"))
                targets += [value for name, _, value in variables if name == "PIP_TARGET" and value]
            return [os.path.join(os.readlink(f"/proc/{pid}/cwd"), target) for target in targets]
    return []


def cache_obstacle(path: str, home: Mount, folder: str, away: Mount, platform: str) -> str | None:
    """Why a cache's file must not go to this spill folder, a real path: later jobs and other people look for it."""
    if (reason := short_lived(folder, away, platform)) and (away.is_memory or not short_lived(path, home, platform)):
        return f"a cache has to last, and {reason}"
    if is_within(path, os.path.realpath(os.path.expanduser("~"))):
        return None
    needed_here, needed_there = _groups_to_enter(os.path.dirname(path)), _groups_to_enter(folder)
    if needed_here is not None and (needed_there is None or not needed_there <= needed_here):
        return "other users can reach the cache, but not that folder"
    return None


def _groups_to_enter(folder: str) -> set[int] | None:
    """The groups that another user has to be in, going by the modes on the way. None if no group will do."""
    groups = set()
    for step in (Path(folder), *Path(folder).parents):
        try:
            status = os.stat(step)
        except OSError:  # a move finds that out too, and makes an emptied spill folder again
            continue
        if not status.st_mode & (stat.S_IXOTH | stat.S_IXGRP):
            return None
        if not status.st_mode & stat.S_IXOTH:
            groups.add(status.st_gid)
    return groups

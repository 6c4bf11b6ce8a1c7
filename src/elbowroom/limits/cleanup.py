"""What a user could delete from a cache, and by which command. elbowroom itself never deletes from one.

A cache's variable may name a folder that holds other things too, so only what the tool itself puts there is counted or
named, and only if the command would really free it.
"""

import contextlib
import glob
import os
import shlex
import stat
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from elbowroom.limits.caches import Cache, statuses_under
from elbowroom.text import is_within

_MOST_NAMED = 3


@dataclass(frozen=True)
class CacheLayout:
    """What a tool puts in its cache, and how that is removed."""

    patterns: tuple[str, ...]  # below the cache's path; "." is all of it
    command: str | None = None  # the tool's own, which removes all that the patterns match
    is_distinctive: bool = True  # False: a user's own files could have these names


_HUB_REPOSITORIES = ("models--*", "datasets--*", "spaces--*")
_EVERYTHING = CacheLayout((".",), is_distinctive=False)
# By the cache's variable. wandb's staging folder is left out: it holds uploads that have not yet been made.
_LAYOUTS = {
    "HF_HOME": CacheLayout((*(f"hub/{each}" for each in _HUB_REPOSITORIES), "datasets/*___*")),
    "HF_HUB_CACHE": CacheLayout(_HUB_REPOSITORIES),
    "HF_DATASETS_CACHE": CacheLayout(("*___*",)),
    "TORCH_HOME": CacheLayout(("hub/checkpoints/*",)),
    "WANDB_CACHE_DIR": CacheLayout(("artifacts/obj",), "wandb artifact cache cleanup 0GB"),
    "PIP_CACHE_DIR": CacheLayout(("http", "http-v2", "wheels"), "pip cache purge"),
    "UV_CACHE_DIR": CacheLayout((".",), "uv cache clean", is_distinctive=False),
    "CONDA_PKGS_DIRS": CacheLayout(("*.conda", "*.tar.bz2"), "conda clean --tarballs"),
    "TRITON_CACHE_DIR": _EVERYTHING,
    "TORCH_EXTENSIONS_DIR": _EVERYTHING,
    "TORCHINDUCTOR_CACHE_DIR": _EVERYTHING,
    "CUDA_CACHE_PATH": _EVERYTHING,
    "VLLM_CACHE_ROOT": CacheLayout(("torch_compile_cache",)),
    "KERAS_HOME": CacheLayout(("datasets/*", "models/*"), is_distinctive=False),
    "APPTAINER_CACHEDIR": CacheLayout(("blob", "cache/blob", "oci-tmp", "cache/oci-tmp"), "apptainer cache clean"),
}


@dataclass(frozen=True)
class Use:
    """What a running job is known to use."""

    paths: Collection[str]  # with their links resolved
    since: float  # a file that was read or written after this time counts too


@dataclass(frozen=True)
class Cleanup:
    """A command that frees room in a cache."""

    size_bytes: int  # that the command frees
    is_complete: bool  # False: there was no time to count it all
    command: str


@dataclass
class _Entry:
    """A file or folder in a cache that could be removed by itself."""

    path: str
    size_bytes: int = 0
    is_complete: bool = True
    is_used: bool = False


def find_cleanup(cache: Cache, device: int, use: Use, time_limit_s: float) -> Cleanup | None:
    """How to free room on `device` from this cache, leaving alone what the job uses."""
    layout = _LAYOUTS.get(cache.variable)
    if not layout or (cache.is_moved and not layout.is_distinctive):
        return None
    deadline = time.monotonic() + time_limit_s
    entries = [_examine(path, device, use, deadline) for path in _matches(cache.path, layout.patterns)]
    if layout.command and any(entry.is_used for entry in entries):
        return None
    idle = [entry for entry in entries if entry.size_bytes and not entry.is_used]
    if not idle:
        return None
    if layout.command:
        # The job's variable need not be set in the shell where this is pasted.
        setting = f"{cache.variable}={shlex.quote(cache.path)} " if cache.is_moved else ""
        command = setting + layout.command
    else:
        idle = sorted(idle, key=lambda entry: -entry.size_bytes)[:_MOST_NAMED]
        # Not `hf cache rm`: older releases lack it, and it may take a model's twin under another name instead.
        command = shlex.join(["rm", "-r", *(entry.path for entry in idle)])
    return Cleanup(sum(entry.size_bytes for entry in idle), all(entry.is_complete for entry in idle), command)


def _matches(folder: str, patterns: tuple[str, ...]) -> list[str]:
    found = [name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder))]
    paths = [os.path.normpath(os.path.join(folder, name)) for name in found]
    return [path for path in paths if not os.path.islink(path)]  # removing a link frees nothing


def _examine(path: str, device: int, use: Use, deadline: float) -> _Entry:
    real_path = os.path.realpath(path)
    entry = _Entry(path, is_used=any(is_within(used, real_path) for used in use.paths))
    for status in _files(path):
        if time.monotonic() > deadline:
            entry.is_complete = False
            break
        entry.is_used |= max(status.st_atime, status.st_mtime, status.st_ctime) >= use.since
        # uv and conda link their files into environments, which then keep the room.
        if status.st_dev == device and status.st_nlink == 1:
            entry.size_bytes += status.st_blocks * 512
    return entry


def _files(path: str) -> Iterator[os.stat_result]:
    """The status of the regular file at `path`, or of each one below it."""
    with contextlib.suppress(OSError):
        statuses = statuses_under(path) if os.path.isdir(path) else [os.lstat(path)]
        yield from (status for status in statuses if status and stat.S_ISREG(status.st_mode))

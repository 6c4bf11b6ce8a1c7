"""What a hold notice suggests: a command that makes room, and caches that the user could empty."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.limits.caches import Cache, known_caches
from elbowroom.limits.cleanup import Cleanup, Use, find_cleanup
from elbowroom.limits.leftovers import paths_in_use
from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.limits.probes import latest_answers
from elbowroom.limits.suggest import suggest_spill_folder
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.holds.notice import bytes_to_finish
from elbowroom.supervisor.remedies.prune.dry_run import deleting_commands
from elbowroom.supervisor.remedies.spill.dry_run import would_spill
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.supervisor.remedies.safety.objections import Objections
    from elbowroom.supervisor.tracking.disks import Disks

_COUNT_S = 0.2  # for each cache
_TIMEOUT_S = 0.5
_LARGE_BYTES = 1_000_000_000
_LARGE_SHARE = 0.02  # of the mount
_MOST_CACHES = 4


def room_advice(
    run: Run, disks: Disks, all_series: Callable[[], list[Series]], objections: Objections, hold: HeldCall
) -> list[str]:
    sample = disks.sample(hold.mount)
    lines = []
    has_inodes = hold.need_bytes or usable_inodes(sample) != 0
    least_bytes = math.inf if hold.errno == errno.EFBIG else hold.need_bytes
    if has_inodes and would_spill(run, objections, hold.mount, least_bytes, hold.path):
        need_bytes = bytes_to_finish(run, hold) + hold.size_bytes
        found = suggest_spill_folder(hold.mount, need_bytes, run.platform)
        if found and found[0] not in _real_spill_folders(run):
            lines.append(f"or: elbowroom room {run.id} --spill {shlex.quote(found[0])} ({format_size(found[1])} free)")
        elif not run.options.spill:
            lines.append(f"or: elbowroom room {run.id} --spill DIR, with a folder on another filesystem")
    if hold.errno == errno.EFBIG:
        return lines
    with contextlib.suppress(OSError):
        series = [each for each in all_series() if each.is_numbered]
        short_bytes = max(1, hold.need_bytes - usable_bytes(sample))
        lines += run.loop.on_mount(hold.mount, partial(deleting_commands, run, hold, series, objections, short_bytes))
    large_bytes = min(_LARGE_BYTES, (sample["quota_bytes"] or sample["total_bytes"]) * _LARGE_SHARE)
    return lines + _cache_lines(run, hold, large_bytes)


def _real_spill_folders(run: Run) -> Iterator[str]:
    for folder in run.options.spill:
        with contextlib.suppress(OSError):
            yield run.loop.on_mount(run.mounts.holding(folder).point, partial(os.path.realpath, folder))


def _cache_lines(run: Run, hold: HeldCall, large_bytes: float) -> list[str]:
    caches = known_caches()
    written = [hold.path, *(file.path for file in run.files.all())]
    in_use = paths_in_use(run.processes.pids(), _TIMEOUT_S)
    if in_use is None:
        return []
    use = Use({*written, *in_use}, since=time.time() - run.age_s)
    cleanups = latest_answers([partial(_probe, cache, hold.mount, use) for cache in caches], _TIMEOUT_S)
    large = [pair for pair in zip(cleanups, caches, strict=True) if pair[0] and pair[0].size_bytes >= large_bytes]
    lines = []
    for cleanup, cache in sorted(large, key=lambda pair: -pair[0].size_bytes)[:_MOST_CACHES]:
        size = ("" if cleanup.is_complete else "at least ") + format_size(cleanup.size_bytes)
        lines.append(
            f"the {cache.name} cache takes {size} there that this job was not seen to use;"
            f" if no job needs it: {cleanup.command}"
        )
    return lines


def _probe(cache: Cache, mount_point: str, use: Use) -> Iterator[Cleanup | None]:
    yield find_cleanup(cache, os.stat(mount_point).st_dev, use, _COUNT_S)

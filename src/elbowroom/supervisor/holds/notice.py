"""What the user is told when a call begins to wait."""

from __future__ import annotations

import errno
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from elbowroom.diagnosis import hold_wording
from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.tracking.file_groups import shape_of
from elbowroom.text import counted, short_file
from elbowroom.units import GIB, format_duration, format_size

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.journal.records import DiskSample
    from elbowroom.supervisor.holds.in_saves import Share

_LISTED = 4
_WHY_BRIEF = (
    "this run has no other output on that disk, so the job may not need this file; to wait for every write, give --wait"
)


def bytes_to_finish(run: Run, hold: HeldCall) -> int:
    """The rest of the held file, going by its earlier namesakes; at least what the call itself needs."""
    shape = shape_of(hold.path)
    namesakes = [file.size for file in run.files.all() if file.path != hold.path and shape_of(file.path) == shape]
    return max(hold.need_bytes, max(namesakes, default=0) - hold.size_bytes)


def hold_notice(
    run: Run,
    hold: HeldCall,
    sample: DiskSample,
    wait_s: float,
    series: Sequence[Series],
    saved_bytes: Mapping[str, int],
) -> list[str]:
    from elbowroom.supervisor.holds.in_saves import rest_of_save_bytes, shares
    from elbowroom.supervisor.holds.largest import largest_closed_lines

    out_of_inodes = usable_inodes(sample) == 0 and not hold.need_bytes
    shortage = _shortage(hold, sample, out_of_inodes)
    lines = [f"{shortage}. Holding {short_file(hold.path, run.cwd)}; {hold_wording.WAITING}."]
    if not sample.get("is_partial"):
        lines += [f"  {line}" for line in largest_closed_lines(run, hold.mount, series, _LISTED)]
        lines.append(f"  {_written(run, shares(run.files.own(hold.mount), series, 3), sample)}")
    within = "" if math.isinf(wait_s) else f" within {format_duration(wait_s)}"
    until = "; it waits forever" if math.isinf(wait_s) else ""
    if hold.errno == errno.EFBIG:
        lines.append(f"  it goes on if the file can be moved{within}; Ctrl-C stops waiting, and the write then fails")
    else:
        rest_bytes = max(bytes_to_finish(run, hold), rest_of_save_bytes(hold.path, series, saved_bytes))
        need_bytes = rest_bytes - usable_bytes(sample)
        action = f"free {format_size(need_bytes)}" if need_bytes >= 1_000_000 else "free some room"
        action = "delete some files there" if out_of_inodes else action
        lines.append(f"  {action}{within} and it goes on by itself{until} (run {run.id}; Ctrl-C stops waiting)")
    if hold.is_early and usable_bytes(sample):
        lines.append(
            "  the job waits before the disk is quite full, so that programs which cannot wait can still write"
        )
    if hold.brief_until is not None:
        lines.append(f"  {_WHY_BRIEF}")
    return lines


def refusal_notice(run: Run, hold: HeldCall, *, was_announced: bool) -> list[str]:
    """For a call whose brief wait is over, or that had none."""
    shortage = f"{hold.mount} has no room for {short_file(hold.path, run.cwd)}"
    return [f"{shortage}, and the job gets the error.", *([] if was_announced else [f"  {_WHY_BRIEF}"])]


def _shortage(hold: HeldCall, sample: DiskSample, out_of_inodes: bool) -> str:
    if hold.errno == errno.EFBIG:
        return f"{hold.mount} {hold_wording.FILE_CAP} than about {format_size(hold.size_bytes)}"
    if hold.errno == errno.EDQUOT:
        limit = f" of {format_size(sample['quota_bytes'])}" if sample["quota_bytes"] else ""
        what = " of files" if out_of_inodes else limit
        shown = format_size(sample["free_bytes"])
        return f"{hold_wording.YOUR_QUOTA}{what} on {hold.mount} is used up (df shows {shown} free)"
    if out_of_inodes:
        in_use = f"{sample['total_inodes']:,} in use"
        return f"{hold.mount} is full: it {hold_wording.NO_INODES}, so no new file fits ({in_use})"
    if not sample["total_bytes"]:  # it does not tell its size, or not just now
        return f"{hold.mount} is full"
    free = f"{format_size(sample['free_bytes'])} of {format_size(sample['total_bytes'])} free"
    if sample["free_bytes"] > hold.need_bytes + GIB:  # a project quota, btrfs metadata, or a huge ext4 folder
        return f"{hold.mount} says that it is full, although df shows {free}"
    is_nearly = sample["free_bytes"] >= 1_000_000 and sample["free_bytes"] >= sample["total_bytes"] / 50
    return f"{hold.mount} is {'full for a file of this size' if is_nearly else 'full'} ({free})"


def _written(run: Run, shares: Sequence[Share], sample: DiskSample) -> str:
    if not shares and sample["run_bytes"]:  # in files that are nameless, or too small to be followed
        return f"this run wrote {format_size(sample['run_bytes'])} there"
    if not shares:
        files = counted(sample["run_files"], "empty file") if sample["run_files"] else "nothing"
        return f"this run wrote {files} there"
    total, shown = format_size(sample["run_bytes"]), []
    for share in shares:
        if share.size_bytes >= shares[0].size_bytes / 5:
            size = "" if format_size(share.size_bytes) == total else f", {format_size(share.size_bytes)}"
            shown.append(f"{run.short(share.pattern)}, {share.amount}{size}")
    return f"this run wrote {total} there: {'; '.join(shown)}"

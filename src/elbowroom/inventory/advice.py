"""The sentences that `checkpoints` and `explain` share: where to resume, and how to make room."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom.inventory.listing import Inventory, is_unfinished
from elbowroom.limits.mounts import room_at
from elbowroom.limits.quota import QuotaUnknown, read_quota
from elbowroom.units import format_size

_QUOTA_TIMEOUT_S = 2.0


class Room(NamedTuple):
    """What is free for a folder, on its disk or under its quota."""

    free_bytes: int
    total_bytes: int
    is_quota: bool = False

    def __str__(self) -> str:
        quota = " under the quota" if self.is_quota else ""
        return f"{format_size(self.free_bytes)} of {format_size(self.total_bytes)} free{quota}"


def room_in(inventory: Inventory) -> Room:
    capacity = room_at(inventory.folder)
    if sys.platform == "linux":
        with contextlib.suppress(QuotaUnknown):
            quota = read_quota(inventory.folder, inventory.mount, _QUOTA_TIMEOUT_S)
            if quota and quota.limit_bytes and quota.free_bytes is not None and quota.free_bytes < capacity.free_bytes:
                return Room(quota.free_bytes, quota.limit_bytes, is_quota=True)
    return Room(capacity.free_bytes, capacity.total_bytes)


def resuming(inventory: Inventory) -> str:
    save = inventory.resume_from
    if not save:
        return "no save here is whole enough to resume from"
    text = f"resume from {inventory.shown(save.path)}"
    inspected = next(each for each in inventory.all_series if each.newest is save)
    picked = max(inspected.saves, key=lambda other: (not is_unfinished(other.path), other.step))
    found = inspected.found(picked)
    if inspected.layout and inspected.layout.picker and not (found.may_resume or is_unfinished(picked.path)):
        # With no optimizer state the Trainer goes on in silence, with a fresh one.
        outcome = "fail" if found.seems_broken else "find no optimizer state"
        text += f"; {inspected.layout.picker} would pick {picked.path.rpartition('/')[2]} and {outcome}"
    return text


def left_behind(inventory: Inventory) -> Iterator[str]:
    """What a kill left under hidden names."""

    def quoted(path: str) -> str:
        return shlex.quote(inventory.shown(path))

    for path, copy in sorted(inventory.kept_copies.items()):
        yield f"{inventory.shown(path)} was being overwritten; to go back to what it held before:"
        yield f"  mv {quoted(copy)} {quoted(path)}"
    for path in sorted(inventory.half_deleted):
        yield f"a deletion was interrupted, and left {format_size(inventory.ours[path])}: rm -r {quoted(path)}"


def making_room(inventory: Inventory) -> str | None:
    """The gentlest command that frees anything, by the very plan that it would make."""
    if sys.platform != "linux" or not any(len(each.saves) > 1 for each in inventory.all_series):
        return None
    from elbowroom.inventory.plan import Planner
    from elbowroom.inventory.users import users_in

    planner = Planner(inventory, users_in(inventory.folder), room_in(inventory).free_bytes)
    folder = shlex.quote(f"./{inventory.given}" if inventory.given.startswith("-") else inventory.given)
    if freed_bytes := planner.plan(thin=1).freed_bytes:
        return f"elbowroom room {folder} --thin 1 (frees {format_size(freed_bytes)}, keeps every model)"
    for count in (2, 1):
        if freed_bytes := planner.plan(keep=count).freed_bytes:
            return f"elbowroom room {folder} --keep {count} (frees {format_size(freed_bytes)})"
    return None

"""When the job has ended: brings files home from storage that may not last, and says what lives elsewhere."""

import os
from typing import TYPE_CHECKING

from elbowroom.fileops.lease import InUse
from elbowroom.fileops.restore import (
    SLACK_BYTES,
    bring_home,
    need_bytes,
    note_unknown_twins,
    retire,
    room_for_restoring,
)
from elbowroom.fileops.restore_all import abridged
from elbowroom.fileops.spill_store import Spilled, store_of
from elbowroom.fileops.swap import SwapConflict
from elbowroom.limits.mounts import SHM
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import SpilledRecord


def bring_home_what_fits(run: Run, worker: Worker, spilled_links: SpilledLinks, destinations: Destinations) -> None:
    """From short-lived folders, and all of /dev/shm's. The newest first, since those are what a job resumes from."""
    is_in_shm = spilled_links.is_in_shm
    stores = [store for store in destinations.stores if is_in_shm or destinations.why_short_lived(store.path)]
    brought: list[tuple[str, int]] = []
    for file in reversed([file for file in spilled_links.all() if file.store in stores]):
        note_unknown_twins(file)
        links = [link for link in file.live_links() if not store_of(link)]
        arrived = [link for link in links if _bring(worker, file, link)]
        brought += [(link, file.size_bytes) for link in arrived]
        if links and arrived == links:
            spilled_links.remove(file)
            retire(file, just_restored=True)
    if brought:
        newest, size_bytes = brought[0][0], sum(size for _, size in brought)
        others = f" and {counted(len(brought) - 1, 'more file')}" if brought[1:] else ""
        text = f"brought {run.short(newest)}{others} ({format_size(size_bytes)}) home"
        worker.act("restore", newest, size_bytes, text, {"count": len(brought)})
        run.say(text)


def _bring(worker: Worker, file: Spilled, link: str) -> bool:
    try:
        if need_bytes(file, link) + SLACK_BYTES > room_for_restoring(os.path.dirname(link)):
            return False
        bring_home(file, link, lambda count: None)
    except (InUse, SwapConflict, OSError) as error:
        worker.failed("restore", link, error)
        return False
    return True


def summarise(run: Run, spilled_links: SpilledLinks, destinations: Destinations, *, may_look: bool) -> list[str]:
    away = [file for file in spilled_links.all() if any(not store_of(link) for link in file.links)]
    if not may_look:
        return (
            [f"{counted(len(away), 'file')} of this run are spilled; see: elbowroom restore {run.id}"] if away else []
        )
    linked = set(away)
    kept = [file for store in destinations.stores for file in store.files.values() if file not in linked and file.whole]
    kept = [file for file in kept if os.path.lexists(file.target)]
    unlisted = [path for store in destinations.stores for path in store.unlisted()]
    if not (away or kept or unlisted):
        return []
    lines, at_risk = [], []
    whose = SHM if spilled_links.is_in_shm else "this run"
    for store in destinations.stores:
        if files := [file for file in away if file.store is store]:
            size = format_size(sum(file.size_bytes for file in files))
            verb = "lives" if len(files) == 1 else "live"
            lines.append(f"{counted(len(files), 'file')} ({size}) of {whose} now {verb} in {store.path}")
        if not spilled_links.is_in_shm and (reason := destinations.why_short_lived(store.path)):
            at_risk += [file.origin for file in files]
            if files:
                lines.append(f"  copy these to lasting storage now (cp -L), since {reason}:")
            lines += abridged([f"  at risk: {run.short(f.origin)} ({format_size(f.size_bytes)})" for f in files])
    if away:
        lines.append(f"  symlinks stand in for them; once there is room: elbowroom restore {run.id}")
        lines.append("  outside elbowroom, copy them with cp -RL, rsync -L or tar -h, or the copy holds only the links")
        lines.append("  if you delete the links, their data stays there; restore then lists it and offers to delete it")
    if kept:
        programs = {spilled_links.shown_to.get(file) for file in kept}
        who = (
            f"{programs.pop()}, which elbowroom cannot see into,"
            if len(programs) == 1 and all(programs)
            else "an unseen program"
        )
        lines.append(f"kept {counted(len(kept), 'spilled file')} whose links {who} may have copied:")
        lines += abridged([f"  {file.target} (was {run.short(file.origin)})" for file in kept])
    if unlisted:
        lines.append(f"{counted(len(unlisted), 'file')} that elbowroom did not put there stayed in the spill folder:")
        lines += abridged([f"  {path}" for path in unlisted])
    record: SpilledRecord = {
        "k": "spilled",
        "count": len(away),
        "bytes": sum(file.size_bytes for file in away),
        "stores": [store.path for store in destinations.stores if os.path.isdir(store.path) and store.files],
        "at_risk": at_risk[:100],
        "kept": [file.target for file in kept[:100]],
    }
    run.record(record, essential=True)
    return lines

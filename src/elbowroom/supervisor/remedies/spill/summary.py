"""When the job has ended: brings files home from storage that may not last, and says what lives elsewhere."""

import contextlib
import os
from typing import TYPE_CHECKING

from elbowroom.fileops.homecoming import bring_home, whole_files
from elbowroom.fileops.restore import SLACK_BYTES, need_bytes, note_unknown_twins, retire, room_for_restoring
from elbowroom.fileops.restore_all import abridged
from elbowroom.fileops.spill_store import Spilled, store_of, why_short_lived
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
    """Restores from short-lived folders, and all of /dev/shm's. The newest come first, as a job resumes from them."""
    is_in_shm = spilled_links.is_in_shm
    stores = [store for store in destinations.stores if is_in_shm or why_short_lived(store.path, run.platform)]
    files = [file for file in reversed(spilled_links.all()) if file.store in stores]
    for file in files:
        note_unknown_twins(file)
    links = {file: [link for link in file.live_links() if not store_of(link)] for file in files}
    fitting = _what_fits(links)
    brought: list[tuple[str, int]] = []
    for outcomes in bring_home(fitting, lambda count: None):
        for each in outcomes:
            if each.error:
                worker.failed("restore", each.link, each.error)
            else:
                brought.append((each.link, each.file.size_bytes))
        came_home = {file for file in whole_files(outcomes) if len(fitting[file]) == len(links[file])}
        for file in came_home:
            spilled_links.remove(file)
        retire(list(came_home), came_home)
    if brought:
        newest, size_bytes = brought[0][0], sum(size for _, size in brought)
        others = f" and {counted(len(brought) - 1, 'more file')}" if brought[1:] else ""
        text = f"brought {run.short(newest)}{others} ({format_size(size_bytes)}) home"
        worker.act("restore", newest, size_bytes, text, {"count": len(brought)})
        run.say(text)


def _what_fits(links: dict[Spilled, list[str]]) -> dict[Spilled, list[str]]:
    """The links for whose files there is room at home, if they are served in this order."""
    room_bytes: dict[int, int] = {}  # by device
    fitting: dict[Spilled, list[str]] = {}
    for file, own in links.items():
        for link in own:
            with contextlib.suppress(OSError):
                device, size_bytes = os.lstat(link).st_dev, need_bytes(file, link)
                if device not in room_bytes:
                    room_bytes[device] = room_for_restoring(os.path.dirname(link)) - SLACK_BYTES
                if size_bytes <= room_bytes[device]:
                    room_bytes[device] -= size_bytes
                    fitting.setdefault(file, []).append(link)
    return fitting


def summarise_unseen(run: Run, spilled_links: SpilledLinks) -> list[str]:
    """The last line when no disk may be touched."""
    away = _linked_from_home(spilled_links)
    return [f"{counted(len(away), 'file')} of this run are spilled; see: elbowroom restore {run.id}"] if away else []


def summarise(run: Run, spilled_links: SpilledLinks, destinations: Destinations) -> list[str]:
    """The last lines, and the record, about what the stores still hold."""
    away, stores = _linked_from_home(spilled_links), destinations.stores
    linked = set(away)
    unlinked = [file for store in stores for file in store.files.values() if file not in linked]
    kept = [file for file in unlinked if file.whole and os.path.lexists(file.target)]
    unlisted = [path for store in stores for path in store.unlisted()]
    if not (away or kept or unlisted):
        return []
    lines, at_risk = [], []
    for store in stores:
        files = [file for file in away if file.store is store]
        if files:
            risk = None if spilled_links.is_in_shm else why_short_lived(store.path, run.platform)
            lines += _store_lines(run, files, SHM if spilled_links.is_in_shm else "this run", risk)
            at_risk += [file.origin for file in files if risk]
    if away:
        lines.append(f"  symlinks stand in for them; once there is room: elbowroom restore {run.id}")
        lines.append("  outside elbowroom, copy them with cp -RL, rsync -L or tar -h, or the copy holds only the links")
        lines.append("  if you delete the links, their data stays there; restore then lists it and offers to delete it")
    if kept:
        lines += _kept_lines(run, kept, {spilled_links.shown_to.get(file) for file in kept})
    if unlisted:
        lines.append(f"{counted(len(unlisted), 'file')} that elbowroom did not put there stayed in the spill folder:")
        lines += abridged([f"  {path}" for path in unlisted])
    record: SpilledRecord = {
        "k": "spilled",
        "count": len(away),
        "bytes": sum(file.size_bytes for file in away),
        "stores": [store.path for store in stores if os.path.isdir(store.path) and store.files],
        "at_risk": at_risk[:100],
        "kept": [file.target for file in kept[:100]],
    }
    run.record(record, essential=True)
    return lines


def _linked_from_home(spilled_links: SpilledLinks) -> list[Spilled]:
    return [file for file in spilled_links.all() if any(not store_of(link) for link in file.links)]


def _store_lines(run: Run, files: list[Spilled], whose: str, risk: str | None) -> list[str]:
    size, verb = format_size(sum(file.size_bytes for file in files)), "lives" if len(files) == 1 else "live"
    lines = [f"{counted(len(files), 'file')} ({size}) of {whose} now {verb} in {files[0].store.path}"]
    if risk:
        lines.append(f"  copy these to lasting storage now (cp -L), since {risk}:")
        lines += abridged([f"  at risk: {run.short(file.origin)} ({format_size(file.size_bytes)})" for file in files])
    return lines


def _kept_lines(run: Run, kept: list[Spilled], programs: set[str | None]) -> list[str]:
    who = "an unseen program"
    if len(programs) == 1 and all(programs):
        who = f"{programs.pop()}, which elbowroom cannot see into,"
    heading = f"kept {counted(len(kept), 'spilled file')} whose links {who} may have copied:"
    return [heading, *abridged([f"  {file.target} (was {run.short(file.origin)})" for file in kept])]
